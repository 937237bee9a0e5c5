"""The metadata that schuss stores in each parameter group, about it and about the optimizer."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

from schuss.options.global_norm import CONSECUTIVE_SKIPS, SKIPPED_STEPS
from schuss.runtime.parameters import ParamGroup

FORMAT_VERSION = 2
EVALUATION_FORMAT_VERSION = 3
"""The format of a group in evaluation mode, which earlier releases must refuse to train from."""
METADATA = "schuss"
"""The group key of the metadata. Distributed checkpoints drop data outside groups and state."""
GROUP_ALGORITHM = "follows"
"""The name of the group's algorithm, present only if it differs from the optimizer's."""
INITIAL_KEYS = "given"
"""The keys that were explicitly set when the group was added. A load does not change them."""
FIRST_EMA_DECAY = "first_ema_decay"
"""With the default EMA warm-up: the initial `ema_decay`, to detect that it is scheduled."""
WIDTH = "width"
"""With `base_width`: the base width, the module's width, and the factors already applied."""
DISABLED_OPTIONS = "off"
"""Only in a checkpoint: the options that the constructor set and that are None in the group."""
EVALUATION = "evaluation"
"""Only in evaluation mode: the fields of the group's `AverageSource`."""
TRAINING_WEIGHT = "training_weight"
TRAINING_BUFFERS = "training_buffers"
"""State keys that exist only in evaluation mode: the values that `train()` restores."""


class AverageSource(NamedTuple):
    """A group's average is `weight + share * (state[key] - weight)`, or `state[key]` itself."""

    key: str
    share: float | None = None


def create_metadata(algorithm: str) -> dict[str, Any]:
    return {
        "format": FORMAT_VERSION,
        "algorithm": algorithm,
        SKIPPED_STEPS: 0,
        CONSECUTIVE_SKIPS: 0,
    }


def get_metadata(groups: Sequence[ParamGroup], algorithm: str) -> dict[str, Any]:
    """Return the first group's metadata, which has the optimizer-wide values, or new metadata."""
    return (groups[0].get(METADATA) if groups else None) or create_metadata(algorithm)


def get_group_algorithm(group: Mapping[str, Any], default: str) -> str:
    """Return the algorithm with which `group` was added, even if its keys changed since."""
    return cast(str, group.get(METADATA, {}).get(GROUP_ALGORITHM, default))


def derive_group_metadata(metadata: Mapping[str, Any], algorithm: str) -> dict[str, Any]:
    """Return the metadata for a new group of `algorithm`, given that of an existing group."""
    common = create_metadata(metadata["algorithm"]) | {
        key: metadata[key] for key in (SKIPPED_STEPS, CONSECUTIVE_SKIPS)
    }
    return common if algorithm == metadata["algorithm"] else common | {GROUP_ALGORITHM: algorithm}


def get_evaluation(group: Mapping[str, Any]) -> AverageSource | None:
    """Return the source that `eval()` used. It stays valid if hyperparameters change afterwards."""
    evaluation = group.get(METADATA, {}).get(EVALUATION)
    return None if evaluation is None else AverageSource(*evaluation)


def set_evaluation(group: ParamGroup, evaluation: AverageSource | None) -> None:
    """Record that `group` is in evaluation mode, or with None that it is not."""
    metadata = {key: value for key, value in group.get(METADATA, {}).items() if key != EVALUATION}
    if evaluation is not None:
        group[METADATA] = metadata | {
            "format": EVALUATION_FORMAT_VERSION,
            EVALUATION: list(evaluation),
        }
    elif EVALUATION in group.get(METADATA, ()):
        group[METADATA] = metadata | {"format": FORMAT_VERSION}


def validate_metadata(metadata: Any) -> None:
    """Raise if a saved group's metadata is corrupt, or has a newer format version."""
    version = metadata.get("format") if isinstance(metadata, Mapping) else None
    if isinstance(version, int) and version > EVALUATION_FORMAT_VERSION:
        raise make_version_error(version)
    is_valid = (
        isinstance(version, int)
        and version >= 1
        and all(
            type(metadata.get(key)) is type(value) for key, value in create_metadata("").items()
        )
        and all(0 <= metadata[key] < 2**53 for key in (SKIPPED_STEPS, CONSECUTIVE_SKIPS))
    )
    if not is_valid:
        raise make_corruption_error(metadata)


def make_version_error(version: int) -> ValueError:
    return ValueError(
        f"the checkpoint has format version {version}, and this schuss reads versions up to "
        f"{FORMAT_VERSION}, and {EVALUATION_FORMAT_VERSION} in evaluation mode: upgrade schuss"
    )


def make_corruption_error(metadata: object) -> ValueError:
    return ValueError(f"the checkpoint's {METADATA!r} entry is damaged: {metadata!r}")
