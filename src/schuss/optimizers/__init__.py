"""The built-in algorithms, one per module, and `create`.

`decay`, `factors`, `matrix` and `width_factors` contain code that several of them share.
"""

from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from schuss.language import Optimizer, Params
from schuss.optimizers.adadelta import Adadelta as Adadelta
from schuss.optimizers.adafactor import Adafactor as Adafactor
from schuss.optimizers.adagrad import Adagrad as Adagrad
from schuss.optimizers.adam import Adam as Adam
from schuss.optimizers.adam import AdamW as AdamW
from schuss.optimizers.adamax import Adamax as Adamax
from schuss.optimizers.adan import Adan as Adan
from schuss.optimizers.ademamix import AdEMAMix as AdEMAMix
from schuss.optimizers.adopt import ADOPT as ADOPT
from schuss.optimizers.asgd import ASGD as ASGD
from schuss.optimizers.came import CAME as CAME
from schuss.optimizers.lamb import LAMB as LAMB
from schuss.optimizers.lars import LARS as LARS
from schuss.optimizers.lion import Lion as Lion
from schuss.optimizers.matrix import MatrixOptimizer as MatrixOptimizer
from schuss.optimizers.muon import Muon as Muon
from schuss.optimizers.nadam import NAdam as NAdam
from schuss.optimizers.normuon import NorMuon as NorMuon
from schuss.optimizers.prodigy import Prodigy as Prodigy
from schuss.optimizers.radam import RAdam as RAdam
from schuss.optimizers.rmsprop import RMSprop as RMSprop
from schuss.optimizers.rprop import Rprop as Rprop
from schuss.optimizers.schedule_free import AdamWScheduleFree as AdamWScheduleFree
from schuss.optimizers.schedule_free import ScheduleFreeAdamW as ScheduleFreeAdamW
from schuss.optimizers.sgd import SGD as SGD
from schuss.optimizers.shampoo import Shampoo as Shampoo
from schuss.optimizers.soap import SOAP as SOAP
from schuss.optimizers.sparse_adam import SparseAdam as SparseAdam
from schuss.optimizers.stable_adamw import StableAdamW as StableAdamW
from schuss.torch_api.registry import OPTIMIZERS_BY_NAME as OPTIMIZERS_BY_NAME
from schuss.torch_api.registry import get_optimizer_class, prefix_qualified_names

# Each module registers its optimizers, and the statements above are deferred under lazy imports.
for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")

prefix_qualified_names("Schuss", Adam, AdamW, Adamax, NAdam, RAdam, SparseAdam, Adafactor, Muon)
prefix_qualified_names("Schuss", SGD, ASGD, Adadelta, Adagrad, RMSprop, Rprop)


def create(name: str, params: Params, **options: Any) -> Optimizer:
    """Build an optimizer from its name, for example from a configuration file.

    Args:
        name: The name of a built-in or registered optimizer. Case is ignored.
        params: A module, parameters or parameter groups.
        **options: The keyword arguments of that optimizer.

    >>> type(schuss.create("lion", torch.nn.Linear(4, 2), lr=3e-4)).__name__
    'Lion'
    """
    optimizer: Optimizer = get_optimizer_class(name)(params, **options)
    return optimizer
