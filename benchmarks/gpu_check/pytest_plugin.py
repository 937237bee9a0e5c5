"""Selects a sample of the tests for one device, and restarts a worker after a GPU fault."""

import os
import sys
import zlib
from collections import Counter
from pathlib import Path

import pytest

TESTS_REQUIRING_PEERS = {"test_lion_matches_lion_pytorch", "test_adaptive_clip_matches_timm"}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--device", help="deselect the cases for other devices")
    parser.addoption("--whole", action="append", default=[], help="a file that is not sampled")
    parser.addoption("--cases", type=int, help="cases per sampled test with a `backend`")
    parser.addoption("--most", type=int, help="the maximum number of tests")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Function]) -> None:
    """Sample the cases, and order them so that a timeout drops only the later cases of a test."""
    option = config.option
    unsampled_paths = {Path(name).resolve() for name in option.whole}
    case_counts: Counter[tuple[str, str | None]] = Counter()
    case_ordinals = {}
    # Hash order makes different tests sample different optimizers and formats.
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
        backend_param = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        backend, device = (
            backend_param if isinstance(backend_param, tuple) else (None, option.device)
        )
        if (
            device != option.device
            or backend == "llvm"
            or item.originalname in TESTS_REQUIRING_PEERS
        ):
            continue
        test_key = (item.nodeid.partition("[")[0], backend)
        case_counts[test_key] += 1
        if item.path in unsampled_paths or case_counts[test_key] <= {
            "triton": option.cases,
            "torch": 1,
        }.get(backend, 0):
            case_ordinals[item] = case_counts[test_key]
    items[:] = sorted((item for item in items if item in case_ordinals), key=case_ordinals.get)[
        : option.most
    ]


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item: pytest.Item) -> None:
    """Exit the worker if CUDA is unusable, as it is after an illegal memory access."""
    if item.config.option.device != "cuda":
        return
    import torch

    try:
        torch.ones(1, device="cuda").item()
        torch.cuda.synchronize()
    except Exception as error:
        with item.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
            print(f"CUDA is unusable after {item.nodeid}: {error}", file=sys.stderr, flush=True)
        os._exit(1)  # pytest-xdist fails this test, and starts another worker
