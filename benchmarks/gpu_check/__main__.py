"""Checks schuss on the GPUs of this machine, within a time limit, and writes one report.

make gpu-check [ARGS="--only speed --report report.md"]

It needs torch, numpy, Triton, llvmlite, pytest, pytest-xdist and pytest-timeout. The exit status is
0 only if every part passed.
"""

import argparse
import os
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.gpu_check.parts import STAGES, CheckContext, Part
from benchmarks.gpu_check.processes import CORE_COUNT, ROOT, ProcessRunner, build_environment
from benchmarks.gpu_check.report import PartResult, Report, Verdict, format_code_block


def run_part(part: Part, context: CheckContext, report: Report) -> PartResult:
    """Run one part and return its timed result. An exception becomes a failed result."""
    start = time.monotonic()
    if context.runner.is_expired():
        return PartResult(Verdict.SKIPPED, "the time limit was reached")
    if context.gpu_count == 0 and not context.rehearse:
        return PartResult(Verdict.SKIPPED, "there is no GPU")
    runner = replace(context.runner, on_output=partial(report.add_partial_output, part.name))
    try:
        result = part.run(replace(context, runner=runner))
    except Exception:
        result = PartResult(
            Verdict.FAILED, "the check itself failed", format_code_block(traceback.format_exc())
        )
    return replace(result, seconds=time.monotonic() - start)


def run_stages(
    stages: Sequence[tuple[float, list[Part]]], context: CheckContext, report: Report
) -> None:
    """Run each stage's parts concurrently, within its fraction of the remaining time."""
    for time_fraction, parts in stages:
        stage_context = replace(context, runner=context.runner.with_time_share(time_fraction))
        with ThreadPoolExecutor(CORE_COUNT) as pool:
            part_by_future = {
                pool.submit(run_part, part, stage_context, report): part for part in parts
            }
            for future in as_completed(part_by_future):
                name = part_by_future[future].name
                result = future.result()
                report.add(name, result)
                print(f"{name}: {result.verdict.value}. {result.summary}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu_check",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    machine_part, *names = (part.name for _, parts in STAGES for part in parts)
    default_report = Path(os.environ.get("OUT") or ROOT / "runs") / "gpu-check.md"
    parser.add_argument(
        "--report", type=Path, default=default_report, help="default: in $OUT, or in runs/"
    )
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--seconds", type=float, default=560, help="the total time limit")
    parser.add_argument("--cases", type=int, default=3, help="cases per parametrized test")
    parser.add_argument("--rehearse", action="store_true", help="run tiny cases on the CPU")
    args = parser.parse_args()

    selected_names = {machine_part, *args.only}
    stages = [
        (time_fraction, [part for part in parts if part.name in selected_names])
        for time_fraction, parts in STAGES
    ]
    runner = ProcessRunner(time.monotonic() + args.seconds, build_environment(args.rehearse))
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda *_: runner.interrupted.set())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A timeout sends SIGABRT.
    report = Report(
        args.report,
        [name for name in (machine_part, *names) if name in selected_names],
        args.rehearse,
    )
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch_directory:
        context = CheckContext(runner, Path(scratch_directory), args.rehearse, args.cases)
        run_stages([stage for stage in stages if stage[1]], context, report)
    print(f"\n{report.format_overview()}\n\nThe report is in {args.report}")
    return 0 if report.passed else 1


if __name__ == "__main__":
    sys.exit(main())
