"""The survey runs each feature, and times the documented work. These tests assert no timing."""

import math
import re

import pytest
import torch

import schuss
from benchmarks.measure import Timings
from benchmarks.survey import cases, report, targets
from benchmarks.survey.__main__ import main, select_cases
from benchmarks.survey.cases import Case, Effort, Result
from benchmarks.survey.features import FEATURES, PLAIN, Feature, Work, make_recipe
from benchmarks.survey.float32_products import Float32Products
from benchmarks.survey.interfaces import INTERFACES
from benchmarks.survey.recipe import Recipe
from schuss.optimizers import OPTIMIZERS_BY_NAME


@pytest.fixture(autouse=True)
def _minimize_effort(monkeypatch):
    monkeypatch.setitem(cases.EFFORTS, "perceptron", Effort(1, 1, 1))
    # The real functions take long, and would affect later tests.
    monkeypatch.setattr(cases.gc, "collect", lambda: 0)
    monkeypatch.setattr(cases.gc, "freeze", lambda: None)


def run_survey(arguments):
    main(f"--models perceptron --threads {torch.get_num_threads()} {arguments}".split())


def make_result(seconds, baseline_seconds, iteration_seconds):
    timings = Timings({"schuss": {0: seconds}, "baseline": {0: baseline_seconds}})
    return Result(timings, iteration_seconds)


def test_smallest_case_prints_its_result(capsys):
    run_survey("--features AdamW --interfaces loop")
    output = capsys.readouterr().out
    assert "AdamW, loop, perceptron: " in output
    assert "of 1 cases" in output


def test_cases_beyond_the_time_budget_are_listed(capsys):
    run_survey("--features callback ema --interfaces loop trainer --minutes 0")
    output = capsys.readouterr().out
    assert "left out by --minutes 0: 3" in output
    assert "- trainer, perceptron: callback, ema" in output


def test_a_failed_case_is_listed_and_the_next_one_runs(monkeypatch, capsys):
    monkeypatch.setitem(FEATURES, "SGD", Feature(make_recipe(lr=-1.0), PLAIN, "plain"))
    run_survey("--features SGD Adam --interfaces loop")
    output = capsys.readouterr().out
    assert "Cases that failed: 1\n\n- loop, perceptron: SGD" in output
    assert "Adam, loop, perceptron: " in output


def test_gaps_are_ranked_by_their_share_of_a_run(capsys):
    report.print_ranking(
        {
            Case("checkpoint", "loop", "vit"): make_result(6.0, 1.0, 1.0),  # 5 s, 20 times
            Case("ema", "loop", "vit"): make_result(0.1, 0.2, 1.0),
            Case("AdamW", "loop", "vit"): make_result(0.12, 0.1, 1.0),  # 20 ms, 10,000 times
        }
    )
    rows = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines()[4:] if line]
    assert [(row[0].strip(), row[-1].strip()) for row in rows] == [
        ("AdamW, loop, vit", "+2.00%"),
        ("checkpoint, loop, vit", "+1.00%"),
    ]


def test_matrix_optimizers_on_the_large_model_come_last():
    ordered_cases = select_cases(list(FEATURES), list(INTERFACES), list(cases.EFFORTS))
    assert ordered_cases[0] == Case("AdamW", "loop", "perceptron")
    slow_cases = [
        case
        for case in ordered_cases
        if case.model == "qwen" and FEATURES[case.feature].multiplies_matrices
    ]
    assert set(ordered_cases[-len(slow_cases) :]) == set(slow_cases)


def test_every_dense_optimizer_is_a_feature():
    surveyed_classes = {getattr(schuss, name) for name in FEATURES if name in schuss.__all__}
    missing_classes = {
        optimizer_class
        for optimizer_class in set(OPTIMIZERS_BY_NAME.values()) - surveyed_classes
        if optimizer_class.__module__.startswith("schuss.optimizers")
    }
    assert missing_classes <= {schuss.SparseAdam, schuss.AdamWScheduleFree}


def test_bfloat16_products_are_rounded_once():
    left, right = torch.randn(2, 64, 64).bfloat16()
    output = torch.empty_like(left)
    with Float32Products():
        torch.mm(left, right, out=output)
    torch.testing.assert_close(output, (left.double() @ right.double()).bfloat16())


@pytest.mark.parametrize(
    "interface",
    ["loop", *(pytest.param(name, marks=pytest.mark.slow) for name in ("trainer", "lightning"))],
)
@pytest.mark.parametrize(
    ("work", "expected_events"),
    [
        (Work.STARTUP, {"build", "step"}),
        (Work.RESUME, {"build", "load", "step"}),
        (Work.STEP, {"step"}),
        (Work.ITERATION, {"backward", "step"}),
        (Work.EVALUATION, {"step", "eval"}),
        (Work.CHECKPOINT, {"step", "save"}),
    ],
)
def test_timed_interval_contains_exactly_its_work(
    interface, work, expected_events, monkeypatch, tmp_path
):
    costs = dict(build=1, load=10, step=100, backward=1000, eval=10_000, save=100_000)
    event_costs = []

    def record_event(name):
        event_costs.append(costs[name])

    def build_optimizer(model):
        record_event("build")
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        optimizer.register_step_post_hook(lambda *_: record_event("step"))
        # accelerate saves and loads the optimizer's empty state at the start of each run.
        model.register_state_dict_pre_hook(lambda *_: record_event("save"))
        optimizer.register_load_state_dict_post_hook(
            lambda _: record_event("load") if optimizer.state else None
        )
        next(model.parameters()).register_hook(lambda _: record_event("backward"))
        model.register_forward_hook(lambda *_: None if model.training else record_event("eval"))
        return optimizer

    recipe = Recipe(build_optimizer)
    monkeypatch.setitem(FEATURES, "recorded", Feature(recipe, recipe, "itself", work))
    monkeypatch.setitem(cases.TIME_READERS, "events", lambda: sum(event_costs))
    times = cases.measure_run(Case("recorded", interface, "perceptron"), recipe, tmp_path, "events")
    assert times.work_seconds == [sum(costs[name] for name in expected_events)]


@pytest.mark.slow
def test_every_feature_runs_in_the_plain_loop(capsys):
    run_survey("--interfaces loop")
    output = capsys.readouterr().out
    assert re.findall(".* failed: .*", output) == []
    assert f"of {len(FEATURES) - 1} cases" in output  # The loop has no callback.


@pytest.mark.slow
def test_two_fsdp2_processes_run_a_resume_and_a_feature_without_a_peer(capsys):
    run_survey("--features resume LAMB --interfaces fsdp2")
    output = capsys.readouterr().out
    assert "resume, fsdp2, perceptron: " in output
    assert re.search(r"\| LAMB +\| +schuss AdamW \|", output)


@pytest.mark.parametrize(("seconds", "verdict"), [(0.39, "met"), (0.41, "MISSED")])
def test_target_verdict_compares_the_ratio_with_its_bound(seconds, verdict):
    timings = make_result(seconds, 1.0, math.nan).timings
    assert targets.ROWS["six"].format_cells(timings)[-1] == verdict


def test_selected_target_rows_are_measured(capsys):
    targets.main(f"--rows six scheduler --rounds 1 --threads {torch.get_num_threads()}".split())
    output = capsys.readouterr().out
    assert "| AdamW on six small tensors" in output
    assert "| Scheduler.step()" in output
    assert "Llama" not in output
