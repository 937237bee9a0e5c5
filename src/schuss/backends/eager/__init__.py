"""The `torch` backend: runs a program with eager torch operations, on any device.

It is the reference implementation of each primitive, against which the other backends are tested.
"""

from schuss.backends.eager.launcher import TorchLauncher
from schuss.backends.eager.operations import reduce_dims

__all__ = ["TorchLauncher", "reduce_dims"]
