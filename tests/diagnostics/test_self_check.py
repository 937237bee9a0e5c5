"""The report and exit status of `python -m schuss`."""

import re
import runpy
import sys

import pytest
import torch

import schuss
from schuss import backends
from schuss.diagnostics import self_check

from support.cases import CLASSES_BY_ALGORITHM


@pytest.fixture
def run_command(monkeypatch, capsys):
    """Return a function that runs a shortened `python -m schuss`, and gives (status, output)."""
    monkeypatch.setattr(self_check, "_TIMED_SHAPES", ((8, 8), (8,)))
    monkeypatch.setattr(self_check, "_TIMED_STEPS", 2)

    def run_main(*arguments):
        monkeypatch.setattr(sys, "argv", ["schuss", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            runpy.run_module("schuss", run_name="__main__")
        return exit_info.value.code, capsys.readouterr().out

    return run_main


@pytest.fixture
def without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "schuss.backends.triton.launcher", None)


def get_section(output, title):
    (match,) = (paragraph for paragraph in output.split("\n\n") if paragraph.startswith(title))
    return match


@pytest.mark.slow
def test_checks_every_optimizer_on_every_available_backend(run_command):
    status, output = run_command()
    assert status == 0, output
    assert torch.__version__ in get_section(output, "Versions")
    available = re.findall(r"(\w+) +runs on (\S+?),?\s", get_section(output, "Backends") + "\n")
    assert {("torch", "cpu"), ("llvm", "cpu")} <= set(available)
    for backend, device in available:
        errors = get_section(output, f"Error of the {backend} backend on {device}")
        assert set(CLASSES_BY_ALGORITHM) <= set(re.findall(r"^  (\S+) +\d\.\de-\d+$", errors, re.M))
    assert re.search(
        r"AdamW .* ms llvm .* ms torch fused", get_section(output, "Median step on cpu")
    )


@pytest.mark.usefixtures("without_triton")
def test_missing_backend_is_reported_without_failing(run_command):
    status, output = run_command()
    assert status == 0
    assert re.search(r"triton +not available: .*ModuleNotFoundError", output)


def test_versions_come_from_imported_modules(monkeypatch, tmp_path):
    monkeypatch.setattr(torch, "__version__", "2.10.0+cu128")
    monkeypatch.setitem(sys.modules, "triton", None)
    (tmp_path / "llvmlite.py").write_text("raise OSError('no library')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "llvmlite", raising=False)
    versions = self_check._collect_versions([])
    assert versions["torch"] == "2.10.0+cu128"
    assert versions["triton"] == "not installed"
    assert versions["llvmlite"] == "cannot be imported (OSError: no library)"


def run_with_wrong_lr(batch, run):
    batch.host_scalars[:, batch.program.host_scalars.index("lr")] *= 1.01
    run(batch)


def run_with_nan(batch, run):
    batch.host_scalars[:] = float("nan")
    run(batch)


def raise_os_error(batch, run):
    raise OSError("no executable memory")


@pytest.mark.slow
@pytest.mark.usefixtures("without_triton")
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (run_with_wrong_lr, r"the error is \d"),
        (run_with_nan, "the error is nan"),
        (raise_os_error, "no executable memory"),
    ],
)
def test_faulty_backend_fails_and_others_are_still_checked(
    fault, message, run_command, monkeypatch
):
    monkeypatch.setattr(self_check, "OPTIMIZERS_BY_NAME", {"lion": schuss.Lion})
    llvm = backends.load_backend("llvm")
    run = llvm.run_kernels
    monkeypatch.setattr(
        llvm, "run_kernels", lambda batch, passes: fault(batch, lambda b: run(b, passes))
    )
    status, output = run_command()
    assert status == 1
    assert re.search(f"Lion +FAILED .*{message}", get_section(output, "Error of the llvm backend"))
    assert "FAILED" not in get_section(output, "Error of the torch backend on cpu")


@pytest.mark.usefixtures("without_triton")
def test_no_timing_flag_skips_timing(run_command):
    status, output = run_command("--no-timing")
    assert status == 0
    assert "Error of the llvm backend" in output
    assert "Median step" not in output


def test_unknown_argument_exits_with_usage_error(run_command):
    assert run_command("--fast") == (2, "")
