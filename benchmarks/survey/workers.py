"""The processes that measure the cases. They start once, and serve all cases of their size."""

import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist

from benchmarks.survey.cases import Case, Result, measure_case


def initialize_rank(store_path: Path, process_count: int, rank: int, thread_count: int) -> None:
    """Join the other ranks of the process group."""
    configure_process(thread_count)
    store = dist.FileStore(str(store_path), process_count)
    timeout = timedelta(seconds=120)
    dist.init_process_group(
        "gloo", timeout=timeout, world_size=process_count, rank=rank, store=store
    )


def configure_process(thread_count: int) -> None:
    """Set the thread count, and hide the warnings that each run would repeat."""
    torch.set_num_threads(thread_count)
    warnings.simplefilter("ignore")


class WorkerPool(ExitStack):
    """Runs a case in this process, or on ranks that share `thread_count` threads."""

    def __init__(self, thread_count: int, clock_name: str) -> None:
        super().__init__()
        self._thread_count = thread_count
        self._clock_name = clock_name
        self._executors_by_count: dict[int, list[ProcessPoolExecutor]] = {}

    def run_case(self, case: Case, process_count: int) -> Result:
        """Return the result of `case`, as rank 0 has measured it."""
        with TemporaryDirectory() as directory:
            arguments = (case, Path(directory), self._clock_name)
            if process_count == 1:
                return measure_case(*arguments)
            if process_count not in self._executors_by_count:
                self._executors_by_count[process_count] = self._start_ranks(process_count)
            executors = self._executors_by_count[process_count]
            futures = [executor.submit(measure_case, *arguments) for executor in executors]
            wait(futures)
            return futures[0].result()

    def _start_ranks(self, process_count: int) -> list[ProcessPoolExecutor]:
        """Return an executor of one process for each rank."""
        store_path = Path(self.enter_context(TemporaryDirectory())) / "store"
        thread_count = max(1, self._thread_count // process_count)
        context = multiprocessing.get_context("spawn")
        executors = [
            ProcessPoolExecutor(
                1, context, initialize_rank, (store_path, process_count, rank, thread_count)
            )
            for rank in range(process_count)
        ]
        return [self.enter_context(executor) for executor in executors]
