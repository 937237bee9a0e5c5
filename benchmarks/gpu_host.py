"""Times the host's part of a Triton step, and counts its uploads. Needs no GPU.

python -m benchmarks.gpu_host

Launches do nothing, and uploads stay on the CPU, so the driver's own time is not included.
"""

import os
import statistics
import time
from unittest import mock

import numpy as np
import torch

import schuss
from benchmarks.tables import describe_machine, print_table

# The tensor count, the group count and the options.
CASES = {
    "one tensor": (1, 1, {}),
    "300 tensors": (300, 1, {}),
    "300 tensors, clipped": (300, 1, {"max_grad_norm": 1.0}),
    "300 tensors in 30 groups": (300, 30, {}),
}
STEP_COUNT = 500


def measure_case(tensor_count: int, group_count: int, options: dict[str, float]) -> list[str]:
    """Return the median µs of AdamW's step with a new lr, and its launches and uploaded bytes."""
    from schuss.backends.triton import jit, uploads

    launches: list[object] = []
    uploaded_bytes: list[int] = []

    def record_upload(table: np.ndarray, device: torch.device) -> torch.Tensor:
        uploaded_bytes.append(table.nbytes)
        return torch.from_numpy(table)

    params = [torch.ones(64, 64, requires_grad=True) for _ in range(tensor_count)]
    for param in params:
        param.grad = torch.ones_like(param)
    groups = [{"params": params[index::group_count]} for index in range(group_count)]
    optimizer = schuss.AdamW(groups, backend="triton", **options)
    scheduler = schuss.Scheduler(optimizer, schuss.schedules.cosine(2 * STEP_COUNT))
    seconds = []
    with (
        mock.patch.object(jit, "run_in_interpreter", lambda *arguments: launches.append(arguments)),
        mock.patch.object(uploads, "upload_to_device", record_upload),
    ):
        optimizer.step()
        for state in optimizer.state.values():
            state["step"].fill_(1)  # As the kernel would. A count of 0 is bound again in each step.
        for _ in range(STEP_COUNT):
            launches.clear()
            uploaded_bytes.clear()
            start = time.perf_counter()
            optimizer.step()
            seconds.append(time.perf_counter() - start)
            scheduler.step()
    return [f"{1e6 * statistics.median(seconds):.0f}", str(len(launches)), str(sum(uploaded_bytes))]


def main() -> None:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported.
    print(describe_machine(torch.device("cpu")))
    rows = [[name, *measure_case(*case)] for name, case in CASES.items()]
    print_table(["AdamW with a scheduler", "µs", "launches", "bytes uploaded"], rows)


if __name__ == "__main__":
    main()
