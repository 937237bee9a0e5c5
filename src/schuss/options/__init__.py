"""The options that every optimizer shares, one in each file.

They are traced together with the rule, and so are fused into its kernels.
"""

from schuss.options.adaptive_clip import AdaptiveClip
from schuss.options.averaging import Averaging
from schuss.options.base import Option
from schuss.options.basics import Basics
from schuss.options.cautious import Cautious
from schuss.options.formats import Formats
from schuss.options.global_norm import GlobalNorm
from schuss.options.grad_dtype import GradDtype
from schuss.options.max_weight_norm import MaxWeightNorm
from schuss.options.penalties import Penalties
from schuss.options.placement import GradDevice, StateDevice
from schuss.options.share_work import ShareWork
from schuss.options.spike_clip import SpikeClip
from schuss.options.stats import TrackStats

OPTIONS: tuple[type[Option], ...] = (
    GlobalNorm,
    SpikeClip,
    AdaptiveClip,
    Basics,
    Penalties,
    Cautious,
    MaxWeightNorm,
    Averaging,
    TrackStats,
    Formats,
    GradDtype,
    StateDevice,
    GradDevice,
    ShareWork,
)
"""All options, in the order in which a step applies them."""

KEYS = {name: key for option in OPTIONS for name, key in option.keys.items()}


def get_keys_by_scope(*scopes: str) -> tuple[str, ...]:
    """Return the names of the option keys that have one of `scopes`."""
    return tuple(name for name, key in KEYS.items() if key.scope in scopes)


STORED_KEYS = get_keys_by_scope("group", "step")
STEP_KEYS = get_keys_by_scope("step")
PROCESS_KEYS = get_keys_by_scope("process")
ALGORITHM_KEYS = get_keys_by_scope("algorithm")
