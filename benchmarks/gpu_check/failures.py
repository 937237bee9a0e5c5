"""Collects a script's failures, so that it continues after one and reports all at exit."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import schuss
from benchmarks.gpu_check.report import format_row


class FailureCollector:
    def __init__(self) -> None:
        self.failures: list[str] = []

    @contextmanager
    def capture_failure(self, name: str) -> Iterator[None]:
        """Record and print an exception from the block as the failure `name`, and suppress it."""
        try:
            yield
        except Exception as error:
            self.failures.append(name)
            print(format_row(name, f"FAILED: {type(error).__name__}: {str(error)[:200]}"))
            print(f"{name}: {traceback.format_exc()}", file=sys.stderr)

    def check_limit(self, name: str, value: float, limit: float) -> str:
        """Return a table cell for `value <= limit`. Record a failure otherwise, also for NaN."""
        if value <= limit:
            return f"{limit:g}: met"
        self.failures.append(name)
        return f"{limit:g}: MISSED"

    def exit(self) -> None:
        """Exit with status 0, or with the names of the failures."""
        sys.exit(f"{len(self.failures)} failed: {'; '.join(self.failures)}" if self.failures else 0)


def require_triton(optimizer: schuss.Optimizer) -> None:
    """Raise if any group was updated by a backend other than Triton."""
    for group in optimizer.report().rows:
        if group.backend != "triton":
            raise RuntimeError(f"the {group.backend} backend ran: {group.reason}")
