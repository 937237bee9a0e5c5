"""Runs tests on several real processes, joined by gloo on the loopback interface.

A process takes seconds to start, so one process pool per world size serves every test.
"""

import functools
import importlib
import inspect
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
TIMEOUT_SECONDS = 90  # For one request. Only a hang should reach it.

_worlds = {}


class _World:
    def __init__(self, size):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(
            ["torch.distributed.fsdp", "torch.distributed.checkpoint", "torch._dynamo", "pytest"]
        )
        self.directory = tempfile.TemporaryDirectory()
        self.pipes = []
        self.processes = []
        for rank in range(size):
            parent_pipe, child_pipe = context.Pipe()
            arguments = (child_pipe, rank, size, f"{self.directory.name}/store")
            self.processes.append(
                context.Process(target=_serve_requests, args=arguments, daemon=True)
            )
            self.processes[-1].start()
            self.pipes.append(parent_pipe)
            child_pipe.close()

    def run_request(self, request):
        """Run `request` on all ranks, and return the first failure's description, or None."""
        for pipe in self.pipes:
            pipe.send(request)
        pending_pipes = list(self.pipes)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while pending_pipes:
            ready = wait(pending_pipes, deadline - time.monotonic())
            if not ready:
                return f"ranks {list(map(self.pipes.index, pending_pipes))} hang"
            for pipe in ready:
                pending_pipes.remove(pipe)
                try:
                    failure = pipe.recv()
                except (EOFError, ConnectionError):
                    failure = "the process died"
                if failure:
                    return f"rank {self.pipes.index(pipe)}: {failure}"
        return None

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.directory.cleanup()


def _serve_requests(pipe, rank, size, store):
    # What torchrun sets, for the libraries that read it.
    rank_variables = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": size,
    }
    os.environ.update({key: str(value) for key, value in rank_variables.items()}, **ENVIRONMENT)
    os.environ.update(MASTER_ADDR="127.0.0.1", CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    timeout = timedelta(seconds=TIMEOUT_SECONDS)
    dist.init_process_group("gloo", f"file://{store}", timeout, size, rank)
    while True:
        try:
            module, name, args, kwargs = pipe.recv()
        except EOFError:
            return
        try:
            function = inspect.unwrap(getattr(importlib.import_module(module), name))
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "schuss")
                function(*args, **kwargs)
            pipe.send(None)
        except BaseException:  # pytest's failures are no Exceptions
            pipe.send(traceback.format_exc())


def run_in_world(size, function, /, *args, **kwargs):
    """Call a module's function on every rank of a world, and fail if it fails on any."""
    if size not in _worlds:
        _worlds[size] = _World(size)
    failure = "interrupted"
    try:
        failure = _worlds[size].run_request((function.__module__, function.__name__, args, kwargs))
    finally:
        if failure:  # the other ranks may be stuck in a collective
            _worlds.pop(size).close()
    if failure:
        pytest.fail(failure, pytrace=False)


def run_on_ranks(size):
    """Run the decorated test in a world of `size` ranks, or of `size(its arguments)`."""

    def decorate_test(test):
        @functools.wraps(test)
        def launch_test(**arguments):
            run_in_world(size(arguments) if callable(size) else size, test, **arguments)

        return launch_test

    return decorate_test


def is_identical_on_all_ranks(tensor):
    """Return whether `tensor` is bitwise identical on all ranks."""
    bits = tensor.detach().reshape(-1).view(torch.uint8)
    gathered = [torch.empty_like(bits) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, bits)
    return all(torch.equal(bits, other) for other in gathered)


@contextmanager
def record_collectives():
    """Yield a list that, on exit, receives the name of each gloo collective that ran."""
    names = []
    with torch.autograd.profiler.profile() as profile:
        yield names
    names += [event.name for event in profile.function_events if event.name.startswith("gloo:")]
