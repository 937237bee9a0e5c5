"""The lines, labels and errors of `schuss.plot`."""

import copy
import io
import sys
from xml.etree import ElementTree

import matplotlib
import pytest
import torch
from matplotlib import pyplot
from torch import nn

from schuss import Lion, param_groups, plot
from schuss.diagnostics.range_test import RangeTest
from schuss.schedules import Scheduler, constant, cosine, join, linear

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def get_lines(figure):
    return {line.get_label(): list(line.get_ydata()) for line in figure.axes[0].lines}


def get_legend_labels(figure):
    return [text.get_text() for text in figure.axes[0].get_legend().get_texts()]


def get_axis_labels(figure):
    return figure.axes[0].get_xlabel(), figure.axes[0].get_ylabel()


def build_layered_optimizer(layer_count):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(layer_count)))
    return torch.optim.SGD(param_groups(model, lr=1.0, weight_decay=0.5, layer_decay=0.5))


def test_schedule_is_drawn_to_total_steps(tmp_path):
    figure = plot(linear(4))
    assert get_lines(figure) == {"linear(total_steps=4)": [1, 0.75, 0.5, 0.25, 0]}
    assert get_axis_labels(figure) == ("step", "factor")
    figure.savefig(tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_labeled_schedules_are_drawn_on_given_axes():
    figure, ax = pyplot.subplots()
    assert plot({"a": join([constant(), linear(2)], [1]), "b": lambda t: t}, ax=ax) is figure
    assert get_lines(figure) == {"a": [1, 1, 0.5, 0], "b": [0, 1, 2, 3]}
    assert get_legend_labels(figure) == ["a", "b"]


def test_long_schedule_is_sampled():
    (line,) = plot(cosine(10**9)).axes[0].lines
    assert len(line.get_xdata()) <= 2001
    assert line.get_xdata()[-1] == 10**9


def test_scheduler_gets_one_line_per_layer_and_is_unchanged():
    optimizer = build_layered_optimizer(2)
    scheduler = Scheduler(optimizer, linear(2))
    scheduler.step()
    before = copy.deepcopy([optimizer.state_dict(), scheduler.state_dict()])
    figure = plot(scheduler)
    assert get_lines(figure) == {"layer_1": [1, 0.5, 0], "layer_0": [0.5, 0.25, 0]}
    assert get_axis_labels(figure) == ("step", "learning rate")
    assert [optimizer.state_dict(), scheduler.state_dict()] == before


def test_lines_include_lr_mult():
    optimizer = Lion(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), lr=1.0, layer_decay=0.5)
    figure = plot(Scheduler(optimizer, linear(2)))
    assert get_lines(figure) == {"layer_1": [1, 0.5, 0], "layer_0": [0.5, 0.25, 0]}


def test_weight_decay_scheduler_is_labeled_by_key():
    figure = plot(Scheduler(build_layered_optimizer(2), linear(2), key="weight_decay"))
    assert list(get_lines(figure).values()) == [[0.5, 0.25, 0], [0, 0, 0]]
    assert get_axis_labels(figure) == ("step", "weight decay")


def test_deep_model_gets_log_axis_and_sampled_legend():
    figure = plot(Scheduler(build_layered_optimizer(40), cosine(10)))
    assert len(get_lines(figure)) == 40
    assert figure.axes[0].get_yscale() == "log"
    first, *middle, last = get_legend_labels(figure)
    assert (first, len(middle), last) == ("layer_39", 14, "layer_0")


def test_diverged_range_test_limits_y_axis():
    losses = (2.0, 2.0, 1.9, 1.5, 1.0, 1e9, float("nan"))
    figure = plot(RangeTest(0.01, True, tuple(10.0**e for e in range(-5, 2)), losses, losses))
    assert get_axis_labels(figure) == ("learning rate", "loss")
    assert "suggestion: 1.0e-02" in get_legend_labels(figure)
    assert figure.axes[0].get_ylim()[1] < 3


@pytest.mark.parametrize(
    ("subject", "error", "message"),
    [
        (constant(), ValueError, "steps="),
        ([], TypeError, "plot draws"),
        (
            torch.optim.lr_scheduler.StepLR(build_layered_optimizer(2), 1),
            TypeError,
            "torch's schedulers",
        ),
    ],
)
def test_invalid_subject_raises_and_leaves_no_figure(subject, error, message):
    with pytest.raises(error, match=message):
        plot(subject)
    assert not pyplot.get_fignums()


def test_missing_matplotlib_raises_with_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        plot(linear(4))


SPECIAL_LABELS = ["a$x^$b", "_orig_mod.head", r"$\alpha$", r"cost \$5", "<b>&amp;"]


def render_texts(figure):
    """Return the strings that `figure` renders as plain text. Mathtext becomes `tspan` elements."""
    svg = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg")
    return {
        element.text for element in ElementTree.fromstring(svg.getvalue()).findall(".//{*}text")
    }


def test_group_names_and_key_render_verbatim():
    groups = [
        {"params": [torch.zeros(1)], "name": name, "k$^$": 1.0 + index}
        for index, name in enumerate(SPECIAL_LABELS)
    ]
    figure = plot(Scheduler(torch.optim.SGD(groups), linear(2), key="k$^$"))
    assert render_texts(figure) >= {*SPECIAL_LABELS, "k$^$"}


def test_schedule_labels_render_verbatim_across_calls_on_shared_axes():
    def _private_schedule(step):
        return 1.0

    figure, ax = pyplot.subplots()
    ax.plot([0, 1], label="$y^2$")
    plot(dict.fromkeys(SPECIAL_LABELS, linear(2)), ax=ax)
    plot(_private_schedule, steps=2, ax=ax)
    rendered_texts = render_texts(figure)
    assert rendered_texts >= {*SPECIAL_LABELS, "_private_schedule"}
    assert "$y^2$" in get_legend_labels(figure)
    assert "$y^2$" not in rendered_texts  # The caller's own label is still mathtext.


@pytest.mark.parametrize("as_history", [False, True])
def test_parameter_names_in_stats_render_verbatim(as_history):
    named_params = [(name, torch.ones(2, 2, requires_grad=True)) for name in SPECIAL_LABELS]
    optimizer = Lion(named_params, track_stats=True, backend="torch")
    for _, param in named_params:
        param.grad = torch.ones(2, 2)
    optimizer.step()
    stats = optimizer.stats()
    assert len(stats) == len(SPECIAL_LABELS)
    assert render_texts(plot([stats, stats] if as_history else stats)) >= set(stats)
