"""Makes the CPU behave asynchronously like a GPU, so that tests can check that without one."""

from contextlib import contextmanager
from unittest import mock
from weakref import WeakSet

import torch

from schuss.backends import transfer


@contextmanager
def simulate_accelerator():
    """Treat the CPU as an accelerator: step counts stay on the device, and are not read.

    An `AsyncHostCopy` completes as late as possible: when it or the device is synchronized.
    """
    pending_events, original_init = WeakSet(), transfer.AsyncHostCopy.__init__

    class Event:
        def query(self):
            return self not in pending_events

        def synchronize(*_):
            pending_events.clear()

    def init_with_pending_event(host_copy, tensor):
        original_init(host_copy, tensor)
        if tensor.is_cpu:
            pending_events.add(event := Event())
            host_copy._event = event

    with (
        mock.patch.object(transfer, "_HOST_DEVICE_TYPE", None),
        mock.patch.object(transfer.AsyncHostCopy, "__init__", init_with_pending_event),
        mock.patch.object(torch.cpu, "synchronize", Event.synchronize),
    ):
        yield
