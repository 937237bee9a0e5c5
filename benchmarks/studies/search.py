"""The searches for hyperparameters and for a run length, which all optimizers share."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

TUNING_SEED = 0
MIN_IMPROVEMENT = 0.001  # A smaller decrease of the loss is treated as noise.


def get_test_seeds(count: int) -> range:
    """Return `count` seeds that differ from the tuning seed."""
    return range(TUNING_SEED + 1, TUNING_SEED + 1 + count)


def bracket_best_lr(
    compute_loss: Callable[[float], float], initial_lr: float, margin: int
) -> dict[float, float]:
    """Return the losses at `initial_lr * 2**n`, with `margin` values on each side of the best."""
    losses: dict[float, float] = {}
    best_lr = initial_lr
    while pending_lrs := [
        lr
        for exponent in range(-margin, margin + 1)
        if (lr := best_lr * 2.0**exponent) not in losses
    ]:
        for lr in pending_lrs:
            losses[lr] = loss if math.isfinite(loss := compute_loss(lr)) else math.inf
        if math.isinf(min(losses.values())):
            raise ValueError(f"every run near initial_lr={initial_lr} diverged. Lower it")
        best_lr = min(losses, key=losses.__getitem__)
    return dict(sorted(losses.items()))


Setting = dict[str, float]


@dataclass(frozen=True)
class SearchGrid:
    """The increasing values of one hyperparameter, and the value at which the search starts."""

    values: tuple[float, ...]
    initial: float

    @classmethod
    def for_learning_rate(cls, initial_lr: float) -> "SearchGrid":
        """Return a grid of factors of 2 around `initial_lr`."""
        return cls(tuple(initial_lr * 2.0**exponent for exponent in range(-6, 7)), initial_lr)


def run_coordinate_search(
    compute_loss: Callable[[Setting], float], grids: Mapping[str, SearchGrid], trials: int
) -> Setting:
    """Return the best setting that a greedy coordinate search finds in at most `trials` runs."""
    best = {key: grid.initial for key, grid in grids.items()}
    losses: dict[tuple[float, ...], float] = {}

    def get_loss(setting: Setting) -> float:
        point = tuple(setting.values())
        if point not in losses and len(losses) < trials:
            losses[point] = loss if math.isfinite(loss := compute_loss(setting)) else math.inf
        return losses.get(point, math.inf)

    for _ in range(trials):
        for key, grid in grids.items():
            index = grid.values.index(best[key])
            for direction in (grid.values[index + 1 :], grid.values[:index][::-1]):
                for value in direction:
                    if get_loss(best) - MIN_IMPROVEMENT <= get_loss(best | {key: value}):
                        break
                    best = best | {key: value}
                if best[key] != grid.values[index]:
                    break
    return best


@dataclass(frozen=True)
class StepsToTarget:
    """The steps that were needed to reach a target, and the score of each run length.

    `steps` is infinite if no run reached the target, and an upper bound if the shortest run did.
    """

    steps: float
    scores: Mapping[int, float]


def find_steps_to_target(
    compute_score: Callable[[int], float], target: float, lengths: Sequence[int], start: int
) -> StepsToTarget:
    """Search `lengths` from `start` until two runs bracket `target`, and interpolate.

    Lower scores are better. Each length is a complete run with its own schedule, because the point
    at which one long run reaches the target depends mostly on its learning rate decay.
    """
    scores = {start: compute_score(start)}
    is_target_met = scores[start] <= target
    start_index = lengths.index(start)
    for length in reversed(lengths[:start_index]) if is_target_met else lengths[start_index + 1 :]:
        previous_length = list(scores)[-1]
        scores[length] = compute_score(length)
        if (scores[length] <= target) != is_target_met:
            short, long = sorted((previous_length, length))
            fraction = (target - scores[long]) / (scores[short] - scores[long])
            # A shorter run that diverged gives nothing to interpolate with.
            return StepsToTarget(long * (short / long) ** (fraction if fraction > 0 else 0), scores)
    return StepsToTarget(lengths[0] if is_target_met else math.inf, scores)
