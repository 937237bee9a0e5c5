"""Mode switches, checkpoints, copies, offloading and steps in backward do not change a run."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, note
from hypothesis import strategies as st
from torch import nn

import schuss
from schuss.backends.host_memory import is_host_tensor

from support.backward import step_after_backward
from support.cases import (
    TORCH_CASES,
    assert_identical,
    clone_weights,
    get_params,
    make_weights,
    run_steps,
)
from support.fuzzing import (
    ALL_CASES,
    ROUNDINGS,
    STATE_DTYPES,
    sample_options,
    scale_max_examples,
    seed_rng,
    seeds,
)
from support.offload import simulate_offload_device
from support.resuming import save_and_load

pytestmark = pytest.mark.filterwarnings("ignore:schuss")

WIDTH = 64  # The embedding and the head are just large enough to be quantized.
EVENTS = ["step"] * 3 + [
    "step_during_backward",
    "accumulate_and_step",
    "enter_evaluation",
    "enter_evaluation",
    "enter_training",
    "resume_from_file",
    "resume_from_file",
    "reload_state",
    "load_from_optimizer",
    "copy_run",
    "toggle_state_device",
]


class LanguageModel(nn.Module):
    def __init__(self, is_tied):
        super().__init__()
        self.embedding = nn.Embedding(WIDTH + 1, WIDTH)
        self.blocks = nn.Sequential(nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH))
        self.head = nn.Linear(WIDTH, WIDTH + 1, bias=False)
        if is_tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens):
        logits = self.head(self.blocks(self.embedding(tokens)).tanh())
        return nn.functional.cross_entropy(logits.float(), tokens.flip(0))


class ComparedRuns:
    """A run that undergoes `EVENTS`, and a reference that takes only the same ordinary steps."""

    def __init__(self, rng, case, model, options):
        self.rng = rng
        self.case = case
        self.options = options
        self.reference_model = model
        self.reference = case.build(model, **options)
        self.model = copy.deepcopy(model)
        self.optimizer = self.build_optimizer()

    def build_optimizer(self):
        placements = dict(state_device="cpu")
        if self.options.get("grad_dtype"):
            placements["grad_device"] = "cpu"
        placements = sample_options(placements, self.rng)
        note(f"a new optimizer with {placements}")
        return self.case.build(self.model, **self.options, **placements)

    def step(self, step_function=step_after_backward, micro_batch_count=1):
        self.optimizer.train()
        *micro_batches, last_batch = torch.randint(WIDTH, (micro_batch_count, 12))
        for tokens in micro_batches:
            self.model(tokens).backward()
            self.reference_model(tokens).backward()
        step_function(self.optimizer, self.model(last_batch))
        step_after_backward(self.reference, self.reference_model(last_batch))
        self.assert_placement()

    def step_during_backward(self):
        needs_all_gradients = self.case.name == "Prodigy" or "max_grad_norm" in self.options
        self.step(step_after_backward if needs_all_gradients else schuss.backward_and_step)

    def accumulate_and_step(self):
        self.step(micro_batch_count=2)

    def enter_evaluation(self):
        self.optimizer.eval()

    def enter_training(self):
        self.optimizer.train()

    def resume_from_file(self):
        """Load into a model with other weights and a new optimizer, in either order."""
        states = save_and_load([self.model.state_dict(), self.optimizer.state_dict()])
        dtype = self.model.head.weight.dtype
        self.model = LanguageModel(self.model.head.weight is self.model.embedding.weight).to(dtype)
        self.optimizer = self.build_optimizer()
        loads = list(zip((self.model, self.optimizer), states, strict=True))
        for target, state in self.rng.sample(loads, len(loads)):
            target.load_state_dict(state)

    def reload_state(self):
        self.optimizer.load_state_dict(self.optimizer.state_dict())

    def load_from_optimizer(self):
        source = self.optimizer
        self.optimizer = self.build_optimizer()
        self.optimizer.load_from(source)

    def copy_run(self):
        copy_objects = self.rng.choice([copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
        self.model, self.optimizer = copy_objects((self.model, self.optimizer))

    def toggle_state_device(self):
        self.rng.choice(self.optimizer.param_groups)["state_device"] = self.rng.choice(
            [None, "cpu"]
        )

    def assert_placement(self):
        for group in self.optimizer.param_groups:
            is_offloaded = self.optimizer._group_parser.get_state_device(group) == "cpu"
            for param in group["params"]:
                for key, tensor in self.optimizer.state.get(param, {}).items():
                    if tensor.shape == param.shape:
                        assert is_host_tensor(tensor) == is_offloaded, key

    def assert_same_weights(self):
        expected = self.reference_model.state_dict()
        if not self.optimizer.training:
            expected = self.reference.averaged_state_dict(self.reference_model)
        assert_identical(self.model.state_dict(), expected)


@scale_max_examples(0.4)
@given(seed=seeds, event_count=st.integers(8, 16))
def test_any_series_of_events_gives_the_weights_of_the_uninterrupted_run(seed, event_count):
    rng = seed_rng(seed)
    case = rng.choice(ALL_CASES)
    options = dict(
        backend=rng.choice(["torch", "torch", "llvm"]),
        state_dtype=rng.choice([*STATE_DTYPES, "int4", "int4"]),
        rounding=rng.choice(ROUNDINGS),
        **sample_options(dict(grad_dtype="int8", max_grad_norm=1.0, spike_clip=1.05), rng),
    )
    if case.filter_supported_options({"ema_decay": 0.7}) and rng.random() < 0.8:
        ema_options = dict(ema_dtype=rng.choice(["bfloat16", "int8"]), ema_every=2)
        options |= {"ema_decay": 0.7} | sample_options(ema_options, rng)
    dtype = rng.choice([torch.float32, torch.bfloat16])
    model = LanguageModel(is_tied=rng.random() < 0.3).to(dtype)
    note(f"{case} in {dtype} with {options}")
    with simulate_offload_device():
        runs = ComparedRuns(rng, case, model, options)
        for event in [*rng.choices(EVENTS, k=event_count), "step"]:
            note(event)
            getattr(runs, event)()
            runs.assert_same_weights()
        assert_identical(runs.optimizer.state_dict()["state"], runs.reference.state_dict()["state"])


@scale_max_examples(0.4)
@given(seed=seeds)
def test_torch_continues_from_any_export_and_schuss_continues_from_torch(seed):
    rng = seed_rng(seed)
    case = rng.choice(TORCH_CASES)
    dropped_options = dict(ema_decay=0.7, state_device="cpu")
    options = {"ema_decay": None} | sample_options(dropped_options, rng)
    state_dtype = rng.choice(STATE_DTYPES)
    note(f"{case} with state_dtype={state_dtype} and {options}")
    params = make_weights((WIDTH, WIDTH), (5,))
    with simulate_offload_device():
        source = case.build(params, state_dtype=state_dtype, backend="torch", **options)
        run_steps(source, steps=rng.randrange(4))
        exported = save_and_load(source.export())
        expected = case.build(clone_weights(params), state_dtype="float32", backend="torch")
        expected.load_state_dict(source.state_dict())
        actual = getattr(torch.optim, case.name)(clone_weights(params))
        actual.load_state_dict(exported)
        run_steps(actual, expected, steps=2, seed=5)
        returned = case.build(get_params(actual), lr=0.77, backend="torch")
        returned.load_from(actual)
        run_steps(returned, expected, steps=2, seed=7)
    torch.testing.assert_close(get_params(returned), get_params(expected), rtol=1e-4, atol=1e-4)
