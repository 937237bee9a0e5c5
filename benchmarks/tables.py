"""Markdown output for the docs."""

import platform
import re
from collections.abc import Sequence
from pathlib import Path

import torch


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print a Markdown table whose first column is left-aligned and the others right-aligned."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    separator = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    for label, *cells in (header, separator, *rows):
        aligned_cells = (cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True))
        print("|", " | ".join([label.ljust(widths[0]), *aligned_cells]), "|")
    print(flush=True)


def format_duration(seconds: float) -> str:
    """Return `seconds` in s, ms or µs, with three significant digits."""
    rounded_seconds = float(f"{seconds:.3g}")
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if abs(rounded_seconds) >= scale:
            return f"{rounded_seconds / scale:,g} {unit}"
    return f"{rounded_seconds / 1e-6:g} µs"


def describe_machine(device: torch.device) -> str:
    """Return the hardware's name and the torch version, and for a CPU the thread count."""
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", text, re.MULTILINE))
    cpu = platform.machine()
    if len(fields) == 3:  # A virtual machine's "model name" may omit the generation.
        cpu = f"{fields['model name']}, family {fields['cpu family']}, model {fields['model']}"
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{cpu} ({capability}), {torch.get_num_threads()} threads, torch {torch.__version__}"
