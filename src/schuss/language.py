"""The public API for writing rules. The built-in optimizers use nothing else."""

from schuss.rules.declaration import State, Update
from schuss.rules.functions import call, total
from schuss.rules.options import Options
from schuss.rules.orthogonal import orthogonalize
from schuss.torch_api.optimizer import Optimizer, Params
from schuss.torch_api.registry import register

__all__ = [
    "Optimizer",
    "Options",
    "Params",
    "State",
    "Update",
    "call",
    "orthogonalize",
    "register",
    "total",
]
