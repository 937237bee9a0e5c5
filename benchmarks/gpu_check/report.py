"""The Markdown report. It is rewritten with each result, so that a killed run leaves one too."""

import enum
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

REHEARSAL_NOTICE = (
    "**A rehearsal on the CPU, under Triton's interpreter: the timings are not valid.**"
)


class Verdict(enum.Enum):
    PASSED = "passed"
    FAILED = "FAILED"
    TIMED_OUT = "TIMED OUT"
    SKIPPED = "SKIPPED"
    UNFINISHED = "NOT FINISHED"


@dataclass(frozen=True)
class PartResult:
    """The verdict of one part, with a one-line summary and Markdown details."""

    verdict: Verdict
    summary: str = ""
    details: str = ""
    seconds: float = 0.0


def format_row(*cells: object) -> str:
    """Return a Markdown table row, with whitespace collapsed and pipes escaped."""
    return (
        "| " + " | ".join(" ".join(str(cell).split()).replace("|", "\\|") for cell in cells) + " |"
    )


def format_header(*cells: str) -> str:
    """Return a Markdown table's header row and separator row."""
    return format_row(*cells) + "\n" + format_row(*["---"] * len(cells))


def format_code_block(text: str, max_lines: int = 150) -> str:
    """Return `text` as a fenced block, without its middle if it exceeds `max_lines`."""
    lines = [line[:400] for line in text.rstrip().lstrip("\n").splitlines()]
    if len(lines) > max_lines:
        omission = f"[{len(lines) - max_lines} lines omitted]"
        lines = [*lines[: max_lines // 3], omission, *lines[max_lines // 3 - max_lines :]]
    return "\n".join(["````", *lines, "````"]) if lines else ""


def join_paragraphs(*texts: str) -> str:
    """Join the non-empty `texts` with blank lines."""
    return "\n\n".join(text.strip() for text in texts if text.strip())


class Report:
    """The results of all parts, mirrored in the file `path`."""

    def __init__(self, path: Path, names: Sequence[str], rehearse: bool) -> None:
        self.path = path
        self.rehearse = rehearse
        self.start = time.time()
        self._lock = threading.Lock()
        self.results = dict.fromkeys(names, PartResult(Verdict.UNFINISHED))
        path.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    @property
    def passed(self) -> bool:
        return all(result.verdict is Verdict.PASSED for result in self.results.values())

    def add(self, name: str, result: PartResult) -> None:
        """Record the result of the part `name`, and rewrite the file."""
        with self._lock:
            self.results[name] = result
            self._write()

    def add_partial_output(self, name: str, output: str) -> None:
        """Record what the part `name` has printed so far."""
        self.add(name, PartResult(Verdict.UNFINISHED, details=output))

    def format_overview(self) -> str:
        """Return the title and the table of verdicts."""
        start_time = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(self.start))
        rows = [
            format_row(name, result.verdict.value, f"{result.seconds:.0f}", result.summary)
            for name, result in self.results.items()
        ]
        return join_paragraphs(
            f"# GPU check: {'passed' if self.passed else 'NOT PASSED'}",
            REHEARSAL_NOTICE if self.rehearse else "",
            f"It began at {start_time}, and has taken {time.time() - self.start:.0f} s.",
            "\n".join([format_header("part", "verdict", "seconds", "summary"), *rows]),
        )

    def _write(self) -> None:
        sections = [
            join_paragraphs(f"## {name}: {result.verdict.value}", result.details or result.summary)
            for name, result in self.results.items()
        ]
        self.path.write_text(
            join_paragraphs(self.format_overview(), *sections) + "\n", encoding="utf-8"
        )
