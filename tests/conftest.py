import importlib.util
import sys
from functools import cache
from unittest import mock

import pytest
import torch

from schuss.compiler import partitioner
from schuss.lowering import layout, trace
from schuss.optimizers import OPTIMIZERS_BY_NAME

from support.accelerator import simulate_accelerator
from support.selection import (  # noqa: F401
    CAPABILITIES,
    USES_INTERPRETER,
    pytest_collection_modifyitems,
    pytest_terminal_summary,
)

if not CAPABILITIES["Triton"]:  # these cannot even be imported
    collect_ignore_glob = ["*test_triton*.py", "*test_capture.py", "*test_gpu_check.py"]

if importlib.util.find_spec("hypothesis"):  # `make gpu-check` does without
    from hypothesis import HealthCheck, Phase, settings

    _common = dict(deadline=None, database=None, suppress_health_check=list(HealthCheck))
    _phases = (Phase.explicit, Phase.generate)  # shrinking takes minutes, and `make fuzz` does it
    settings.register_profile("quick", max_examples=25, derandomize=True, phases=_phases, **_common)
    settings.register_profile("long", max_examples=1500, **_common)
    settings.load_profile("quick")

needs = pytest.mark.needs


@pytest.fixture(
    params=[
        pytest.param(("torch", "cpu"), id="torch"),
        pytest.param(("llvm", "cpu"), id="llvm"),
        pytest.param(("llvm", "remote"), id="llvm-remote", marks=pytest.mark.slow),
        pytest.param(
            ("triton", "cpu"), id="triton-interpreter", marks=needs("Triton's interpreter")
        ),
        pytest.param(("triton", "cuda"), id="triton-cuda", marks=needs("Triton", "CUDA")),
        pytest.param(("torch", "cuda"), id="torch-cuda", marks=needs("CUDA")),
    ]
)
def backend(request):
    """Yield the name of each backend, with its device as the default device."""
    name, device = request.param
    if device == "cpu":
        yield name
    elif device == "remote":
        with simulate_accelerator():
            yield name
    else:
        with torch.device(device):
            yield name


@pytest.fixture
def long_run_backend(backend):
    """Return `backend`, for tests that are too long to run in Triton's interpreter."""
    return backend


@pytest.fixture
def exact_arithmetic(monkeypatch):
    """Disable FMA and approximations, so that backends agree bitwise in low precision too."""
    monkeypatch.setattr(partitioner, "relax_precision", lambda graph: graph.nodes)
    monkeypatch.setattr(trace, "_get_trace_cache", cache(lambda key: {}))
    layout.compute_layout.cache_clear()
    yield
    layout.compute_layout.cache_clear()


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def restore_optimizer_registry():
    """Remove the optimizers that a test registers."""
    with mock.patch.dict(OPTIMIZERS_BY_NAME):
        yield


@pytest.fixture(autouse=True)
def reset_accelerate_state():
    """Reset accelerate's process-wide state, such as an unfinished data loader."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
