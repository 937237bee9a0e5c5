"""The torch backend: launch counts and memory use on the meta device, and its exactness."""

import math
import random
import weakref
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import schuss
from benchmarks import shapes as models
from benchmarks import traffic
from schuss.backends import launcher as base_launcher
from schuss.backends.eager import launcher as eager
from schuss.backends.eager import slabs
from schuss.backends.eager.rewrites import EXACT_REWRITES, FUSED_REWRITES
from schuss.compiler.program import ELEMENT, Buffer, KernelSpec, Node, Program

from support.cases import (
    ALL_OPTIONS,
    assert_all_close,
    assert_identical,
    clone_weights,
    get_case,
    get_params,
    make_optimizer_class,
    make_weights,
    parametrize_optimizers,
    run_steps,
    take_snapshot,
)
from support.thin_matrices import quantize_thin_matrices

CPU, META = torch.device("cpu"), torch.device("meta")
CONFIGS = {
    "Lion": ("Lion", torch.float32, {}),
    "LAMB": ("LAMB", torch.float32, dict(max_grad_norm=1.0)),
    "everything": ("AdamW", torch.bfloat16, dict(state_dtype="int8", **ALL_OPTIONS)),
}


@pytest.fixture(params=CONFIGS)
def program(request):
    name, dtype, options = CONFIGS[request.param]
    optimizer = get_case(name).build(
        make_weights((64, 64), dtype=dtype), backend="torch", **options
    )
    run_steps(optimizer, steps=1)
    (info,) = optimizer._executor.get_execution_info().values()
    return info.program


@pytest.fixture
def set_tuning(monkeypatch):
    """Return a function that overrides `DeviceTuning` fields for launchers created later."""
    get_default_tuning = eager.get_device_tuning
    return lambda **changes: monkeypatch.setattr(
        eager, "get_device_tuning", lambda device: replace(get_default_tuning(device), **changes)
    )


class LaunchRecorder(TorchDispatchMode):
    """Records each non-view operation on the meta device, with its operands and results."""

    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        tensors = [t for t in tree_leaves((args, kwargs, result)) if isinstance(t, torch.Tensor)]
        if not operation.is_view and any(tensor.is_meta for tensor in tensors):
            self.launches.append((operation.overloadpacket.__name__, tensors))
        return result


def record_launches(program, shapes):
    """Return the launches of one step. On the meta device, a synchronizing read would raise."""
    has_row_axis = any(kernel.axis_groups[1] for kernel in program.kernels)
    sizes = np.array([(1, *shape) if has_row_axis else (1, 1, np.prod(shape)) for shape in shapes])
    launcher = eager.TorchLauncher(program, META, sizes)
    for name in program.buffers.keys() - launcher.scratch.keys():
        buffer = program.buffers[name]
        for row, shape in enumerate(base_launcher.compute_extents(sizes, buffer.axes).tolist()):
            launcher.bind_tensor(name, row, torch.empty(shape, dtype=buffer.dtype, device=META))
    with LaunchRecorder() as recorder:
        launcher.run_kernels(range(len(program.kernels)))
    return recorder.launches


SMALL_SHAPES = [(3, 150), (4, 147), (7, 9), (6, 10)]


def test_launches_do_not_grow_with_the_number_of_small_tensors(program):
    few, many = (record_launches(program, SMALL_SHAPES * count) for count in (2, 25))
    assert [name for name, _ in few] == [name for name, _ in many]
    # Any other layout makes a foreach operation fall back to a launch for each tensor.
    copied = [t for name, tensors in many if name == "_foreach_copy_" for t in tensors]
    assert copied
    assert all(tensor.stride() == (1,) for tensor in copied)


def test_host_values_reach_the_device_only_as_uploads(program, monkeypatch):
    uploads = []
    upload = base_launcher.upload_to_device
    for module in (eager, slabs):
        monkeypatch.setattr(
            module, "upload_to_device", lambda *args: uploads.append(1) or upload(*args)
        )
    mixed = [
        name
        for name, tensors in record_launches(program, SMALL_SHAPES)
        if any(t.is_cpu for t in tensors)
    ]
    assert uploads
    assert mixed == ["_to_copy"] * len(uploads)


def test_no_float64_reaches_a_device_that_lacks_it(program, monkeypatch):
    monkeypatch.setattr(base_launcher, "get_widest_float", lambda device: torch.float32)
    dtypes = {
        tensor.dtype for _, tensors in record_launches(program, SMALL_SHAPES) for tensor in tensors
    }
    assert torch.float32 in dtypes
    assert torch.float64 not in dtypes


@pytest.mark.parametrize("shape", [(1, 20_000), (2_200, 9), (150, 129)], ids=str)
def test_scratch_does_not_grow_with_a_tensor_of_any_shape(program, shape, set_tuning):
    limit = 1 << 13
    set_tuning(max_slab_elements=limit)
    largest = max(t.numel() for _, tensors in record_launches(program, [shape]) for t in tensors)
    assert limit // 2 < largest <= 2 * limit


@pytest.mark.parametrize("state_dtype", ["float32", "int8"])
@quantize_thin_matrices()
def test_small_slabs_match_llvm(state_dtype, set_tuning):
    params = make_weights((3, 1500), (30, 147), (33, 130), (460, 9), (420, 10), (0, 3), (5,))
    options = ALL_OPTIONS | dict(state_dtype=state_dtype)
    reference = get_case("LAMB").build(expected := clone_weights(params), backend="llvm", **options)
    set_tuning(max_slab_elements=1024)
    run_steps(get_case("LAMB").build(params, backend="torch", **options), reference, steps=1)
    assert_all_close(params, expected)


RAGGED_SHAPES = [
    (3, 1500),
    (30, 147),
    (33, 130),
    (46, 9),
    (42, 10),
    (0, 3),
    (5,),
    (7,),
    (),
    (2, 128),
]


@pytest.mark.usefixtures("exact_arithmetic")
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.bfloat16, {}),
        (torch.bfloat16, dict(state_dtype="int8", ema_decay=0.7)),
    ],
    ids=["float32", "bfloat16", "int8"],
)
@quantize_thin_matrices()
def test_results_are_bitwise_independent_of_slab_and_batch_sizes(dtype, options, set_tuning):
    """Lion only adds and multiplies, so llvm is an exact reference, noise included."""
    start = make_weights(*RAGGED_SHAPES, dtype=dtype)
    run_steps(reference := get_case("Lion").build(clone_weights(start), backend="llvm", **options))
    for max_slab, max_gathered, scratch in [(512, 0, 0), (512, 0, 1 << 30), (2048, 500, 1 << 15)]:
        set_tuning(
            max_slab_elements=max_slab, max_gathered_elements=max_gathered, scratch_bytes=scratch
        )
        run_steps(
            actual := get_case("Lion").build(clone_weights(start), backend="torch", **options)
        )
        for part in ("weights", "state"):
            assert_identical(take_snapshot(actual)[part], take_snapshot(reference)[part])


@parametrize_optimizers
def test_the_fused_operations_of_accelerators_stay_close_to_the_exact_ones(case, set_tuning):
    params = make_weights(*RAGGED_SHAPES)
    run_steps(exact := case.build(clone_weights(params), backend="torch"))
    set_tuning(rewrites=FUSED_REWRITES, max_gathered_elements=500)
    run_steps(case.build(params, backend="torch"))
    assert_all_close(params, get_params(exact))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_promoted_16_bit_operands_are_computed_in_float32(dtype, set_tuning):
    """A one-ulp float32 error rarely changes a 16-bit result; 16-bit arithmetic often would."""
    params = make_weights(*RAGGED_SHAPES, dtype=dtype)
    run_steps(exact := get_case("AdamW").build(clone_weights(params), backend="torch"))
    set_tuning(rewrites=FUSED_REWRITES, max_gathered_elements=500)
    run_steps(get_case("AdamW").build(params, backend="torch"))
    actual, expected = (
        torch.cat([p.flatten() for p in weights]) for weights in (params, get_params(exact))
    )
    assert (actual != expected).float().mean() < 0.01
    assert_all_close([actual], [expected], 2**-6)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_cpu_and_cuda_use_only_exact_rewrites(device):
    assert eager.get_device_tuning(torch.device(device)).rewrites == EXACT_REWRITES


def test_state_and_weights_are_updated_in_place():
    def rule(w, g, m, *, lr):
        m = 0.9 * m + g
        return schuss.Update(lr * m, m=m)

    build = partial(make_optimizer_class(rule, {"m": schuss.State()}), backend="torch")
    measured = traffic.count_traffic(build, torch.float32, [(1 << 20,)] * 3)
    assert measured.moved / (3 << 20) == pytest.approx(24, rel=1e-3)  # twice two reads and a write
    assert measured.scratch < 1 << 12


@pytest.mark.parametrize("model", ["resnet50", "gpt2"])
def test_adamw_stays_within_traffic_launch_and_scratch_limits(model):
    shapes = models.SHAPE_LISTS[model]()
    float32, bfloat16 = (
        traffic.count_traffic(*traffic.STEPS[n], shapes) for n in ("AdamW", "AdamW, bfloat16")
    )
    elements = sum(map(math.prod, shapes))
    assert float32.moved <= 105 * elements
    assert float32.operations <= 108
    assert bfloat16.moved <= 250 * elements
    assert max(float32.scratch, bfloat16.scratch) <= 224 << 20


def test_batches_fill_the_scratch_memory_limit(set_tuning):
    set_tuning(
        max_slab_elements=1 << 12, max_gathered_elements=1 << 10, scratch_bytes=(limit := 1 << 18)
    )
    measured = traffic.count_traffic(
        *traffic.STEPS["AdamW, clipped"], [(4000,), (900,), (700,)] * 24
    )
    assert 0.75 * limit < measured.scratch < 1.25 * limit


def test_traffic_counter_matches_hand_computed_totals():
    x, y = torch.empty(2, 1000, device=META)
    with traffic.Traffic() as measured:
        (x + y).view(10, 100).mul_(2)
        torch.neg(x, out=y)
        torch._foreach_copy_([x, y], [y.clone(), x.clone()])
    assert (measured.operations, measured.unrolled, measured.scratch) == (6, 7, 8000)
    assert measured.moved == 1000 * (12 + 8 + 8 + 16 + 16)


def run_kernel(nodes, stores, tensors, predicate=None):
    """Run a single kernel. `tensors` maps each buffer name to one tensor for each row."""
    kernel = KernelSpec((0, 0, ELEMENT), tuple(nodes), stores, predicate=predicate)
    buffers = {name: Buffer(name, rows[0].dtype) for name, rows in tensors.items()}
    sizes = np.array([(1, 1, len(row)) for row in next(iter(tensors.values()))])
    launcher = eager.TorchLauncher(
        Program((kernel,), (), (), buffers, (), (), (), {}, range(1, 1)), CPU, sizes
    )
    for name, rows in tensors.items():
        for row, tensor in enumerate(rows):
            launcher.bind_tensor(name, row, tensor)
    launcher.run_kernels(range(1))


def make_random_kernel(generator):
    """Return the nodes and stores of random integer arithmetic, with views, on four buffers."""
    nodes = [Node("const", (), torch.int32, 0, "16"), Node("const", (), torch.bool, 0, "1")]
    nodes += [Node("load", (), torch.int32, ELEMENT, name) for name in "abc"]
    values = [2, 3, 4]

    def add(op, *args, dtype=torch.int32, name=""):
        nodes.append(Node(op, args, dtype, ELEMENT, name))
        return len(nodes) - 1

    makers = [
        lambda x, y: add(generator.choice(["add", "sub", "mul", "xor"]), x, y),
        lambda x, y: add(generator.choice(["add", "sub", "mul", "xor"]), y, x),
        lambda x, y: add("bitcast", add("bitcast", x, dtype=torch.float32)),
        lambda x, y: add("cast", add("cast", add("shr", x, 0), dtype=torch.int16)),
        lambda x, y: add("add", add("broadcast", 0), x),
        lambda x, y: add("shr", x, 0),
        lambda x, y: add("shr", add("where", add("lt", x, y, dtype=torch.bool), x, y), 0),
        lambda x, y: add("sub", x, add("load", name="d")),
        lambda x, y: add("load", name="d"),
    ]
    for _ in range(generator.randrange(10)):
        values.append(
            generator.choice(makers)(generator.choice(values[-3:]), generator.choice(values))
        )
    return nodes, {
        name: generator.choice(values) for name in generator.sample("abc", generator.randint(1, 3))
    }


def evaluate_nodes(nodes, tensors):
    """Return each node's value, computed out of place as a reference."""
    values = []
    for node in nodes:
        x, y = [*(values[arg] for arg in node.args), None, None][:2]
        match node.op:
            case "const":
                value = torch.tensor(node.constant, dtype=node.dtype)
            case "load":
                value = tensors[node.name]
            case "bitcast":
                value = x.view(node.dtype)
            case "cast" | "broadcast":
                value = x.to(node.dtype)
            case "shr":
                value = (x.long() % 2**32 // 2**y).int()
            case "where":
                value = torch.where(x, y, values[node.args[2]])
            case op:
                value = getattr(torch, op.replace("xor", "bitwise_xor"))(x, y)
        values.append(value.clone())
    return values


@pytest.mark.parametrize("kind", ["plain", "predicated", "aliased"])
def test_in_place_operations_never_overwrite_a_live_value(kind, set_tuning):
    """Covers chains, views and swaps. Aliases arise when an extern call returns its argument."""
    set_tuning(max_gathered_elements=8)
    lengths = [20, 12, 5, 3]  # two views and a padded slab, in one batch
    for seed in range(300):
        nodes, stores = make_random_kernel(random.Random(seed))
        memory = {name: torch.randint(-(2**31), 2**31, (40,), dtype=torch.int32) for name in "abcd"}
        memory["d"] = memory["a" if kind == "aliased" else "d"]
        values = evaluate_nodes(nodes, memory)
        expected = {name: values[stores.get(name, 2 + i)] for i, name in enumerate("abc")}
        tensors = {name: tensor.split(lengths) for name, tensor in memory.items()}
        run_kernel(nodes, stores, tensors, predicate=1 if kind == "predicated" else None)
        assert all(torch.equal(memory[name], expected[name]) for name in expected), seed


def test_pending_store_is_not_overwritten_by_an_earlier_store():
    nodes = [Node("load", (), torch.int32, ELEMENT, name) for name in "abc"]
    nodes += [
        Node("add", (0, 2), torch.int32, ELEMENT),  # the last use of a, while b is still needed
        Node("mul", (3, 1), torch.int32, ELEMENT),
    ]
    a, b, c = torch.tensor([[2], [3], [5]], dtype=torch.int32)
    run_kernel(nodes, {"a": 4, "b": 3}, {"a": [a], "b": [b], "c": [c]})
    assert (a.item(), b.item()) == (21, 7)


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32], ids=str)
def test_a_right_shift_fills_with_zeros_at_any_width(dtype, constant):
    info = torch.iinfo(dtype)
    numbers = [info.min, info.min + 77, info.min // 3, 0, 1, 100, info.max]
    for bits in range(info.bits):
        x = torch.tensor(numbers, dtype=dtype)
        amount = (
            Node("const", (), dtype, 0, str(bits))
            if constant
            else Node("load", (), dtype, ELEMENT, "by")
        )
        nodes = [Node("load", (), dtype, ELEMENT, "x"), amount, Node("shr", (0, 1), dtype, ELEMENT)]
        run_kernel(nodes, {"x": 2}, {"x": [x], "by": [torch.full_like(x, bits)]})
        unsigned = 1 << info.bits
        assert [n % unsigned for n in x.tolist()] == [n % unsigned >> bits for n in numbers]


def test_the_index_wraps_in_a_tensor_of_more_than_2_to_the_31_elements(set_tuning):
    set_tuning(max_slab_elements=1 << 30)
    nodes = Node("const", (), torch.int32, 0, "1"), Node("ramp", (0, 0), torch.int32, ELEMENT)
    kernel = KernelSpec((0, 0, ELEMENT), nodes, {"x": 1})
    program = Program(
        (kernel,), (), (), {"x": Buffer("x", torch.int32)}, (), (), (), {}, range(1, 1)
    )
    partition = eager._SlabPartition(
        eager.TorchLauncher(program, CPU, np.array([(1, 1, 5 << 30)])), kernel
    )
    assert partition.chunk_offsets.flatten().tolist() == [0, 1 << 30, -2 << 30, -1 << 30, 0]


def test_a_gradient_is_not_kept_alive(backend):
    (weight,) = make_weights((5, 7))
    optimizer = get_case("Lion").build([weight], backend=backend, max_grad_norm=1.0)
    run_steps(optimizer, steps=1)
    memory = weakref.ref(weight.grad.untyped_storage())
    assert memory() is not None
    optimizer.zero_grad()
    assert memory() is None


def test_first_step_in_inference_mode_does_not_affect_later_steps(backend):
    params = make_weights((5, 7), dtype=torch.bfloat16)
    actual, expected = (
        get_case("Lion").build(weights, backend=backend)
        for weights in (params, clone_weights(params))
    )
    with torch.inference_mode():
        run_steps(actual, steps=1)
    run_steps(expected, steps=1)
    run_steps(actual, expected)
    assert_identical(take_snapshot(actual), take_snapshot(expected))
