"""Records how each parameter was updated, for `report` and `explain`."""

from collections.abc import Iterator
from dataclasses import dataclass

from schuss._torch_internals import has_own_storage
from schuss.compiler.program import Program
from schuss.lowering.layout import benefits_from_quantization
from schuss.options.grad_dtype import GradDtype
from schuss.runtime.binding.bound_parameter import BoundParameter
from schuss.runtime.gradients.quantized_gradient import get_unquantized_reason
from schuss.runtime.plan import StepPlan


@dataclass(frozen=True)
class ExecutionInfo:
    """How a parameter was last updated."""

    program: Program
    backend: str
    remarks: tuple[str, ...]


def iter_execution_info(plan: StepPlan) -> Iterator[tuple[int, ExecutionInfo]]:
    """Yield `id(param)` and the execution info of each bound parameter in `plan`."""
    for bucket in plan.buckets.values():
        call_names = ", ".join(sorted({call.function.__name__ for call in bucket.program.calls}))
        remarks = [
            bucket.fallback_reason,
            bucket.launcher.get_slowdown_reason(),
            call_names and f"torch runs {call_names}",
        ]
        for index, binding in zip(bucket.indices, bucket.bindings, strict=True):
            parameter_remarks = [
                _describe_copy(binding, is_gradient_copied=index in plan.copied_gradient_indices),
                _describe_unquantized_gradient(binding),
            ]
            info = ExecutionInfo(
                program=bucket.program,
                backend=bucket.launcher.backend,
                remarks=tuple(filter(None, remarks + parameter_remarks)),
            )
            yield id(binding.parameter.tensor), info


def _describe_copy(binding: BoundParameter, *, is_gradient_copied: bool) -> str:
    """Return why a step copies this parameter's tensors, or "" if it does not."""
    if not has_own_storage(binding.weight):
        return f"torch copies a {type(binding.weight).__name__} to a dense tensor and back"
    if is_gradient_copied or not (binding.is_in_place or binding.sparse_rows is not None):
        return "copies a tensor that is not dense or not laid out like its weight"
    return ""


def _describe_unquantized_gradient(binding: BoundParameter) -> str:
    """Return why `grad_dtype` has not quantized a gradient, or an empty string."""
    static = binding.layout.static
    spec = binding.layout.spec
    if spec.is_grad_quantized or not (
        static.get_option(GradDtype) and benefits_from_quantization(spec.shape)
    ):
        return ""
    reason = (
        get_unquantized_reason(binding.parameter.tensor)
        or "other code assigned them or took a view of them"
    )
    return f"unquantized gradients, because {reason}"
