"""Runs Python subprocesses with a deadline."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CORE_COUNT = (
    len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
)
GRACE_SECONDS = 15  # The time that a stopped process gets to print its stack or its results.


def build_environment(rehearse: bool) -> dict[str, str]:
    """Return the subprocesses' environment. `rehearse` selects Triton's CPU interpreter."""
    python_path = [str(ROOT / "src"), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    defaults = dict(OMP_NUM_THREADS="1", NCCL_DEBUG="WARN", NCCL_DEBUG_FILE="/dev/stderr")
    loopback = dict(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    overrides = dict(
        PYTHONPATH=os.pathsep.join(python_path),
        PYTHONUNBUFFERED="1",
        PYTHONFAULTHANDLER="1",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        TRITON_INTERPRET=str(int(rehearse)),
    )
    visible_devices = dict(CUDA_VISIBLE_DEVICES="") if rehearse else {}
    return {**defaults, **loopback, **os.environ, **overrides, **visible_devices}


@dataclass(frozen=True)
class ProcessResult:
    """The exit status and the output of a subprocess."""

    status: int | None  # None after a timeout, and negative if a signal terminated the process.
    stdout: str
    stderr: str

    def __str__(self) -> str:
        if self.status is None:
            return "timed out or interrupted"
        if self.status < 0:
            return f"crashed: {signal.strsignal(-self.status)}"
        return f"exit status {self.status}"


@dataclass(frozen=True)
class ProcessRunner:
    """Runs subprocesses until `deadline`, or until `interrupted` is set."""

    deadline: float  # on the monotonic clock
    environment: Mapping[str, str]
    interrupted: threading.Event = field(default_factory=threading.Event)
    on_output: Callable[[str], None] = lambda _: None  # receives all of stdout whenever it grows

    def with_time_share(self, fraction: float) -> "ProcessRunner":
        """Return a runner whose deadline is after `fraction` of the remaining time."""
        now = time.monotonic()
        return replace(self, deadline=now + fraction * (self.deadline - now))

    def is_expired(self) -> bool:
        """Return whether the deadline has passed or the check was interrupted."""
        return self.interrupted.is_set() or time.monotonic() >= self.deadline

    def run_python(
        self, *arguments: object, stop_signal: signal.Signals = signal.SIGABRT
    ) -> ProcessResult:
        """Run Python with `arguments`, and send it `stop_signal` at the deadline.

        On SIGABRT, faulthandler prints the stack of each thread.
        """
        # Files, since a pipe would stay open for as long as any descendant lives.
        with (
            tempfile.TemporaryFile("w+", errors="replace") as stdout,
            tempfile.TemporaryFile("w+", errors="replace") as stderr,
        ):
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=ROOT,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
            reported_size = 0
            while (status := process.poll()) is None and not self.is_expired():
                time.sleep(0.05)
                if (size := os.fstat(stdout.fileno()).st_size) > reported_size:
                    reported_size = size
                    # Unlike `read`, `pread` keeps the offset, which the subprocess shares.
                    self.on_output(os.pread(stdout.fileno(), size, 0).decode(errors="replace"))
            for signal_number in (stop_signal, signal.SIGKILL):
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal_number)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(GRACE_SECONDS)
            stdout.seek(0)
            stderr.seek(0)
            return ProcessResult(status, stdout.read(), stderr.read())
