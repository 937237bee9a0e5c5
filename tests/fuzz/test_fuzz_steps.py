"""After any change between steps, an optimizer with a cached plan matches one without.

Before each step the optimizer is copied, including aliased and invalid tensors. The copy has no
plan, so it validates everything. Both must give identical bits, or raise the same error without
side effects.
"""

import copy
import math
from collections import defaultdict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from schuss.backends.transfer import is_host_readable

from conftest import USES_INTERPRETER
from support.cases import ALL_OPTIONS, get_case, get_params
from support.fuzzing import (
    ALL_CASES,
    FLOATS,
    PER_TENSOR_OPTIONS,
    ROUNDINGS,
    STATE_DTYPES,
    GuardedAllocator,
    capture_error_message,
    compute_fingerprint,
    rejects_option,
    sample_options,
    scale_max_examples,
    seed_rng,
    seeds,
)

pytestmark = pytest.mark.filterwarnings("ignore:schuss")

# Equal shapes allow swapping tensors, and a square shape is unchanged by a transpose.
SHAPES = [(6, 6), (6, 6), (2, 3, 4, 2)]
INT8_SHAPES = [(64, 64), (64, 64), (2, 3, 4, 2)]
OPTIONS = {key: [value, None] for key, value in (ALL_OPTIONS | PER_TENSOR_OPTIONS).items()} | {
    "cautious_decay": [True, None],
    "state_dtype": STATE_DTYPES,
    "rounding": ROUNDINGS,
    "skip_nonfinite": [True, False, None],
    "maximize": [True, False],
}


def copy_with_aliasing(optimizer):
    """Deep-copy `optimizer`, preserving aliases, freed storages and mismatched gradients."""
    storages = {}
    memo = {}

    def copy_tensor(tensor):
        if tensor.layout != torch.strided:
            return tensor.clone()
        old = tensor.untyped_storage()
        new = storages.setdefault(old, old.clone())
        duplicate = tensor.new_empty(0).set_(
            new, tensor.storage_offset(), tensor.shape, tensor.stride()
        )
        if new.nbytes() != old.nbytes():
            new.resize_(old.nbytes())
        duplicate = torch._neg_view(duplicate) if tensor.is_neg() else duplicate
        return duplicate.conj() if tensor.is_conj() else duplicate

    for param in get_params(optimizer):
        like = param if param.grad is None else param.grad
        duplicate = memo[id(param)] = torch.empty(like.shape, dtype=like.dtype)
        duplicate.requires_grad_(param.requires_grad)
        duplicate.grad = None if param.grad is None else copy_tensor(param.grad)
        duplicate.data = copy_tensor(param)
    for entry in optimizer.state.values():
        for value in filter(torch.is_tensor, entry.values()):
            memo.setdefault(id(value), copy_tensor(value))
    return copy.deepcopy(optimizer, memo)


class TrainingRun:
    """An optimizer that has taken two steps, with methods that choose random parts of it."""

    def __init__(self, case, dtype, seed, **options):
        self.rng = seed_rng(seed)
        self.dtype = dtype
        self.old_tensors = []
        self.allocator = GuardedAllocator(self.rng)
        self.choose = self.rng.choice
        shapes = INT8_SHAPES if options.get("state_dtype") in ("int8", "int4") else SHAPES
        named = [(f"w{i}", self.create_weight(shape)) for i, shape in enumerate(shapes)]
        self.optimizer = case.build([{"params": named[:2]}, {"params": named[2:]}], **options)
        self.initial_groups = [dict(group) for group in self.optimizer.param_groups]
        self.set_gradients()
        self.optimizer.step()
        self.allocator.reallocate_state(self.optimizer)
        self.saved = copy.deepcopy(self.optimizer.state_dict())
        self.optimizer.step()

    def allocate_copy(self, values):
        return self.allocator.allocate_copy(values, scramble=False)

    def create_weight(self, shape):
        weight = self.allocate_copy(torch.randn(shape, dtype=self.dtype)).requires_grad_()
        weight.grad_dtype = None
        return weight

    def choose_group(self):
        return self.choose(self.optimizer.param_groups)

    def choose_param(self):
        return self.choose(get_params(self.optimizer))

    def choose_param_state(self):
        return self.optimizer.state.get(self.choose_param(), {})

    def get_state_tensors(self, param):
        """Return the state tensors of `param`, except the step count."""
        entry = self.optimizer.state.get(param, {})
        return {k: v for k, v in entry.items() if torch.is_tensor(v) and k != "step"}

    def choose_compatible_tensor(self, tensor):
        """Return another tensor of the run with the same shape and dtype, or else a clone."""
        candidates = [
            candidate.detach()
            for param in get_params(self.optimizer)
            for candidate in (param, param.grad, *self.get_state_tensors(param).values())
            if candidate is not None
            and candidate is not tensor
            and candidate.layout == torch.strided
        ]
        compatible = [
            other
            for other in candidates
            if (other.shape, other.dtype) == (tensor.shape, tensor.dtype)
        ]
        return self.choose(compatible or [tensor.detach().clone()])

    def set_gradients(self):
        """Assign random gradients with autograd's layout, in the previous buffers or new ones."""
        in_place = self.choose([True, False])
        for param in get_params(self.optimizer):
            grad = torch.randn_like(param)
            old = getattr(param, "gradient_buffer", None)
            layouts = [
                tensor is not None and (tensor.shape, tensor.stride(), tensor.dtype)
                for tensor in (grad, old)
            ]
            param.gradient_buffer = (
                old.copy_(grad)
                if in_place and layouts[0] == layouts[1]
                else self.allocate_copy(grad)
            )
            param.grad = param.gradient_buffer.detach()

    def step(self):
        """Step the optimizer and its copy, compare them, and return whether the step ran."""
        optimizer = self.optimizer
        fresh = copy_with_aliasing(self.optimizer)
        before = compute_fingerprint(optimizer)
        error_message = capture_error_message(fresh.step)
        assert capture_error_message(optimizer.step) == error_message
        assert compute_fingerprint(optimizer) == compute_fingerprint(fresh)
        assert error_message is None or compute_fingerprint(optimizer) == before
        return error_message is None

    def apply_change(self, change):
        """Apply `change` to an optimizer with a cached plan, and step until it has one again."""
        self.set_gradients()
        with torch.no_grad():
            change(self)
        self.step()
        self.set_gradients()
        if not self.step():
            self.reset_optimizer()
            assert self.step()

    def reset_optimizer(self):
        self.optimizer.state = defaultdict(dict)
        for group in self.optimizer.param_groups:
            first = self.initial_groups[0]
            for key in OPTIONS.keys() - first.keys():
                group.pop(key, None)
            group.update({k: first[k] for k in first.keys() - {"params", "param_names"}})
            group["params"] = [self.create_weight(self.choose(SHAPES)) for _ in group["params"]]
        self.set_gradients()


# Edits of a tensor's data or metadata that keep the Python object.


def move_storage(run, tensor):
    """Copy the data to a new storage, so that only the address changes."""
    memory = tensor.untyped_storage().clone()
    offset = tensor.storage_offset()
    duplicate = tensor.new_empty(0).set_(memory, offset, tensor.shape, tensor.stride())
    run.old_tensors.append(
        tensor.data
    )  # so that a stale address gives a wrong result, and no crash
    tensor.data = duplicate


def randomize_strides(run, tensor):
    tensor.data = run.allocator.allocate_copy(tensor)


def transpose_data(run, tensor):
    tensor.data = tensor.data.transpose(0, -1)


def reshape_data(run, tensor):
    tensor.data = run.choose([tensor.data[None], tensor.data.flatten(), tensor.data[..., None]])


def truncate_data(run, tensor):
    tensor.data = torch.atleast_1d(tensor.data)[:-1]


def expand_data(run, tensor):
    tensor.data = torch.atleast_1d(tensor.data)[:1].expand_as(torch.atleast_1d(tensor))


def convert_dtype(run, tensor):
    tensor.data = tensor.data.to(run.choose([d for d in FLOATS if d != tensor.dtype]))


def reinterpret_dtype(run, tensor):
    """Change only the dtype, keeping the address, the shape and the strides."""
    halves = {torch.bfloat16: torch.float16, torch.float16: torch.bfloat16}
    tensor.data = tensor.data.view(halves.get(tensor.dtype, tensor.dtype))


def conjugate_data(run, tensor):
    tensor.data = tensor.data.conj()


def alias_other_tensor(run, tensor):
    tensor.data = run.choose_compatible_tensor(tensor)


def offload_storage(run, tensor):
    """Free the storage and restore it, as FSDP does, with or without a step in between."""
    storage = tensor.untyped_storage()
    content = storage.clone()
    storage.resize_(0)
    if run.choose([True, True, False]):
        run.step()
    storage.resize_(content.nbytes()).copy_(content)


def edit_weight(edit):
    def apply_edit(run):
        edit(run, run.choose_param())

    return apply_edit


def edit_gradient(edit):
    def apply_edit(run):
        edit(run, run.choose_param().grad)

    return apply_edit


def edit_state_tensor(edit):
    def apply_edit(run):
        if state_tensors := run.get_state_tensors(run.choose_param()):
            edit(run, run.choose(list(state_tensors.values())))

    return apply_edit


def edit_all_tensors(edit):
    def apply_edit(run):
        param = run.choose_param()
        seed = run.rng.random()
        for tensor in (param, param.grad, *run.get_state_tensors(param).values()):
            run.rng.seed(seed)
            edit(run, tensor)

    return apply_edit


EDITS = [
    move_storage,
    randomize_strides,
    transpose_data,
    reshape_data,
    truncate_data,
    expand_data,
    convert_dtype,
    reinterpret_dtype,
    conjugate_data,
]
EDITS += [alias_other_tensor, offload_storage]
CHANGES = {
    f"{edit.__name__}-{target.__name__.removeprefix('edit_')}": target(edit)
    for edit in EDITS
    for target in (edit_weight, edit_gradient, edit_state_tensor, edit_all_tensors)
}


def register_change(function):
    CHANGES[function.__name__] = function
    return function


@register_change
def drop_gradients(run):
    for _ in range(run.choose([1, 2, 9])):
        run.choose_param().grad = None


@register_change
def drop_each_gradient_in_turn(run):
    for idle in get_params(run.optimizer)[:3]:
        run.set_gradients()
        idle.grad = None
        run.step()


@register_change
def make_a_gradient_sparse(run):
    param = run.choose_param()
    param.grad[1:] = 0
    param.grad = param.grad.to_sparse(run.choose([1, param.ndim]))


@register_change
def negate_a_gradient_lazily(run):
    param = run.choose_param()
    param.grad = torch._neg_view(param.grad)


@register_change
def set_an_extreme_gradient(run):
    run.choose_param().grad[:1] = run.choose([math.nan, math.inf, 0, 6e4])


@register_change
def replace_a_state_tensor(run):
    param = run.choose_param()
    for key, old in list(run.get_state_tensors(param).items())[run.choose([0, -1]) :][:1]:
        shorter = torch.atleast_1d(old)[1:]
        choices = [
            run.allocate_copy(old),
            run.allocator.allocate_copy(old),
            run.choose_compatible_tensor(old),
            shorter,
            old.to_sparse(),
            None,
        ]
        run.optimizer.state[param][key] = run.choose(choices)


@register_change
def drop_a_state_tensor(run):
    if entry := run.choose_param_state():
        del entry[run.choose(list(entry))]


@register_change
def reorder_an_entry(run):
    if entry := run.choose_param_state():
        key = next(iter(entry))
        entry[key] = entry.pop(key)


@register_change
def swap_state_tensors(run):
    entry = run.choose_param_state()
    keys = list(entry)[-2:]
    entry.update(zip(keys, [entry[key] for key in reversed(keys)], strict=True))


@register_change
def rename_state_tensors(run):
    """Swap the last two keys, keeping the tensors and their order."""
    entry = run.choose_param_state()
    keys = list(entry)
    values = list(entry.values())
    entry.clear()
    entry.update(zip(keys[:-2] + keys[-2:][::-1], values, strict=True))


@register_change
def add_to_an_entry(run):
    run.optimizer.state[run.choose_param()]["note"] = run.choose([1, "x", torch.ones(3)])


@register_change
def reset_an_entry(run):
    state = run.optimizer.state
    param = run.choose_param()
    run.choose([state[param].clear, lambda: state.pop(param), lambda: state.update({param: {}})])()


@register_change
def copy_an_entry(run):
    state = run.optimizer.state
    (first, second, *_) = get_params(run.optimizer)
    state[first] = run.choose([dict, copy.deepcopy])(state[run.choose([first, second])])


@register_change
def share_an_entry(run):
    state = run.optimizer.state
    (first, second, *_) = get_params(run.optimizer)
    state[first] = state[second]


@register_change
def swap_entries(run):
    state = run.optimizer.state
    (first, second, *_) = get_params(run.optimizer)
    state[first], state[second] = state[second], state[first]


@register_change
def replace_the_state(run):
    old = run.optimizer.state
    copied = {param: copy.deepcopy(entry) for param, entry in old.items()}
    run.optimizer.state = defaultdict(dict, run.choose([{}, old, copied, reversed(old.items())]))


def register_step_count_change(edit):
    """Register a change that applies only if the chosen state has a step count."""

    def apply_edit(run):
        if "step" in (entry := run.choose_param_state()):
            edit(run, entry)

    CHANGES[edit.__name__] = apply_edit


@register_step_count_change
def set_a_count_in_place(run, entry):
    entry["step"].fill_(run.choose([1, 1000]))


@register_step_count_change
def set_the_count_to_the_float32_limit(run, entry):
    entry["step"] = 2**24 - 1


@register_step_count_change
def restart_a_count_in_place(run, entry):
    if is_host_readable(entry["step"]):  # A cached plan does not read an accelerator's count.
        entry["step"].zero_()


@register_step_count_change
def corrupt_a_count_in_place(run, entry):
    if is_host_readable(entry["step"]):
        entry["step"].fill_(run.choose([-1, 0.5, math.nan, 2**24, 2**25]))


@register_step_count_change
def replace_a_count(run, entry):
    entry["step"] = run.choose(
        [0, 7, -1, torch.tensor(3), torch.ones(1), run.choose_param_state().get("step")]
    )


@register_step_count_change
def move_a_count(run, entry):
    entry["step"].data = torch.tensor(5.0, dtype=run.choose(FLOATS), device="cpu")


@register_change
def scale_a_hyperparameter(run):
    group = run.choose_group()
    key = run.choose([key for key, value in group.items() if type(value) is float])
    group[key] *= run.choose([0, 0.5, 0.9, -1, math.nan])


@register_change
def flip_a_flag(run):
    group = run.choose_group()
    if flags := [key for key, value in group.items() if type(value) is bool]:
        group[run.choose(flags)] ^= True


@register_change
def edit_a_hyperparameter_in_place(run):
    group = run.choose_group()
    group["lr"], group["betas"] = torch.tensor(0.02), list(group.get("betas", [0.5]))
    run.step()
    group["lr"].mul_(2)
    group["betas"][0] /= 2


@register_change
def switch_an_option(run):
    key = run.choose(list(OPTIONS))
    value = run.choose([choice for choice in OPTIONS[key] if choice != run.choose_group().get(key)])
    for group in run.choose([run.optimizer.param_groups, [run.choose_group()]]):
        group[key] = value


@register_change
def add_a_group(run):
    name = f"added{run.rng.random()}"
    capture_error_message(
        lambda: run.optimizer.add_param_group({"params": [(name, run.create_weight((3, 5)))]})
    )
    run.set_gradients()


@register_change
def reorder_groups(run):
    run.optimizer.param_groups.reverse()


@register_change
def replace_the_groups(run):
    run.optimizer.param_groups = [group | {"lr": 0.03} for group in run.optimizer.param_groups]


@register_change
def reorder_parameters(run):
    run.choose_group()["params"].reverse()


@register_change
def move_a_parameter_to_the_next_group(run):
    first, second, *_ = run.optimizer.param_groups
    second["lr"] = 0.07
    if first["params"]:
        second["params"].insert(0, first["params"].pop())


@register_change
def replace_a_parameter(run):
    if params := run.choose_group()["params"]:
        old = params[0]
        params[0] = run.create_weight(params[0].shape)
        entry = run.optimizer.state.pop(old, {})
        run.optimizer.state[params[0]] = run.choose([entry, {}])
    run.set_gradients()


@register_change
def list_a_parameter_twice(run):
    run.choose_group()["params"].append(run.choose_param())


@register_change
def save_state(run):
    capture_error_message(lambda: setattr(run, "saved", copy.deepcopy(run.optimizer.state_dict())))


@register_change
def load_state(run):
    capture_error_message(
        lambda: run.optimizer.load_state_dict(run.choose([run.saved, run.optimizer.state_dict()]))
    )


@register_change
def replace_with_a_deepcopy(run):
    run.optimizer = copy.deepcopy(run.optimizer)
    for param in get_params(run.optimizer):
        param.grad_dtype = None


@register_change
def step_in_eval_mode(run):
    def enter_averaged():
        with run.optimizer.averaged():
            pass

    capture_error_message(getattr(run.optimizer, "eval", enter_averaged))
    run.step()
    capture_error_message(getattr(run.optimizer, "train", enter_averaged))


@register_change
def step_in_inference_mode(run):
    run.optimizer.state.pop(run.choose_param(), None)
    with torch.inference_mode():
        capture_error_message(run.optimizer.step)


# Few, to limit compilation. Each setup exercises a different guard of the plan.
SETUPS = {
    "rounded": (get_case("AdamW"), torch.bfloat16, dict(ema_decay=0.7, max_grad_norm=3.0)),
    "complex": (get_case("LAMB"), torch.complex64, {}),
    "int8": (get_case("Lion"), torch.float16, dict(state_dtype="int8", rounding="compensated")),
    "side state": (get_case("Adafactor"), torch.float32, {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CHANGES)
@scale_max_examples(0.04)
@given(seed=seeds)
def test_each_change_is_detected(name, seed):
    for n, (case, dtype, options) in enumerate(SETUPS.values()):
        training = TrainingRun(case, dtype, seed + n, **options)
        training.apply_change(CHANGES[name])
        training.allocator.check_guard_zones()


@scale_max_examples(0.2)
@given(seed=seeds, names=st.lists(st.sampled_from(list(CHANGES)), min_size=3, max_size=12))
def test_any_series_of_changes_is_detected(backend, seed, names):
    rng = seed_rng(seed)
    case = rng.choice(ALL_CASES)
    keys = [
        key for key in rng.sample(list(OPTIONS), 3) if key not in ("maximize", "cautious_decay")
    ]
    options = {key: rng.choice(OPTIONS[key]) for key in keys if not rejects_option(case, key)}
    options |= sample_options(
        dict(track_stats=True, ema_dtype=rng.choice(["bfloat16", "int8"])), rng
    )
    training = TrainingRun(
        case, rng.choice(FLOATS), seed, backend=backend, **{"ema_decay": None} | options
    )
    for name in names[: 1 if backend == "triton" and USES_INTERPRETER else None]:
        training.apply_change(CHANGES[name])
    training.allocator.check_guard_zones()
