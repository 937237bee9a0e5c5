"""Schedules, and the `Scheduler` that applies one to an optimizer.

A schedule maps the number of finished steps to a factor. The built-in ones are immutable and
picklable, and also work with ``torch.optim.lr_scheduler.LambdaLR``.
"""

from schuss.schedules.curves import (
    Schedule,
    constant,
    cosine,
    cosine_restarts,
    exponential,
    inverse_sqrt,
    join,
    linear,
    multistep,
    polynomial,
    wsd,
)
from schuss.schedules.scheduler import Scheduler

__all__ = [
    "Schedule",
    "Scheduler",
    "constant",
    "cosine",
    "cosine_restarts",
    "exponential",
    "inverse_sqrt",
    "join",
    "linear",
    "multistep",
    "polynomial",
    "wsd",
]
