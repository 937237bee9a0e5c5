"""With grad_dtype="int8", an unchanged program gives the ordinary results, up to rounding."""

import copy
import gc
import io
import math
import pickle
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, parameters_to_vector
from torch.utils.checkpoint import checkpoint

import schuss
from schuss.runtime.gradients.codec import GradientCodec
from schuss.runtime.gradients.quantized_gradient import QuantizedGradient, get_quantized_values

from support.cases import CLASSES_BY_ALGORITHM, assert_identical, get_case, parametrize_cases
from support.thin_matrices import quantize_thin_matrices
from support.world import run_on_ranks

INT8_GRADIENTS = dict(grad_dtype="int8")


@pytest.fixture(autouse=True)
def enable_thin_matrix_quantization():
    """Quantize thin matrices too, because the tied weight of `TiedModel` is one."""
    with quantize_thin_matrices():
        yield


class TiedModel(nn.Module):
    """Uses its first weight twice. A row of 136 elements has one full and one partial block."""

    def __init__(self, run_block=lambda block, x: block(x)):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(32, 136)
        self.block = nn.Sequential(nn.Linear(136, 136), nn.Tanh())
        self.run_block = run_block

    def forward(self, x):
        return self.run_block(self.block, self.first(x)) @ self.first.weight


def compute_loss(model, seed):
    x = torch.randn(16, 32, generator=torch.Generator().manual_seed(seed))
    return (model(x.to(next(model.parameters()))) - x).float().square().mean()


def train(model, optimizer, steps=range(3), edit=lambda model: None, set_to_none=True):
    for step in steps:
        for micro_batch in range(3):
            compute_loss(model, 3 * step + micro_batch).backward()
        edit(model)
        optimizer.step()
        optimizer.zero_grad(set_to_none)


def assert_close_to_unquantized(
    loop, build=lambda p, **o: schuss.SGD(p, 0.1, **o), model=TiedModel, tolerance=0.04
):
    """Compare the total updates. Three roundings of 1.3% each cause an error of about 2%."""
    start = parameters_to_vector(model().parameters()).detach().float()
    final_weights = []
    for options in ({}, INT8_GRADIENTS):
        trained_model = model()
        loop(trained_model, build(trained_model.parameters(), **options))
        final_weights.append(parameters_to_vector(trained_model.parameters()).detach().float())
    assert (
        0
        < (final_weights[1] - final_weights[0]).norm()
        < tolerance * (final_weights[0] - start).norm()
    )


def make_weight_with_gradient(grad, dtype=torch.float32, **options):
    weight = nn.Parameter(torch.zeros(grad.shape, dtype=dtype))
    optimizer = schuss.SGD([weight], 1.0, **INT8_GRADIENTS, **options)
    weight.backward(grad.to(dtype))
    return weight, optimizer


@parametrize_cases([get_case(name) for name in CLASSES_BY_ALGORITHM])
def test_step_on_quantized_gradients_matches_dequantized(case):
    def build(**options):
        torch.manual_seed(0)
        params = [nn.Parameter(torch.randn(shape)) for shape in [(32, 136), (136, 32), (4, 4)]]
        return params, case.build(params, **options)

    actual_params, optimizer = build(**INT8_GRADIENTS)
    expected_params, reference = build()
    for _ in range(3):
        for param, expected_param in zip(actual_params, expected_params, strict=True):
            param.backward(torch.randn_like(param))
            expected_param.grad = param.grad.clone()
        assert [get_quantized_values(param.grad) is not None for param in actual_params] == [
            True,
            True,
            False,
        ]
        optimizer.step()
        reference.step()
        optimizer.zero_grad()
    torch.testing.assert_close(actual_params, expected_params, rtol=1e-4, atol=1e-4)
    assert "grad_int8" in optimizer.explain()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_accumulation_norm_and_step_match_dense_on_each_backend(backend, dtype):
    terms = torch.randn(2, 32, 130).to(dtype)
    weight, optimizer = make_weight_with_gradient(
        terms[0], dtype, backend=backend, max_grad_norm=1e9
    )
    weight.backward(terms[1])
    dequantized = weight.grad.float()
    exact = terms.float().sum(0)
    assert (dequantized - exact).norm() < 0.03 * exact.norm()
    optimizer.step()
    assert weight.grad.norm().item() == pytest.approx(dequantized.norm().item(), rel=0.01)
    assert optimizer.grad_norm.item() == pytest.approx(dequantized.norm().item(), rel=0.001)
    torch.testing.assert_close(weight.detach().float(), -dequantized, rtol=0.01, atol=1e-6)


def test_standard_loop_never_dequantizes_and_stores_one_byte_per_element(monkeypatch):
    model = TiedModel().bfloat16()
    optimizer = schuss.AdamW(model, **INT8_GRADIENTS)
    stored_bytes = []

    def clip(model):
        clip_grad_norm_(model.parameters(), 0.01)
        quantized = get_quantized_values(model.block[0].weight.grad)
        stored_bytes.append(quantized.nbytes + quantized.scales.nbytes)

    monkeypatch.setattr(GradientCodec, "decode", None)
    train(model, optimizer, edit=clip)
    train(model, optimizer, edit=clip, set_to_none=False)
    assert set(stored_bytes) == {136 * 136 + 136 * 2 * 4}
    assert {row.reason for row in optimizer.report().rows} == {""}


def test_rounding_has_no_bias_over_steps_or_micro_batches():
    grad = torch.randn(32, 128)
    weight, optimizer = make_weight_with_gradient(grad)
    for _ in range(400):
        optimizer.step()
        optimizer.zero_grad()
        weight.backward(grad)
    assert (weight / 400 + grad).norm() < 0.002 * grad.norm()
    for _ in range(100):  # Each term is far smaller than one quantization step.
        weight.backward(grad / 200)
    assert (weight.grad * grad).sum() / grad.square().sum() == pytest.approx(1.5, abs=0.01)


def make_gradient_edit(edit):
    return lambda model: [edit(p.grad) for p in model.parameters()]


def assign_masked_gradients(model):
    for p in model.parameters():
        p.grad = p.grad * (p > 0)


def assign_masked_data(model):
    for p in model.parameters():
        p.grad.data = p.grad.data * (p > 0)


EDITS = {
    "clip_grad_norm_": lambda model: clip_grad_norm_(model.parameters(), 0.05),
    "infinity norm": lambda model: clip_grad_norm_(model.parameters(), 0.01, math.inf),
    "foreach": lambda model: clip_grad_norm_(model.parameters(), 0.05, foreach=True),
    "clip_grad_value_": lambda model: clip_grad_value_(model.parameters(), 0.003),
    "a mask": lambda model: [p.grad.mul_(p > 0) for p in model.parameters()],
    "a negative factor": make_gradient_edit(lambda g: g.data.div_(-2)),
    "a slice": make_gradient_edit(lambda g: g[::2].zero_()),
    "an index": make_gradient_edit(lambda g: g.__setitem__(torch.arange(20), 0)),
    "out": make_gradient_edit(lambda g: torch.mul(g, 3, out=g)),
    "self-addition": make_gradient_edit(lambda g: g.add_(g, alpha=2)),
    "numpy": make_gradient_edit(lambda g: g.numpy().__imul__(3)),
    "assigned": assign_masked_gradients,
    "assigned to data": assign_masked_data,
}


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("edit", EDITS)
def test_edited_gradients_match_unquantized(edit, set_to_none):
    assert_close_to_unquantized(
        lambda *both: train(*both, edit=EDITS[edit], set_to_none=set_to_none)
    )


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_matches_unquantized(reentrant):
    assert_close_to_unquantized(
        train, model=lambda: TiedModel(lambda *a: checkpoint(*a, use_reentrant=reentrant))
    )


@pytest.mark.slow
def test_compiled_model_matches_unquantized():
    assert_close_to_unquantized(
        lambda model, o: train(torch.compile(model, backend="aot_eager"), o)
    )


def test_torch_optimizer_accepts_quantized_gradients():
    assert_close_to_unquantized(
        lambda model, _: train(model, torch.optim.SGD(model.parameters(), 0.1, 0.9))
    )


def test_scaler_overflow_and_discarded_gradient_match_unquantized():
    def loop(model, optimizer):
        scaler = torch.amp.GradScaler("cpu")
        for step in range(4):
            (100 * compute_loss(model, 99)).backward()
            model.zero_grad()  # A GAN discards gradients in this way.
            for micro_batch in range(3):
                if (step, micro_batch) == (1, 1):
                    overflowed_grad = torch.zeros(136, 136)
                    overflowed_grad[5, 130] = math.inf
                    model.block[0].weight.backward(overflowed_grad)
                scaler.scale(compute_loss(model, 3 * step + micro_batch)).backward()
            scaler.unscale_(optimizer)
            clip_grad_norm_(model.parameters(), 0.05)
            scaler.step(optimizer)
            scaler.update()
            model.zero_grad()
        assert scaler.get_scale() == 2**15

    assert_close_to_unquantized(loop)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_survives_accumulation_and_skips_the_step(bad):
    grad = torch.randn(32, 128)
    grad[3, 7] = bad
    weight, optimizer = make_weight_with_gradient(grad, max_grad_norm=1.0)
    weight.backward(torch.randn(32, 128))
    assert weight.grad.isfinite().all(1).logical_not().nonzero().tolist() == [[3]]
    with pytest.warns(UserWarning, match="skipped a step"):
        optimizer.step()
    assert not weight.any()


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("name", ["sgd", "adamw", "prodigy"])
def test_a_run_resumes_exactly(name, set_to_none):
    models = [TiedModel() for _ in range(3)]
    uninterrupted, first, second = (
        schuss.create(name, model, **INT8_GRADIENTS) for model in models
    )
    train(models[0], uninterrupted, range(4), set_to_none=set_to_none)
    train(models[1], first, range(2), set_to_none=set_to_none)
    models[2].load_state_dict(models[1].state_dict())
    second.load_state_dict(first.state_dict())
    train(models[2], second, range(2, 4), set_to_none=set_to_none)
    assert_identical([*models[2].parameters()], [*models[0].parameters()])


def test_new_optimizer_resumes_exactly_while_the_old_one_is_alive():
    models = TiedModel(), TiedModel()
    uninterrupted, old = (schuss.AdamW(model, **INT8_GRADIENTS) for model in models)
    train(models[0], uninterrupted, range(4))
    train(models[1], old, range(2))
    new = schuss.AdamW(models[1], **INT8_GRADIENTS)
    new.load_from(old)
    train(models[1], new, range(2, 4))
    assert_identical([*models[1].parameters()], [*models[0].parameters()])


def test_copying_saving_and_converting_return_dense_values():
    model = nn.Linear(128, 32)
    optimizer = schuss.SGD(model, **INT8_GRADIENTS)
    model(torch.randn(3, 128)).square().sum().backward()
    grad = model.weight.grad
    file = io.BytesIO()
    values = grad.clone()
    torch.save(grad, file)
    copies = [copy.deepcopy(grad), torch.load(io.BytesIO(file.getvalue())), grad.cpu() + 0]
    assert all(type(tensor) is torch.Tensor and tensor.equal(values) for tensor in copies)
    assert (repr(grad), grad.tolist()) == (repr(values), values.tolist())
    with pytest.raises(RuntimeError, match="Assign a new tensor"):
        grad.t_()
    assert get_quantized_values(grad) is not None
    before = model.double().weight.detach().clone()
    optimizer.step()
    torch.testing.assert_close(model.weight, before - 1e-3 * values.double())


def test_user_assigned_gradient_buffer_is_not_replaced():
    weight = nn.Parameter(torch.zeros(32, 128))
    flat = torch.zeros(32 * 128)
    optimizer = schuss.SGD([weight], 1.0, **INT8_GRADIENTS)
    weight.grad = flat.view(32, 128)
    for _ in range(2):
        weight.sum().backward()
    flat.mul_(0.25)
    optimizer.step()
    assert weight.eq(-0.5).all()
    assert "unquantized gradients, because other code" in str(optimizer.report())


def test_create_graph_keeps_the_gradient_differentiable():
    weight = nn.Parameter(torch.ones(32, 128))
    optimizer = schuss.SGD([weight], **INT8_GRADIENTS)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        (weight**3).sum().backward(create_graph=True)
    assert torch.autograd.grad(weight.grad.sum(), weight)[0].eq(6).all()
    optimizer.zero_grad()


def test_grad_dtype_applies_per_group_and_can_be_changed():
    params = [nn.Parameter(torch.zeros(32, 128)) for _ in range(3)]

    def step_and_get_quantized_flags(optimizer):
        optimizer.zero_grad()
        group_params = [p for group in optimizer.param_groups for p in group["params"]]
        sum(p.sum() for p in group_params).backward()
        optimizer.step()
        return [isinstance(p.grad, QuantizedGradient) for p in group_params]

    optimizer = schuss.SGD([{"params": params[:1], **INT8_GRADIENTS}, {"params": params[1:2]}])
    optimizer.add_param_group({"params": params[2:], "grad_dtype": torch.int8})
    assert step_and_get_quantized_flags(optimizer) == [True, False, True]
    optimizer.param_groups[0]["grad_dtype"] = None
    step_and_get_quantized_flags(optimizer)
    assert (
        step_and_get_quantized_flags(pickle.loads(pickle.dumps(optimizer)))
        == step_and_get_quantized_flags(optimizer)
        == [False, False, True]
    )
    with pytest.raises(ValueError, match="grad_dtype must be one of 'int8'"):
        schuss.SGD(params, grad_dtype="int4")


def test_no_hook_outlives_the_optimizer():
    weight, optimizer = make_weight_with_gradient(torch.ones(32, 128))
    optimizer.step()
    weak_reference = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    weight.sum().backward()
    assert weak_reference() is None
    assert weight.grad.eq(2).all()
    weight.grad = None
    weight.sum().backward()
    assert type(weight.grad) is torch.Tensor
    weak_reference = weakref.ref(weight)
    del weight
    assert weak_reference() is None


def test_noncontiguous_weight_keeps_a_dense_gradient_and_warns():
    weight = nn.Parameter(torch.zeros(128, 32).T)
    optimizer = schuss.SGD([weight], **INT8_GRADIENTS)
    with pytest.warns(UserWarning, match="unquantized, because their weights are not contiguous"):
        weight.sum().backward()
    optimizer.step()
    assert "not contiguous" in str(optimizer.report())


@pytest.mark.parametrize("sharded", [False, True])
@run_on_ranks(2)
def test_distributed_gradients_stay_dense_and_are_reported(sharded):
    from torch.distributed.fsdp import fully_shard

    final_weights = []
    for options in ({}, INT8_GRADIENTS):
        model = fully_shard(TiedModel()) if sharded else DistributedDataParallel(TiedModel())
        optimizer = schuss.AdamW(model, **options)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for step in range(2):
                x = torch.full((2, 32), step + torch.distributed.get_rank() + 1.0)
                model(x).square().mean().backward()
                optimizer.step()
        final_weights.append([p.full_tensor() if sharded else p for p in model.parameters()])
    assert_identical(*final_weights)
    assert "unquantized gradients, because the process group has several" in str(optimizer.report())


def test_backward_and_step_applies_accumulated_quantized_gradients():
    ordinary = TiedModel()
    model = TiedModel()
    train(ordinary, schuss.AdamW(ordinary, **INT8_GRADIENTS))
    optimizer = schuss.AdamW(model, **INT8_GRADIENTS)
    for step in range(3):
        for micro_batch in range(2):
            compute_loss(model, 3 * step + micro_batch).backward()
        assert get_quantized_values(model.first.weight.grad) is not None
        schuss.backward_and_step(optimizer, compute_loss(model, 3 * step + 2))
    assert_identical([*model.parameters()], [*ordinary.parameters()])


def test_trainer_accumulation_and_clipping_match_unquantized(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    def build_llama():
        torch.manual_seed(0)
        sizes = dict(vocab_size=64, hidden_size=64, intermediate_size=128, num_hidden_layers=1)
        return LlamaForCausalLM(
            LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)
        )

    def loop(model, optimizer):
        ids = torch.randint(64, (64, 16), generator=torch.Generator().manual_seed(0))
        arguments = TrainingArguments(
            tmp_path,
            max_steps=3,
            gradient_accumulation_steps=4,
            per_device_train_batch_size=4,
            max_grad_norm=0.1,
            gradient_checkpointing=True,
            save_strategy="no",
            use_cpu=True,
            report_to=[],
        )
        data = [{"input_ids": token_ids, "labels": token_ids} for token_ids in ids]
        Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None)).train()

    assert_close_to_unquantized(loop, model=build_llama)
