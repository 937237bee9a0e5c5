"""Sets up accelerate's global state for tests on the CPU."""

import os
from contextlib import contextmanager

import pytest
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState, GradientState


def reset_accelerate():
    """Clear the global state, which would carry one test's settings into the next."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@contextmanager
def enable_fsdp_on_cpu():
    """Make accelerate apply its FSDP plugin, as it does when the processes have accelerators."""
    initialize = AcceleratorState.__init__

    def initialize_with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        initialize(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            if state.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state.mixed_precision)
            state.fsdp_plugin = fsdp_plugin
            state.distributed_type = DistributedType.FSDP
            PartialState().distributed_type = DistributedType.FSDP

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", os.environ | {"ACCELERATE_USE_CPU": "true"})
        patch.setattr(AcceleratorState, "__init__", initialize_with_fsdp)
        reset_accelerate()
        try:
            yield
        finally:
            reset_accelerate()
