"""Updates each weight during backward, so that a full set of gradients never exists."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import Parameter, is_lazy

from schuss._torch_internals import (
    add_post_accumulate_grad_hook,
    disable_dynamo,
    get_graph_task_id,
    get_step_pre_hooks,
    remove_post_accumulate_grad_hook,
)
from schuss._warnings import emit_warning
from schuss.runtime.interrupts import SigintBlocker
from schuss.torch_api.backward.aliases import OverlapCache, find_aliased, is_fsdp2_shard
from schuss.torch_api.backward.gradient_queue import GradientQueue
from schuss.torch_api.backward.recomputation import allow_stale_reads, mark_stale, unmark_stale
from schuss.torch_api.backward.validation import find_step_extension, validate_step_during_backward
from schuss.torch_api.optimizer import Optimizer
from schuss.torch_api.wrappers import wait_for_offload

_MAX_DEFERRED_FRACTION = 0.25  # With more gradient elements than this kept for aliases, warn.

_overlap_caches = weakref.WeakKeyDictionary[Optimizer, OverlapCache]()


@disable_dynamo
def backward_and_step(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """Run `loss.backward()`, `optimizer.step()` and `optimizer.zero_grad()` in less memory.

    Each weight is updated, and its gradient freed, soon after that gradient is complete. Gradients
    that earlier `backward()` calls have accumulated are part of the step.

    Settings that need all gradients before the first update raise a `ValueError`: `max_grad_norm`,
    `skip_nonfinite`, Prodigy and DDP. A step hook or an overridden `step` may access any gradient,
    so with one of those the result is the same, but no memory is saved and a warning says so.

    >>> model = torch.nn.Linear(4, 2)
    >>> optimizer = schuss.Lion(model)
    >>> model(torch.randn(3, 4)).sum().backward()  # accumulates, as always
    >>> schuss.backward_and_step(optimizer, model(torch.randn(3, 4)).sum())
    >>> model.weight.grad is None
    True
    """
    with step_during_backward(optimizer, loss):
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()


@contextmanager
def step_during_backward(optimizer: torch.optim.Optimizer, loss: Tensor) -> Iterator[None]:
    """Within the block, the backward pass through `loss` updates the weights.

    The caller must call `optimizer.step()` after the block. That call runs the step hooks, and
    applies the gradients if the block could not.
    """
    if not isinstance(loss, Tensor):
        raise TypeError(f"loss must be a tensor, but it is a {type(loss).__name__}")
    if not loss.requires_grad:
        raise ValueError("loss has requires_grad=False, so backward cannot compute any gradient")
    unwrapped = validate_step_during_backward(optimizer)
    unwrapped._check_training_mode()
    if _is_accumulating(optimizer):
        yield
    elif extension := find_step_extension(unwrapped):
        emit_warning(
            f"schuss: backward_and_step keeps all gradients until the end of backward, because "
            f"{extension} may access them. To save their memory, run that code before or after "
            "backward_and_step instead"
        )
        yield
    else:
        step = _BackwardStep(unwrapped)
        with step.attach_hooks(loss):
            yield
        step.finish()


def _is_accumulating(optimizer: Any) -> bool:
    """Whether accelerate's wrapper ignores `step()` and `zero_grad()` for this micro-batch."""
    return hasattr(optimizer, "gradient_state") and not optimizer.gradient_state.sync_gradients


class _BackwardStep:
    """One optimizer step, spread over one backward pass. The executor caches the plans."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._executor = optimizer._executor
        for scheduler_hook in get_step_pre_hooks(optimizer):
            scheduler_hook(optimizer, (), {})
        with self._executor.lock, torch.no_grad():
            self._configs = optimizer._group_parser.parse_groups(optimizer.param_groups)
            optimizer._begin_step(self._configs)
            optimizer._check_step(self._configs)
        self._params = [param for group in optimizer.param_groups for param in group["params"]]
        self._trainable = {
            id(param): param
            for param in self._params
            if param.requires_grad and param.is_leaf and not is_lazy(param)
        }
        self._queue = GradientQueue(self._trainable.values())
        overlap_cache = _overlap_caches.setdefault(optimizer, OverlapCache())
        self._overlapping_ids = overlap_cache.find_overlapping(self._params)
        self._deferred: dict[int, Tensor] = {}  # aliased weights, which `finish` updates
        self._received_ids: set[int] = set()
        self._unread_ids: set[int] = set()  # FSDP2's shards, which backward does not read
        self._updated: dict[int, Tensor] = {}
        self._backward_id: int | None = None

    @contextmanager
    def attach_hooks(self, loss: Tensor) -> Iterator[None]:
        """Register the hooks for one backward pass, so that they run after all of the user's."""
        try:
            add_post_accumulate_grad_hook(self._trainable.values(), self._receive_gradient)
            with loss.register_hook(self._record_backward_id):
                yield
        except BaseException:
            if self._updated:
                self._optimizer._sample_weights()  # These updates are not external overwrites.
                emit_warning(
                    f"schuss: backward raised an exception after backward_and_step had updated "
                    f"{len(self._updated)} of {len(self._params)} tensors. They keep that update"
                )
            raise
        finally:
            with SigintBlocker():
                unmark_stale(self._updated.values())
                remove_post_accumulate_grad_hook(self._trainable.values(), self._receive_gradient)

    @disable_dynamo
    def _record_backward_id(self, _: Tensor) -> None:
        if self._backward_id is None:
            self._backward_id = get_graph_task_id()

    @disable_dynamo
    def _receive_gradient(self, param: Tensor) -> None:
        param_id = id(param)
        if self._backward_id is None or param_id in self._deferred:
            return  # The gradient stays in `.grad` until `finish`.
        if get_graph_task_id() != self._backward_id:
            raise RuntimeError(
                f"{self._executor.get_parameter_info(param)} received a gradient in a nested "
                "backward pass, so backward_and_step cannot tell when that gradient is complete. "
                "Pass use_reentrant=False to activation checkpointing, or call backward() and "
                "step() separately"
            )
        if param.grad is None:
            return
        with self._executor.lock:
            if param_id in self._received_ids:
                raise RuntimeError(
                    f"{self._executor.get_parameter_info(param)} received its gradient in several "
                    "parts, as it can from FSDP2, and backward_and_step treated the first part as "
                    "complete. Call backward() and step() separately"
                )
            if param_id in self._overlapping_ids:
                self._deferred[param_id] = param
                return
            self._received_ids.add(param_id)
            if type(param) is not Parameter and is_fsdp2_shard(param):
                self._unread_ids.add(param_id)
            if batch := self._queue.put(param):
                self._update_unaliased(batch)

    def _update_unaliased(self, batch: Sequence[Tensor]) -> None:
        """Update `batch`, except for aliased weights. A recomputation may have just added one."""
        read_weights = [param for param in batch if id(param) not in self._unread_ids]
        self._deferred |= {id(param): param for param in find_aliased(read_weights)}
        with allow_stale_reads():
            self._update_weights([param for param in batch if id(param) not in self._deferred])
        mark_stale([param for param in read_weights if id(param) not in self._deferred])

    def _update_weights(self, params: Sequence[Tensor]) -> None:
        """Apply the gradients of `params`, and free them."""
        if not params:
            return
        wait_for_offload(params)
        with SigintBlocker():  # After Ctrl-C, no gradient that has been applied may remain.
            self._executor.step_subset(self._optimizer.state, {id(p): p.grad for p in params})
            for param in params:
                self._updated[id(param)] = param
                param.grad = None

    def finish(self) -> None:
        """Apply the remaining gradients, which include those of earlier backward passes."""
        optimizer = self._optimizer
        overlapping_ids = self._overlapping_ids
        remaining = {
            id(param): param
            for param in self._params
            if id(param) not in self._updated and param.grad is not None
        }
        with self._executor.lock, torch.no_grad(), SigintBlocker():
            self._update_weights([p for key, p in remaining.items() if key not in overlapping_ids])
            overlapping = (param for key, param in remaining.items() if key in overlapping_ids)
            for param in overlapping:  # One at a time, in the order of an ordinary step.
                self._update_weights([param])
            if not self._updated:
                return
            for param in self._updated.values():
                param.grad = None  # Single-rank DDP assigns gradients again as backward ends.
            outcome = self._executor.end_subset_step(optimizer.state, set(self._updated.values()))
            optimizer._finish_update(self._configs, outcome)
        outcome.warn_about_nonfinite()
        self._warn_about_deferred_gradients()

    def _warn_about_deferred_gradients(self) -> None:
        if not self._deferred:
            return
        deferred_count = sum(param.numel() for param in self._deferred.values())
        fraction = deferred_count / sum(param.numel() for param in self._trainable.values())
        if fraction > _MAX_DEFERRED_FRACTION:
            largest = max(self._deferred.values(), key=lambda param: param.numel())
            emit_warning(
                f"schuss: backward_and_step kept over {_MAX_DEFERRED_FRACTION:.0%} of the gradient "
                "elements until the end of backward, because other tensors share the memory of "
                f"their weights, such as {self._executor.get_parameter_info(largest)}. To save "
                "that memory, delete or clone those tensors. A state_dict() of the model is the "
                "usual cause"
            )
