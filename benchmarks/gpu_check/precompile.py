"""Takes one step of each of this worker's timed cases, which compiles their kernels."""

import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from benchmarks.gpu_check import iterations
from benchmarks.gpu_check.cases import SpeedCase, list_peer_tables, list_tables
from benchmarks.gpu_check.speed import build_baseline, build_optimizer
from benchmarks.shapes import Shapes


def compile_case(case: SpeedCase, shapes: Shapes, device: torch.device) -> None:
    """Compile schuss's kernels, which depend on the shapes that occur and not on their number."""
    distinct_shapes = [(min(shape[0], 2048), *shape[1:]) for shape in dict.fromkeys(shapes)]
    build_optimizer(case, distinct_shapes, device)


def compile_iteration(
    run: iterations.Run, config: iterations.DecoderConfig, device: torch.device
) -> None:
    small_config = replace(config, vocabulary_size=2048, block_count=1, batch_shape=(1, 16))
    iterations.build_iteration(run, small_config, device)()


def compile_peer(name: str, dtype: torch.dtype, shapes: Shapes, device: torch.device) -> None:
    """Fill a peer's disk cache. The part "peers" reports it if the peer fails."""
    with suppress(Exception):
        build_baseline(name, list(dict.fromkeys(shapes)), dtype, device).step()


def main(device: torch.device, worker_count: int, worker_index: int) -> None:
    if device.type != "cuda":  # the interpreter compiles nothing
        return
    jobs = [
        partial(compile_case, case, table.shapes)
        for table in list_tables(device)
        for case in table.cases.values()
    ]
    jobs += [
        partial(compile_iteration, run, config)
        for config in iterations.select_models(device).values()
        for run in iterations.RUNS.values()
    ]
    jobs += [
        partial(compile_peer, name, case.dtype, table.shapes)
        for table in list_peer_tables(device)
        for case in table.cases.values()
        for name in case.max_ratios
    ]
    for job in jobs[worker_index::worker_count]:
        job(device)
        torch.cuda.empty_cache()  # The other workers share the device.


if __name__ == "__main__":
    main(torch.device(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
