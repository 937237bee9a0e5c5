"""Time and memory measurements. Timings are interleaved, so that noise affects all equally."""

import ctypes
import gc
import math
import random
import re
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

CPU = torch.device("cpu")


@dataclass(frozen=True)
class TimedStep:
    """A `step` to time, and an untimed `prepare` function that runs before each call."""

    step: Callable[[], object]
    prepare: Callable[[], object] = lambda: None

    def measure_wall_time(self, device: torch.device) -> float:
        """Return the seconds from an idle device until it is idle again after the step."""
        self.prepare()
        synchronize = torch.get_device_module(device).synchronize
        synchronize()
        start = time.perf_counter()
        self.step()
        synchronize()
        return time.perf_counter() - start

    def measure_cpu_time(self, device: torch.device) -> float:
        """Return this process's CPU seconds for the step, which other processes affect less."""
        self.prepare()
        start = time.process_time()
        self.step()
        return time.process_time() - start

    def measure_host_time(self, device: torch.device) -> float:
        """Return the seconds until the step returns, without waiting for the device."""
        self.prepare()
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        self.step()
        return time.perf_counter() - start

    def measure_device_time(self, device: torch.device) -> float:
        """Return the step's seconds on the GPU, which is kept busy while the host enqueues it."""
        host_seconds = self.measure_host_time(device)
        if device.type != "cuda":
            return host_seconds
        self.prepare()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(int(3e9 * (2 * host_seconds + 5e-4)))  # in cycles, at up to 3 GHz
        start.record()
        self.step()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3


CLOCKS = {"wall": TimedStep.measure_wall_time, "cpu": TimedStep.measure_cpu_time}


@dataclass(frozen=True)
class Timings:
    """Measured seconds, by step name and round index."""

    rounds: Mapping[str, Mapping[int, float]]

    def get_median(self, name: str) -> float:
        """Return the median seconds of the step `name`."""
        return statistics.median(self.rounds[name].values())

    def get_ratio(self, name: str, other: str) -> float:
        """Return the median over rounds of the time of `name` over that of `other`."""
        seconds = self.rounds[name]
        other_seconds = self.rounds[other]
        return statistics.median(
            seconds[index] / other_seconds[index] for index in seconds.keys() & other_seconds.keys()
        )


def measure_interleaved(
    timed_steps: Mapping[str, TimedStep],
    device: torch.device,
    rounds: int,
    warmup_rounds: int = 2,
    clock: Callable[[TimedStep, torch.device], float] = TimedStep.measure_wall_time,
) -> Timings:
    """Time each step once per round in shuffled order, and much slower steps every fifth round."""
    warmup_seconds = {
        name: timed_step.measure_wall_time(device)
        for _ in range(warmup_rounds)
        for name, timed_step in timed_steps.items()
    }
    slow_names = {
        name
        for name in warmup_seconds
        if warmup_seconds[name] > max(0.05, 3 * min(warmup_seconds.values()))
    }
    seconds: dict[str, dict[int, float]] = {name: {} for name in timed_steps}
    shuffler = random.Random(0)
    for round_index in range(rounds):
        for name in shuffler.sample(list(timed_steps), len(timed_steps)):
            if name not in slow_names or round_index % 5 == 0:
                seconds[name][round_index] = clock(timed_steps[name], device)
    return Timings(seconds)


def measure_peak_extra_bytes(timed_step: TimedStep, device: torch.device) -> float:
    """Return the peak memory increase during a step.

    On a CPU this is resident memory, which is available only on Linux. Elsewhere it returns NaN.
    """
    timed_step.prepare()
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        initial_bytes = torch.cuda.memory_allocated(device)
        timed_step.step()
        return torch.cuda.max_memory_allocated(device) - initial_bytes

    def read_peak_resident_bytes() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # Keeps temporaries from reusing resident pages.
        Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
    except OSError:
        return math.nan
    initial_bytes = read_peak_resident_bytes()
    timed_step.step()
    return max(0, read_peak_resident_bytes() - initial_bytes)
