"""Checks `state_device` and `grad_device`: equal bits, the device's memory and the link's use."""

import gc
import sys
from typing import Any

import torch
from torch import Tensor

import schuss
from benchmarks.gpu_check.failures import FailureCollector, require_triton
from benchmarks.gpu_check.report import format_header, format_row
from benchmarks.measure import TimedStep, measure_interleaved
from benchmarks.shapes import Shapes, get_gpt2_shapes

STATE_ON_HOST = {"state_device": "cpu"}
BOTH_ON_HOST = {"state_device": "cpu", "grad_device": "cpu"}
# The options of both runs, and those of the offloaded run only.
CASES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "float32 state": ({"state_dtype": "float32"}, STATE_ON_HOST),
    "int4 state": ({"state_dtype": "int4"}, STATE_ON_HOST),
    "int4 state, int8 gradients, clipped": (
        {"state_dtype": "int4", "grad_dtype": "int8", "max_grad_norm": 1.0},
        BOTH_ON_HOST,
    ),
}
MIN_LINK_SHARE = 0.8
MAX_DEVICE_BYTES_PER_PARAMETER = 2.5
LEGEND = """AdamW on bfloat16 weights of GPT-2's shapes. *Device bytes* are for each parameter, \
after backward. The copy moves the step's bytes in both directions at once, and *share* is its \
time over the step's."""


def accumulate_gradients(params: list[Tensor]) -> None:
    """Run a backward pass for each weight, with a gradient that depends on its values."""
    for param in params:
        (param.float() * 50).sin().sum().backward()


def train_weights(shapes: Shapes, device: torch.device, **options: Any) -> schuss.Optimizer:
    """Return an optimizer after three steps of two micro-batches, with gradients for a fourth."""
    torch.manual_seed(0)
    params = [(0.02 * torch.randn(shape, device=device)).bfloat16() for shape in shapes]
    backend: Any = "auto" if device.type == "cuda" else "triton"
    optimizer = schuss.AdamW([p.requires_grad_() for p in params], backend=backend, **options)
    for _ in range(3):
        accumulate_gradients(params)
        accumulate_gradients(params)
        optimizer.step()
        optimizer.zero_grad()
    accumulate_gradients(params)
    require_triton(optimizer)
    return optimizer


def copy_results_to_cpu(optimizer: schuss.Optimizer) -> list[Tensor]:
    """Return copies of the weights and of the state."""
    params = optimizer.param_groups[0]["params"]
    state = [value for param in params for value in optimizer.state[param].values()]
    return [tensor.detach().to("cpu", copy=True) for tensor in (*params, *state)]


def build_duplex_copy(upload_bytes: int, download_bytes: int, device: torch.device) -> TimedStep:
    """Return concurrent copies from and to pinned memory."""
    device_module = torch.get_device_module(device)
    is_cuda = device.type == "cuda"
    copies = []
    for byte_count, is_upload in ((upload_bytes, True), (download_bytes, False)):
        on_host = torch.zeros(byte_count, dtype=torch.uint8, pin_memory=is_cuda)
        on_device = torch.zeros_like(on_host, device=device)
        pair = (on_device, on_host) if is_upload else (on_host, on_device)
        copies.append((device_module.Stream(), *pair))

    def run_copies() -> None:
        for stream, destination, source in copies:
            with device_module.stream(stream):
                destination.copy_(source, non_blocking=True)

    return TimedStep(run_copies)


def check_case(name: str, shapes: Shapes, device: torch.device, failures: FailureCollector) -> None:
    """Print the row of the case `name`. The targets apply only on a GPU."""
    options, placement = CASES[name]
    is_cuda = device.type == "cuda"
    expected = copy_results_to_cpu(train_weights(shapes, device, **options))
    gc.collect()
    initial_bytes = torch.cuda.memory_allocated(device) if is_cuda else 0
    optimizer = train_weights(shapes, device, **options, **placement)
    device_bytes = torch.cuda.memory_allocated(device) - initial_bytes if is_cuda else 0
    if not all(map(torch.equal, copy_results_to_cpu(optimizer), expected)):
        raise RuntimeError("the weights or the state differ from a run without offloading")

    element_count = sum(param.numel() for param in optimizer.param_groups[0]["params"])
    state_bytes = sum(
        value.nbytes for entry in optimizer.state.values() for value in entry.values()
    )
    # Clipping reads the int8 gradients a second time.
    gradient_bytes = 2 * element_count if "grad_device" in placement else 0
    timed_steps = {
        "step": TimedStep(optimizer.step),
        "copy": build_duplex_copy(state_bytes + gradient_bytes, state_bytes, device),
    }
    timings = measure_interleaved(timed_steps, device, *((11, 2) if is_cuda else (1, 0)))
    link_share = timings.get_ratio("copy", "step")
    bytes_per_parameter = device_bytes / element_count
    memory_verdict = ""
    link_verdict = ""
    if is_cuda:
        link_verdict = failures.check_limit(f"{name}: time", 1 / link_share, 1 / MIN_LINK_SHARE)
    if is_cuda and gradient_bytes:
        memory_verdict = failures.check_limit(
            f"{name}: memory", bytes_per_parameter, MAX_DEVICE_BYTES_PER_PARAMETER
        )
    milliseconds = [f"{1e3 * timings.get_median(key):.1f}" for key in timed_steps]
    memory_cells = [f"{bytes_per_parameter:.2f}", memory_verdict]
    print(
        format_row(name, "equal", *memory_cells, *milliseconds, f"{link_share:.0%}", link_verdict)
    )


def main(device: torch.device) -> None:
    shapes: Shapes = get_gpt2_shapes() if device.type == "cuda" else [(64, 64)]
    failures = FailureCollector()
    print(f"{LEGEND}\n")
    columns = (
        "bits",
        "device bytes",
        "at most",
        "step, ms",
        "copy, ms",
        "share",
        "1 / share at most",
    )
    print(format_header("offloaded", *columns))
    for name in CASES:
        with failures.capture_failure(name):
            check_case(name, shapes, device, failures)
    failures.exit()


if __name__ == "__main__":
    main(torch.device(sys.argv[1]))
