"""Print versions, check every optimizer on every available backend, and time a step against
torch.optim. The exit status is 1 if a check fails. Attach the output to a bug report.
"""

import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

import schuss
from schuss import backends
from schuss._signatures import get_signature
from schuss.classic import keras
from schuss.optimizers import OPTIMIZERS_BY_NAME
from schuss.optimizers.matrix import MatrixOptimizer
from schuss.torch_api.optimizer import Optimizer

_CPU = torch.device("cpu")
# An alias has the `algorithm` of the class that it stands for, and is not checked again.
_OPTIMIZER_CLASSES = [cls for cls in OPTIMIZERS_BY_NAME.values() if cls.algorithm == cls.__name__]
_CHECKED_SHAPES = ((40, 147), (64, 64), (3, 41))
_TIMED_SHAPES = ((512, 512), (512,), (512,)) * 16
_TIMED_STEPS = 15
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 2e-2}  # Relative to the weights' change.
_MUON_TOLERANCE = 5e-2  # Muon multiplies matrices in bfloat16 where that is fast.
# Formats and options are written once for all rules, so one rule checks them.
_OPTIONS = dict(
    state_dtype="int8", max_grad_norm=1.0, max_weight_norm=9.0, cautious=True, ema_decay=0.9
)


def run_self_check(*, timing: bool = True) -> bool:
    """Print the report, flushing each line in case of a crash. Return whether all checks pass."""
    devices = _list_devices()
    _print_line("Versions")
    for name, version in _collect_versions(devices).items():
        _print_row(name, version)

    _print_line("\nBackends")
    available_backends = []
    for name in backends.BACKEND_NAMES:
        try:
            supported_devices = [
                device for device in devices if backends.load_backend(name).supports_device(device)
            ]
        except RuntimeError as error:
            _print_row(name, f"not available: {error}")
        else:
            _print_row(name, "runs on " + ", ".join(map(str, supported_devices)))
            available_backends += [(name, device) for device in supported_devices]

    failure_count = 0
    for name, device in available_backends:
        _print_line(f"\nError of the {name} backend on {device}, relative to the weights' change")
        failure_count += _check_backend(name, device)
    for device in devices if timing else ():
        element_count = sum(torch.Size(shape).numel() for shape in _TIMED_SHAPES)
        _print_line(
            f"\nMedian step on {device}: {len(_TIMED_SHAPES)} tensors, {element_count:,} elements"
        )
        for optimizer_class in _OPTIMIZER_CLASSES:
            # A matrix optimizer's step time is dominated by torch's matrix products.
            if not issubclass(optimizer_class, MatrixOptimizer):
                check = partial(_time_optimizer, optimizer_class, device)
                failure_count += not _run_check(optimizer_class.algorithm, check)
    _print_line(f"\nFailed checks: {failure_count}" if failure_count else "\nAll checks passed")
    return not failure_count


def _print_line(text: str) -> None:
    print(text, flush=True)


def _print_row(name: str, text: str) -> None:
    _print_line(f"  {name:24}{text}")


def _run_check(name: str, check: Callable[[], str]) -> bool:
    """Print the result of `check`, or its exception. Return whether it succeeded."""
    try:
        _print_row(name, check())
    except Exception as error:
        _print_row(name, f"FAILED ({type(error).__name__}: {error})")
        return False
    return True


def _list_devices() -> list[torch.device]:
    """Return the CPU, and the current device of the accelerator if there is one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return [_CPU]
    return [_CPU, torch.device(accelerator.type, torch.accelerator.current_device_index())]


def _collect_versions(devices: Sequence[torch.device]) -> dict[str, str]:
    versions = {"schuss": schuss.__version__, "python": platform.python_version()}
    for package in ("torch", "numpy", "llvmlite", "triton"):
        try:
            # Package metadata omits torch's "+cu128", and Triton has several distribution names.
            versions[package] = import_module(package).__version__
        except ModuleNotFoundError:
            versions[package] = "not installed"
        except Exception as error:
            versions[package] = f"cannot be imported ({type(error).__name__}: {error})"
    versions["system"] = platform.platform()
    versions["cpu"] = (
        f"{torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}"
    )
    for device in devices:
        if device.type == "cuda":
            runtime = f"ROCm {torch.version.hip}" if torch.version.hip else torch.version.cuda
            versions[str(device)] = f"{torch.cuda.get_device_name(device)}, runtime {runtime}"
    return versions


def _check_backend(backend: str, device: torch.device) -> int:
    """Check every optimizer on `backend`, and return the number of failures."""
    compare = partial(_compare_with_reference, backend, device)
    checks = {
        optimizer_class.algorithm: partial(
            compare, optimizer_class, torch.float32, torch.float64, {}
        )
        for optimizer_class in (*_OPTIMIZER_CLASSES, *keras.BY_NAME.values())
    }
    if (backend, device) != ("torch", _CPU):  # That is the reference itself.
        checks["bfloat16, int8, options"] = partial(
            compare, schuss.AdamW, torch.bfloat16, torch.bfloat16, _OPTIONS
        )
    return sum(not _run_check(name, check) for name, check in checks.items())


def _compare_with_reference(
    backend: str,
    device: torch.device,
    optimizer_class: type[Optimizer],
    dtype: torch.dtype,
    reference_dtype: torch.dtype,
    options: Mapping[str, Any],
) -> str:
    """Return the relative error against the torch backend on the CPU. Raise if it is too large."""
    build = partial(optimizer_class, **_choose_hyperparameters(optimizer_class), **options)
    actual = _compute_weight_change(partial(build, backend=backend), dtype, device)
    expected = _compute_weight_change(partial(build, backend="torch"), reference_dtype, _CPU)
    error = float((actual - expected).norm() / expected.norm())
    tolerance = _MUON_TOLERANCE if issubclass(optimizer_class, schuss.Muon) else _TOLERANCE[dtype]
    if not error <= tolerance:
        raise ArithmeticError(f"the error is {error:.1e}, but the tolerance is {tolerance:.0e}")
    return f"{error:.1e}"


def _choose_hyperparameters(optimizer_class: type[Optimizer]) -> dict[str, Any]:
    """Return large values, so that every term of the rule affects the result."""
    accepted_keys = get_signature(optimizer_class).parameters
    values = {"lr": 0.5, "momentum": 0.8, "weight_decay": 0.1, "d0": 0.1}
    values["max_precond_dim"] = 40  # A rank-deficient covariance has arbitrary eigenvectors.
    return {key: value for key, value in values.items() if key in accepted_keys}


def _compute_weight_change(
    build: Callable[..., Optimizer], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Return the flattened change of the weights after two steps on seeded random gradients."""
    generator = torch.Generator().manual_seed(0)

    def draw_tensors() -> list[Tensor]:
        tensors = [torch.randn(shape, generator=generator) for shape in _CHECKED_SHAPES]
        return [tensor.to(device, dtype) for tensor in tensors]

    def flatten_weights() -> Tensor:
        return torch.cat([weight.detach().cpu().double().flatten() for weight in weights])

    weights = [weight.requires_grad_() for weight in draw_tensors()]
    initial_weights = flatten_weights()
    optimizer = build(weights)
    optimizer.train()  # Schedule-Free steps only in training mode.
    for _ in range(2):
        for weight, grad in zip(weights, draw_tensors(), strict=True):
            weight.grad = grad
        optimizer.step()
    return flatten_weights() - initial_weights


def _time_optimizer(optimizer_class: type[Optimizer], device: torch.device) -> str:
    """Return a row with the median step time of `optimizer_class` and of its torch equivalent."""
    settings: dict[str, Any] = _choose_hyperparameters(optimizer_class) | {"lr": 1e-3}
    optimizer = optimizer_class(_make_timing_weights(device), **settings)
    optimizer.train()
    implementations: dict[str, torch.optim.Optimizer] = {"schuss": optimizer}
    # torch's SparseAdam takes no dense gradient.
    if not optimizer_class.lazy and (
        torch_class := getattr(torch.optim, optimizer_class.__name__, None)
    ):
        accepted_keys = get_signature(torch_class).parameters
        # Adagrad takes `fused`, but has no such kernel on most devices.
        has_fused_kernel = "fused" in accepted_keys and (
            device.type == "cpu" or optimizer_class is not schuss.Adagrad
        )
        mode = {"foreach": True} if "foreach" in accepted_keys else {}
        if has_fused_kernel:
            mode = {"fused": True}
        label = " ".join(["torch", *mode])
        implementations[label] = torch_class(_make_timing_weights(device), **settings, **mode)
    # Alternate, so that both see the same system load. The median excludes the compiling step.
    rounds = [
        [_time_step(implementation, device) for implementation in implementations.values()]
        for _ in range(_TIMED_STEPS)
    ]
    medians = map(statistics.median, zip(*rounds, strict=True))
    row = optimizer.report().rows[0]
    names = [row.backend, *list(implementations)[1:]]
    cells = [
        f"{1000 * seconds:7.2f} ms {name:13}" for name, seconds in zip(names, medians, strict=True)
    ]
    return " ".join([*cells, row.reason]).rstrip()


def _make_timing_weights(device: torch.device) -> list[Tensor]:
    weights = [torch.randn(shape, device=device, requires_grad=True) for shape in _TIMED_SHAPES]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    return weights


def _time_step(optimizer: torch.optim.Optimizer, device: torch.device) -> float:
    start = time.perf_counter()
    optimizer.step()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter() - start
