"""Measures Muon's time to the loss of a tuned AdamW. docs/benchmarks.md has the method.

    apt install dict-gcide python3.11-doc
    python -m benchmarks.studies.time_to_target text|other-text [--workers N]

Both tasks tune on the first. The second checks those settings on another model and text.
Results are cached in --out, so the same command resumes an interrupted study. Only the last
stage, which times an iteration, needs an idle machine: --no-timing stops before it.
"""

from collections.abc import Sequence

from benchmarks.studies.comparison import TRIALS, measure_time_to_target, tune_setting
from benchmarks.studies.recipes import SEARCH_GRIDS
from benchmarks.studies.report import plot_comparison, print_comparison
from benchmarks.studies.runner import (
    CachedJobRunner,
    create_argument_parser,
    open_runner,
    parse_positive_int,
)
from benchmarks.studies.tasks import OtherText, Text
from benchmarks.studies.training import Timing

TASKS = {"text": Text, "other-text": OtherText}


def main(argv: Sequence[str] | None = None) -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--steps", type=parse_positive_int, help="length of the baseline run")
    parser.add_argument("--batch", type=parse_positive_int)
    parser.add_argument("--width", type=parse_positive_int, help="model width: a multiple of 32")
    parser.add_argument("--trials", type=parse_positive_int, default=TRIALS, help="tuning runs")
    parser.add_argument("--seeds", type=parse_positive_int, default=3, help="number of test seeds")
    parser.add_argument("--rounds", type=parse_positive_int, default=9, help="timing rounds")
    parser.add_argument("--no-timing", action="store_true")
    args = parser.parse_args(argv)
    if args.steps and args.steps < 8:
        parser.error("--steps must be at least 8, as the shortest run is an eighth of it")
    if args.width and args.width % 32:
        parser.error("--width must be a multiple of 32")
    sizes = {key: value for key in ("batch", "steps", "width") if (value := getattr(args, key))}
    task = TASKS[args.task](**sizes)
    tuning_task = Text(**sizes)
    with open_runner(args.out / "text", args.workers) as runner:
        names = [*SEARCH_GRIDS]
        settings = runner.map(
            lambda name: tune_setting(runner, tuning_task, name, args.trials), names, "tuning"
        )
        result = measure_time_to_target(runner, task, settings, args.seeds)
        if args.no_timing:
            return
        # A separate directory, which can be deleted to repeat only the timing.
        machine, iteration_seconds = CachedJobRunner(args.out / "timing").get_result(
            Timing(task, settings, args.rounds)
        )
    print_comparison(result, iteration_seconds)
    plot_path = args.out / f"time-to-target-{args.task}.png"
    plot_comparison(result, iteration_seconds, plot_path)
    print(f"Timed on {machine}. Plot: {plot_path}")


if __name__ == "__main__":
    main()
