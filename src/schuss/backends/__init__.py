"""The backends and their selection. Each backend is a subclass of `KernelLauncher`."""

import importlib
from collections.abc import Callable

import torch

from schuss._warnings import emit_warning
from schuss.backends.launcher import Int64Array, KernelLauncher
from schuss.compiler.program import Program

_LAUNCHER_CLASSES = {
    "torch": ("eager", "TorchLauncher"),
    "llvm": ("llvm.launcher", "LlvmLauncher"),
    "triton": ("triton.launcher", "TritonLauncher"),
}
_FASTEST_BACKENDS = {"cpu": "llvm", "cuda": "triton"}
BACKEND_NAMES = tuple(_LAUNCHER_CLASSES)


def load_backend(name: str) -> type[KernelLauncher]:
    """Import the launcher class of backend `name`. Raise RuntimeError if it is unavailable."""
    module, class_name = _LAUNCHER_CLASSES[name]
    try:
        backend: type[KernelLauncher] = getattr(
            importlib.import_module(f"{__name__}.{module}"), class_name
        )
        backend.check_available()
    except Exception as error:
        raise RuntimeError(
            f"the {name} backend cannot be loaded ({type(error).__name__}: {error})"
        ) from error
    return backend


class BackendSelector:
    """Creates launchers on a named backend or, for "auto", on the fastest one that works."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._load_errors: dict[str, str] = {}
        self._program_errors: dict[tuple[Program, torch.device], str] = {}
        if name != "auto":
            load_backend(name)

    def create_launcher(
        self,
        program: Program,
        device: torch.device,
        sizes: Int64Array,
        *,
        uses_host_memory: bool = False,
    ) -> KernelLauncher:
        """Return a launcher of `program` for tensors of `sizes`. Only "auto" can fall back."""

        def instantiate_backend(backend: type[KernelLauncher]) -> KernelLauncher:
            launcher = backend(program, device, sizes)
            launcher.uses_host_memory = uses_host_memory
            return launcher

        if self.name != "auto":
            backend = load_backend(self.name)
            if not backend.supports_device(device):
                raise RuntimeError(
                    f"the {self.name} backend cannot update tensors on {device}: use backend='auto'"
                )
            return instantiate_backend(backend)
        if not self.get_fallback_reason(program, device):
            launcher = self._try_fastest_backend(program, device, instantiate_backend)
            if launcher is not None:
                return launcher
        return instantiate_backend(load_backend("torch"))

    def get_fallback_reason(self, program: Program, device: torch.device) -> str:
        """Return why `program` does not use the fastest backend for `device`, or "" if it does."""
        fastest = _FASTEST_BACKENDS.get(device.type)
        if self.name not in ("auto", fastest) and fastest:
            return f"backend={self.name!r} was asked for"
        if fastest is None:
            return f"there are no kernels for {device.type}"
        return self._load_errors.get(fastest) or self._program_errors.get((program, device), "")

    def _try_fastest_backend(
        self,
        program: Program,
        device: torch.device,
        instantiate_backend: Callable[[type[KernelLauncher]], KernelLauncher],
    ) -> KernelLauncher | None:
        """Return a verified launcher. On failure, record the cause, warn once and return None."""
        name = _FASTEST_BACKENDS[device.type]
        reported_causes = {*self._program_errors.values()}
        try:
            backend = load_backend(name)
        except RuntimeError as error:
            cause = self._load_errors[name] = str(error)
        else:
            try:
                launcher = instantiate_backend(backend)
                launcher.verify_kernels()
            except (torch.OutOfMemoryError, MemoryError):
                raise
            except Exception as error:
                cause = f"the {name} backend failed ({type(error).__name__}: {error})"
                self._program_errors[program, device] = cause
            else:
                return launcher
        if cause not in reported_causes:
            emit_warning(f"schuss: {cause}; using the slower torch backend")
        return None
