"""Checks whether the best learning rate of a narrow model transfers to a wide one.

    apt install dict-gcide
    python -m benchmarks.studies.widths [--workers N]

Results are cached in --out, so the same command resumes an interrupted study.
"""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.studies.recipes import OTHER_ROLES
from benchmarks.studies.runner import CachedJobRunner, create_argument_parser, open_runner
from benchmarks.studies.search import TUNING_SEED, Setting, bracket_best_lr
from benchmarks.studies.tasks import Text
from benchmarks.studies.training import Run
from benchmarks.tables import print_table

WIDTHS = (32, 64, 256)
STEPS = 500
BATCH = 16
CONTEXT = 32
# From time_to_target. With one learning rate for all roles, these runs learn little beyond bigrams.
TUNED: Mapping[str, Setting] = {
    "AdamW": dict(lr=0.008, embedding=0.064, head=0.064, vector=0.016, beta1=0.8, warmup=0.2),
    "Muon": dict(lr=0.04, embedding=0.032, head=0.032, vector=0.032, beta1=0.9, warmup=0.008),
}

Losses = Mapping[float, float]  # by learning rate
Sweep = Mapping[int, Losses]  # by width


def get_best_lr(losses: Losses) -> float:
    """Return the learning rate with the lowest loss."""
    return min(losses, key=losses.__getitem__)


def scale_setting_to_lr(name: str, lr: float) -> Setting:
    """Return the tuned setting, with every role's learning rate scaled in proportion to `lr`."""
    tuned = TUNED[name]
    role_lrs = {role: tuned[role] * lr / tuned["lr"] for role in OTHER_ROLES}
    return tuned | role_lrs | dict(lr=lr, beta2=0.99, weight_decay=0.1)


def run_lr_sweep(runner: CachedJobRunner, name: str, uses_base_width: bool) -> Sweep:
    """Sweep the learning rate at each width, starting from the narrowest model's best."""
    sweep: dict[int, Losses] = {}
    for width in WIDTHS:
        task = Text(BATCH, STEPS, width, CONTEXT)
        width_options = {"base_width": WIDTHS[0]} if uses_base_width and sweep else {}

        def get_loss(
            lr: float, task: Text = task, width_options: dict[str, int] = width_options
        ) -> float:
            return runner.get_result(
                Run(task, name, scale_setting_to_lr(name, lr) | width_options, STEPS, TUNING_SEED)
            )

        initial_lr = get_best_lr(sweep[WIDTHS[0]]) if sweep else TUNED[name]["lr"]
        sweep[width] = bracket_best_lr(get_loss, initial_lr, margin=1 if width == WIDTHS[-1] else 2)
    return sweep


def format_title(name: str, uses_base_width: bool) -> str:
    return f"{name} {'with' if uses_base_width else 'without'} base_width"


def summarize_sweep(sweep: Sweep) -> list[str]:
    """Return the table cells: both best learning rates, the best loss, and the transfer cost."""
    proxy_lr = get_best_lr(sweep[WIDTHS[0]])
    wide_losses = sweep[WIDTHS[-1]]
    best_loss = wide_losses[get_best_lr(wide_losses)]
    return [
        f"{proxy_lr:g}",
        f"{get_best_lr(wide_losses):g}",
        f"{best_loss:.3f}",
        f"{wide_losses[proxy_lr] / best_loss - 1:+.1%}",
    ]


def plot_sweeps(sweeps: Mapping[tuple[str, bool], Sweep], path: Path) -> None:
    """Plot the loss against the learning rate for each sweep, and save the figure to `path`."""
    figure = Figure(figsize=(8, 5.6), layout="constrained")
    grid = figure.subplots(2, 2, sharex="row", sharey="row")
    for axes, (key, sweep) in zip(grid.flat, sweeps.items(), strict=True):
        for width, losses in sweep.items():
            [line] = axes.plot([*losses], [*losses.values()], ".-", label=f"width {width}")
            axes.plot(
                get_best_lr(losses), losses[get_best_lr(losses)], "*", color=line.get_color(), ms=13
            )
        axes.axvline(get_best_lr(sweep[WIDTHS[0]]), color="0.6", linewidth=1, linestyle=":")
        axes.set(
            title=format_title(*key),
            xscale="log",
            xlabel="lr argument",
            ylabel="validation loss",
        )
    grid[0, 1].legend(title="★ best learning rate")
    figure.savefig(path, dpi=90)


def main(argv: Sequence[str] | None = None) -> None:
    args = create_argument_parser(__doc__).parse_args(argv)
    with open_runner(args.out / "text", args.workers) as runner:
        keys = list(itertools.product(TUNED, (False, True)))
        sweeps = runner.map(lambda key: run_lr_sweep(runner, *key), keys, "sweeps")
    header = [f"best lr at {WIDTHS[0]}", f"at {WIDTHS[-1]}", "its loss", "with the narrow one's lr"]
    print_table(
        ["", *header],
        [[format_title(*key), *summarize_sweep(sweep)] for key, sweep in sweeps.items()],
    )
    plot_sweeps(sweeps, args.out / "widths.png")


if __name__ == "__main__":
    main()
