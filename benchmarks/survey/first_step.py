"""Times the import, construction and first step of AdamW in a new process.

python -m benchmarks.survey.first_step llama schuss
"""

import argparse
import compileall
import importlib
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.measure import CLOCKS, CPU, TimedStep, Timings
from benchmarks.survey.models import TASK_BUILDERS

_LIBRARIES = {"schuss": ("schuss", {}), "baseline": ("torch.optim", {"fused": True})}


def measure_first_steps(model_name: str, clock_name: str, rounds: int) -> Timings:
    """Return the timings of "schuss" and "baseline", each in `rounds` new processes."""
    package_directory = importlib.import_module("schuss").__path__[0]
    compileall.compile_dir(package_directory, quiet=1)  # An installation has bytecode too.
    seconds: dict[str, dict[int, float]] = {label: {} for label in _LIBRARIES}
    options = ["--clock", clock_name, "--threads", str(torch.get_num_threads())]
    for round_index in range(rounds):
        for label in _LIBRARIES:
            command = [sys.executable, "-m", __name__, model_name, label, *options]
            output = subprocess.check_output(command, cwd=Path(__file__).parents[2])
            seconds[label][round_index] = float(output)
    return Timings(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=TASK_BUILDERS)
    parser.add_argument("library", choices=_LIBRARIES)
    parser.add_argument("--clock", choices=CLOCKS, default="wall")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    task = TASK_BUILDERS[args.model]()
    task.compute_loss().backward()
    module_name, options = _LIBRARIES[args.library]

    def run_first_step() -> None:
        importlib.import_module(module_name).AdamW(task.model.parameters(), **options).step()

    print(CLOCKS[args.clock](TimedStep(run_first_step), CPU))


if __name__ == "__main__":
    main()
