"""Tensors with unusual layouts, and tensors that change between steps."""

import gc
import sys
import weakref

import pytest
import torch

import schuss
from schuss.backends import BackendSelector
from schuss.runtime.binding import binding_set
from schuss.runtime.guards import guard

from support.cases import (
    ALL_OPTIONS,
    STANDARD_CASES,
    assert_all_close,
    assert_identical,
    assert_refused,
    clone_weights,
    get_case,
    make_weights,
    parametrize_cases,
    parametrize_optimizers,
    parametrize_rule_kinds,
    run_steps,
    take_snapshot,
)
from support.oracle import Oracle

VIEWS = {
    "transposed": lambda x: x[:120].view(5, 4, 3, 2).permute(3, 2, 1, 0),
    "channels-last": lambda x: x[:120].view(2, 4, 5, 3).permute(0, 3, 1, 2),
    "sliced": lambda x: x.view(2, 5, 6, 10)[:, 1:4, :4, ::2],
    "unaligned": lambda x: x[1:121].view(2, 3, 4, 5),
    "interleaved": lambda x: x.as_strided((2, 3), (3, 2)),
}


@pytest.fixture(params=["native", "portable"])
def use_each_guard(request, monkeypatch):
    """Run the test with `NativeGuard`, and again with its fallback, `PythonGuard`."""
    if request.param == "portable":
        monkeypatch.setattr(binding_set, "select_guard_class", lambda: guard.PythonGuard)
    else:
        assert binding_set.select_guard_class() is not guard.PythonGuard


@parametrize_optimizers
def test_any_layout_gives_the_contiguous_result_and_touches_nothing_else(case, backend):
    buffers = [torch.randn(600) for _ in VIEWS]
    before = [buffer.clone() for buffer in buffers]
    params = [
        view(buffer).requires_grad_() for view, buffer in zip(VIEWS.values(), buffers, strict=True)
    ]
    copies = clone_weights(params)
    run_steps(case.build(params, backend=backend), case.build(copies, backend=backend), steps=2)
    assert_all_close(params, copies)
    for view, buffer, expected, param in zip(VIEWS.values(), buffers, before, params, strict=True):
        view(expected).copy_(param.detach())
        assert_identical(buffer, expected)


@pytest.mark.parametrize("view", VIEWS)
def test_any_layout_works_with_every_option(view, backend):
    params = [VIEWS[view](torch.randn(600, dtype=torch.float64)).requires_grad_()]
    optimizer = get_case("LAMB").build(params, backend=backend, **ALL_OPTIONS)
    oracle = Oracle(get_case("LAMB"), params, **ALL_OPTIONS)
    run_steps(optimizer, oracle, steps=2)
    assert_all_close(params, oracle.weights)


@pytest.mark.parametrize(
    "options", [{}, dict(state_dtype="int8", max_weight_norm=1.0)], ids=["plain", "rows"]
)
def test_channels_last_needs_no_copy(options):
    layer = torch.nn.Conv2d(32, 32, 3).to(memory_format=torch.channels_last)
    optimizer = schuss.AdamW(layer.parameters(), **options)
    layer(torch.randn(1, 32, 3, 3)).sum().backward()
    optimizer.step()
    assert optimizer.report().rows[0].reason == ""
    layer.weight.grad = layer.weight.grad.contiguous()
    optimizer.step()
    assert "copies" in optimizer.report().rows[0].reason


@pytest.mark.usefixtures("use_each_guard")
@parametrize_rule_kinds
@pytest.mark.parametrize(
    "transform",
    [
        lambda g: g.T.contiguous().T,
        lambda g: g[:1].expand(6, 6),
        lambda g: torch.complex(g, g).conj().imag,
        lambda g: torch._neg_view(g),
        lambda g: g.to_sparse(),
        lambda g: g.double(),
        lambda g: g.bfloat16(),
    ],
    ids=["transposed", "expanded", "strided", "negative-bit", "sparse", "float64", "bfloat16"],
)
def test_gradient_layout_and_dtype_may_change_between_steps(case, transform, backend):
    (param,) = make_weights((6, 6))
    (reference_param,) = clone_weights([param])
    optimizer = case.build([param], backend=backend)
    reference = case.build([reference_param], backend=backend)
    run_steps(optimizer, reference, steps=2)
    param.grad_dtype = None
    param.grad = transform(torch.randn(6, 6))
    reference_param.grad = torch.empty(6, 6).copy_(param.grad.to_dense())
    optimizer.step()
    reference.step()
    run_steps(optimizer, reference, steps=1)
    assert_identical(take_snapshot(optimizer), take_snapshot(reference))


@parametrize_rule_kinds
def test_every_element_is_updated_once_at_sizes_around_vectors_and_chunks(case, backend):
    edges = (1, 8, 16, 32, 128, 1024, 4096, 2**15, 2**16, 2**17)
    params = make_weights(
        *((n + d,) for n in edges for d in (-1, 0, 1)), (), (3, 0), dtype=torch.float64
    )
    optimizer = case.build(params, backend=backend)
    oracle = Oracle(case, params)
    run_steps(optimizer, oracle, steps=1)
    assert_all_close(params, oracle.weights)


@parametrize_optimizers
def test_parameter_without_a_gradient_is_not_updated(case, backend):
    active, intermittent, idle = make_weights((5,), (6,), (7,))
    optimizer = case.build(
        [{"params": [active, intermittent]}, {"params": [idle]}], backend=backend
    )
    untouched = take_snapshot(optimizer)
    optimizer.step()
    assert_identical(take_snapshot(optimizer), untouched)
    (reference_param,) = clone_weights([intermittent])
    reference = case.build([reference_param], backend=backend)
    for has_gradient in (True, False, False, True):
        active.grad = torch.randn(5)
        intermittent.grad = reference_param.grad = torch.randn(6) if has_gradient else None
        if "iterations" in reference.defaults:  # it counts the optimizer's steps
            reference.param_groups[0]["iterations"] = optimizer.iterations
        optimizer.step()
        reference.step()
    assert_identical(
        [intermittent, optimizer.state[intermittent]],
        [reference_param, reference.state[reference_param]],
    )
    assert_identical(idle.detach(), untouched["weights"][2])
    assert idle not in optimizer.state


@parametrize_rule_kinds
def test_mixed_dtypes_in_a_group_act_as_they_do_alone(case, backend):
    dtypes = (torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex128)
    params = [make_weights((20,), dtype=dtype)[0] for dtype in dtypes]
    copies = clone_weights(params)
    options = dict(backend=backend, rounding="nearest", state_dtype="float32")
    combined = case.build(params, **options)
    separate = [case.build([reference_param], **options) for reference_param in copies]
    for param, reference_param in zip(params, copies, strict=True):
        param.grad = reference_param.grad = torch.randn_like(param)
    for optimizer in [combined, *separate] * 2:
        optimizer.step()
    assert_identical(params, copies)


def test_group_may_have_parameters_on_two_devices():
    (cpu_param,) = make_weights((5,))
    meta_param = torch.zeros(3, 4, device="meta", requires_grad=True)
    (reference_param,) = clone_weights([cpu_param])
    optimizer = schuss.LAMB([cpu_param, meta_param])
    cpu_param.grad = torch.ones(5)
    meta_param.grad = torch.ones_like(meta_param)
    reference_param.grad = cpu_param.grad
    optimizer.step()
    schuss.LAMB([reference_param]).step()
    assert_identical(cpu_param, reference_param)
    assert optimizer.state[meta_param]["exp_avg"].is_meta
    assert optimizer.report().rows[0].backend == "llvm, torch"


def replace_weight_data(optimizer, param):
    param.data = param.data * 2


def transpose_weight_in_place(optimizer, param):
    param.data = param.data.T


def replace_state_tensor(optimizer, param):
    optimizer.state[param]["exp_avg"] = optimizer.state[param]["exp_avg"] * 3


def replace_state_data(optimizer, param):
    optimizer.state[param]["exp_avg"].data = torch.ones(6, 6).T


def transpose_state_in_place(optimizer, param):
    optimizer.state[param]["exp_avg"].t_()


def replace_step_counter(optimizer, param):
    optimizer.state[param]["step"] = torch.tensor(7.0, device="cpu")


def fill_step_counter(optimizer, param):
    optimizer.state[param]["step"].fill_(9)


def delete_state(optimizer, param):
    del optimizer.state[param]


def clear_state(optimizer, param):
    optimizer.state[param].clear()


def move_to_shared_memory(optimizer, param):
    for tensor in (param, *optimizer.state[param].values()):
        tensor.share_memory_()


def prune_parameter(optimizer, param):
    state = optimizer.state.pop(param)
    smaller = param.detach()[:4].clone().requires_grad_()
    optimizer.state[smaller] = {k: v[:4].clone() if v.ndim else v for k, v in state.items()}
    optimizer.param_groups[0]["params"][0] = smaller


def replace_param_list(optimizer, param):
    optimizer.param_groups[0]["params"] = [torch.ones(9, requires_grad=True), param]


@pytest.mark.usefixtures("use_each_guard")
@pytest.mark.parametrize(
    "change",
    [
        replace_weight_data,
        transpose_weight_in_place,
        replace_state_tensor,
        replace_state_data,
        transpose_state_in_place,
        replace_step_counter,
        fill_step_counter,
        delete_state,
        clear_state,
        move_to_shared_memory,
        prune_parameter,
        replace_param_list,
    ],
)
def test_step_matches_torch_after_tensors_are_modified(change, backend):
    params = make_weights((6, 6), (5,))
    hyperparameters = get_case("AdamW").hyperparameters
    actual = schuss.AdamW(params, **hyperparameters, backend=backend)
    expected = torch.optim.AdamW(clone_weights(params), **hyperparameters)
    run_steps(actual, expected, steps=2)
    for optimizer in (actual, expected):
        change(optimizer, optimizer.param_groups[0]["params"][0])
    run_steps(actual, expected, steps=2)
    assert_all_close(actual.param_groups[0]["params"], expected.param_groups[0]["params"])


@parametrize_optimizers
def test_state_is_converted_when_the_model_changes_dtype_and_layout(case, backend):
    layer = torch.nn.Conv2d(3, 4, 2)
    optimizer = case.build(layer.parameters(), backend=backend)
    oracle = Oracle(case, [*layer.parameters()])
    run_steps(optimizer, oracle, steps=2)
    layer.to(torch.float64, memory_format=torch.channels_last)
    run_steps(optimizer, oracle, steps=2)
    assert_all_close(layer.parameters(), oracle.weights, 2e-5)
    assert {t.dtype for t in optimizer.state[layer.weight].values() if t.ndim} == {torch.float64}


def resize_weight(optimizer, param):
    param.data = torch.ones(3, 6)
    param.grad = torch.ones(3, 6)


def narrow_weight(optimizer, param):
    param.data = param.data[:3]


def resize_state(optimizer, param):
    optimizer.state[param]["exp_avg"].resize_(2)


def resize_gradient(optimizer, param):
    param.grad.data = param.grad.data[:2]


def delete_second_moment(optimizer, param):
    del optimizer.state[param]["exp_avg_sq"]


def set_integer_state(optimizer, param):
    optimizer.state[param]["exp_avg"] = torch.zeros(6, 6, dtype=torch.int32)


@pytest.mark.usefixtures("use_each_guard")
@parametrize_rule_kinds
@pytest.mark.parametrize(
    "damage",
    [
        resize_weight,
        narrow_weight,
        resize_state,
        resize_gradient,
        delete_second_moment,
        set_integer_state,
    ],
)
def test_a_mismatch_is_an_error_that_names_the_parameter(case, damage, backend):
    first, second = make_weights((5,), (6, 6))
    optimizer = case.build([("bias", first), ("head.weight", second)], backend=backend)
    run_steps(optimizer, steps=2)
    damage(optimizer, second)
    assert_refused(optimizer, ValueError, "parameter 'head.weight'")


@pytest.mark.parametrize("size", [0, 8])
@pytest.mark.parametrize("which", ["weight", "gradient", "state"])
def test_freed_storage_is_an_error(which, size, backend):
    (param,) = make_weights((600,))
    optimizer = schuss.Lion([param], backend=backend)
    run_steps(optimizer, steps=2)
    tensor = {"weight": param, "gradient": param.grad, "state": optimizer.state[param]["exp_avg"]}[
        which
    ]
    tensor.untyped_storage().resize_(size)
    with pytest.raises(ValueError, match="parameter 0 of group 0"):
        optimizer.step()
    tensor.untyped_storage().resize_(2400)  # so that pytest can print it


@pytest.mark.parametrize(
    ("make", "error", "match"),
    [
        (lambda: torch.zeros(1).expand(4), ValueError, "share one address"),
        (lambda: torch.zeros(9).as_strided((3, 3), (1, 1)), ValueError, "share one address"),
        (lambda: torch.zeros(4, dtype=torch.int32), TypeError, "torch.int32"),
        (lambda: torch.zeros(4, dtype=torch.float8_e5m2), TypeError, "float8"),
        (lambda: torch.ones(4).to_sparse(), TypeError, "dense"),
    ],
)
def test_an_unusable_weight_is_an_error(make, error, match):
    (good,) = make_weights((3,))
    bad = make()
    good.grad = torch.ones(3)
    bad.grad = bad.clone()
    optimizer = schuss.Lion([good, bad])
    before = good.clone()
    with pytest.raises(error, match=match):
        optimizer.step()
    assert_identical(good, before)
    assert not optimizer.state


@pytest.mark.usefixtures("use_each_guard")
def test_a_gradient_without_memory_is_an_error():
    params = make_weights((600,))
    optimizer = schuss.Lion(params)
    run_steps(optimizer, steps=2)
    params[0].grad = torch._efficientzerotensor(600)
    assert_refused(optimizer, ValueError, "storage behind its gradient")


@parametrize_cases([*STANDARD_CASES, get_case("Adafactor"), get_case("Muon")])
def test_a_subclass_that_wraps_other_tensors_trains_and_is_reported(case):
    from torch.testing._internal.two_tensor import TwoTensor

    copies = make_weights((4, 4), (4, 4))
    params = [TwoTensor(w.detach().clone(), w.detach().clone()).requires_grad_() for w in copies]
    optimizer, reference = (case.build(weights, ema_decay=0.5) for weights in (params, copies))
    for _ in range(3):
        for param, reference_param in zip(params, copies, strict=True):
            reference_param.grad = torch.randn(4, 4)
            param.grad = TwoTensor(reference_param.grad.clone(), reference_param.grad.clone())
        optimizer.step()
        reference.step()
    for side in "ab":
        assert_identical([getattr(param, side) for param in params], [w.detach() for w in copies])
    assert_identical(optimizer.state_dict(), reference.state_dict())
    assert "torch copies a TwoTensor" in optimizer.report().rows[0].reason


@parametrize_rule_kinds
def test_a_tensor_listed_twice_is_updated_once(case, backend):
    (param,) = make_weights((40,))
    (reference_param,) = clone_weights([param])
    with pytest.warns(UserWarning, match="duplicate"):
        twice = case.build([param, param], backend=backend, max_grad_norm=1.0)
    param.grad = reference_param.grad = torch.randn(40)
    twice.step()
    case.build([reference_param], backend=backend, max_grad_norm=1.0).step()
    assert_identical(param, reference_param)
    twice.param_groups.append(twice.param_groups[0] | {"params": [param]})
    assert_refused(twice, ValueError, "in group 1 too")


@pytest.mark.parametrize(
    "views",
    [lambda x: [x[:70], x[30:], x[:]], lambda x: [x[::2], x[1::2]], lambda x: [x[:50], x[50:]]],
    ids=["overlapping", "interleaved", "adjacent"],
)
def test_views_of_one_buffer_are_updated_sequentially_as_in_torch(views, backend):
    actual = torch.randn(100)
    hyperparameters = get_case("AdamW").hyperparameters
    expected = actual.clone()
    run_steps(
        schuss.AdamW(
            [v.requires_grad_() for v in views(actual)], **hyperparameters, backend=backend
        ),
        torch.optim.AdamW(
            [v.requires_grad_() for v in views(expected)], **hyperparameters, foreach=False
        ),
    )
    assert_all_close([actual], [expected])


def test_state_and_gradients_that_share_memory_with_others_act_as_copies(backend):
    params = make_weights((50,), (50,))
    copies = clone_weights(params)
    optimizer, reference = (
        get_case("AdamW").build(weights, backend=backend) for weights in (params, copies)
    )
    run_steps(optimizer, reference, steps=1)
    shared = torch.rand(50)
    for param, reference_param in zip(params, copies, strict=True):
        optimizer.state[param].update(exp_avg=shared, exp_avg_sq=shared)
        reference.state[reference_param].update(exp_avg=shared.clone(), exp_avg_sq=shared.clone())
    run_steps(optimizer, reference, steps=2)
    params[1].grad = params[0].detach()
    copies[1].grad = copies[0].detach().clone()
    optimizer.step()
    reference.step()
    assert_identical(take_snapshot(optimizer), take_snapshot(reference))


def generate_sparse_gradients():
    rows = torch.tensor([[4, 1, 4]])
    yield torch.sparse_coo_tensor(rows, torch.randn(3, 3), (6, 3), check_invariants=True)
    yield (torch.randn(6, 3) * (torch.rand(6, 3) < 0.3)).to_sparse()
    yield torch.zeros(6, 3).to_sparse(1)


@parametrize_cases(
    [
        *(case for case in STANDARD_CASES if case.name != "SparseAdam"),
        *(
            type(case)(case.name, dict(lr=0.1))
            for case in STANDARD_CASES
            if case.name in ("SGD", "Adagrad")
        ),
    ]
)
def test_a_sparse_gradient_acts_as_its_dense_form(case, backend):
    params = make_weights((6, 3))
    copies = clone_weights(params)
    sparse, dense = (
        case.build(weights, backend=backend, max_grad_norm=2.0) for weights in (params, copies)
    )
    for grad in generate_sparse_gradients():
        params[0].grad = grad
        copies[0].grad = grad.to_dense()
        sparse.step()
        dense.step()
        assert params[0].grad is grad
    assert_all_close(params, copies)


@pytest.mark.parametrize("options", [{}, {"state_dtype": "int8"}], ids=["float32", "int8"])
@pytest.mark.parametrize("cls", [schuss.SGD, schuss.Adagrad, schuss.classic.Adagrad])
def test_plain_sgd_and_adagrad_visit_only_the_rows_present(cls, options, backend, monkeypatch):
    embedding = torch.nn.Embedding(1000, 8, sparse=True)
    element_counts = []
    create_launcher = BackendSelector.create_launcher
    monkeypatch.setattr(
        BackendSelector,
        "create_launcher",
        lambda *args, **kwargs: (
            element_counts.append(args[-1].prod()) or create_launcher(*args, **kwargs)
        ),
    )
    optimizer = cls(embedding.parameters(), lr=0.1, backend=backend, **options)
    before = embedding.weight.clone()
    embedding(torch.tensor([2, 900, 2])).sum().backward()
    optimizer.step()
    assert (embedding.weight != before).any(1).nonzero().flatten().tolist() == [2, 900]
    assert element_counts == [2 * 8]


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "Adagrad", "Adadelta", "Adam", "AdamW", "Lion"])
def test_a_masked_logit_stays_masked(name, backend):
    logits = torch.tensor([0.0, 1.0, -torch.inf], requires_grad=True)
    (-logits.log_softmax(0)[0]).backward()
    schuss.create(name, [logits], lr=0.1, backend=backend).step()
    assert logits[0] > 0
    assert logits[2] == -torch.inf


def test_adagrad_shares_its_state_before_any_step():
    params = make_weights()
    optimizer = schuss.Adagrad(params, initial_accumulator_value=2.0)
    optimizer.share_memory()
    run_steps(optimizer, steps=1)
    assert optimizer.state[params[0]]["sum"].is_shared()
    assert_all_close([optimizer.state[params[0]]["sum"]], [2 + params[0].grad ** 2])


def test_sparse_indices_outside_the_weight_are_an_error():
    (param,) = make_weights((6, 3))
    optimizer = schuss.Lion([param])
    param.grad = torch.sparse_coo_tensor([[600]], torch.ones(1, 3), (6, 3), check_invariants=False)
    assert_refused(optimizer, ValueError, "indices outside")


@parametrize_optimizers
def test_backward_through_a_graph_from_before_the_step_is_an_error(case, backend):
    (param,) = make_weights((4,))
    optimizer = case.build([param], backend=backend)
    for _ in range(2):
        loss = (param * param).sum()
        run_steps(optimizer, steps=1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@parametrize_optimizers
def test_step_does_not_modify_gradients_hyperparameters_or_rng_state(case, backend):
    params = make_weights((5, 7), dtype=torch.bfloat16)
    optimizer = case.build(params, backend=backend, max_grad_norm=0.1, l2=0.1)
    params[0].grad = torch.randn_like(params[0])
    grad = params[0].grad.clone()
    rng = torch.get_rng_state()
    groups = take_snapshot(optimizer)["groups"]
    optimizer.step()
    if "iterations" in groups[0]:
        groups[0]["iterations"] += 1
        assert optimizer.iterations == 1
    assert_identical(
        [params[0].grad, torch.get_rng_state(), take_snapshot(optimizer)["groups"]],
        [grad, rng, groups],
    )


class DispatchSubclass(torch.Tensor):
    """A tensor subclass that intercepts every operation, and has its own storage."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        with torch._C._DisableTorchDispatch():
            return function(*args, **(kwargs or {}))


@pytest.mark.usefixtures("use_each_guard")
def test_subclass_state_is_rebound_when_its_storage_moves():
    params = make_weights((1000,))
    optimizer = schuss.AdamW(params)
    reference = schuss.AdamW(clone_weights(params))
    run_steps(optimizer, reference, steps=1)
    entry = optimizer.state[params[0]]
    entry["exp_avg"] = entry["exp_avg"].as_subclass(DispatchSubclass)
    run_steps(optimizer, reference, steps=1)
    entry["exp_avg"].share_memory_()
    run_steps(optimizer, reference, steps=1)
    assert_identical(entry["exp_avg"].clone(), *(e["exp_avg"] for e in reference.state.values()))


@pytest.mark.usefixtures("use_each_guard")
def test_user_entries_in_state_do_not_cause_rebinding():
    params = make_weights()
    optimizer = schuss.AdamW(params)
    user_entries = dict(
        lazy=torch.nn.UninitializedBuffer(), conj=torch.ones(2).cfloat().conj(), text=""
    )
    run_steps(optimizer, steps=1)
    optimizer.state[params[0]].update(user_entries)
    run_steps(optimizer, steps=1)
    binding = optimizer._executor.plans[None].bindings.by_index[0]
    run_steps(optimizer, steps=1)
    assert optimizer._executor.plans[None].bindings.by_index[0] is binding
    assert all(optimizer.state[params[0]][key] is value for key, value in user_entries.items())


def test_neither_gradients_nor_a_dropped_optimizers_state_are_kept_alive(backend, monkeypatch):
    params = make_weights()
    run_steps(
        schuss.LAMB(params, backend=backend, **ALL_OPTIONS), steps=1
    )  # first imports leave cycles
    monkeypatch.delitem(sys.modules, "torch.distributed.optim", raising=False)
    gc.disable()
    try:
        optimizer = schuss.LAMB(params, backend=backend, **ALL_OPTIONS)
        run_steps(optimizer, steps=2)
        grad = weakref.ref(params[0].grad)
        state = weakref.ref(optimizer.state[params[0]]["exp_avg"])
        optimizer.zero_grad()
        assert grad() is None
        del optimizer
        assert state() is None
    finally:
        gc.enable()


def test_step_count_stays_exact_beyond_float32_precision():
    params = make_weights((3,))
    optimizer = schuss.Adam(params)
    run_steps(optimizer, steps=1)
    optimizer.state[params[0]]["step"].fill_(2**24 - 2)
    run_steps(optimizer, steps=5)
    assert optimizer.state[params[0]]["step"].item() == 2**24 + 3


def test_state_made_in_inference_mode_works_outside_it(backend):
    params = make_weights()
    copies = clone_weights(params)
    optimizer = schuss.Adam(params, backend=backend)
    reference = schuss.Adam(copies, backend=backend)
    with torch.inference_mode():
        run_steps(optimizer, steps=1)
    run_steps(reference, steps=1)
    run_steps(optimizer, reference, steps=1)
    assert_identical(take_snapshot(optimizer), take_snapshot(reference))
