"""The survey's output: a line for each result, the ranked gaps, and what is missing."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from benchmarks.survey.cases import Case, Result
from benchmarks.survey.features import FEATURES, RUN_EVENT_INTERVAL, RUN_STEP_COUNT
from benchmarks.tables import format_duration, print_table

_HEADER = ("case", "work", "baseline", "schuss", "baseline", "ratio", "excess", "of the run")


def format_cells(case: Case, result: Result) -> list[str]:
    """Return a cell for each column of `_HEADER`."""
    feature = case.get_feature()
    return [
        f"{case.feature}, {case.interface}, {case.model}",
        feature.work.value,
        feature.baseline_name,
        format_duration(result.timings.get_median("schuss")),
        format_duration(result.timings.get_median("baseline")),
        f"{result.timings.get_ratio('schuss', 'baseline'):.2f}",
        format_duration(result.compute_excess_seconds(feature.work)),
        f"{result.compute_run_share(feature.work):+.2%}",
    ]


def print_result(case: Case, result: Result) -> None:
    """Print one result at once, so that a run that is cut off still has it."""
    name, _, _, seconds, baseline_seconds, ratio, _, share = format_cells(case, result)
    print(f"{name}: {seconds} / {baseline_seconds} = {ratio}, {share} of the run", flush=True)


def print_ratios(results: Mapping[Case, Result]) -> None:
    """Print schuss's time over the baseline's, with a row for each feature and baseline."""
    columns = sorted({(case.interface, case.model) for case in results})
    ratios_by_row: dict[tuple[str, str], dict[tuple[str, str], str]] = defaultdict(dict)
    for case, result in results.items():
        row = (case.feature, case.get_feature().baseline_name)
        ratio = result.timings.get_ratio("schuss", "baseline")
        ratios_by_row[row][case.interface, case.model] = f"{ratio:.2f}"
    rows = [
        [*row, *(ratios_by_row[row].get(column, "") for column in columns)]
        for row in sorted(ratios_by_row, key=lambda row: list(FEATURES).index(row[0]))
    ]
    print_table(["feature", "time over", *(", ".join(column) for column in columns)], rows)


def print_ranking(results: Mapping[Case, Result]) -> None:
    """Print the cases in which schuss is slower, by the share of a run that they cost."""
    shares = {
        case: result.compute_run_share(case.get_feature().work) for case, result in results.items()
    }
    gaps = sorted((case for case in shares if shares[case] > 0), key=lambda case: -shares[case])
    print(
        f"schuss is slower than the baseline in {len(gaps)} of {len(results)} cases. The excess is "
        f"for a run of {RUN_STEP_COUNT:,} steps on the survey's small batches, with an evaluation "
        f"and a checkpoint every {RUN_EVENT_INTERVAL}.\n"
    )
    print_table(_HEADER, [format_cells(case, results[case]) for case in gaps])


def print_omissions(reason: str, cases: Sequence[Case]) -> None:
    """Print the features of `cases` for each interface and model."""
    features_by_column = defaultdict(list)
    for case in cases:
        features_by_column[f"{case.interface}, {case.model}"].append(case.feature)
    if cases:
        print(f"Cases {reason}: {len(cases)}\n")
        for column, features in sorted(features_by_column.items()):
            print(f"- {column}: {', '.join(features)}")
        print()
