"""Shampoo against its formula in float64, and what it shares with SOAP."""

import pytest
import torch

import schuss
from schuss.optimizers.factors import merge_dimensions

from support.cases import assert_all_close, clone_weights, get_case, make_weights, run_steps

DOUBLE = torch.float64


def compute_expected_weight(w, grads, *, beta, frequency):
    """Apply Shampoo's formula to one block with any number of dimensions."""
    m = 0
    v = 0
    factors = [0] * w.ndim
    roots = None
    for t, g in enumerate(grads, 1):
        m = 0.7 * m + 0.3 * g
        v = 0.9 * v + 0.1 * g * g
        for dim in range(w.ndim):
            unfolded = g.movedim(dim, 0).reshape(g.shape[dim], -1)
            factors[dim] = beta * factors[dim] + (1 - beta or 1) * unfolded @ unfolded.T
        if t % frequency == 0:
            pairs = [torch.linalg.eigh(factor / (1 - beta**t or 1)) for factor in factors]
            roots = [q * (values + 1e-3) ** (-0.5 / w.ndim) @ q.T for values, q in pairs]
        adam_step = m / (1 - 0.7**t) / ((v / (1 - 0.9**t)).sqrt() + 1e-8)
        step = adam_step
        if roots:
            step = m
            for root in roots:  # Each contraction moves the first dimension to the end.
                step = torch.tensordot(step, root, ([0], [0]))
            step = step * adam_step.norm() / step.norm()
        w = w * (1 - 0.05 * 0.3) - 0.05 * step
    return w


def run_and_collect_gradients(optimizer, param, steps):
    gradients = []
    for seed in range(steps):
        run_steps(optimizer, steps=1, seed=seed)
        gradients.append(param.grad)
    return gradients


@pytest.mark.parametrize("beta", [0.8, 1.0])
@pytest.mark.parametrize("shape", [(5, 7), (3, 4, 2), (6,)], ids=str)
def test_shampoo_matches_its_formula(shape, beta, backend):
    (param,) = make_weights(shape, dtype=DOUBLE)
    initial = param.detach().clone()
    options = dict(merge_dims=False, precondition_1d=True)
    optimizer = get_case("Shampoo").build([param], shampoo_beta=beta, backend=backend, **options)
    grads = run_and_collect_gradients(optimizer, param, 5)
    assert_all_close(
        [param], [compute_expected_weight(initial, grads, beta=beta, frequency=2)], 1e-9
    )


def test_each_block_is_preconditioned_and_grafted_separately():
    (param,) = make_weights((7, 5), dtype=DOUBLE)
    initial = param.detach().clone()
    grads = run_and_collect_gradients(
        get_case("Shampoo").build([param], max_precond_dim=4), param, 5
    )
    for block_index in [(r, c) for r in (slice(4), slice(4, 7)) for c in (slice(4), slice(4, 5))]:
        expected = compute_expected_weight(
            initial[block_index], [g[block_index] for g in grads], beta=0.9, frequency=2
        )
        assert_all_close([param[block_index]], [expected], 1e-9)


@pytest.mark.parametrize("name", ["SOAP", "Shampoo"])
@pytest.mark.parametrize("shape", [(400, 12), (12, 400)], ids=str)
def test_large_covariances_match_their_formula_in_both_triangles(name, shape):
    (param,) = make_weights(shape, dtype=DOUBLE)
    optimizer = get_case(name).build([param], shampoo_beta=0.8, precondition_frequency=10)
    first, second = run_and_collect_gradients(optimizer, param, 2)
    expected = [
        (0.2 * (0.8 * old @ old.T + new @ new.T)).flatten()
        for old, new in ((first, second), (first.T, second.T))
    ]
    assert_all_close([optimizer.get_state(param)["covariances"]], [torch.cat(expected)], 1e-12)


def test_dimensions_merge_starting_from_the_last():
    assert merge_dimensions((64, 32, 3, 3), 1024) == (64, 288)
    assert merge_dimensions((64, 512, 3, 3), 1024) == (64, 512, 9)
    assert merge_dimensions((1, 8, 1, 4), 1024) == (8, 4)


@pytest.mark.parametrize("name", ["SOAP", "Shampoo"])
def test_merged_convolution_matches_a_matrix(name):
    (conv,) = make_weights((6, 1, 2, 3), dtype=DOUBLE)
    (flat,) = clone_weights([conv.flatten(1)])
    conv_optimizer = get_case(name).build([conv], merge_dims=True)
    matrix_optimizer = get_case(name).build([flat])
    for seed in range(5):
        run_steps(conv_optimizer, steps=1, seed=seed)
        flat.grad = conv.grad.flatten(1)
        matrix_optimizer.step()
    assert_all_close([conv.flatten(1)], [flat], 1e-9)


@pytest.mark.parametrize("name", ["SOAP", "Shampoo", "NorMuon"])
def test_zero_gradients_leave_weights_unchanged_and_training_continues(name):
    initial = clone_weights(params := make_weights((5, 7)))
    optimizer = get_case(name).build(params, weight_decay=0)
    run_steps(optimizer, steps=5, scale=0)
    assert torch.equal(params[0], initial[0])
    run_steps(optimizer, steps=5)
    assert 0.1 < (params[0] - initial[0]).norm() < 10


@pytest.mark.parametrize("name", ["SOAP", "Shampoo"])
def test_failed_eigendecomposition_warns_and_training_continues(name, monkeypatch):
    def raise_linalg_error(matrix):
        raise torch.linalg.LinAlgError("no convergence")

    initial = clone_weights(params := make_weights((5, 7)))
    optimizer = get_case(name).build(params)
    monkeypatch.setattr(torch.linalg, "eigh", raise_linalg_error)
    with pytest.warns(UserWarning, match="eigendecomposition failed"):
        run_steps(optimizer, steps=5)
    assert 0.1 < (params[0] - initial[0]).norm() < 10


@pytest.mark.parametrize("name", ["SOAP", "Shampoo"])
@pytest.mark.filterwarnings("error")
def test_preconditioner_ignores_a_gradient_that_would_overflow_it(name):
    covariances = []
    for outlier in (1e19, 0.0):
        (param,) = make_weights((40, 48))
        optimizer = get_case(name).build([param])
        run_steps(optimizer, steps=2)
        param.grad = torch.full_like(param, outlier)
        optimizer.step()
        run_steps(optimizer, steps=4, seed=1)
        assert param.isfinite().all()
        covariances.append(optimizer.get_state(param)["covariances"])
    assert torch.equal(*covariances)


@pytest.mark.filterwarnings("error")
def test_preconditioner_that_was_saved_infinite_recovers():
    (param,) = make_weights((5, 7))
    run_steps(optimizer := get_case("Shampoo").build([param]), steps=2)
    optimizer.state[param]["covariances"].fill_(torch.inf)
    run_steps(optimizer, steps=2)
    assert optimizer.state[param]["covariances"].isfinite().all()


def test_non_integer_frequency_is_rejected():
    with pytest.raises(ValueError, match="whole number"):
        schuss.Shampoo(make_weights((3, 3)), precondition_frequency=2.5)
