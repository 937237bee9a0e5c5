"""Defers SIGINT, so that Ctrl-C cannot interrupt a step or a weight swap midway."""

from contextlib import ExitStack
from signal import SIGINT
from typing import Any

from schuss._torch_internals import get_signal_handler, set_signal_handler


class SigintBlocker:
    """A context manager that defers the SIGINT handler until the block exits.

    It is a class because `contextmanager` is too slow for a step in backward, which enters it
    often.
    """

    _deferred_signal: tuple[Any, ...] = ()

    def __enter__(self) -> None:
        self._handler = get_signal_handler(SIGINT)
        if callable(self._handler):
            try:
                set_signal_handler(SIGINT, self._defer_signal)
            except ValueError:  # This is not the main thread, so it receives no signals.
                self._handler = None

    def _defer_signal(self, *args: Any) -> None:
        self._deferred_signal = args

    def __exit__(self, *exception: object) -> None:
        if callable(self._handler):
            set_signal_handler(SIGINT, self._handler)
            if self._deferred_signal:
                self._handler(*self._deferred_signal)


class UninterruptibleExitStack(ExitStack):
    """An `ExitStack` that defers SIGINT while it unwinds, and suppresses no exception."""

    def __exit__(self, *exception: Any) -> None:
        with SigintBlocker():
            super().__exit__(*exception)
