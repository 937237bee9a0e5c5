"""The studies search, cache and report as documented. These tests assert no ranking."""

import itertools
import math
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import schuss
from benchmarks.studies import comparison, report, search, tasks, time_to_target, widths
from benchmarks.studies.recipes import BASELINE, SEARCH_GRIDS
from benchmarks.studies.runner import open_runner
from benchmarks.studies.training import Training

pytestmark = pytest.mark.slow

LENGTHS = [100, 200, 400, 800]


@pytest.mark.parametrize(
    ("optimum", "margin", "expected_trials"),
    [(1.1, 1, [0.5, 1, 2]), (0.2, 1, [1 / 8, 1 / 4, 0.5, 1, 2]), (2, 2, [1 / 4, 0.5, 1, 2, 4, 8])],
)
def test_sweep_extends_until_the_best_lr_is_interior(optimum, margin, expected_trials):
    assert (
        list(search.bracket_best_lr(lambda lr: math.log(lr / optimum) ** 2, 1.0, margin))
        == expected_trials
    )


def test_diverging_lr_is_never_selected():
    losses = search.bracket_best_lr(lambda lr: math.nan if lr > 2 else -lr, 1.0, margin=1)
    assert widths.get_best_lr(losses) == 2
    with pytest.raises(ValueError, match="diverged"):
        search.bracket_best_lr(lambda lr: math.nan, 1.0, margin=1)


@pytest.mark.parametrize(
    ("true_steps", "expected_steps", "expected_trials"),
    [
        (150, 150, [400, 200, 100]),
        (500, 500, [400, 800]),
        (50, 100, [400, 200, 100]),
        (900, math.inf, [400, 800]),
    ],
)
def test_steps_to_target_interpolates_between_two_complete_runs(
    true_steps, expected_steps, expected_trials
):
    seed_result = search.find_steps_to_target(
        lambda n: -math.log(n), -math.log(true_steps), LENGTHS, 400
    )
    assert (seed_result.steps, list(seed_result.scores)) == (
        pytest.approx(expected_steps),
        expected_trials,
    )


def test_diverged_run_is_excluded_from_interpolation():
    scores = {400: 1.0, 200: math.nan}
    assert search.find_steps_to_target(scores.__getitem__, 2.0, LENGTHS, 400).steps == 400


TWO_SETTING_GRIDS = {
    "a": search.SearchGrid.for_learning_rate(1.0),
    "b": search.SearchGrid((0, 1, 2, 3), 2),
}


def compute_loss(setting):
    return math.nan if setting["b"] == 3 else math.log(setting["a"] / 8) ** 2 + setting["b"]


def test_coordinate_search_finds_the_best_value_of_each_setting():
    assert search.run_coordinate_search(compute_loss, TWO_SETTING_GRIDS, 20) == {"a": 8, "b": 0}


def test_coordinate_search_respects_the_trial_limit():
    trials = []
    result = search.run_coordinate_search(
        lambda setting: trials.append(setting) or compute_loss(setting), TWO_SETTING_GRIDS, 3
    )
    assert (result, len(trials)) == ({"a": 4, "b": 2}, 3)


@pytest.fixture
def small_data(monkeypatch):
    text = Path(schuss.__file__).parent / "torch_api" / "optimizer.py"
    for task_class in (tasks.Text, tasks.OtherText):
        monkeypatch.setattr(task_class, "get_text_paths", lambda self: [text])


INITIAL_SETTINGS = {
    name: {key: grid.initial for key, grid in grids.items()} for name, grids in SEARCH_GRIDS.items()
}


@pytest.mark.filterwarnings("ignore:schuss. split='auto' finds no")
@pytest.mark.parametrize("name", SEARCH_GRIDS)
@pytest.mark.parametrize("task_class", [tasks.Text, tasks.OtherText])
def test_recipe_reduces_the_loss(task_class, name, small_data):
    training = Training(
        task_class(batch=8, width=32), name, INITIAL_SETTINGS[name], steps=20, seed=0
    )
    batch = next(training.task.iter_batches(seed=0))
    initial_loss = training.compute_loss(*batch).item()
    training.run_steps(20)
    assert training.compute_loss(*batch).item() < initial_loss


def test_train_tune_and_test_splits_do_not_overlap(small_data):
    splits = [tasks.Text().load_split(split)[0] for split in ("tune", "test", "train")]
    for first, second in itertools.pairwise(splits):
        assert second.storage_offset() == first.storage_offset() + len(first) * first.stride(0)


@dataclass(frozen=True)
class AnalyticRun:
    """A run with a closed-form loss. Muon needs 0.4 of the steps, and the tuning seed is best."""

    task: object
    name: str
    setting: dict
    steps: int
    seed: int

    def __call__(self):
        speed = {BASELINE: 1, "Muon": 2.5, "SOAP": 0.1}[self.name]
        loss = math.log(self.setting["lr"] / 0.01) ** 2 - math.log(speed * self.steps)
        return loss - (self.seed == search.TUNING_SEED)


def test_time_to_target_uses_new_seeds_and_weights_steps_by_their_cost(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(comparison, "Run", AnalyticRun)
    task = tasks.Text(steps=400)
    with open_runner(tmp_path, workers=1) as runner:
        muon = comparison.tune_setting(runner, task, "Muon")
        result = comparison.measure_time_to_target(
            runner, task, dict.fromkeys([BASELINE, "SOAP", "Muon"], muon), seeds=3
        )
    assert muon == INITIAL_SETTINGS["Muon"] | {"lr": 0.01, "base_width": tasks.PROXY_WIDTH}
    assert result.target == pytest.approx(-math.log(400))
    report.print_comparison(result, {BASELINE: 0.01, "SOAP": 0.001, "Muon": 0.012})
    lines = capsys.readouterr().out.splitlines()
    assert [[cell.strip() for cell in line.split("|")][1:5] for line in lines[4:7]] == [
        ["Muon", "160 (160–160)", "12", "0.48"],
        [BASELINE, "400", "10", "1.00"],
        ["SOAP", "not reached", "1", ""],
    ]


def test_study_resumes_from_its_result_files(small_data, tmp_path, monkeypatch, capsys):
    options = "text --width 96 --steps 8 --batch 8 --trials 2 --seeds 1 --rounds 1"
    arguments = [*options.split(), "--out", str(tmp_path)]
    time_to_target.main(arguments)
    first = capsys.readouterr().out
    assert (tmp_path / "time-to-target-text.png").stat().st_size > 5_000
    monkeypatch.delattr(Training, "run_steps")
    time_to_target.main(arguments)
    assert capsys.readouterr().out == first


def test_workers_are_single_threaded(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    with open_runner(tmp_path, workers=2) as runner:
        assert runner.map(runner.get_result, [torch.get_num_threads], "") == {
            torch.get_num_threads: 1
        }


@dataclass(frozen=True)
class WidthDependentRun(AnalyticRun):
    """The optimal learning rate decreases with the width, unless `base_width` transfers it."""

    def __call__(self):
        ratio = 1 if "base_width" in self.setting else self.task.width / widths.WIDTHS[0]
        return 2 + math.log2(self.setting["lr"] * ratio / 0.008) ** 2 / 100


def test_width_sweep_reports_the_loss_at_the_proxy_models_lr(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(widths, "Run", WidthDependentRun)
    widths.main(["--out", str(tmp_path)])
    lines = capsys.readouterr().out.splitlines()
    assert [[cell.strip() for cell in line.split("|")][1:6] for line in lines[2:4]] == [
        ["AdamW without base_width", "0.008", "0.001", "2.000", "+4.5%"],
        ["AdamW with base_width", "0.008", "0.008", "2.000", "+0.0%"],
    ]
    assert (tmp_path / "widths.png").stat().st_size > 5_000
