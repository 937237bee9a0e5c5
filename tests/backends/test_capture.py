"""Compares replays of a captured step with eager steps, in CUDA graphs or recorded launches."""

import gc
import weakref

import pytest
import torch

import schuss
from schuss.backends import transfer

from support.accelerator import simulate_accelerator
from support.cases import (
    ALL_OPTIONS,
    CLASSES_BY_ALGORITHM,
    assert_identical,
    assert_refused,
    clone_weights,
    get_case,
    get_params,
    make_weights,
    parametrize_cases,
    take_snapshot,
)
from support.graphs import DEVICE, capture_graph

pytestmark = pytest.mark.filterwarnings("ignore:schuss. skipped", "ignore:Detected call of")


@pytest.fixture(autouse=True)
def use_device():
    with DEVICE, simulate_accelerator():
        yield


class OptimizerPair:
    """Two equal optimizers: `captured` replays a graph, and `reference` steps eagerly."""

    def __init__(self, build, shapes=((6, 9), (8, 5)), dtype=torch.float32):
        params = make_weights(*shapes, dtype=dtype)
        self.optimizers = [build(weights) for weights in (params, clone_weights(params))]
        self.captured, self.reference = self.optimizers
        self.graph = None
        self.grads = None
        self.step()

    def set_grads(self, grads):
        for optimizer in self.optimizers:
            for param, grad in zip(get_params(optimizer), grads, strict=True):
                param.grad = grad

    def step(self, without_grad=()):
        params = get_params(self.captured)
        self.set_grads(
            [None if i in without_grad else torch.randn_like(p) for i, p in enumerate(params)]
        )
        for optimizer in self.optimizers:
            optimizer.step()

    def capture(self, without_grad=()):
        params = get_params(self.captured)
        self.grads = [
            None if i in without_grad else torch.zeros_like(p) for i, p in enumerate(params)
        ]
        self.set_grads(self.grads)
        self.graph = capture_graph(self.captured.step)

    def replay(self, scale=1.0):
        for grad in (candidate for candidate in self.grads if candidate is not None):
            grad.normal_().mul_(scale)
        self.set_grads(self.grads)
        self.graph.replay()
        self.reference.step()

    def assert_equal(self):
        assert self.captured.skipped_steps == self.reference.skipped_steps
        assert_identical(take_snapshot(self.captured), take_snapshot(self.reference))


def make_builder(name, **options):
    return lambda params: get_case(name).build(params, backend="triton", capturable=True, **options)


@parametrize_cases(
    [get_case(name) for name in CLASSES_BY_ALGORITHM if name not in ("SOAP", "Shampoo")]
)
def test_replays_match_eager_steps_with_clipping_and_a_skipped_step(case):
    pair = OptimizerPair(make_builder(case.name, max_grad_norm=1.0))
    before = take_snapshot(pair.captured)
    pair.capture()
    assert_identical(take_snapshot(pair.captured), before)
    for scale in (1.0, torch.nan, 1.0):
        pair.replay(scale)
    pair.assert_equal()
    assert pair.captured.skipped_steps == 1
    assert_identical(pair.captured.grad_norm, pair.reference.grad_norm)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["AdamW", "Muon"])
@pytest.mark.parametrize("state_dtype", ["int8", "int4"])
def test_counts_and_noise_advance_with_every_option(name, state_dtype):
    options = ALL_OPTIONS | dict(state_dtype=state_dtype, spike_clip=1.05, adaptive_clip=0.5)
    pair = OptimizerPair(make_builder(name, **options), [(32, 128), (4, 5)], torch.bfloat16)
    pair.capture()
    for _ in range(3):
        pair.replay()
    pair.assert_equal()
    assert [entry["step"].item() for entry in pair.captured.state.values()] == [4, 4]


def test_replays_update_the_ema_of_a_weight_without_a_gradient():
    pair = OptimizerPair(make_builder("Lion", ema_decay=0.5, max_grad_norm=1.0))
    pair.step(without_grad=[1])
    pair.capture(without_grad=[1])
    for scale in (1.0, torch.inf, 1.0):
        pair.replay(scale)
    pair.assert_equal()


@pytest.mark.parametrize(
    ("name", "key"),
    [("AdamW", "lr"), ("AdamW", "betas[0]"), ("SGD", "momentum"), ("ScheduleFreeAdamW", "lr")],
)
def test_replays_use_scheduled_tensor_hyperparameters(name, key):
    """The second group has another scale, which the start of the warm-up hides."""
    schedulers = []

    def build(params):
        options = {key: torch.tensor(0.5, dtype=torch.float64)}
        options = {"betas": (options[key], 0.9)} if key == "betas[0]" else options
        groups = [{"params": params[:1]}, {"params": params[1:], "lr_scale": 0.5}]
        optimizer = make_builder(name, **options)(groups)
        schedulers.append(schuss.Scheduler(optimizer, lambda step: (key != "lr") + step / 8, key))
        return optimizer

    pair = OptimizerPair(build)
    pair.capture()
    for _ in range(3):
        for scheduler in schedulers:
            scheduler.step()
        pair.replay()
    pair.assert_equal()


def test_tensor_hyperparameters_match_float_hyperparameters():
    def build(params):
        values = dict(lr=0.25, weight_decay=0.5, max_grad_norm=0.75, ema_decay=0.5)
        tensor_values = {key: torch.tensor(value) for key, value in values.items()}
        return make_builder("LAMB", ema_warmup=True, **next(overrides, tensor_values) or values)(
            params
        )

    overrides = iter([None])
    pair = OptimizerPair(build)
    pair.step(without_grad=[0])
    actual, expected = map(take_snapshot, pair.optimizers)
    assert isinstance(expected["groups"][0]["lr"], torch.Tensor)
    assert_identical([actual["weights"], actual["state"]], [expected["weights"], expected["state"]])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["LAMB", "Prodigy"])
def test_eager_steps_between_replays_do_not_affect_the_graph(name):
    pair = OptimizerPair(make_builder(name, max_grad_norm=1.0), [(6, 9), (8, 5), (3, 3)])
    pair.capture(without_grad=[2])
    for without_grad in ([0], []):
        pair.replay()
        pair.step(without_grad)
        gc.collect()
    pair.replay()
    pair.assert_equal()


def test_two_graphs_of_one_optimizer_can_alternate():
    pair, graphs = OptimizerPair(make_builder("AdamW")), []
    for without_grad in ([0], [1]):
        pair.capture(without_grad)
        graphs.append((pair.graph, pair.grads))
    for pair.graph, pair.grads in graphs[::-1] * 2:
        pair.replay()
    pair.assert_equal()


def test_load_state_dict_after_capture_raises():
    pair = OptimizerPair(make_builder("AdamW", lr=torch.tensor(0.1)))
    saved = pair.reference.state_dict()
    saved["param_groups"][0]["lr"] = 0.5
    pair.captured.load_state_dict(saved)
    assert_identical(pair.captured.param_groups[0]["lr"], torch.tensor(0.5))
    pair.captured.step()
    pair.capture()
    with pytest.raises(RuntimeError, match="Load into a new optimizer"):
        pair.captured.load_state_dict(saved)


def test_changed_groups_warn_and_keep_the_captured_state_alive():
    pair = OptimizerPair(make_builder("AdamW", lr=torch.tensor(0.1)))
    pair.capture()
    moment = weakref.ref(next(iter(pair.captured.state.values()))["exp_avg"])
    pair.captured.param_groups[0]["state_dtype"] = "bfloat16"
    with pytest.warns(UserWarning, match="capture the graph again"):
        pair.captured.step()
    gc.collect()
    assert moment() is not None


def test_capture_with_a_scheduled_float_lr_raises():
    pair = OptimizerPair(make_builder("AdamW"))
    schuss.Scheduler(pair.captured, schuss.schedules.cosine(10))
    with pytest.raises(RuntimeError, match="Give lr as a tensor"):
        pair.capture()


@pytest.mark.parametrize(("name", "key"), [("AdamW", r"betas\[0\]"), ("SGD", "momentum")])
def test_capture_with_float_momentum_under_one_cycle_raises(name, key):
    pair = OptimizerPair(make_builder(name, lr=torch.tensor(0.1)))
    torch.optim.lr_scheduler.OneCycleLR(pair.captured, 0.1, 10)
    with pytest.raises(RuntimeError, match=f"Give {key} as a tensor"):
        pair.capture()


def test_replays_use_grad_scale_and_found_inf():
    pair = OptimizerPair(make_builder("AdamW", ema_decay=0.5))
    pair.captured.found_inf, pair.captured.grad_scale = torch.zeros(()), torch.ones(())
    pair.captured.step(), pair.reference.step()
    pair.capture()
    pair.replay()
    pair.captured.found_inf.fill_(1)
    pair.graph.replay()
    pair.assert_equal()


def test_the_first_step_of_a_distributed_checkpoint_is_undone():
    """torchtitan makes state in this way, and resets the count only for torch's classes."""
    optimizer = make_builder("AdamW", lr=torch.tensor(0.0), ema_decay=0.5)(params := make_weights())
    for param in params:
        param.grad = torch.zeros_like(param)
    optimizer.step()
    assert [entry["step"].item() for entry in optimizer.state.values()] == [0] * len(params)


def _set_sparse_grads(pair):
    pair.set_grads([torch.ones_like(param).to_sparse() for param in get_params(pair.captured)])


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(
    ("name", "options", "change", "match"),
    [
        ("AdamW", dict(capturable=False), None, "not built with capturable=True"),
        ("AdamW", dict(backend="torch"), None, "only the triton backend"),
        ("AdamW", {}, lambda pair: pair.captured.state.clear(), "First take a step"),
        ("AdamW", {}, _set_sparse_grads, "sparse gradient"),
        ("SOAP", {}, None, "a number from the device"),
        ("Shampoo", {}, None, "a number from the device"),
        ("Prodigy", {}, lambda pair: pair.captured.param_groups[0].update(d=1.0), "were edited"),
    ],
)
def test_unsupported_capture_raises_with_the_reason(name, options, change, match):
    options = dict(backend="triton", capturable=True) | options
    pair = OptimizerPair(lambda params: get_case(name).build(params, **options))
    if change:
        change(pair)
    match = f"cannot be captured in a CUDA graph: .*{match}"
    assert_refused(pair.captured, RuntimeError, match, lambda: capture_graph(pair.captured.step))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capture_without_reserved_memory_raises(monkeypatch):
    pair = OptimizerPair(make_builder("Lion"))
    monkeypatch.setattr(transfer, "_reserved_blocks", [])
    with pytest.raises(RuntimeError, match="Take a step outside a graph"):
        pair.capture()
    pair.step()
    pair.capture()
    pair.replay()
    pair.assert_equal()
