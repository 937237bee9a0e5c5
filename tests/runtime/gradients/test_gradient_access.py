"""Quantized gradients under raw memory access, non-finite values, hooks and foreach operations."""

import io
import math
import warnings
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.dlpack import ReadOnlyTensorWrapper, to_dlpack

import schuss
from schuss.runtime import parameters
from schuss.runtime.gradients.codec import GradientCodec
from schuss.runtime.gradients.quantized_gradient import get_quantized_values

from support.world import run_on_ranks

SHAPE = (32, 128)


def make_weight_with_gradient(grad, **options):
    weight = nn.Parameter(torch.zeros(SHAPE))
    optimizer = schuss.SGD([weight], 1.0, grad_dtype="int8", **options)
    weight.backward(grad)
    assert get_quantized_values(weight.grad) is not None
    return weight, optimizer


def assign_as_data(source):
    buffer = torch.zeros(SHAPE)
    buffer.data = source
    return buffer


def save_and_load(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()))


def assign_as_data_in_inference_mode(grad):
    buffer = torch.zeros(SHAPE)
    with torch.inference_mode():
        buffer.data = grad.detach()
    return buffer


def view_storage(storage):
    return torch.empty(0).set_(storage, 0, SHAPE).clone()


MEMORY_ACCESSES = {
    "to_dlpack": to_dlpack,
    "unbound apply_": lambda grad: torch.Tensor.apply_(grad, abs),
    "unbound data_ptr": torch.Tensor.data_ptr,
    "unbound numpy": torch.Tensor.numpy,
    "unbound tolist": torch.Tensor.tolist,
    "read-only DLPack": ReadOnlyTensorWrapper,
    "map_": lambda grad: torch.zeros(SHAPE).map_(grad, max),
}

# These raise outside a process group, and return the values within one.
READ_ONLY_ACCESSES = {
    "unbound untyped_storage": lambda grad: view_storage(torch.Tensor.untyped_storage(grad)),
    "unbound __dlpack__": lambda grad: torch.from_dlpack(
        torch.Tensor.__dlpack__(grad, max_version=(1, 0), read_only=True)
    ),
}

VALUE_ACCESSES = {
    "apply_": lambda grad: grad.apply_(float),
    "from_dlpack": torch.from_dlpack,
    "to_dlpack of a view": lambda grad: torch.from_dlpack(to_dlpack(grad.view_as(grad))),
    "data": assign_as_data,
    "data of .data": lambda grad: assign_as_data(grad.data),
    "data of a view": lambda grad: assign_as_data(grad.view_as(grad)),
    "data in inference mode": assign_as_data_in_inference_mode,
    "data, then tolist": lambda grad: torch.tensor(assign_as_data(grad).tolist()),
    "set_": lambda grad: torch.empty(0).set_(grad),
    "numpy": lambda grad: torch.from_numpy(grad.numpy()),
    "untyped_storage": lambda grad: view_storage(grad.untyped_storage()),
    "torch.save": save_and_load,
    "asarray": torch.asarray,
    "as_subclass": lambda grad: grad.as_subclass(torch.Tensor),
    "share_memory_": lambda grad: grad.share_memory_(),
    "Parameter": lambda grad: nn.Parameter(grad).detach(),
}


@pytest.mark.parametrize("in_process_group", [False, True])
@run_on_ranks(1)
def test_each_memory_access_returns_the_values_or_raises(in_process_group):
    """This runs in a subprocess, since a null pointer would end the process."""
    failing_accesses = MEMORY_ACCESSES | ({} if in_process_group else READ_ONLY_ACCESSES)
    value_accesses = VALUE_ACCESSES | (READ_ONLY_ACCESSES if in_process_group else {})
    with mock.patch.object(torch.distributed, "is_initialized", return_value=in_process_group):
        for name, access in failing_accesses.items():
            weight, optimizer = make_weight_with_gradient(torch.ones(SHAPE))
            with pytest.raises(RuntimeError, match=r"quantized|data pointer|subclass"):
                access(weight.grad)
            optimizer.step()
            assert weight.eq(-1).all(), name
        for name, access in value_accesses.items():
            weight, _ = make_weight_with_gradient(torch.randn(SHAPE))
            expected = weight.grad.clone()
            assert access(weight.grad).clone().equal(expected), name


def test_cuda_array_interface_has_the_address_of_the_values(monkeypatch):
    weight, _ = make_weight_with_gradient(torch.ones(SHAPE))
    monkeypatch.setattr(type(weight.grad), "is_cuda", True)
    address, _ = weight.grad.__cuda_array_interface__["data"]
    assert address == weight.grad[0].data_ptr() != 0


@pytest.mark.parametrize("access", ["set_", "data", "data of .data", "data in inference mode"])
def test_alias_shares_the_memory_of_a_gradient(access):
    weight, optimizer = make_weight_with_gradient(torch.ones(SHAPE))
    alias = VALUE_ACCESSES[access](weight.grad)
    weight.backward(torch.ones(SHAPE))
    assert alias.eq(2).all()
    alias.mul_(3)
    optimizer.step()
    assert weight.eq(-6).all()


@pytest.mark.parametrize(("target", "expected"), [("weight", 4), ("grad", -8)])
def test_step_accepts_a_tensor_whose_data_is_a_quantized_gradient(target, expected):
    source, _ = make_weight_with_gradient(torch.full(SHAPE, 5.0))
    weight = nn.Parameter(torch.zeros(SHAPE))
    weight.grad = torch.ones(SHAPE)
    optimizer = schuss.SGD([weight], 1.0)
    for _ in range(3):
        optimizer.step()
    (weight if target == "weight" else weight.grad).data = source.grad.data
    optimizer.step()
    assert weight.eq(expected).all()


NONFINITE_EDITS = {
    "clip_grad_value_": lambda weight: clip_grad_value_(weight, 2.0),
    "foreach": lambda weight: clip_grad_value_(weight, 2.0, foreach=True),
    "nan_to_num_": lambda weight: weight.grad.div_(-2).nan_to_num_(0.5, 1.0, -1.0),
    "mask": lambda weight: weight.grad.masked_fill_(~weight.grad.isfinite(), 0),
    "assignment": lambda weight: setattr(weight, "grad", weight.grad.nan_to_num(0, 0, 0)),
    "none": lambda weight: None,
}


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_nonfinite_element_behaves_as_in_an_unquantized_gradient(backend, value):
    terms = torch.randn(2, *SHAPE, generator=torch.Generator().manual_seed(0))
    terms[0, 3, 7] = value
    for edit in NONFINITE_EDITS.values():
        weight, optimizer = make_weight_with_gradient(terms[0], backend=backend)
        weight.backward(terms[1])
        reference = nn.Parameter(torch.zeros(SHAPE))
        reference.grad = terms.sum(0)
        edit(weight)
        edit(reference)
        optimizer.step()
        torch.testing.assert_close(
            weight.detach(), -reference.grad, rtol=0.15, atol=0.15, equal_nan=True
        )


def test_huge_elements_stay_finite_beside_a_block_without_finite_elements(backend):
    grad = torch.full(SHAPE, math.inf)
    grad[0] = torch.linspace(-1, 1, 128) * torch.finfo().max
    grad[1] = -math.nan
    weight, _ = make_weight_with_gradient(grad, backend=backend)
    expected = torch.where(grad.isfinite(), grad.clamp(-(2.0**126), 2.0**126), grad)
    torch.testing.assert_close(weight.grad.clone(), expected, rtol=0.07, atol=0, equal_nan=True)


def test_tiny_and_negative_zero_elements_stay_finite(backend):
    grad = torch.logspace(0, -40, 128, base=2).repeat(32, 1)
    grad[::2] *= -1
    grad[:, -1] = -0.0
    weight, _ = make_weight_with_gradient(grad, backend=backend)
    torch.testing.assert_close(weight.grad.clone(), grad, rtol=0.5, atol=2.0**-26)


@pytest.mark.parametrize("get_alias", [lambda grad: grad, lambda grad: grad.view(-1)])
def test_step_sees_an_edit_through_a_gradient_that_an_earlier_hook_kept(get_alias):
    weight = nn.Parameter(torch.zeros(SHAPE))
    kept = []
    weight.register_post_accumulate_grad_hook(lambda p: kept.append(get_alias(p.grad)))
    weight.register_post_accumulate_grad_hook(lambda p: kept.append(None))
    optimizer = schuss.SGD([weight], 1.0, grad_dtype="int8")
    weight.sum().backward()
    kept[0].mul_(0.25)
    optimizer.step()
    assert weight.eq(-0.25).all()


def test_fused_and_foreach_match_the_default_without_dequantizing(monkeypatch):
    monkeypatch.setattr(GradientCodec, "decode", None)
    grads = torch.randn(3, 2, *SHAPE)
    final_weights = []
    for options in ({}, {"fused": True}, {"foreach": True}):
        weight = nn.Parameter(torch.zeros(SHAPE))
        optimizer = schuss.AdamW([weight], grad_dtype="int8", **options)
        for micro_batches in grads:
            for grad in micro_batches:
                weight.backward(grad)
            clip_grad_norm_(weight, 1.0, foreach=bool(options))
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        final_weights.append(weight)
    assert all(weight.equal(final_weights[0]) for weight in final_weights[1:])


def test_add_param_group_visits_only_new_parameters_and_matches_the_constructor(monkeypatch):
    group_count = 20
    grad = torch.randn(SHAPE)
    added, constructed = (
        [nn.Parameter(torch.zeros(SHAPE)) for _ in range(group_count)] for _ in range(2)
    )
    optimizers = [schuss.SGD(params, grad_dtype="int8") for params in (added[:1], constructed)]
    visits = []
    info_class = parameters.ParameterInfo
    monkeypatch.setattr(
        parameters, "ParameterInfo", lambda *fields: visits.append(1) or info_class(*fields)
    )
    for weight in added[1:]:
        optimizers[0].add_param_group({"params": [weight]})
    assert 0 < len(visits) < 3 * group_count
    for weight, expected in zip(added, constructed, strict=True):
        weight.backward(grad)
        expected.backward(grad)
        assert weight.grad.equal(expected.grad)


@pytest.mark.parametrize(
    ("micro_batch_count", "documented_error"), [(1, 0.018), (16, 0.05), (256, 0.2)]
)
def test_accumulation_error_on_noise_matches_the_manual(micro_batch_count, documented_error):
    terms = torch.randn(micro_batch_count, *SHAPE, generator=torch.Generator().manual_seed(0))
    weight, _optimizer = make_weight_with_gradient(terms[0])
    for term in terms[1:]:
        weight.backward(term)
    error = (weight.grad - terms.sum(0)).norm() / terms.sum(0).norm()
    assert error.item() == pytest.approx(documented_error, rel=0.15)


class TwoBranches(nn.Module):
    """Returns the sum of the selected weights' inner products with `x`."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(SHAPE) for _ in range(2))

    def forward(self, x, branch_count):
        return sum((self.weights[index] * x).sum() for index in range(branch_count))


@pytest.mark.parametrize(
    ("ddp_options", "uses_no_sync"),
    [
        (None, False),
        ({}, False),
        ({}, True),
        ({"gradient_as_bucket_view": True}, True),
        ({"find_unused_parameters": True}, True),
        ({"static_graph": True}, False),
    ],
)
@run_on_ranks(1)
def test_gradients_are_quantized_in_a_process_group_of_one_rank(ddp_options, uses_no_sync):
    options = ddp_options or {}
    last_branch_count = 1 if "find_unused_parameters" in options else 2
    for set_to_none in (True, False):
        model = TwoBranches()
        wrapped = model if ddp_options is None else DistributedDataParallel(model, **options)
        optimizer = schuss.SGD(list(model.weights), 1.0, grad_dtype="int8")
        for step in range(3):
            x = torch.randn(SHAPE)
            expected = [
                weight.detach() - use_count * x
                for weight, use_count in zip(model.weights, (2, last_branch_count), strict=True)
            ]
            # After a reduction, the gradient is DDP's own bucket until it is set to None.
            is_bucket_view = "gradient_as_bucket_view" in options
            with warnings.catch_warnings(action="error"):
                with wrapped.no_sync() if uses_no_sync else nullcontext():
                    wrapped(x, 2).backward()
                is_dense = is_bucket_view and step > 0 and not set_to_none
                assert (get_quantized_values(model.weights[0].grad) is None) == is_dense
                wrapped(x, last_branch_count).backward()
            optimizer.step()
            for weight, expected_weight in zip(model.weights, expected, strict=True):
                assert (get_quantized_values(weight.grad) is None) == is_bucket_view
                assert (weight - expected_weight).norm() < 0.04 * (2 * x).norm()
            optimizer.zero_grad(set_to_none)


@run_on_ranks(1)
def test_gradient_in_a_process_group_does_not_hide_the_read_of_an_updated_weight():
    updated, other = (nn.Parameter(torch.zeros(SHAPE)) for _ in range(2))
    optimizer = schuss.SGD([updated, other], grad_dtype="int8")
    other.sum().backward()
    hidden = other * 2
    hidden.register_hook(lambda _: other.grad * updated)
    with pytest.raises(RuntimeError, match="already updated"), pytest.warns(match="1 of 2"):
        schuss.backward_and_step(optimizer, (hidden + updated).sum())
