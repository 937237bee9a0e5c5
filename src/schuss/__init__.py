"""PyTorch optimizers whose update rules are compiled to fused CPU and GPU kernels."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from schuss import classic, schedules
    from schuss._warnings import SchussWarning
    from schuss.diagnostics.plot import plot
    from schuss.diagnostics.range_test import find_lr
    from schuss.groups import param_groups
    from schuss.language import (
        Optimizer,
        Options,
        Params,
        State,
        Update,
        call,
        orthogonalize,
        register,
        total,
    )
    from schuss.optimizers import *
    from schuss.schedules import Scheduler
    from schuss.torch_api.backward import backward_and_step

__version__ = "0.4.0"

__all__ = [
    "ADOPT",
    "ASGD",
    "CAME",
    "LAMB",
    "LARS",
    "SGD",
    "SOAP",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "Adamax",
    "Adan",
    "Lion",
    "MatrixOptimizer",
    "Muon",
    "NAdam",
    "NorMuon",
    "Optimizer",
    "Options",
    "Params",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "Rprop",
    "ScheduleFreeAdamW",
    "Scheduler",
    "SchussWarning",
    "Shampoo",
    "SparseAdam",
    "StableAdamW",
    "State",
    "Update",
    "backward_and_step",
    "call",
    "classic",
    "create",
    "find_lr",
    "orthogonalize",
    "param_groups",
    "plot",
    "register",
    "schedules",
    "total",
]

# `optimizers` comes before `language`, so that a user's rule finds the built-in ones registered.
_DEFINING_MODULES = (
    "_warnings schedules groups optimizers language torch_api.backward diagnostics.plot "
    "diagnostics.range_test"
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import a public name at its first use, which keeps `import schuss` fast."""
        if name in ("classic", "core", "groups", "optimizers", "schedules"):
            return import_module(f"schuss.{name}")
        if name == "step_in_backward":
            # `from schuss import ...` would replace the message of an AttributeError.
            raise ImportError(
                "schuss.step_in_backward was removed in 0.4. Delete that call, and replace "
                "loss.backward(), optimizer.step() and optimizer.zero_grad() with "
                "schuss.backward_and_step(optimizer, loss)"
            )
        for module_name in _DEFINING_MODULES.split() if name in __all__ else ():
            module = import_module(f"schuss.{module_name}")
            if name in getattr(module, "__all__", vars(module)):
                return globals().setdefault(name, getattr(module, name))
        hint = (
            ""
            if name.startswith("_")
            else import_module("schuss._values").format_suggestion(name, __all__)
        )
        raise AttributeError(f"module 'schuss' has no attribute {name!r}{hint}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
