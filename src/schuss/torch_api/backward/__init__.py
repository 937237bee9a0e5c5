"""`backward_and_step`: an optimizer step that runs during one backward pass."""

from schuss.torch_api.backward.step import backward_and_step, step_during_backward
from schuss.torch_api.backward.validation import ALTERNATIVE, validate_step_during_backward

__all__ = [
    "ALTERNATIVE",
    "backward_and_step",
    "step_during_backward",
    "validate_step_during_backward",
]
