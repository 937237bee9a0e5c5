"""Adapters for recipes that were written against older, well-known interfaces."""

from importlib import import_module

from schuss.classic.convnext import (
    LayerDecayValueAssigner,
    get_num_layer_for_convnext,
    get_num_layer_for_convnext_single,
    get_parameter_groups,
)
from schuss.classic.keras import (
    SGD,
    Adadelta,
    Adagrad,
    RMSprop,
    adadelta,
    adagrad,
    get,
    rmsprop,
    sgd,
)
from schuss.classic.schedules import CosineSchedule, NoneSchedule, RSQRTSchedule, WarmupSchedule
from schuss.torch_api.registry import prefix_qualified_names

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "CosineSchedule",
    "LayerDecayValueAssigner",
    "NoneSchedule",
    "RMSprop",
    "RSQRTSchedule",
    "WarmupSchedule",
    "adadelta",
    "adagrad",
    "get",
    "get_num_layer_for_convnext",
    "get_num_layer_for_convnext_single",
    "get_parameter_groups",
    "rmsprop",
    "sgd",
]

# Registers the names for the group key `algorithm`, even under lazy imports.
import_module("schuss.optimizers")
prefix_qualified_names("Classic", SGD, Adadelta, Adagrad, RMSprop)
