"""Every private or undocumented name of Python or a library that schuss relies on.

Check this file against each new release. A test keeps such names out of all the others.
"""

import _signal  # type: ignore[import-not-found]
import ctypes
import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import repeat
from types import FrameType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode

# --- Python ---


TYPE_OFFSET = object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)
"""The offset of `ob_type` in a Python object, which is the last field of its header."""

get_signal_handler, set_signal_handler = _signal.getsignal, _signal.signal
"""The C functions. Their wrappers in `signal` add a slow enum lookup."""


def _iterate_caller_frames() -> Iterator[FrameType]:
    """Yield the frames of the call stack, from the innermost to the outermost."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


# --- Tensors ---


DispatchMode = TorchDispatchMode
"""Intercepts each operation that this thread sends to torch's dispatcher."""


def get_torch_extension_path() -> str:
    """Return the path of torch's extension module, which is linked to libtorch."""
    return torch._C.__file__


def foreach_copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy a list of tensors, in one launch on devices that can."""
    torch._foreach_copy_(targets, sources)


def get_foreach_op(name: str, in_place: bool) -> Any:
    """Return the `torch._foreach_*` variant of the function `name`."""
    return getattr(torch, f"_foreach_{name}{'_' * in_place}")


@cache
def get_tensor_handle_offset() -> int:
    """Return the offset of the `at::Tensor` in a Python tensor, for torch's C interface.

    `THPVariable`, in python_variable.h, stores it directly after the object's header.
    """
    sample = torch.empty(0, device="cpu")
    offset = object.__basicsize__
    if ctypes.c_void_p.from_address(id(sample) + offset).value != sample._cdata:
        raise RuntimeError(f"the layout of THPVariable in torch {torch.__version__} is unknown")
    return offset


@cache
def get_dispatch_keys_offset() -> int:
    """Return the offset of the dispatch keys in a TensorImpl, which the C interface omits."""
    base_tensor = torch.empty(1, device="cpu")
    samples = [
        base_tensor,
        torch._neg_view(base_tensor),
        base_tensor.to(torch.complex64).conj(),
        base_tensor.to("meta"),
    ]
    keys = [torch._C._dispatch_keys(sample).raw_repr() for sample in samples]
    for offset in range(0, 200, 8):
        words = [ctypes.c_uint64.from_address(sample._cdata + offset).value for sample in samples]
        if words == keys:
            return offset
    raise RuntimeError(f"the layout of TensorImpl in torch {torch.__version__} is unknown")


disable_torch_function = torch._C.DisableTorchFunctionSubclass
"""Within this context, a subclass's `__torch_function__` is not called."""


def has_own_storage(tensor: Tensor) -> bool:
    """Return False for a wrapper subclass, whose `data_ptr()` does not address its values."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def count_storage_tensors(storage: torch.UntypedStorage) -> int:
    """Return the number of live tensors that use `storage`, including those that autograd saved."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1  # `storage` is a reference too.


def preserves_state_dtype_on_load() -> bool:
    """Return whether `torch.optim.preserve_state_dtype_on_load()` is active (not in 2.11)."""
    utilities = sys.modules.get("torch.optim._utils")
    setting = getattr(utilities, "_preserve_state_dtype_on_load", None)
    return setting is not None and bool(setting.get())


def get_version_counters(tensors: Sequence[Tensor]) -> list[int]:
    """Return each tensor's count of in-place modifications, or 0 for an inference tensor."""
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def get_sparse_indices(tensor: Tensor) -> Tensor:
    """Return the indices of a COO tensor, which need not be coalesced."""
    return tensor._indices()


def has_cpu_bfloat16_matmul() -> bool:
    """Return whether this CPU has instructions for bfloat16 matrix multiplication."""
    return any(map(torch.cpu.get_capabilities().get, ("amx_tile", "avx512_bf16")))


# --- Modules ---


def is_persistent_buffer(module: nn.Module, buffer: str) -> bool:
    """Return whether the module's state dict includes `buffer`."""
    return buffer not in module._non_persistent_buffers_set


WRAPPER_ATTRIBUTES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
"""The attributes in which torch.compile, checkpointing and FSDP store the wrapped module."""


def get_submodules(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Return the children by name. Unlike `named_children`, this includes None and duplicates."""
    return module._modules


def has_forward_hooks(module: nn.Module) -> bool:
    """Return whether `module` has a forward hook or a forward pre-hook."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_no_weight_decay_flag(param: Tensor) -> bool:
    """Return whether `param` opts out of weight decay, as in Mamba and other state-space models."""
    return bool(getattr(param, "_no_weight_decay", False))


def get_buffer_dict(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the module's mutable dict of buffers, including those that are None."""
    return module._buffers


# --- Optimizers and schedulers ---


SCHEDULER_STEP_COUNT = "_step_count"
"""The attribute, and the key in a checkpoint, in which a scheduler counts its calls."""


class SchedulerBase(LRScheduler):
    """The private scheduler interface that torch and accelerate use, for our own scheduler."""

    def _advance_to_step(self, step: int | None) -> None:
        """Move to `step`, or by default the next, and overwrite the scheduled values."""
        raise NotImplementedError

    def _update_lr(self, epoch: int | None = None) -> None:
        self._advance_to_step(epoch)  # SequentialLR calls this at a milestone.

    @property
    def _call_count(self) -> int:
        """accelerate also advances this on accumulation steps, so it cannot be the position."""
        return self._step_count

    @_call_count.setter
    def _call_count(self, count: int) -> None:
        self._step_count = count

    @property
    def _last_lr(self) -> list[float | Tensor]:  # type: ignore[override]
        return self.get_last_lr()


def get_load_hooks(optimizer: torch.optim.Optimizer) -> tuple[Iterable[Any], Iterable[Any]]:
    """Return the hooks that run before and after `load_state_dict`."""
    return (
        optimizer._optimizer_load_state_dict_pre_hooks.values(),
        optimizer._optimizer_load_state_dict_post_hooks.values(),
    )


def get_save_hooks(optimizer: torch.optim.Optimizer) -> tuple[Iterable[Any], Iterable[Any]]:
    """Return the hooks that run before and after `state_dict`."""
    return (
        optimizer._optimizer_state_dict_pre_hooks.values(),
        optimizer._optimizer_state_dict_post_hooks.values(),
    )


def get_step_pre_hooks(optimizer: torch.optim.Optimizer) -> list[Any]:
    """Return the hooks that `step` runs before the update, global ones first."""
    return [*_global_optimizer_pre_hooks.values(), *optimizer._optimizer_step_pre_hooks.values()]


def get_step_hooks(optimizer: torch.optim.Optimizer) -> list[Any]:
    """Return all hooks that `step` runs, before and after the update."""
    return [
        *get_step_pre_hooks(optimizer),
        *optimizer._optimizer_step_post_hooks.values(),
        *_global_optimizer_post_hooks.values(),
    ]


def is_profiling() -> bool:
    """Return whether a profiler was started from Python, or records this thread."""
    return torch.autograd.profiler._is_profiler_enabled or torch._C._autograd._profiler_enabled()


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Return False for a wrapper that subclasses `Optimizer` without calling its constructor."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


AMP_SCALING_ATTRIBUTE = "_step_supports_amp_scaling"
"""With this attribute, a GradScaler always calls `step`, and sets `found_inf` and `grad_scale`."""


def unscale_gradients(optimizer: torch.optim.Optimizer, scale: Tensor) -> None:
    """Divide the gradients by `scale` as `GradScaler.unscale_` does, without a scaler."""
    unscale: Any = torch.amp.GradScaler._unscale_grads_
    unscale(None, optimizer, scale.double().reciprocal().float(), scale.new_zeros(()), False)


# --- Autograd and torch.compile ---


clear_autocast_cache = torch.clear_autocast_cache
"""Autocast keeps its casts of the weights until its block ends, even if the weights change."""


def get_graph_task_id() -> int:
    """Return the id of the running backward pass, or -1 if there is none."""
    return torch._C._current_graph_task_id()


def is_accumulating_gradient(param: Tensor) -> bool:
    """Return whether autograd is running the node that accumulates `param.grad`."""
    return getattr(torch._C._current_autograd_node(), "variable", None) is param


def is_recomputing() -> bool:
    """Return whether non-reentrant activation checkpointing is repeating a part of forward.

    Its saved-tensor hooks may lie below others, and torch exposes only the top of that stack.
    """
    autograd = torch._C._autograd
    hooks = autograd._top_saved_tensors_default_hooks(True)
    if hooks is None:
        return False
    if "_recomputation_hook" in getattr(hooks[0], "__qualname__", ""):
        return True
    autograd._pop_saved_tensors_default_hooks()
    try:
        return is_recomputing()
    finally:
        autograd._push_saved_tensors_default_hooks(*hooks)


def disable_dynamo[F: Callable[..., Any]](function: F) -> F:
    """Mark `function`, so that torch.compile traces neither it nor the functions that it calls.

    `torch.compiler.disable` would import the whole compiler, and add a wrapper to each call.
    """
    eval_frame = cast(Any, torch._C)._dynamo.eval_frame
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    cast(Any, function)._torchdynamo_disable = True  # A compiled caller must not inline it.
    return function


# --- torch.distributed, which is slow to import and missing from some builds ---


def is_fsdp1_shard(param: Tensor) -> bool:
    """Return whether FullyShardedDataParallel has flattened `param`."""
    return hasattr(param, "_is_flat_param") or getattr(param, "_fsdp_flattened", False)


def is_called_by_zero_redundancy() -> bool:
    """Return whether ZeroRedundancyOptimizer is on the call stack. It marks no argument."""
    wrapper = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", None)
    module_names = (frame.f_globals.get("__name__") for frame in _iterate_caller_frames())
    return wrapper is not None and wrapper.__module__ in module_names


def get_fsdp2_modules() -> list[Any]:
    """Return every live module to which `fully_shard` has been applied."""
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp import FSDPModule

    return [module for module in _module_state_mapping if isinstance(module, FSDPModule)]


def is_new_fsdp2_gradient(shard: Tensor) -> bool:
    """In a hook that FSDP2 calls, return whether `shard` is the result of its current reduction.

    Otherwise FSDP2 has added that result to `shard`. Only its own frame tells the two apart.
    """
    for frame in _iterate_caller_frames():
        if frame.f_globals.get("__name__", "").startswith("torch.distributed.fsdp."):
            return any(value is shard for value in frame.f_locals.values())
    return False


def get_local_tensors(tensors: Sequence[Any]) -> list[Any]:
    """Return each DTensor's local shard, and other tensors unchanged, without creating views."""
    return list(map(getattr, tensors, repeat("_local_tensor"), tensors))


def get_dtensor_specs(tensors: Sequence[Tensor]) -> list[Any]:
    """Return the mesh and the placements of each DTensor, and None for other tensors."""
    specs = map(getattr, tensors, repeat("_spec"), repeat(None))
    return [None if spec is None else (spec.mesh, spec.placements) for spec in specs]


def make_dtensor(
    shard: Tensor, mesh: Any, placements: Any, shape: Sequence[int], stride: tuple[int, ...]
) -> Tensor:
    """Wrap `shard` in a DTensor. Unlike `from_local`, this leaves an offloaded shard on the CPU."""
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    meta = TensorMeta(torch.Size(shape), stride, shard.dtype)
    spec = DTensorSpec(mesh, placements, meta)
    return torch.distributed.tensor.DTensor(shard, spec, requires_grad=False)


def replace_local_tensor(tensor: Tensor, shard: Tensor) -> Tensor:
    """Return `shard` as a DTensor that is sharded like `tensor`, if that is one."""
    if (spec := getattr(tensor, "_spec", None)) is None:
        return shard
    return make_dtensor(shard, spec.mesh, spec.placements, tensor.shape, tensor.stride())


def set_local_tensor(dtensor: Tensor, shard: Tensor) -> None:
    """Replace the local shard of `dtensor` in place, so that references to it stay valid."""
    cast(Any, dtensor)._local_tensor = shard


def wrap_address_as_storage(address: int, size: int, device: torch.device) -> torch.UntypedStorage:
    """Return a storage of `device` for `size` bytes at `address`, which it does not own.

    torch records `device` as given, and does not ask the driver where the address lies.
    """
    storage: Any = torch._C._construct_storage_from_data_pointer(address, device, size)
    return storage  # type: ignore[no-any-return]


def wait_for_collectives(tensors: list[Any]) -> list[Any]:
    """Return `tensors`, with each pending collective replaced by its result."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return [
        tensor.wait() if type(tensor) is AsyncCollectiveTensor else tensor for tensor in tensors
    ]


def shift_shard_dim(placement: Any) -> Any:
    """Return `placement` as it applies after tensors are stacked along a new first dimension."""
    if placement.is_replicate():
        return placement
    strided = {"split_factor": placement.split_factor} if hasattr(placement, "split_factor") else {}
    return type(placement)(placement.dim + 1, **strided)


# --- Hugging Face's Trainer ---


def _get_instance(frame: FrameType) -> Any:
    """Return `self` if `frame` belongs to a method, and else None."""
    return frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None


def find_calling_trainer() -> Any:
    """Return the nearest Trainer that has a method on the call stack, or None."""
    if trainer_class := getattr(sys.modules.get("transformers.trainer"), "Trainer", None):
        for frame in _iterate_caller_frames():
            if isinstance(instance := _get_instance(frame), trainer_class):
                return instance
    return None


def find_calling_lightning_trainer() -> Any:
    """Return the nearest Lightning Trainer on the call stack, or None, also in a run of `Tuner`."""
    if trainer_class := getattr(sys.modules.get("lightning.pytorch"), "Trainer", None):
        for frame in _iterate_caller_frames():
            if frame.f_globals.get("__package__") == "lightning.pytorch.tuner":
                return None
            if isinstance(instance := _get_instance(frame), trainer_class):
                return instance
    return None


def find_loading_optimizers() -> list[Any]:
    """Return the optimizers whose checkpoint a calling Trainer or accelerate is reading."""
    for frame in _iterate_caller_frames():
        location = frame.f_globals.get("__name__"), frame.f_code.co_name
        if location == ("transformers.trainer", "_load_optimizer_and_scheduler"):
            return [_get_instance(frame).optimizer]
        if location == ("accelerate.checkpointing", "load_accelerator_state"):
            return list(frame.f_locals["optimizers"])
    return []


def trainer_saves_on_one_rank() -> bool:
    """Return whether a calling Trainer saves optimizer state, which without FSDP is rank 0's."""
    trainer = find_calling_trainer()
    return bool(trainer and trainer.args.save_strategy != "no" and not trainer.args.save_only_model)


# --- Triton, which is optional ---


def get_triton_knobs() -> Any:
    """Return Triton's settings from the environment, of which we use `runtime.interpret`."""
    from triton import knobs

    return knobs


def get_triton_driver() -> Any:
    """Return Triton's active driver, of which we use `get_current_stream(device_index)`."""
    from triton.runtime import driver

    return driver.active


def compile_triton_kernel(
    function: Any, signature: Mapping[str, str], target: Any, options: Mapping[str, Any]
) -> Any:
    """Compile for the types in `signature`. Triton ignores an option that it does not know."""
    from triton.compiler import ASTSource, compile

    return compile(ASTSource(function, dict(signature)), target, dict(options))


def load_triton_launcher(compiled: Any) -> Callable[..., None]:
    """Load a compiled kernel onto the current device, so that any error comes now.

    The result takes a number of thread blocks, a stream's handle, and then the arguments in the
    signature's order. It skips Triton's look-up of the stream, and its launch hooks.
    """
    run = compiled.run  # Reading it loads the kernel.

    def launch_kernel(block_count: int, stream: int, *tensors: Tensor) -> None:
        handles = compiled.function, compiled.packed_metadata
        run(block_count, 1, 1, stream, *handles, None, None, None, *tensors)

    return launch_kernel


# --- Wrapper tensor subclasses ---


NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
"""As a subclass's `__torch_function__`, it makes operations return base-class tensors."""
UNSCALE_GRADIENTS_OP = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
"""The operation with which a `GradScaler` unscales a list of gradients."""


def make_wrapper_subclass[T](kind: type[T], like: Tensor, access_error: str | None = None) -> T:
    """Return a tensor of class `kind` with the metadata of `like`, and a storage of 0 bytes.

    Native code that asks for its address gets `access_error`, and not a null pointer. Without
    `access_error`, only a request for a writable address raises.
    """
    native: Any = torch._C
    wrapper: T = native.TensorBase._make_wrapper_subclass(
        kind, like.shape, like.stride(), dtype=like.dtype, device=like.device, storage_size=0
    )
    if access_error is None:
        native._set_throw_on_mutable_data_ptr(wrapper)
    else:
        storage = native.TensorBase.untyped_storage(wrapper)
        native._set_storage_data_ptr_access_error_msg(storage._cdata, access_error)
    return wrapper


SHALLOW_COPY_CHECK_OP = torch.ops.aten._has_compatible_shallow_copy_type.default
"""The only operation that `target.data = source` dispatches, before it shares the storage."""


@cache
def register_data_assignment_hook(hook: Callable[[Tensor], None]) -> torch.library.Library:
    """Call `hook(source)` before each `target.data = source` that involves a wrapper subclass.

    Autograd decomposes `SHALLOW_COPY_CHECK_OP`, so it does not reach `__torch_dispatch__`.
    The hook stays registered, because the cache keeps the result alive.
    """
    dispatch_key = "PythonTLSSnapshot"  # Plain tensors lack this key.
    original_kernel = torch.library.get_kernel(SHALLOW_COPY_CHECK_OP, dispatch_key)

    def run_check(dispatch_keys: Any, target: Tensor, source: Tensor) -> Any:
        hook(source)
        return original_kernel.call_boxed(dispatch_keys, target, source)

    library = torch.library.Library("aten", "IMPL")
    library.impl(SHALLOW_COPY_CHECK_OP, run_check, dispatch_key, with_keyset=True)
    return library


def prepend_post_accumulate_grad_hook(tensor: Tensor, hook: Any) -> Any:
    """Register `hook` to run before the existing hooks of `tensor`, and return its handle."""
    handle = cast(Any, tensor).register_post_accumulate_grad_hook(hook)
    hooks = cast(Any, tensor)._post_accumulate_grad_hooks
    for key in list(hooks)[:-1]:  # autograd reads the insertion order, and ignores `move_to_end`.
        hooks[key] = hooks.pop(key)
    return handle


def add_post_accumulate_grad_hook(tensors: Iterable[Any], hook: Callable[[Tensor], None]) -> None:
    """Register `hook` last on each of `tensors`, without the cost of a `RemovableHandle`."""
    for tensor in tensors:
        if tensor._post_accumulate_grad_hooks is None:
            tensor._post_accumulate_grad_hooks = OrderedDict()
        tensor._post_accumulate_grad_hooks[hook] = hook


def remove_post_accumulate_grad_hook(
    tensors: Iterable[Any], hook: Callable[[Tensor], None]
) -> None:
    """Undo `add_post_accumulate_grad_hook` for those of `tensors` that have `hook`."""
    for tensor in tensors:
        if hooks := tensor._post_accumulate_grad_hooks:
            hooks.pop(hook, None)


def get_mutated_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return the arguments that the schema of `op` declares as modified in place."""
    mutated: list[Any] = []
    for position, schema_argument in enumerate(op._schema.arguments):
        if schema_argument.alias_info is not None and schema_argument.alias_info.is_write:
            value = args[position] if position < len(args) else kwargs.get(schema_argument.name)
            mutated += value if isinstance(value, list | tuple) else [value]
    return mutated
