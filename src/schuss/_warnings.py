"""The category of schuss's warnings, and the one function that emits them."""

import inspect
import sys
import warnings
from types import FrameType


class SchussWarning(UserWarning):
    """The category of every warning that schuss emits.

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", schuss.SchussWarning)
    """

    __module__ = "schuss"


# Top-level packages whose frames can lie between the user's code and schuss.
_LIBRARY_PACKAGES = sys.stdlib_module_names | {
    "accelerate",
    "deepspeed",
    "hydra",
    "jsonargparse",
    "lightning",
    "lightning_fabric",
    "mmengine",
    "peft",
    "pytorch_lightning",
    "schuss",
    "stable_baselines3",
    "timm",
    "torch",
    "transformers",
    "trl",
}


def emit_warning(message: str) -> None:
    """Emit a `SchussWarning`, attributed to the nearest caller outside `_LIBRARY_PACKAGES`."""
    # `skip_file_prefixes` would stop at generated code, such as the `__init__` of a dataclass.
    frame = inspect.currentframe()
    stack_level = 1
    while frame and frame.f_back and _is_library_frame(frame):
        frame = frame.f_back
        stack_level += 1
    warnings.warn(message, SchussWarning, stacklevel=stack_level)


def _is_library_frame(frame: FrameType) -> bool:
    module_name = str(frame.f_globals.get("__name__"))
    return module_name.partition(".")[0] in _LIBRARY_PACKAGES
