"""`spike_clip`: AdaGC (Wang et al., arXiv 2502.11034).

Each gradient is clipped to a multiple of a reference norm, an EMA of its clipped norms. That EMA
grows by about 0.1% a step, so a reference norm that is far too small would freeze the tensor.
Three changes to AdaGC prevent this:

- A zero gradient does not update the reference norm.
- During the warm-up, the reference norm recovers from tiny initial gradients.
- After the warm-up, a counter tracks how often the gradient is clipped. While it is high, the
  reference norm cannot decrease, and it is updated from norms that are clipped less.
"""

import math
from typing import Any

import torch

from schuss.compiler.tracing import TensorProxy
from schuss.options.base import Option, OptionKeySpec, TraceContext, compute_clip_coefficient
from schuss.rules.declaration import State
from schuss.rules.hyperparameters import make_number_parser, make_zero_as_none_parser

_REFERENCE_NORM = "spike_norm"
_STEP_COUNT = "spike_steps"  # After the warm-up, it is _WARMUP_STEPS + clip_counter.
_EMA_DECAY = 0.98
_WARMUP_STEPS = 100
# During the warm-up, the reference norm is at least this fraction of max(itself, the latest norm).
_MIN_WARMUP_RATIO = 0.1
_RECOVERY_THRESHOLD = 20  # From this clip_counter on, the reference norm counts as too small.
_RECOVERY_CLIP_FACTOR = 4.0  # Multiplies max_norm for the norms that update it during recovery.
_MAX_CLIP_COUNTER = 30
# Subtracted in each unclipped step, so clip_counter rises if over a third of the steps are clipped.
_CLIP_COUNTER_DECREMENT = 0.5


class SpikeClip(Option):
    keys = {"spike_clip": OptionKeySpec(make_zero_as_none_parser(make_number_parser("(1, inf]")))}
    states = {_REFERENCE_NORM: State(shape=()), _STEP_COUNT: State(shape=())}

    def before_rule(self, step: TraceContext) -> None:
        graph = step.graph
        reference_norm = step.inputs[_REFERENCE_NORM]
        step_count = step.inputs[_STEP_COUNT]
        norm: Any = TensorProxy(graph, graph.add_measure("norm", step.grad.index, "grad_norm.own"))
        step.require_finite(norm, "spike_clip")

        is_warmup = step_count < _WARMUP_STEPS
        is_nonzero = norm > 0
        max_norm = step.load_hyperparameter("spike_clip") * reference_norm
        clip_counter = step_count - _WARMUP_STEPS
        clip_coefficient = torch.where(is_warmup, 1.0, compute_clip_coefficient(norm, max_norm))

        recovery_norm = norm * compute_clip_coefficient(norm, _RECOVERY_CLIP_FACTOR * max_norm)
        recovery_norm = recovery_norm.maximum(reference_norm)
        ema_input = torch.where(
            clip_counter < _RECOVERY_THRESHOLD, clip_coefficient * norm, recovery_norm
        )
        warmup_norm = reference_norm.minimum(norm)
        warmup_norm = warmup_norm.maximum(_MIN_WARMUP_RATIO * reference_norm.maximum(norm))
        warmup_norm = torch.where(step_count == 0, norm, warmup_norm)
        ema_norm = reference_norm.lerp(ema_input, 1 - _EMA_DECAY)
        finfo = torch.finfo(graph.dtype)
        new_norm = torch.where(is_warmup, warmup_norm, ema_norm).clamp(finfo.tiny, finfo.max)
        step.new_state[_REFERENCE_NORM] = torch.where(is_nonzero, new_norm, reference_norm)

        is_clipped = clip_coefficient < 1
        clip_counter = torch.where(
            is_clipped, clip_counter + 1, clip_counter - _CLIP_COUNTER_DECREMENT
        )
        clip_counter = clip_counter.clamp(0, _MAX_CLIP_COUNTER)
        new_step_count = torch.where(is_warmup, step_count + 1, _WARMUP_STEPS + clip_counter)
        step.new_state[_STEP_COUNT] = torch.where(is_nonzero, new_step_count, step_count)

        # A non-finite gradient becomes zero, so that it cannot corrupt a sum over all tensors.
        step.grad = torch.where(norm < math.inf, step.grad * clip_coefficient, 0.0)
