"""Prints the versions and the hardware, and writes each GPU's free memory to a file."""

import importlib
import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.gpu_check.processes import CORE_COUNT
from benchmarks.gpu_check.report import format_header, format_row
from benchmarks.tables import describe_machine


def read_command_output(*command: str) -> str:
    """Return the standard output of `command`, or a note that it is not installed."""
    if not shutil.which(command[0]):
        return f"{command[0]} is not installed"
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or "unknown"


def main(device: str, memory_path: Path) -> None:
    print(format_header("component", "version"))
    print(format_row("commit", read_command_output("git", "describe", "--always", "--dirty")))
    print(format_row("python", f"{platform.python_version()}, {sys.executable}"))
    print(format_row("system", platform.platform()))
    print(format_row("cpu", f"{CORE_COUNT} cores of {describe_machine(torch.device('cpu'))}"))
    gpu_indices = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    free_gib = [torch.cuda.mem_get_info(index)[0] / 2**30 for index in gpu_indices]
    memory_path.write_text(json.dumps(free_gib))
    if device == "cuda" and not gpu_indices:
        sys.exit("torch finds no GPU. --rehearse runs the check on the CPU")
    for index in gpu_indices:
        properties = torch.cuda.get_device_properties(index)
        capability = f"capability {properties.major}.{properties.minor}"
        description = f"{properties.name}, {capability}, {properties.multi_processor_count} SMs"
        memory = f"{free_gib[index]:.1f} of {properties.total_memory / 2**30:.1f} GiB free"
        print(format_row(f"cuda:{index}", f"{description}, {memory}"))
    if gpu_indices:
        driver = read_command_output(
            "nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"
        )
        print(format_row("driver", driver))
        print(format_row("runtime", torch.version.cuda or torch.version.hip))
    for name in ("numpy", "triton", "llvmlite", "pytest", "xdist", "schuss"):
        print(format_row(name, importlib.import_module(name).__version__))
    # The self-check tolerates a missing backend. This also builds Triton's driver module only once.
    importlib.import_module("schuss.backends").load_backend("triton")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
