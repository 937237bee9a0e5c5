"""The parts of the check, and the order in which they run."""

import json
import re
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.gpu_check.processes import CORE_COUNT, ProcessResult, ProcessRunner
from benchmarks.gpu_check.report import PartResult, Verdict, format_code_block, join_paragraphs

UNSAMPLED_FILES = ["tests/backends/test_triton.py", "tests/backends/test_triton_matmul.py"]
SAMPLED_FILES = [
    "tests/optimizers/test_rules.py",
    "tests/optimizers/test_matrix_rules.py",
    "tests/compiler/test_language.py",
    "tests/rules/test_own_rules.py",
    "tests/optimizers/test_algorithms.py",
    "tests/options/test_options.py",
    "tests/state/test_low_precision.py",
    "tests/state/test_int4.py",
    "tests/state/test_offload.py",
    "tests/options/test_clipping.py",
    "tests/runtime/binding/test_tensors.py",
    "tests/runtime/test_irregular.py",
    "tests/torch_api/checkpoint/test_checkpoints.py",
    "tests/torch_api/backward/test_backward.py",
    "tests/torch_api/param_groups/test_arguments.py",
    "tests/runtime/test_processes.py",
]
CAPTURE_FILES = ["tests/backends/test_capture.py"]
TEST_TIMEOUT_SECONDS = 120  # Only a test that hangs should reach this.


@dataclass(frozen=True)
class CheckContext:
    """The process runner and the settings that all parts share."""

    runner: ProcessRunner
    scratch_directory: Path
    rehearse: bool = False
    cases: int = 3

    @property
    def device(self) -> str:
        return "cpu" if self.rehearse else "cuda"

    @property
    def free_gpu_memory(self) -> list[float] | None:
        """The free GiB of each GPU, or None before the part "machine" has run."""
        path = self.scratch_directory / "gpus.json"
        return json.loads(path.read_text()) if path.exists() else None

    @property
    def gpu_count(self) -> int | None:
        return None if self.free_gpu_memory is None else len(self.free_gpu_memory)

    def run_script(self, name: str, *arguments: object) -> ProcessResult:
        """Run this package's module `name` in a subprocess, with the device as first argument."""
        return self.runner.run_python("-m", f"{__package__}.{name}", self.device, *arguments)


@dataclass(frozen=True)
class Part:
    """A named check, which gets one section of the report."""

    name: str
    run: Callable[[CheckContext], PartResult]


def evaluate_processes(*processes: ProcessResult) -> PartResult:
    """Combine the results of scripts that print Markdown into one part's result.

    For exit status 1, the summary is the last line of stderr.
    """
    sections = [processes[0].stdout]
    sections += [
        format_code_block(process.stderr, 20 if process.status == 0 else 150)
        for process in processes
    ]
    failed_processes = [process for process in processes if process.status != 0]
    if not failed_processes:
        return PartResult(Verdict.PASSED, "", join_paragraphs(*sections))
    reported_process = min(failed_processes, key=lambda process: process.status is None)
    verdict = Verdict.TIMED_OUT if reported_process.status is None else Verdict.FAILED
    reason = (
        reported_process.stderr.strip().rpartition("\n")[2][:200]
        if reported_process.status == 1
        else ""
    )
    return PartResult(verdict, reason or str(reported_process), join_paragraphs(*sections))


def check_machine(context: CheckContext) -> PartResult:
    """Report the versions and the hardware, and record the free GPU memory."""
    return evaluate_processes(
        context.run_script("machine", context.scratch_directory / "gpus.json")
    )


def run_self_check(context: CheckContext) -> PartResult:
    """Run `python -m schuss`, and summarize its failed checks."""
    process = context.runner.run_python("-m", "schuss")
    caveat = "Other checks ran concurrently, so these timings are unreliable."
    result = evaluate_processes(
        replace(process, stdout=join_paragraphs(caveat, format_code_block(process.stdout, 400)))
    )
    failures = re.search("^Failed checks.*", process.stdout, re.MULTILINE)
    return replace(result, summary=failures[0]) if failures else result


def run_device_tests(
    unsampled: Sequence[str], sampled: Sequence[str], worker_fraction: float, context: CheckContext
) -> PartResult:
    """Run test files with `worker_fraction` of the free cores, since compilation dominates."""
    free_gib = (context.free_gpu_memory or [16])[0]
    max_workers = min(CORE_COUNT - 3, free_gib - 4, 16)  # Each worker needs 1 GiB.
    worker_count = 1 if context.rehearse else max(1, round(worker_fraction * max_workers))
    selection = [f"--device={context.device}", f"--cases={context.cases}"]
    selection += [f"--whole={name}" for name in unsampled] + (
        ["--most=2"] if context.rehearse else []
    )
    return run_pytest(context.runner, worker_count, *selection, *unsampled, *sampled)


def run_pytest(runner: ProcessRunner, worker_count: int, *arguments: str) -> PartResult:
    """Run pytest with xdist. A test that crashes or hangs fails, and its worker is replaced."""
    process = runner.run_python(
        *("-m", "pytest", "-q", "-rfEs", "--tb=short", "--durations=5", "--color=no"),
        *("-p", "no:cacheprovider", "-p", f"{__package__}.pytest_plugin"),
        *("-p", "xdist", f"-n{worker_count}", "--maxschedchunk=1", "--max-worker-restart=100"),
        # A signal would not reach a test that waits for the GPU. faulthandler prints its stack.
        *("-p", "timeout", f"--timeout={TEST_TIMEOUT_SECONDS}", "--timeout-method=thread"),
        *("-o", f"faulthandler_timeout={TEST_TIMEOUT_SECONDS / 2}"),
        *arguments,
        stop_signal=signal.SIGINT,  # pytest then reports its partial results.
    )
    last_line = process.stdout.strip().rpartition("\n")[2]
    summary = ", ".join(re.findall(r"\d+ (?:failed|passed|skipped|error)", last_line))
    if "failed" in summary or "error" in summary or process.status not in (0, None):
        verdict = Verdict.FAILED
    elif process.status is None:
        verdict = Verdict.TIMED_OUT
    else:
        verdict = Verdict.PASSED if "passed" in summary else Verdict.SKIPPED
    details = join_paragraphs(
        format_code_block(process.stdout, 1500), format_code_block(process.stderr, 300)
    )
    return PartResult(verdict, summary or str(process), details)


def run_distributed_check(context: CheckContext) -> PartResult:
    """Run the distributed script on one rank per GPU."""
    world_size = 2 if context.rehearse else context.gpu_count or 1
    run_rank = partial(
        context.run_script, "distributed", context.scratch_directory / "store", world_size
    )
    with ThreadPoolExecutor(world_size) as pool:
        return evaluate_processes(*pool.map(run_rank, range(world_size)))


def compile_speed_kernels(context: CheckContext) -> PartResult:
    """Fill Triton's disk cache on all cores, so that the timed parts only have to measure."""
    worker_count = 1 if context.rehearse else min(CORE_COUNT, 16)
    run_worker = partial(context.run_script, "precompile", worker_count)
    with ThreadPoolExecutor(worker_count) as pool:
        return evaluate_processes(*pool.map(run_worker, range(worker_count)))


def make_script_part(name: str) -> Part:
    """Return a part that runs this package's module `name`."""
    return Part(name, lambda context: evaluate_processes(context.run_script(name)))


# Each stage, with its fraction of the remaining time.
STAGES = [
    (0.2, [Part("machine", check_machine)]),
    (
        0.5,
        [
            Part("self-check", run_self_check),
            make_script_part("training"),
            Part("distributed", run_distributed_check),
            Part("capture", partial(run_device_tests, CAPTURE_FILES, [], 0.25)),
            Part("tests", partial(run_device_tests, UNSAMPLED_FILES, SAMPLED_FILES, 0.75)),
        ],
    ),
    (0.35, [Part("compile", compile_speed_kernels)]),
    (0.5, [make_script_part("speed")]),
    (0.3, [make_script_part("offload")]),
    (0.6, [make_script_part("iterations")]),
    (1.0, [make_script_part("peers")]),
]
