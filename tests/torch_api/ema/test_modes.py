"""`train()` and `eval()`: exact switches, and exact resumes from either mode."""

import copy
import pickle

import pytest
import schedulefree
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.utils._pytree import tree_map_only

import schuss

from support.cases import (
    assert_all_close,
    assert_identical,
    assert_refused,
    clone_weights,
    make_weights,
    run_steps,
    take_snapshot,
)
from support.resuming import save_and_load

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

EMA = dict(ema_decay=0.8)
CONFIGS = {
    "ema": (schuss.AdamW, torch.float32, EMA),
    "ema_buffers": (schuss.AdamW, torch.float32, EMA | dict(ema_buffers=True)),
    "ema_float64": (schuss.SGD, torch.float64, EMA | dict(ema_buffers=True)),
    "ema_bfloat16": (schuss.SGD, torch.bfloat16, EMA | dict(rounding="compensated")),
    "ema_int8": (schuss.SGD, torch.float32, EMA | dict(ema_dtype="int8")),
    "schedule_free": (schuss.ScheduleFreeAdamW, torch.float32, {}),
    "schedule_free_bfloat16": (schuss.ScheduleFreeAdamW, torch.bfloat16, {}),
}
parametrize_configs = pytest.mark.parametrize("config", CONFIGS)
parametrize_averages = pytest.mark.parametrize("config", ["ema_buffers", "schedule_free"])
parametrize_modes = pytest.mark.parametrize("mode", ["train", "eval"])
parametrize_orders = pytest.mark.parametrize(
    "order", [1, -1], ids=["model_first", "optimizer_first"]
)


def build_pair(config, seed=0, **overrides):
    """Layer 0 is a thin matrix, layer 2 holds int8 blocks, and layer 3 is frozen."""
    kind, dtype, options = CONFIGS[config]
    torch.manual_seed(seed)
    layers = [nn.Linear(32, 128), nn.BatchNorm1d(128), nn.Linear(128, 32), nn.Linear(32, 2)]
    model = nn.Sequential(*layers).to(overrides.pop("dtype", dtype))
    model[3].requires_grad_(False)
    return model, kind(model, lr=0.05, **options | overrides)


def train_steps(model, optimizer, seeds=range(3)):
    optimizer.train()
    for seed in seeds:
        inputs = torch.randn(8, 32, generator=torch.Generator().manual_seed(seed))
        model(inputs.to(model[0].weight)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def copy_values(model):
    return copy.deepcopy(model.state_dict())


def save_pair(pair):
    return [save_and_load(part.state_dict()) for part in pair]


def load_pair(pair, saved, order=1):
    for part, state_dict in [*zip(pair, saved, strict=True)][::order]:
        part.load_state_dict(state_dict)
    return pair


def assert_continues_uninterrupted_run(config, pair):
    expected = train_steps(*build_pair(config), range(5))
    train_steps(*pair, range(3, 5))
    assert_identical(copy_values(pair[0]), copy_values(expected[0]))
    assert_identical(take_snapshot(pair[1]), take_snapshot(expected[1]))


def test_without_an_average_both_methods_do_nothing():
    run_steps(optimizer := schuss.AdamW(make_weights()))
    before = take_snapshot(optimizer)
    optimizer.eval()
    assert (optimizer.training, optimizer.has_average) == (True, False)
    optimizer.train()
    assert_identical(take_snapshot(optimizer), before)


def test_eval_gives_the_ema_of_the_formula():
    params = make_weights(dtype=torch.float64)
    optimizer = schuss.SGD(params, lr=0.1, ema_decay=0.8, ema_warmup=False)
    expected = [param.detach().clone() for param in params]
    for seed in range(3):
        run_steps(optimizer, steps=1, seed=seed)
        expected = [0.8 * e + 0.2 * p.detach() for e, p in zip(expected, params, strict=True)]
    optimizer.eval()
    assert_all_close(params, expected)


def test_eval_gives_the_average_of_the_schedulefree_package():
    params = make_weights(dtype=torch.float64)
    expected = clone_weights(params)
    both = schuss.ScheduleFreeAdamW(params, 0.1), schedulefree.AdamWScheduleFree(expected, 0.1)
    for optimizer in both:
        optimizer.train()
        run_steps(optimizer)
        optimizer.eval()
    assert_all_close(params, expected)


@parametrize_configs
def test_evaluation_does_not_change_the_run(config):
    model, optimizer = train_steps(*build_pair(config))
    training_weight = model[2].weight.detach().clone()
    for _ in range(2):
        optimizer.eval()
    assert not optimizer.training
    assert not torch.equal(model[2].weight, training_weight)
    assert_continues_uninterrupted_run(config, (model, optimizer))


@parametrize_averages
def test_step_and_backward_and_step_raise_in_evaluation_mode(config):
    model, optimizer = train_steps(*build_pair(config))
    optimizer.eval()
    loss = model(torch.randn(4, 32)).sum()
    message = r"optimizer.train\(\)"
    assert_refused(
        optimizer, RuntimeError, message, lambda: schuss.backward_and_step(optimizer, loss)
    )
    loss.backward()
    assert_refused(optimizer, RuntimeError, message)


@parametrize_averages
def test_frozen_weights_are_not_copied(config):
    model, optimizer = train_steps(*build_pair(config))
    version = model[3].weight._version
    with optimizer.averaged():
        assert not optimizer.state.get(model[3].weight)
        assert len(optimizer.state_dict()["state"]) == 6
    assert model[3].weight._version == version


@parametrize_averages
def test_train_runs_no_tensor_operation_in_training_mode(config):
    _, optimizer = train_steps(*build_pair(config))
    with torch.autograd.profiler.profile() as profile:
        optimizer.train()
    assert not profile.function_events


@parametrize_configs
@parametrize_modes
@parametrize_orders
def test_a_saved_pair_resumes_exactly(config, mode, order):
    pair = train_steps(*build_pair(config))
    getattr(pair[1], mode)()
    resumed = load_pair(build_pair(config, seed=1), save_pair(pair), order)
    assert resumed[1].training == (mode == "train")
    assert_continues_uninterrupted_run(config, resumed)


@parametrize_averages
@parametrize_modes
@parametrize_orders
@pytest.mark.parametrize("live_mode", ["train", "eval"])
def test_a_saved_pair_rewinds_a_running_optimizer(config, mode, order, live_mode):
    pair = train_steps(*build_pair(config))
    getattr(pair[1], mode)()
    saved = save_pair(pair)
    train_steps(*pair, range(7, 9))
    getattr(pair[1], live_mode)()
    assert_continues_uninterrupted_run(config, load_pair(pair, saved, order))


@parametrize_averages
def test_loading_training_mode_takes_the_old_average_out_of_the_model(config):
    model, optimizer = train_steps(*build_pair(config))
    saved = save_and_load(optimizer.state_dict())
    optimizer.eval()
    optimizer.load_state_dict(saved)
    assert_continues_uninterrupted_run(config, (model, optimizer))


@parametrize_averages
def test_a_pickle_in_evaluation_mode_resumes_exactly(config):
    pair = train_steps(*build_pair(config))
    pair[1].eval()
    assert_continues_uninterrupted_run(config, pickle.loads(pickle.dumps(pair)))


def save_distributed(pair, directory, options=None):
    state = dict(zip("mo", get_state_dict(*pair, options=options), strict=True))
    dcp.save(state, checkpoint_id=directory)


def load_distributed(pair, directory, options=None):
    state = dict(zip("mo", get_state_dict(*pair, options=options), strict=True))
    dcp.load(state, checkpoint_id=directory)
    set_state_dict(*pair, model_state_dict=state["m"], optim_state_dict=state["o"], options=options)
    return pair


@parametrize_configs
@parametrize_modes
@pytest.mark.parametrize("is_flat", [False, True], ids=["nested", "flat"])
def test_a_distributed_checkpoint_resumes_in_a_new_optimizer(config, mode, is_flat, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=is_flat)
    pair = train_steps(*build_pair(config))
    getattr(pair[1], mode)()
    save_distributed(pair, tmp_path, options)
    resumed = load_distributed(build_pair(config, seed=1), tmp_path, options)
    assert_continues_uninterrupted_run(config, resumed)


@parametrize_averages
@parametrize_modes
def test_a_distributed_checkpoint_loads_in_evaluation_mode(config, mode, tmp_path):
    pair = train_steps(*build_pair(config))
    getattr(pair[1], mode)()
    save_distributed(pair, tmp_path)
    train_steps(*pair, range(7, 9))[1].eval()
    assert_continues_uninterrupted_run(config, load_distributed(pair, tmp_path))


@pytest.mark.filterwarnings("ignore:Casting complex values to real")
@parametrize_averages
def test_a_template_without_room_for_training_weights_is_refused(config, tmp_path):
    pair = train_steps(*build_pair(config))
    with pair[1].averaged():
        save_distributed(pair, tmp_path)
    with pytest.raises(ValueError, match=r"optimizer.eval\(\) before get_state_dict"):
        load_distributed(pair, tmp_path)
    pair[1].eval()
    assert_continues_uninterrupted_run(config, load_distributed(pair, tmp_path))


def test_complex_weights_resume_from_evaluation_mode():
    pairs = [
        (p, schuss.Adam(p, 0.1, **EMA))
        for p in map(clone_weights, [make_weights(dtype=torch.cfloat)] * 3)
    ]
    (_, expected), (source_params, source), (params, resumed) = pairs
    run_steps(expected, source)
    source.eval()
    resumed.set_weights(zip(params, source_params, strict=True))
    resumed.load_state_dict(save_and_load(source.state_dict()))
    resumed.train()
    assert_identical(take_snapshot(resumed), take_snapshot(expected))


@pytest.mark.parametrize(
    ("config", "overrides"),
    [
        ("ema", dict(ema_dtype="int8")),
        ("ema", dict(dtype=torch.bfloat16)),
        ("schedule_free", dict(dtype=torch.bfloat16)),
        ("schedule_free_bfloat16", dict(dtype=torch.float32)),
    ],
    ids=str,
)
def test_training_weights_are_restored_after_a_change_of_dtype(config, overrides):
    model, optimizer = train_steps(*build_pair(config))
    expected = [param.detach().clone() for param in model.parameters()]
    optimizer.eval()
    resumed = load_pair(build_pair(config, **overrides), save_pair((model, optimizer)))
    load_pair(resumed, save_pair(resumed))[1].train()  # accelerate's prepare() loads it again.
    params = list(resumed[0].parameters())
    assert_identical(params, [weight.to(params[0].dtype) for weight in expected])


@parametrize_averages
def test_training_weights_are_restored_after_a_change_of_hyperparameters(config):
    model, optimizer = train_steps(*build_pair(config))
    expected = copy_values(model)
    optimizer.eval()
    for group in optimizer.param_groups:
        group.update(betas=(0.5, 0.9), ema_decay=None)
    optimizer.train()
    assert_identical(copy_values(model), expected)


@parametrize_averages
def test_a_model_saved_in_training_mode_resumes_with_an_optimizer_in_evaluation_mode(config):
    model, optimizer = train_steps(*build_pair(config))
    training_values = copy_values(model)
    optimizer.eval()
    resumed = load_pair(build_pair(config, seed=1), [training_values, optimizer.state_dict()])
    assert_continues_uninterrupted_run(config, resumed)


def assert_step_is_refused(model, optimizer):
    optimizer.train()
    model(torch.randn(4, 32).to(model[0].weight)).sum().backward()
    for _ in range(2):
        assert_refused(optimizer, RuntimeError, "holds the average of the loaded checkpoint")


@parametrize_configs
def test_an_averaged_model_with_an_optimizer_in_training_mode_is_refused(config):
    model, optimizer = train_steps(*build_pair(config))
    saved = [optimizer.averaged_state_dict(model), save_and_load(optimizer.state_dict())]
    assert_step_is_refused(*load_pair(build_pair(config, seed=1), saved))


@parametrize_averages
def test_training_weights_that_equal_their_average_resume(config):
    model, optimizer = train_steps(*build_pair(config))
    optimizer.eval()
    model.load_state_dict(build_pair(config, seed=2)[0].state_dict())
    optimizer.train()
    resumed = load_pair(build_pair(config, seed=1), save_pair((model, optimizer)))
    assert_identical(
        take_snapshot(train_steps(*resumed)[1]), take_snapshot(train_steps(model, optimizer)[1])
    )


@parametrize_averages
def test_train_before_the_model_is_loaded_is_refused_at_the_step(config):
    pair = train_steps(*build_pair(config))
    pair[1].eval()
    model, optimizer = build_pair(config, seed=1)
    optimizer.load_state_dict(pair[1].state_dict())
    optimizer.train()
    model.load_state_dict(pair[0].state_dict())
    assert_step_is_refused(model, optimizer)


@parametrize_averages
def test_overwritten_tensors_stay_and_the_others_are_restored(config):
    model, optimizer = train_steps(*build_pair(config))
    expected = copy_values(model)
    optimizer.eval()
    names = ["0.weight", "1.running_var"]
    new_values = {name: torch.rand_like(expected[name]) for name in names}
    model.load_state_dict(new_values, strict=False)
    optimizer.train()
    assert_identical(copy_values(model), expected | new_values)
    optimizer.eval()
    assert_identical({name: model.state_dict()[name] for name in names}, new_values)


@parametrize_averages
def test_averaged_restores_overwritten_weights_and_the_previous_mode(config):
    model, optimizer = train_steps(*build_pair(config))
    with optimizer.averaged():
        assert not optimizer.training
        model[0].weight.detach().zero_()
    assert optimizer.training
    optimizer.eval()
    assert_identical(optimizer.averaged_state_dict(model), copy_values(model))
    assert not optimizer.training
    assert_continues_uninterrupted_run(config, (model, optimizer))


def test_evaluation_mode_has_a_format_that_release_3_refuses():
    """Release 3 reads formats up to 2, in checkpoints and in pickles."""
    _, optimizer = train_steps(*build_pair("ema"))
    for switch_mode, expected in [(optimizer.eval, 3), (optimizer.train, 2)]:
        switch_mode()
        groups = optimizer.state_dict()["param_groups"] + optimizer.param_groups
        assert {group["schuss"]["format"] for group in groups} == {expected}


@pytest.mark.filterwarnings("ignore:Casting complex values", "ignore::FutureWarning")
def test_torch_cannot_train_from_evaluation_mode():
    run_steps(optimizer := schuss.AdamW(params := make_weights(), **EMA))
    optimizer.eval()
    with pytest.raises(RuntimeError, match=r"optimizer.train\(\) first"):
        optimizer.export()
    torch_optimizer = torch.optim.AdamW(params)
    torch_optimizer.load_state_dict(optimizer.state_dict())
    expected = clone_weights(params)
    with pytest.raises(TypeError, match="multiply"):
        torch_optimizer.step()
    assert_identical(params, expected)


def test_a_checkpoint_whose_training_values_cannot_be_restored_is_refused():
    _, optimizer = train_steps(*build_pair("ema_buffers"))
    optimizer.eval()
    saved = optimizer.state_dict()
    _, other = build_pair("ema")
    assert_refused(other, ValueError, "ema_buffers=True", lambda: other.load_state_dict(saved))
    del saved["state"][0]
    assert_refused(other, ValueError, "training weight", lambda: other.load_state_dict(saved))


class Quantized(torch.Tensor):
    """A wrapper subclass that rounds each copy into it stochastically, to multiples of 1/256."""

    def __new__(cls, values):
        self = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype)
        self.inner = values
        return self

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        plain_args = tree_map_only(cls, lambda tensor: tensor.inner, args)
        result = operation(*plain_args, **kwargs or {})
        if operation is torch.ops.aten.copy_.default and isinstance(args[0], cls):
            if not isinstance(args[1], cls):
                result.mul_(256).add_(torch.rand_like(result)).floor_().div_(256)
            return args[0]
        wraps = operation in (torch.ops.aten.detach.default, torch.ops.aten.clone.default)
        return cls(result) if wraps else result


def test_a_quantized_weight_is_restored_although_its_average_was_rounded():
    param = nn.Parameter(Quantized(torch.randn(16, 16)))
    optimizer = schuss.SGD([param], lr=0.1, **EMA)
    for _ in range(3):
        param.grad = torch.randn(16, 16)
        optimizer.step()
    expected = param.inner.clone()
    optimizer.eval()
    assert not torch.equal(param.inner, expected)
    optimizer.train()
    assert torch.equal(param.inner, expected)


def test_train_mode_key_is_ignored_without_an_implicit_average():
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer = schuss.SGD([{"params": [weight], "train_mode": False}], lr=0.5, ema_decay=0.5)
    weight.grad = torch.ones(3)
    optimizer.step()
    optimizer.eval()
    optimizer.train()
    assert optimizer.param_groups[0]["train_mode"] is False
    assert weight.tolist() == [0.5] * 3


@pytest.mark.parametrize("name", ["AdamW", "ScheduleFreeAdamW"])
def test_embedding_renormalization_in_evaluation_keeps_the_training_weights(name):
    embedding = nn.Embedding(6, 5, max_norm=0.5)
    optimizer = schuss.create(name, embedding, lr=0.1, **(EMA if name == "AdamW" else {}))
    optimizer.train()
    run_steps(optimizer, steps=3)
    training_weight = embedding.weight.detach().clone()

    optimizer.eval()
    embedding(torch.tensor([0, 2, 3]))
    optimizer.train()
    assert torch.equal(embedding.weight, training_weight)

    optimizer.eval()
    halved_average = embedding.weight.detach().mul_(0.5).clone()
    optimizer.train()
    assert torch.equal(embedding.weight, halved_average)
