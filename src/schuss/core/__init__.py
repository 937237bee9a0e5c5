"""Aliases for the module paths that pickles of release 1 refer to."""

import sys
from importlib import import_module

from schuss.rules import declaration, options
from schuss.torch_api import backward, optimizer, report

import_module("schuss.optimizers")  # Registers the built-in algorithms, also under lazy imports.
sys.modules.update(
    {
        "schuss.core.backward": backward,
        "schuss.core.optimizer": optimizer,
        "schuss.core.options": options,
        "schuss.core.report": report,
        "schuss.core.rule": declaration,
    }
)
