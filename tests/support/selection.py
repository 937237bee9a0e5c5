"""Hooks for conftest.py: which cases exist on this machine, and which of them are slow.

`make test` leaves out the slow ones. Selection uses marks, fixtures and parameters, never a
test's location. CONTRIBUTING.md says how to use the marks.
"""

import os
import platform
import shutil
import sys
from collections import defaultdict

import pytest
import torch

from support.cases import CLASSES_BY_ALGORITHM

HAS_CUDA = torch.cuda.is_available()
if not HAS_CUDA:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when triton is first imported
USES_INTERPRETER = os.environ.get("TRITON_INTERPRET") == "1"
IS_LINUX = sys.platform == "linux"

# What `pytest.mark.needs` may name. No package is among them: a missing one must fail.
CAPABILITIES = {
    "CUDA": HAS_CUDA and not USES_INTERPRETER,
    "Triton": IS_LINUX,  # where the `test` extra installs it
    "Triton's interpreter": IS_LINUX and USES_INTERPRETER,
    "the fake CUDA driver": IS_LINUX and not HAS_CUDA and bool(shutil.which("cc")),
    "TorchScript": hasattr(torch.jit, "script"),  # which newer releases of torch lack
    "Linux": IS_LINUX,
    "x86": platform.machine().lower() in ("x86_64", "amd64"),
}
INTERPRETER_BACKEND = ("triton", "cpu")  # as the fixture `backend` has it
RULES = {name.lower(): name for name in CLASSES_BY_ALGORITHM}

# One rule of each kind. `make test` runs rule-independent tests only on these.
REPRESENTATIVE_RULES = {
    "AdamW",  # elementwise
    "LAMB",  # with norms, in two passes
    "Adafactor",  # with state for rows and columns
    "Muon",  # with calls of torch
    "Prodigy",  # with totals, and state that a group shares
    "ScheduleFreeAdamW",  # with a copy of the weights, and two modes
}


def get_test_parameter(item: pytest.Item, name: str) -> object:
    return item.callspec.params.get(name) if hasattr(item, "callspec") else None


def get_rule_name(item: pytest.Item) -> str | None:
    """Return the algorithm of a test's `case` or case-insensitive `name` parameter."""
    name = getattr(get_test_parameter(item, "case"), "name", None) or get_test_parameter(
        item, "name"
    )
    return RULES.get(name.lower()) if isinstance(name, str) else None


def is_runnable(item: pytest.Item) -> bool:
    if not all(
        CAPABILITIES[capability] for mark in item.iter_markers("needs") for capability in mark.args
    ):
        return False
    is_long = "long_run_backend" in item.fixturenames
    return not (is_long and get_test_parameter(item, "backend") == INTERPRETER_BACKEND)


def is_redundant_rule_case(item: pytest.Item, rules: set[str | None]) -> bool:
    """Return whether `item` covers a non-representative rule of a test over many `rules`."""
    if len(rules) <= len(REPRESENTATIVE_RULES) or not rules & REPRESENTATIVE_RULES:
        return False
    return get_rule_name(item) not in REPRESENTATIVE_RULES and not item.get_closest_marker(
        "every_rule"
    )


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items[:] = filter(is_runnable, items)
    tests = defaultdict(list)
    for item in items:
        tests[item.nodeid.partition("[")[0]].append(item)
    for cases in tests.values():
        rules = set(map(get_rule_name, cases))
        for item in cases:
            # The Triton backend's own tests run in the interpreter, and take no `backend`.
            if get_test_parameter(item, "backend") == INTERPRETER_BACKEND or is_redundant_rule_case(
                item, rules
            ):
                item.add_marker("slow")


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    untested = [capability for capability, present in CAPABILITIES.items() if not present]
    if terminalreporter.config.option.markexpr == "not slow":
        untested.append("the slow cases, which `make test-all` runs")
    if untested:
        terminalreporter.write_line(f"Not tested: {'; '.join(untested)}.")
