"""A CUDA graph, or without a GPU a recording of launches that is replayed in the same way."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from schuss.backends.triton import jit, library

DEVICE = torch.device("cpu" if library.INTERPRETED else "cuda:0")


class RecordedGraph(TorchDispatchMode):
    """Records Triton launches and torch operations, with references to their arguments.

    As in a capture, no kernel runs and nothing is written in place. No Python runs in a replay.
    """

    def __init__(self):
        super().__init__()
        self.launches = []
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("a value was read during a capture")
        kwargs = kwargs or {}
        mutates = operation._schema.is_mutable
        result = kwargs.get("out", args[0]) if mutates else operation(*args, **kwargs)
        if not operation._schema.returns:
            self.names.append(str(operation))
            return self.launches.append(lambda: operation(*args, **kwargs))
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        inputs = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        aliases = any(torch._C._is_alias_of(a, b) for a in outputs for b in inputs)
        if mutates or (outputs and not aliases and "empty" not in str(operation)):
            self.names.append(str(operation))
            self.launches.append(lambda: self._replay_operation(operation, args, kwargs, outputs))
        return result

    @staticmethod
    def _replay_operation(operation, args, kwargs, outputs):
        for output, value in zip(outputs, tree_leaves(operation(*args, **kwargs)), strict=True):
            output.copy_(value)

    def _record_launch(self, function, blocks, *tensors):
        self.names.append(function.fn.__name__)
        self.launches.append(lambda: jit.run_in_interpreter(function, blocks, *tensors))

    @contextmanager
    def simulate_capture(self):
        with (
            mock.patch.object(torch.cuda, "is_initialized", return_value=True),
            mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True),
            mock.patch.object(jit, "run_in_interpreter", self._record_launch),
            self,
        ):
            yield

    def replay(self):
        with torch.no_grad():
            for launch in self.launches:
                launch()


def capture_graph(action):
    """Capture `action` without running it, and return a graph with a `replay()` method."""
    if library.INTERPRETED:
        graph = RecordedGraph()
        context = graph.simulate_capture()
    else:
        graph = torch.cuda.CUDAGraph()
        context = torch.cuda.graph(graph)
    with context:
        action()
    return graph
