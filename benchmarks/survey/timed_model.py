"""A model that times the loop that trains it, so that all interfaces are measured in one way."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from itertools import pairwise

import torch
from torch import Tensor, nn

from benchmarks.survey.float32_products import Float32Products
from benchmarks.survey.models import Task


class TimedModel(nn.Module):
    """A copy of a task's model, which records when each training pass begins and ends.

    Attributes:
        start_time: The time of the last call of `start_timing`.
        forward_times: The time at which each forward pass in training mode began.
        backward_times: The time at which each backward pass ended.
        last_loss: The loss of the last forward pass in training mode.
    """

    def __init__(self, task: Task, dtype: torch.dtype, read_time: Callable[[], float]) -> None:
        super().__init__()
        self.network = copy.deepcopy(task.model).to(dtype)
        self._batch = {
            name: tensor.to(dtype) if tensor.is_floating_point() else tensor
            for name, tensor in task.batch.items()
        }
        self._create_context = nullcontext if dtype == torch.float32 else Float32Products
        self._read_time = read_time
        self.forward_times: list[float] = []
        self.backward_times: list[float] = []
        self.last_loss = torch.zeros(())
        self.start_timing()

    def start_timing(self) -> None:
        """Record the start of the run, which precedes the construction of the optimizer."""
        self.start_time = self._read_time()

    def forward(self, labels: object = None) -> dict[str, Tensor]:
        """Return the loss on the task's batch. `labels` only gives a data loader a key to fill."""
        if self.training:
            self.forward_times.append(self._read_time())
        with self._create_context():
            loss = self.network(**self._batch)["loss"]
        if self.training:
            self.last_loss = loss.detach()
            loss.register_hook(self._time_end_of_backward)
        return {"loss": loss}

    def _time_end_of_backward(self, _: Tensor) -> None:
        # The second level of queueing puts this after the callback in which FSDP2 reduces.
        queue_callback = torch.autograd.Variable._execution_engine.queue_callback
        queue_callback(
            lambda: queue_callback(lambda: self.backward_times.append(self._read_time()))
        )

    def get_iteration_seconds(self, micro_batch_count: int) -> list[float]:
        """Return the duration of each iteration but the last, whose end is not recorded."""
        starts = self.forward_times[::micro_batch_count]
        return [end - start for start, end in pairwise(starts)]

    def get_update_seconds(self, micro_batch_count: int) -> list[float]:
        """Return the time from each iteration's last backward pass to the next forward pass."""
        starts = self.backward_times[micro_batch_count - 1 :: micro_batch_count]
        ends = self.forward_times[micro_batch_count::micro_batch_count]
        return [end - start for start, end in zip(starts, ends, strict=False)]

    def get_startup_seconds(self) -> float:
        """Return the time until the second forward pass, without the first forward and backward."""
        return self.forward_times[0] - self.start_time + self.get_update_seconds(1)[0]
