"""`make gpu-check` runs every part, continues after failures, and reports each verdict."""

import os
import re
import signal
import subprocess
import sys
import time
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
import torch

import schuss
from benchmarks.gpu_check import cases, parts, speed
from benchmarks.gpu_check.__main__ import run_stages
from benchmarks.gpu_check.failures import FailureCollector, require_triton
from benchmarks.gpu_check.processes import ROOT, ProcessRunner, build_environment
from benchmarks.gpu_check.report import Report, Verdict, format_code_block
from schuss.backends.triton import library

from support.cases import make_weights, run_steps

pytestmark = pytest.mark.slow

PART_NAMES = [
    "machine",
    "self-check",
    "training",
    "distributed",
    "capture",
    "tests",
    "compile",
    "speed",
    "offload",
    "iterations",
    "peers",
]
# The packages that the GPU machines have, with their dependencies.
AVAILABLE_PACKAGES = """torch torchgen functorch numpy triton llvmlite pytest _pytest py pluggy
iniconfig packaging pygments filelock fsspec jinja2 markupsafe mpmath networkx sympy
setuptools _distutils_hack typing_extensions cuda nvidia xdist execnet pytest_timeout"""


def run_gpu_check(directory, *arguments, **variables):
    """Run the command, and return its exit status, its verdicts and its report."""
    command = [sys.executable, "-m", "benchmarks.gpu_check", *arguments]
    status = subprocess.run(command, cwd=ROOT, env=os.environ | variables).returncode
    text = (directory / "gpu-check.md").read_text()
    return status, parse_verdicts(text), text


def parse_verdicts(text):
    return dict(re.findall("^## (.*): (.*)", text, re.MULTILINE))


def make_runner(seconds=120, **variables):
    return ProcessRunner(time.monotonic() + seconds, build_environment(rehearse=True) | variables)


def test_rehearsal_passes_every_part_with_only_the_required_packages(tmp_path):
    installed = {name for name in packages_distributions() if name.isidentifier()}
    missing = installed - {*AVAILABLE_PACKAGES.split(), "schuss", "__pycache__"}
    assert {"hypothesis", "timm", "tqdm", "lion_pytorch"} <= missing
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({missing - sys.stdlib_module_names}))"
    )
    arguments = "--rehearse", "--seconds", "550", "--report", tmp_path / "gpu-check.md"
    status, verdicts, text = run_gpu_check(tmp_path, *arguments, PYTHONPATH=str(tmp_path))
    assert (status, verdicts) == (0, dict.fromkeys(PART_NAMES, "passed")), text
    assert "the timings are not valid" in text
    rows = ["schuss, bfloat16, int8 state", "FSDP2, LAMB, clipped", "DDP, LAMB, clipped"]
    rows.append("torch AdamW fused, bfloat16")
    for name in [*rows, *cases.list_tables(torch.device("cpu"))[0].cases]:
        assert f"\n| {name} | " in text
    assert not re.search(r"\d+ skipped", text)


def test_check_fails_and_reports_a_missing_gpu(tmp_path):
    status, verdicts, text = run_gpu_check(tmp_path, OUT=str(tmp_path), CUDA_VISIBLE_DEVICES="")
    assert (status, verdicts) == (1, dict.fromkeys(PART_NAMES, "SKIPPED") | {"machine": "FAILED"})
    assert "torch finds no GPU" in text
    assert "timings are not valid" not in text


def make_part(name, code):
    return parts.Part(
        name, lambda context: parts.evaluate_processes(context.runner.run_python("-c", code))
    )


def test_later_parts_run_after_a_failure_a_crash_and_a_timeout(tmp_path):
    path = tmp_path / "report.md"
    child = tmp_path / "child"
    hang_code = f"""
import signal, subprocess, time
ignore_abort = lambda: signal.signal(signal.SIGABRT, signal.SIG_IGN)
with open({str(child)!r}, "w") as file:
    print(subprocess.Popen(["sleep", "100"], preexec_fn=ignore_abort).pid, file=file)
print("so far")
def stuck(): time.sleep(100)
stuck()"""
    stages = [
        (
            1,
            [
                make_part("fails", "raise ValueError('a | b')"),
                parts.Part("faulty", lambda _: 1 / 0),
            ],
        ),
        (1, [make_part("crashes", "import os; os.kill(os.getpid(), 9)")]),
        (0.03, [make_part("hangs", hang_code)]),
        (0, [make_part("late", "")]),
        (
            1,
            [
                make_part(
                    "reads", f"print(open({str(path)!r}).read().count('## reads: NOT FINISHED'))"
                )
            ],
        ),
    ]
    report = Report(path, [part.name for _, stage in stages for part in stage], rehearse=False)
    run_stages(stages, parts.CheckContext(make_runner(100), tmp_path), report)
    text = path.read_text()
    failed = dict.fromkeys(["fails", "faulty", "crashes"], "FAILED")
    assert parse_verdicts(text) == failed | {
        "hangs": "TIMED OUT",
        "late": "SKIPPED",
        "reads": "passed",
    }
    assert text.startswith("# GPU check: NOT PASSED")
    assert text.endswith("## reads: passed\n\n1\n")
    for expected_text in (
        r"ValueError: a \| b |",
        "ZeroDivisionError",
        "Killed",
        "so far",
        "in stuck",
    ):
        assert expected_text in text
    stat = Path(f"/proc/{int(child.read_text())}/stat")
    time.sleep(0.2)
    assert not stat.exists() or stat.read_text().split()[2] == "Z"


def test_output_reaches_the_report_while_its_part_runs(tmp_path):
    path = tmp_path / "report.md"
    code = f"""
import time
print("first", "row")
while "first row" not in open({str(path)!r}).read(): time.sleep(0.05)"""
    report = Report(path, ["waits"], rehearse=False)
    context = parts.CheckContext(make_runner(20), tmp_path)
    run_stages([(1, [make_part("waits", code)])], context, report)
    assert report.passed


def test_installed_peer_is_timed_and_a_failing_one_is_reported(monkeypatch, capsys):
    monkeypatch.setattr(cases, "is_installed", lambda name: name.startswith("optimi."))
    monkeypatch.setitem(cases.BASELINE_BUILDERS, cases.OPTIMI_ADAMW, lambda params: list)
    monkeypatch.setitem(cases.BASELINE_BUILDERS, cases.OPTIMI_LION, lambda params: 1 / 0)
    device = torch.device("cpu" if library.INTERPRETED else "cuda")
    failures = FailureCollector()
    speed.print_tables(cases.list_peer_tables(device)[:1], device, failures)
    assert len(re.findall(r"\| optimi.AdamW \| \d", capsys.readouterr().out)) == 2
    assert failures.failures == ["Lion / optimi.Lion"]


def test_interrupt_stops_the_parts_and_writes_a_report(tmp_path):
    (tmp_path / "torch.py").write_text(
        "import os, time; os.kill(os.getppid(), 15); time.sleep(100)"
    )
    status, verdicts, _ = run_gpu_check(tmp_path, OUT=str(tmp_path), PYTHONPATH=str(tmp_path))
    assert (status, verdicts) == (
        1,
        dict.fromkeys(PART_NAMES, "SKIPPED") | {"machine": "TIMED OUT"},
    )


def run_test_files(directory, unsampled, sampled="", seconds=120, processes=1, device="cpu"):
    """Write two test files, and return the result of `run_pytest` on them."""
    (directory / "pytest.ini").touch()
    for name, code in {"test_whole.py": unsampled, "test_sampled.py": sampled}.items():
        (directory / name).write_text(f"import os, pytest, time\n{code}")
    selection = f"--device={device}", "--cases=2", f"--whole={directory}/test_whole.py"
    files = f"{directory}/test_whole.py", f"{directory}/test_sampled.py"
    runner = make_runner(seconds, PYTHONPATH=f"{ROOT}:{directory}")
    return parts.run_pytest(runner, processes, *selection, *files)


def test_each_selected_test_runs_exactly_once(tmp_path):
    code = f"""
@pytest.mark.parametrize("case", range(4))
@pytest.mark.parametrize("backend", [("triton", "cpu"), ("torch", "cpu"), ("triton", "cuda")])
def test_on_backends(backend, case):
    with open("{tmp_path}/ran", "a") as file:
        file.write(f"{{__name__}}-{{backend[0]}}-{{backend[1]}} ")
def test_plain(): assert __name__ == "test_whole"
"""
    result = run_test_files(tmp_path, code, code, processes=2)
    assert (result.verdict, result.summary) == (Verdict.PASSED, "12 passed")
    unsampled = ["test_whole-torch-cpu"] * 4 + ["test_whole-triton-cpu"] * 4
    sampled = ["test_sampled-torch-cpu"] + ["test_sampled-triton-cpu"] * 2
    assert sorted((tmp_path / "ran").read_text().split()) == sampled + unsampled


PASSING_TEST = "\ndef test_good(): pass"


@pytest.mark.parametrize(
    ("unsampled", "sampled", "verdict", "summary", "expected_text"),
    [
        (
            "def test_a(): assert 1 == 2" + PASSING_TEST,
            "",
            "FAILED",
            "1 failed, 1 passed",
            "1 == 2",
        ),
        (
            "def test_a(): os.abort()" + PASSING_TEST,
            "",
            "FAILED",
            "1 failed, 1 passed",
            "in test_a",
        ),
        (
            "def test_a(): os._exit(0)" + PASSING_TEST,
            "",
            "FAILED",
            "1 failed, 1 passed",
            "::test_a",
        ),
        (PASSING_TEST, "import absent", "FAILED", "1 passed, 1 error", "No module named 'absent'"),
        ("def test_a(): pytest.skip('not here')", "", "SKIPPED", "1 skipped", "not here"),
        ("", "", "FAILED", "exit status 5", "no tests ran"),
    ],
    ids=["fails", "crashes", "exits", "cannot be imported", "skips", "empty"],
)
def test_report_shows_the_outcome_of_a_test(
    tmp_path, unsampled, sampled, verdict, summary, expected_text
):
    result = run_test_files(tmp_path, unsampled, sampled)
    assert (result.verdict.value, result.summary) == (verdict, summary)
    assert expected_text in result.details


TESTS_WITH_HANG = "def test_first(): pass\ndef test_hangs(): time.sleep(100)" + PASSING_TEST


def test_hanging_test_fails_and_the_next_test_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "TEST_TIMEOUT_SECONDS", 2)
    result = run_test_files(tmp_path, TESTS_WITH_HANG)
    assert (result.verdict, result.summary) == (Verdict.FAILED, "1 failed, 2 passed")
    assert "in test_hangs" in result.details


def test_results_before_a_timeout_are_reported(tmp_path, monkeypatch, request):
    # As in the command: the children of a background job would otherwise ignore SIGINT.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    monkeypatch.setattr(parts, "TEST_TIMEOUT_SECONDS", 14)  # The stack is printed after 7 seconds.
    monkeypatch.setattr(ProcessRunner, "is_expired", lambda self: (tmp_path / "late").exists())
    expire_code = f"time.sleep(8); open('{tmp_path}/late', 'w'); time.sleep(100)"
    result = run_test_files(tmp_path, TESTS_WITH_HANG.replace("time.sleep(100)", expire_code))
    assert (result.verdict, result.summary) == (Verdict.TIMED_OUT, "1 passed")
    assert "in test_hangs" in result.details


def test_new_worker_continues_after_a_device_error(tmp_path):
    (tmp_path / "torch.py").write_text(
        "from unittest.mock import Mock\nones, cuda = Mock(), Mock()"
    )
    code = """
import torch
def test_faults(): torch.cuda.synchronize.side_effect = RuntimeError("illegal access")
def test_next(): torch.cuda.synchronize()"""
    result = run_test_files(tmp_path, code, device="cuda")
    assert (result.verdict, result.summary) == (Verdict.FAILED, "1 failed, 2 passed")
    assert "unusable after test_whole.py::test_faults: illegal access" in result.details


def test_failure_collector_exits_with_all_errors_and_missed_limits():
    failures = FailureCollector()
    optimizer = schuss.SGD(make_weights(3), lr=0.1, backend="torch")
    run_steps(optimizer, steps=1)
    with failures.capture_failure("fallback"):
        require_triton(optimizer)
    cells = [failures.check_limit(str(value), value, 1.1) for value in (1.1, 1.2, float("nan"))]
    assert cells == ["1.1: met", "1.1: MISSED", "1.1: MISSED"]
    with pytest.raises(SystemExit, match=r"^3 failed: fallback; 1\.2; nan$"):
        failures.exit()


@pytest.mark.parametrize(
    ("name", "bytes_per_element"),
    [("AdamW", 28), ("Lion", 20), ("AdamW, clipped", 32), ("AdamW, bfloat16, int8 state", 10.125)],
)
def test_copy_baseline_moves_as_many_bytes_as_the_step(name, bytes_per_element):
    case = (cases.ADAMW_CASES | cases.OTHER_CASES)[name]
    params = make_weights((128, 128), dtype=case.dtype)
    run_steps(optimizer := schuss.create(case.algorithm, params, backend="torch", **case.options))
    copied = speed.build_copy(speed.count_bytes_moved(optimizer), torch.device("cpu")).step()
    assert 2 * copied.nbytes == pytest.approx(bytes_per_element * 128**2, rel=0.005)


def test_truncated_code_block_keeps_its_first_and_last_lines():
    text = format_code_block("\n".join(map(str, range(100))), max_lines=3)
    assert text.splitlines()[1:-1] == ["0", "[97 lines omitted]", "98", "99"]
