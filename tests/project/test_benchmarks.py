"""The benchmarks measure the documented quantities. These tests assert no timing."""

import math
import re
import sys
from pydoc_data.topics import topics

import pytest
import torch

from benchmarks import measure, quality, shapes, speed

pytestmark = pytest.mark.slow


def test_parameter_lists_match_the_published_models():
    sizes = {
        name: [math.prod(shape) for shape in get_shapes()]
        for name, get_shapes in shapes.SHAPE_LISTS.items()
    }
    assert (len(sizes["resnet50"]), sum(sizes["resnet50"])) == (161, 25_557_032)
    assert (len(sizes["gpt2"]), sum(sizes["gpt2"])) == (148, 124_439_808)
    assert len(sizes["small"]) == 500
    assert max(sizes["small"]) <= 1024


@pytest.mark.needs("Linux")  # resident memory is read from /proc
def test_peak_extra_bytes_measures_a_temporary():
    timed_step = measure.TimedStep(lambda: torch.ones(2**24))
    assert measure.measure_peak_extra_bytes(timed_step, torch.device("cpu")) == pytest.approx(
        2**26, rel=0.1
    )


def test_speed_benchmark_reports_every_target(monkeypatch, capsys):
    monkeypatch.setitem(shapes.SHAPE_LISTS, "resnet50", lambda: [(64, 64)] * 32)
    # The real function runs a slow garbage collection.
    monkeypatch.setattr(speed, "measure_peak_extra_bytes", lambda *_: 0)
    arguments = f"--lists resnet50 --quick --rounds 1 --threads {torch.get_num_threads()}"
    monkeypatch.setattr(sys, "argv", ["speed", *arguments.split()])
    speed.main()
    output = capsys.readouterr().out
    targets = [
        target
        for comparison in speed.COMPARISONS.values()
        for target in comparison.targets
        if "resnet50" in target.shape_lists
    ]
    assert output.count(" met |") + output.count("MISSED") == len(targets)


def test_speedup_is_relative_to_the_fastest_peer_excluding_references():
    seconds = {"schuss": 2, "memory floor": 1, "torch SGD fused": 1, "DeepSpeed": 3}
    timings = measure.Timings(
        {name: {0: duration} for name, duration in (seconds | {"lion-pytorch": 5}).items()}
    )
    rows = speed.compare_with_peers("Lion", speed.COMPARISONS["Lion"], "gpt2", timings)
    assert rows == [["Lion: schuss", "gpt2", "1.50", "DeepSpeed"]]


def test_quality_benchmark_trains_caches_and_reports_each_run(tmp_path, monkeypatch, capsys):
    text_path = tmp_path / "text"
    text_path.write_text("\n\n".join(sorted(topics.values()))[:30_000])
    arguments = ["--text", str(text_path), "--out", str(tmp_path / "results")]
    arguments += ["--steps", "10", "--seeds", "1", "--recipes", "int4"]
    quality.main(arguments)
    output = capsys.readouterr().out
    losses = dict(re.findall(r"(\w+), seed 0: validation loss (.*)", output))
    assert losses.keys() == {"float32", "int4"}
    uniform_loss = math.log(quality.TrainingConfig.vocabulary_size)
    assert all(float(loss) < 0.95 * uniform_loss for loss in losses.values())

    monkeypatch.delattr(quality.TrainingRun, "__call__")
    quality.main(arguments)
    assert capsys.readouterr().out == output


def test_quality_table_compares_each_seed_with_the_same_seed_in_float32():
    rows = quality.format_rows({"float32": [2.0, 4.0], "int4": [2.1, 3.96]})
    assert rows[1] == ["int4", "3.0300", "+1.00%", "+5.00%, -1.00%"]
