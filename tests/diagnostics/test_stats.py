"""Per-tensor norms as numbers, tables and plots, and the report of non-finite gradients."""

import math

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from torch import nn

import schuss

from support.backward import step_after_backward
from support.cases import (
    CLASSES_BY_ALGORITHM,
    assert_identical,
    clone_weights,
    get_case,
    make_weights,
    parametrize_cases,
    run_steps,
)


def build_network(depth=3):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth)))


def get_norms(stats):
    return {name: (s.grad_norm, s.update_norm, s.weight_norm) for name, s in stats.items()}


@parametrize_cases([get_case(name) for name in CLASSES_BY_ALGORITHM])
@pytest.mark.parametrize("options", [{}, dict(max_grad_norm=0.5)], ids=str)
def test_stats_match_directly_computed_norms_and_do_not_change_the_step(
    case, options, long_run_backend
):
    params = make_weights((6, 6), (3, 3), dtype=torch.float64)
    copies = clone_weights(params)
    options = options | dict(backend=long_run_backend)
    tracked = case.build(params, track_stats=True, **options)
    untracked = case.build(copies, **options)
    run_steps(tracked, untracked, steps=2)
    before = clone_weights(params)
    run_steps(tracked, untracked, steps=1, seed=7)
    assert_identical(params, copies)
    for actual, param, old_param in zip(
        get_norms(tracked.stats()).values(), params, before, strict=True
    ):
        expected = [x.norm().item() for x in (param.grad, param - old_param, param)]
        assert actual == pytest.approx(expected, rel=1e-9)


@pytest.mark.filterwarnings("ignore:schuss")
@pytest.mark.parametrize("skip_options", [dict(skip_nonfinite=True), dict(spike_clip=2.0)], ids=str)
def test_a_skipped_step_reports_the_nonfinite_gradient_and_a_zero_update(skip_options, backend):
    params = make_weights()
    optimizer = schuss.AdamW(params, track_stats=True, backend=backend, **skip_options)
    run_steps(optimizer, steps=1)
    params[1].grad[3] = math.inf
    optimizer.step()
    first, second, _ = optimizer.stats().values()
    assert (second.grad_norm, second.update_norm) == (math.inf, 0)
    assert second.weight_norm == pytest.approx(params[1].norm().item())
    assert first.grad_norm == pytest.approx(params[0].grad.norm().item())
    assert (first.update_norm > 0) == ("spike_clip" in skip_options)
    assert [line.endswith("not finite") for line in str(optimizer.stats()).splitlines()[1:]] == [
        *(False, True, False)
    ]


def test_track_stats_can_be_toggled_and_stale_stats_raise():
    params = make_weights()
    optimizer = schuss.AdamW(params)
    for track_stats in (False, True, False, True):
        optimizer.track_stats = track_stats
        run_steps(optimizer, steps=1)
        optimizer.track_stats = False
        if track_stats:
            actual = optimizer.stats()["group_0.1"]
            assert actual["weight_norm"] == pytest.approx(params[1].norm().item())
        else:
            with pytest.raises(RuntimeError, match="track_stats"):
                optimizer.stats()


def test_backward_and_step_gives_the_same_stats_and_omits_unused_parameters():
    actual = []
    for step in (step_after_backward, schuss.backward_and_step):
        model = build_network()
        optimizer = schuss.LAMB(model, track_stats=True)
        for depth in (3, 3, 3, 2):
            step(optimizer, model[:depth](torch.ones(2, 4)).sum())
        actual.append(get_norms(optimizer.stats()))
    assert actual[0] == actual[1]
    assert list(actual[0]) == ["0.weight", "0.bias", "1.weight", "1.bias"]


def test_stats_of_a_sparse_gradient_use_the_norm_of_the_full_embedding():
    table = nn.Embedding(50, 4, sparse=True)
    optimizer = schuss.SGD(table, 0.1, track_stats=True)
    table(torch.tensor([3, 3])).sum().backward()
    optimizer.step()
    assert get_norms(optimizer.stats())["weight"] == pytest.approx(
        (4, 0.4, table.weight.norm().item())
    )


def test_tracking_reads_nothing_from_the_device():
    params = [torch.empty(4, 4, device="meta", requires_grad=True)]
    options = dict(max_grad_norm=1.0, ema_decay=0.9, ema_every=2, ema_warmup=True)
    optimizer = schuss.AdamW(params, track_stats=True, **options)
    run_steps(optimizer)
    with pytest.raises((NotImplementedError, RuntimeError), match="meta"):
        optimizer.stats()


def test_the_table_is_in_layer_order_and_escapes_names():
    model = build_network(2)
    model[1].register_parameter("<b>$\\bad$", nn.Parameter(torch.ones(2, 2)))
    optimizer = schuss.SGD(model, 0.1, layer_decay=0.5, track_stats=True)
    run_steps(optimizer, steps=1)
    stats = optimizer.stats()
    header, first, second, *_ = (line.split() for line in str(stats).splitlines())
    assert header == ["layer", "tensor", "gradient", "update", "weight", "ratio"]
    assert (first[:2], second[0]) == (["0", "0.weight"], "0.bias")
    assert float(first[5]) == pytest.approx(float(first[3]) / float(first[4]), rel=0.02)
    assert "1.&lt;b&gt;" in stats._repr_html_()
    for subject in (stats, [stats, stats]):
        schuss.plot(subject, ax=Figure().subplots()).savefig("/dev/null", format="png")


@pytest.mark.filterwarnings("ignore:schuss")
@pytest.mark.parametrize("depth", [3, 40])
def test_plots_show_each_matrix_across_depth_and_over_time(depth):
    optimizer = schuss.SGD(build_network(depth), 0.1, track_stats=True, skip_nonfinite=True)
    history = {}
    for step, scale in ((10, 1), (20, 5), (30, math.nan)):
        run_steps(optimizer, steps=1, scale=scale)
        history[step] = optimizer.stats()
    ratios = [[history[step][f"{n}.weight"].ratio for step in (10, 20)] for n in range(depth)]
    line = schuss.plot(history[10], ax=Figure().subplots()).axes[0].lines[0]
    assert list(line.get_ydata()) == [first for first, _ in ratios]
    cells = schuss.plot(history, ax=Figure().subplots()).axes[0].collections[0].get_array()
    assert np.allclose(cells[:, 1], [second for _, second in ratios])
    assert cells.mask[:, 2].all()


def test_the_warning_and_the_error_name_the_gradients_that_were_not_finite(long_run_backend):
    model = build_network()
    optimizer = schuss.AdamW(model, max_grad_norm=1.0, backend=long_run_backend)
    run_steps(optimizer, steps=1)
    model[1].bias.grad[0] = math.nan
    with pytest.warns(UserWarning, match=r"not finite \(parameter '1.bias'\)"):
        optimizer.step(), optimizer.skipped_steps
    model[1].bias.grad[0], model[0].weight.grad[0], model[2].weight.grad[0] = 0, math.inf, math.nan
    device = torch.get_device_module(model[0].weight.device)
    with pytest.raises(RuntimeError, match=r"\(parameter '0.weight', parameter '2.weight'\)"):
        [(optimizer.step(), device.synchronize()) for _ in range(110)]
