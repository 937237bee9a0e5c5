"""A `.grad` that is stored in one byte per element, and behaves like an ordinary tensor.

Accumulation, norms, scaling and zeroing operate on the quantized values. Other operations run on a
dequantized copy, which is quantized again if they modify it. Taking a view converts the gradient to
dense storage permanently.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.fx.node import map_aggregate

from schuss._torch_internals import (
    NO_TORCH_FUNCTION,
    SHALLOW_COPY_CHECK_OP,
    UNSCALE_GRADIENTS_OP,
    disable_dynamo,
    disable_torch_function,
    get_mutated_arguments,
    has_own_storage,
    make_wrapper_subclass,
    register_data_assignment_hook,
)
from schuss.runtime.gradients.codec import GradientCodec, QuantizedValues
from schuss.runtime.gradients.host_buffers import HostBufferCache
from schuss.state.memory import has_valid_storage

aten = torch.ops.aten
_QUANTIZABLE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_SEED_STRIDE = 0x9E3779B1
_READ_ONLY_ADDRESS_FUNCTIONS = frozenset({"untyped_storage", "const_data_ptr", "__dlpack__"})
_set_data = cast(Any, Tensor.data).__set__
_ACCESS_ERROR = (
    "this tensor is a gradient that grad_dtype has quantized, so it has no dense memory. "
    "Use grad.clone() for a copy, or grad.view_as(grad) for shared memory"
)


def _is_in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def get_unquantized_reason(weight: Tensor) -> str:
    """Return why the gradient of `weight` cannot be quantized, or an empty string."""
    if _is_in_process_group() and dist.get_world_size() > 1:
        return "the process group has several ranks"
    if weight.dtype not in _QUANTIZABLE_DTYPES:
        return f"they are {weight.dtype}"
    if not has_own_storage(weight):
        return f"their weights are of type {type(weight).__name__}"
    return "" if weight.is_contiguous() else "their weights are not contiguous tensors"


@dataclass(eq=False)
class GradientStorage:
    """The storage that a quantized gradient shares with its detached aliases."""

    values: Tensor  # `QuantizedValues`, until `convert_to_dense`.
    codec: GradientCodec
    seed: int
    step_count: Tensor | float  # The weight's step count.
    write_count: int = 0  # Since the last `zero_()`. It gives each write different rounding noise.

    def read(self, dtype: torch.dtype) -> Tensor:
        values = self.values
        return self.codec.decode(values, dtype) if isinstance(values, QuantizedValues) else values

    def write(self, dense: Tensor, *, adds: bool = False) -> None:
        """Store `dense`, or with `adds`, add it."""
        self.write_count += 1
        seed = (self.seed + self.write_count * _SEED_STRIDE) % 2**31
        quantized: Any = self.values
        self.codec.encode(quantized, dense.contiguous(), seed, self.step_count, adds=adds)


class QuantizedGradient(Tensor):
    __torch_function__ = NO_TORCH_FUNCTION
    shared_storage: GradientStorage
    _access_error: ClassVar[str | None] = _ACCESS_ERROR

    @classmethod
    def from_storage(cls, storage: GradientStorage, like: Tensor) -> "QuantizedGradient":
        wrapper = make_wrapper_subclass(cls, like, cls._access_error)
        wrapper.shared_storage = storage
        return wrapper

    @classmethod
    @disable_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        handler = _QUANTIZED_HANDLERS.get(op)
        if handler and (quantized := get_quantized_values(args[0])) is not None:
            result = handler(args[0], quantized, *args[1:], **kwargs)
            if result is not NotImplemented:
                return result
        if op is aten.detach.default:
            with torch.inference_mode(args[0].is_inference()):  # As for any view.
                return cls.from_storage(args[0].shared_storage, args[0])
        if op is UNSCALE_GRADIENTS_OP:
            return _unscale_gradients(*args)
        if op is SHALLOW_COPY_CHECK_OP:  # It arrives here only if autograd is bypassed.
            _expose_dense_memory(args[1])
        if method := _FOREACH_METHODS.get(op.name()):
            results = [method(grad, *args[1:], **kwargs) for grad in args[0]]
            return results if method is torch.linalg.vector_norm else None
        return _run_dequantized(op, args, kwargs)

    def convert_to_dense(self) -> Tensor:
        """Replace the quantized storage by a dense tensor permanently, and return that tensor."""
        with torch.inference_mode(self.is_inference()):  # Later backward passes write to it.
            self.shared_storage.values = self.shared_storage.read(self.dtype)
        return self.shared_storage.values

    # These members bypass `__torch_dispatch__`, and would read storage that a wrapper lacks.
    # Any other access to that storage raises, or calls `_expose_dense_memory` first.

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        new = new.convert_to_dense() if isinstance(new, QuantizedGradient) else new.detach()
        _set_data(self, new)
        self.shared_storage = replace(self.shared_storage, values=new)

    def data_ptr(self) -> int:
        return self.convert_to_dense().data_ptr()

    def const_data_ptr(self) -> int:
        return self.data_ptr()

    def apply_(self, callable: Callable[..., Any]) -> Tensor:
        return self.copy_(self.clone().apply_(callable))

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.convert_to_dense().untyped_storage()

    def numpy(self, *, force: bool = False) -> Any:
        return self.convert_to_dense().numpy(force=force)

    def __dlpack__(self, **options: Any) -> Any:
        return self.convert_to_dense().__dlpack__(**options)

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.clone())

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


class _ReducibleGradient(QuantizedGradient):
    """A wrapper for process groups, whose address DDP may compare with that of its bucket.

    So a request for a read-only address cannot raise, and each function that makes one must find
    dense memory. That costs a Python call for each attribute access.
    """

    _access_error = None

    @classmethod
    @disable_dynamo
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") in _READ_ONLY_ADDRESS_FUNCTIONS:
            _expose_dense_memory(args[0])
        # Another argument's override must still run, such as the check of a stale weight.
        if other_types := [other for other in types if other is not cls]:
            return other_types[0].__torch_function__(function, other_types, args, kwargs)
        with disable_torch_function():
            return function(*args, **(kwargs or {}))


def quantize_gradient(
    grad: Tensor,
    codec: GradientCodec,
    seed: int,
    step_count: Tensor | float,
    host_buffers: HostBufferCache | None,
) -> Tensor:
    """Return a quantized copy of `grad`, or `grad` itself if it cannot be quantized."""
    if not _is_kernel_readable(grad) or grad.requires_grad or grad.is_meta:
        return grad
    register_data_assignment_hook(_expose_dense_memory)
    values = QuantizedValues.allocate_like(grad, host_buffers)
    storage = GradientStorage(values, codec, seed, step_count)
    storage.write(grad)
    wrapper_class = _ReducibleGradient if _is_in_process_group() else QuantizedGradient
    return wrapper_class.from_storage(storage, grad)


def get_quantized_values(grad: object) -> QuantizedValues | None:
    """Return the quantized values of `grad`, or None if it is not stored quantized."""
    values = grad.shared_storage.values if isinstance(grad, QuantizedGradient) else None
    return values if isinstance(values, QuantizedValues) else None


def unwrap_gradient(weight: Tensor, grad: Tensor | None) -> Tensor | None:
    """Return the tensor that stores the values of `grad`, if kernels can read it without a copy."""
    if not isinstance(grad, QuantizedGradient):
        return grad
    values = grad.shared_storage.values
    return grad if isinstance(values, QuantizedValues) and not weight.is_contiguous() else values


def _expose_dense_memory(source: Tensor) -> None:
    """If `source` is a wrapper, give it dense memory, which `target.data = source` then shares."""
    if isinstance(source, QuantizedGradient):
        _set_data(source, source.convert_to_dense())


def _is_kernel_readable(tensor: object) -> bool:
    """Return whether kernels can read `tensor` once it is contiguous."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_neg():
        return False
    return tensor.dtype in _QUANTIZABLE_DTYPES and has_valid_storage(tensor)


def _get_unscale_target(grad: Tensor) -> Tensor:
    """Return the tensor that a GradScaler must divide in order to unscale `grad`."""
    if (quantized := get_quantized_values(grad)) is not None:
        return quantized.scales
    return grad.convert_to_dense() if isinstance(grad, QuantizedGradient) else grad


def _unscale_gradients(grads: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """Multiply `grads` by `inverse_scale`, and set `found_inf` if an element is not finite."""
    UNSCALE_GRADIENTS_OP(list(map(_get_unscale_target, grads)), found_inf, inverse_scale)
    # Scales do not show a non-finite element, but a norm does.
    norms = [
        cast(QuantizedGradient, grad).shared_storage.codec.compute_norm(quantized, torch.float32)
        for grad in grads
        if (quantized := get_quantized_values(grad)) is not None
    ]
    UNSCALE_GRADIENTS_OP(norms, found_inf, inverse_scale)


def _add_quantized(
    grad: QuantizedGradient, quantized: QuantizedValues, term: Any, *, alpha: float = 1
) -> Any:
    if alpha != 1 or not _is_kernel_readable(term):
        return NotImplemented
    if term.shape != quantized.shape or term.device != quantized.device:
        return NotImplemented
    grad.shared_storage.write(term, adds=True)
    return grad


def _create_scale_handler(apply: Callable[[Tensor, Any], Tensor]) -> Callable[..., Any]:
    def scale(grad: QuantizedGradient, quantized: QuantizedValues, factor: Any) -> Any:
        if getattr(factor, "ndim", 0):
            return NotImplemented
        apply(quantized.scales, factor)
        return grad

    return scale


def _zero_quantized(grad: QuantizedGradient, quantized: QuantizedValues) -> Any:
    quantized.zero_()
    quantized.scales.zero_()
    grad.shared_storage.write_count = 0
    return grad


def _compute_quantized_norm(
    grad: QuantizedGradient,
    quantized: QuantizedValues,
    order: float = 2,
    *rest: Any,
    **options: Any,
) -> Any:
    if order != 2 or rest or options:
        return NotImplemented
    return grad.shared_storage.codec.compute_norm(quantized, grad.dtype)


_QUANTIZED_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.add_.Tensor: _add_quantized,
    aten.mul_.Tensor: _create_scale_handler(Tensor.mul_),
    aten.div_.Tensor: _create_scale_handler(Tensor.div_),
    aten.zero_.default: _zero_quantized,
    aten.linalg_vector_norm.default: _compute_quantized_norm,
}

# These run on one tensor at a time, since the fallback would dequantize the whole list at once.
_FOREACH_METHODS: dict[str, Callable[..., Any]] = {
    "aten::_foreach_zero_": Tensor.zero_,
    "aten::_foreach_mul_.Scalar": Tensor.mul_,
    "aten::_foreach_mul_.Tensor": Tensor.mul_,
    "aten::_foreach_div_.Scalar": Tensor.div_,
    "aten::_foreach_div_.Tensor": Tensor.div_,
    "aten::_foreach_clamp_min_.Scalar": Tensor.clamp_min_,
    "aten::_foreach_clamp_max_.Scalar": Tensor.clamp_max_,
    "aten::_foreach_norm.Scalar": torch.linalg.vector_norm,
}


def _run_dequantized(op: Any, args: Any, kwargs: Any) -> Any:
    """Run `op` on dequantized arguments, and quantize again those that it modifies."""
    is_inplace_view = torch.Tag.inplace_view in op.tags
    if is_inplace_view and isinstance(args[0], QuantizedGradient):
        raise RuntimeError(
            f"{op} would change the shape or the memory of a gradient that grad_dtype has "
            "quantized. Assign a new tensor to .grad"
        )
    # A non-aten operation may write to an argument asynchronously, or without declaring it.
    needs_dense_storage = op.is_view or is_inplace_view or op.namespace != "aten"
    dense_by_storage: dict[GradientStorage, Tensor] = {}

    def dequantize_argument(arg: Any) -> Any:
        if not isinstance(arg, QuantizedGradient):
            return arg
        if arg.shared_storage not in dense_by_storage:
            dense_by_storage[arg.shared_storage] = (
                arg.convert_to_dense()
                if needs_dense_storage
                else arg.shared_storage.read(arg.dtype)
            )
        return dense_by_storage[arg.shared_storage]

    result = op(
        *map_aggregate(args, dequantize_argument), **map_aggregate(kwargs, dequantize_argument)
    )
    mutated_grads = [
        arg for arg in get_mutated_arguments(op, args, kwargs) if isinstance(arg, QuantizedGradient)
    ]
    for grad in mutated_grads:
        if get_quantized_values(grad) is not None:
            grad.shared_storage.write(dense_by_storage[grad.shared_storage].view(grad.shape))
    return next(
        (grad for grad in mutated_grads if result is dense_by_storage[grad.shared_storage]), result
    )
