"""Runs training jobs in single-threaded processes, and caches their results on disk."""

import argparse
import hashlib
import json
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from tqdm import tqdm


class Job(Protocol):
    """A picklable callable with a JSON result. Its repr is its cache key."""

    def __call__(self) -> Any: ...


@dataclass
class CachedJobRunner:
    """Runs jobs in `pool` or in this process, and caches each result in `directory`."""

    directory: Path
    workers: int = 1
    pool: Executor | None = None
    progress_bar: tqdm | None = None

    def get_result(self, job: Job) -> Any:
        """Return the result of `job`, which is run only if the result is not cached."""
        path = self.directory / f"{hashlib.sha1(repr(job).encode()).hexdigest()[:16]}.json"
        if not path.exists():
            result = self.pool.submit(job).result() if self.pool else job()
            self.directory.mkdir(parents=True, exist_ok=True)
            # An interrupted write must not leave a file that looks like a result.
            partial_path = path.with_suffix(".partial")
            partial_path.write_text(json.dumps({"job": repr(job), "result": result}))
            partial_path.replace(path)
            if self.progress_bar is not None:
                self.progress_bar.update()
        return json.loads(path.read_text())["result"]

    def map[Item, Result](
        self, search: Callable[[Item], Result], items: Sequence[Item], title: str
    ) -> dict[Item, Result]:
        """Return `search(item)` by item. Searches run concurrently, since each is sequential."""
        with ThreadPoolExecutor(self.workers) as thread_pool:
            results = thread_pool.map(search, items) if self.pool else map(search, items)
            return dict(zip(items, tqdm(results, title, len(items), leave=False), strict=True))


@contextmanager
def open_runner(directory: Path, workers: int) -> Iterator[CachedJobRunner]:
    """Yield a runner with `workers` single-threaded processes and a progress bar."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    pool = None
    if workers > 1:
        spawn = multiprocessing.get_context("spawn")
        pool = ProcessPoolExecutor(workers, spawn, torch.set_num_threads, (1,))
    try:
        with tqdm(desc="new runs", unit="run") as progress_bar:
            yield CachedJobRunner(directory, workers, pool, progress_bar)
    finally:
        torch.set_num_threads(thread_count)
        if pool:
            pool.shutdown(cancel_futures=True)


def parse_positive_int(text: str) -> int:
    """Parse a command-line argument that must be at least 1."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def create_argument_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the options that all studies share."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--workers", type=parse_positive_int, default=1, help="single-threaded processes"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/studies"))
    return parser
