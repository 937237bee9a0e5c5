"""The steps that are timed on a GPU, with their baselines and targets."""

import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from benchmarks.comparisons import (
    BASELINES,
    FUSED_ADAMW,
    FUSED_SGD,
    LION,
    MOMENTUM,
    StepFunction,
    make_implementation,
)
from benchmarks.shapes import SHAPE_LISTS, Shapes, get_llama_1b_shapes

COPY = "copy"
CLIPPED_ADAMW = "torch AdamW fused, clipped"
CAPTURED_ADAMW = "torch AdamW fused, captured"
TORCH_MUON = "torch Muon"
LLAMA_MEMORY_BYTES = 60 * 2**30

# Other libraries' optimizers in their fastest modes, by their dotted path. Paged optimizers are
# left out, since oversubscribed managed memory can hang a GPU.
FLASH_ADAMW = "flashoptim.FlashAdamW"
BITSANDBYTES_ADAMW = "bitsandbytes.optim.AdamW8bit"
OPTIMI_ADAMW = "optimi.AdamW"
OPTIMI_LION = "optimi.Lion"
TORCHAO_8BIT = "torchao.optim.AdamW8bit"
TORCHAO_4BIT = "torchao.optim.AdamW4bit"
DION_MUON = "dion.Muon"
GRAM_MUON = "gram_newton_schulz.Muon"
PEER_OPTIONS: dict[str, dict[str, object]] = {
    FLASH_ADAMW: {"master_weight_bits": None},
    BITSANDBYTES_ADAMW: {},
    OPTIMI_ADAMW: {"lr": 1e-3, "triton": True},
    OPTIMI_LION: {"lr": 1e-4, "triton": True},
    TORCHAO_8BIT: {"bf16_stochastic_round": True},
    TORCHAO_4BIT: {"bf16_stochastic_round": True},
    DION_MUON: {"nesterov": True, "use_triton": True},
    GRAM_MUON: {"ns_use_kernels": True},
}


def capture_step(step: StepFunction, device: torch.device) -> StepFunction:
    """Return a function that replays `step` from a CUDA graph."""
    step()
    if device.type != "cuda":
        return step
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return lambda optimizer_and_state=step: graph.replay()  # the graph does not keep them alive


def build_clipped_adamw(params: list[Tensor]) -> StepFunction:
    step = BASELINES[FUSED_ADAMW].build(params)
    return lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True), step())


def build_captured_adamw(params: list[Tensor]) -> StepFunction:
    baseline = make_implementation("torch.optim.AdamW", fused=True, capturable=params[0].is_cuda)
    return capture_step(baseline.build(params), params[0].device)


BASELINE_BUILDERS: dict[str, Callable[[list[Tensor]], StepFunction]] = {
    **{name: baseline.build for name, baseline in BASELINES.items()},
    **{path: make_implementation(path, **options).build for path, options in PEER_OPTIONS.items()},
    CLIPPED_ADAMW: build_clipped_adamw,
    CAPTURED_ADAMW: build_captured_adamw,
    TORCH_MUON: make_implementation("torch.optim.Muon").build,
}


@dataclass(frozen=True)
class SpeedCase:
    algorithm: str
    max_ratios: Mapping[str, float | None]  # of schuss's time to each baseline's
    options: Mapping[str, object] = field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    peers: tuple[str, ...] = ()


@dataclass(frozen=True)
class SpeedTable:
    title: str
    shapes: Shapes
    cases: Mapping[str, SpeedCase]
    has_targets: bool = False


BF16 = torch.bfloat16
INT8 = dict(state_dtype="int8")
INT4 = dict(state_dtype="int4")
NO_TARGETS = {COPY: None, FUSED_ADAMW: None}
ELEMENTWISE = ("Adam", "RMSprop", "Adagrad", "Adadelta", "AdEMAMix", "ScheduleFreeAdamW")
ADAMW_CASES = {
    "AdamW": SpeedCase("AdamW", {COPY: 1.1, FUSED_ADAMW: 1.0}, peers=(OPTIMI_ADAMW,)),
    "AdamW, clipped": SpeedCase("AdamW", {COPY: None, CLIPPED_ADAMW: None}, {"max_grad_norm": 1.0}),
    "AdamW, int8 state": SpeedCase(
        "AdamW", {COPY: None, FUSED_ADAMW: 1.0}, INT8, peers=(FLASH_ADAMW, BITSANDBYTES_ADAMW)
    ),
    "AdamW, bfloat16": SpeedCase("AdamW", NO_TARGETS, {}, BF16),
    "AdamW, bfloat16, int8 state": SpeedCase(
        "AdamW", NO_TARGETS, INT8, BF16, (FLASH_ADAMW, BITSANDBYTES_ADAMW, TORCHAO_8BIT)
    ),
    "AdamW, bfloat16, int4 state": SpeedCase("AdamW", NO_TARGETS, INT4, BF16, (TORCHAO_4BIT,)),
}
FORMAT_CASES = {
    "AdamW, bfloat16 state": SpeedCase("AdamW", NO_TARGETS, {"state_dtype": "bfloat16"}),
    "AdamW, float16": SpeedCase("AdamW", NO_TARGETS, {}, torch.float16),
    "AdamW, bfloat16, compensated": SpeedCase(
        "AdamW", NO_TARGETS, {"rounding": "compensated"}, BF16, (OPTIMI_ADAMW,)
    ),
    "AdamW, bfloat16, int4 state, int8 gradients": SpeedCase(
        "AdamW", NO_TARGETS, INT4 | {"grad_dtype": "int8"}, BF16
    ),
}
OTHER_CASES = {
    "Lion": SpeedCase("Lion", {COPY: 1.1}, LION, peers=(OPTIMI_LION,)),
    "SGD": SpeedCase("SGD", {COPY: 1.1, FUSED_SGD: None}, MOMENTUM),
    **{name: SpeedCase(name, {COPY: 1.1}) for name in ELEMENTWISE},
    "LARS": SpeedCase("LARS", {COPY: None}, MOMENTUM),
    "LAMB": SpeedCase("LAMB", {COPY: None}),
    "Adafactor": SpeedCase("Adafactor", NO_TARGETS),
}
MUON_CASES = {"Muon": SpeedCase("Muon", {TORCH_MUON: None}, peers=(DION_MUON, GRAM_MUON))}
GRAPH_CASES = {
    "AdamW, captured": SpeedCase("AdamW", {COPY: None, CAPTURED_ADAMW: None}, {"capturable": True}),
}


def list_tables(device: torch.device) -> list[SpeedTable]:
    """Return the report's tables. Captures come last: one that fails can leave CUDA unusable."""
    all_formats = ADAMW_CASES | FORMAT_CASES
    if device.type != "cuda":
        all_cases = all_formats | OTHER_CASES | MUON_CASES | GRAPH_CASES
        return [SpeedTable("tiny", [(64, 64)], all_cases)]
    models = {"GPT-2": SHAPE_LISTS["gpt2"]()}
    tables = [SpeedTable("GPT-2", models["GPT-2"], all_formats | OTHER_CASES, has_targets=True)]
    if torch.cuda.get_device_properties(device).total_memory > LLAMA_MEMORY_BYTES:
        models["Llama 1B"] = get_llama_1b_shapes()
        tables.append(SpeedTable("Llama 1B", models["Llama 1B"], all_formats))
    for title, shapes in models.items():
        embedding_count = 2 if title == "GPT-2" else 1
        hidden_matrices = [shape for shape in shapes[embedding_count:] if len(shape) == 2]
        tables.append(SpeedTable(f"{title}'s hidden matrices", hidden_matrices, MUON_CASES))
    return [
        *tables,
        SpeedTable("ResNet-50", SHAPE_LISTS["resnet50"](), ADAMW_CASES),
        SpeedTable("500 small tensors", SHAPE_LISTS["small"](), ADAMW_CASES),
        SpeedTable("GPT-2, in a CUDA graph", models["GPT-2"], GRAPH_CASES),
    ]


def is_installed(peer: str) -> bool:
    """Return whether the package of the dotted path `peer` can be imported."""
    return importlib.util.find_spec(peer.partition(".")[0]) is not None


def list_peer_tables(device: torch.device) -> list[SpeedTable]:
    """Return the tables of the two language models, with the installed peers as the baselines."""
    tables = []
    for table in list_tables(device):
        cases = {
            name: replace(case, max_ratios=dict.fromkeys(peers))
            for name, case in table.cases.items()
            if (peers := list(filter(is_installed, case.peers)))
        }
        if cases and table.title.startswith(("GPT-2", "Llama 1B", "tiny")):
            tables.append(SpeedTable(table.title, table.shapes, cases))
    return tables
