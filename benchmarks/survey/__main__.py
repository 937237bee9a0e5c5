"""Times each feature through each interface on three models, and ranks the gaps to the baselines.

    python -m benchmarks.survey [--features ema resume] [--interfaces trainer] [--models vit]

Common features, the plain loop and the small models come first. No case starts after --minutes,
and the output lists the cases that were left out.
"""

import argparse
import itertools
import time
from collections.abc import Sequence

from benchmarks.measure import CLOCKS, CPU
from benchmarks.survey import report
from benchmarks.survey.cases import EFFORTS, Case, Result
from benchmarks.survey.features import FEATURES
from benchmarks.survey.interfaces import INTERFACES
from benchmarks.survey.workers import WorkerPool, configure_process
from benchmarks.tables import describe_machine


def select_cases(
    feature_names: Sequence[str], interface_names: Sequence[str], model_names: Sequence[str]
) -> list[Case]:
    """Return the combinations in which the feature exists, in order of priority."""
    cases = itertools.starmap(Case, itertools.product(feature_names, interface_names, model_names))
    return sorted(
        (case for case in cases if case.interface in case.get_feature().interface_names),
        key=Case.compute_priority,
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    for option, choices in (
        ("features", FEATURES),
        ("interfaces", INTERFACES),
        ("models", EFFORTS),
    ):
        parser.add_argument(f"--{option}", nargs="+", choices=choices, default=list(choices))
    parser.add_argument("--minutes", type=float, default=10.5, help="inf measures every case")
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits a busy machine")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args(arguments)
    configure_process(args.threads)
    print(f"{describe_machine(CPU)}, {args.clock} time", end="\n\n", flush=True)

    cases = select_cases(args.features, args.interfaces, args.models)
    deadline = time.monotonic() + 60 * args.minutes
    results: dict[Case, Result] = {}
    failed_cases = []
    with WorkerPool(args.threads, args.clock) as pool:
        for case in itertools.takewhile(lambda _: time.monotonic() < deadline, cases):
            try:
                results[case] = pool.run_case(case, INTERFACES[case.interface].process_count)
            except Exception as error:
                failed_cases.append(case)
                print(f"{case} failed: {type(error).__name__}: {str(error)[:300]}", flush=True)
            else:
                report.print_result(case, results[case])
    print()
    report.print_ratios(results)
    report.print_ranking(results)
    report.print_omissions("that failed", failed_cases)
    remaining_cases = cases[len(results) + len(failed_cases) :]
    report.print_omissions(f"left out by --minutes {args.minutes:g}", remaining_cases)


if __name__ == "__main__":
    main()
