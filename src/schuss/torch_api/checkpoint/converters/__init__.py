"""Converts other libraries' optimizer state to schuss's keys, without importing those libraries.

`libraries` is the allow-list, `live` reads an optimizer object, and `translation` converts.
"""

from schuss.torch_api.checkpoint.converters.live import inspect_optimizer
from schuss.torch_api.checkpoint.converters.translation import (
    Source,
    Target,
    as_number,
    convert_checkpoint,
)

__all__ = ["Source", "Target", "as_number", "convert_checkpoint", "inspect_optimizer"]
