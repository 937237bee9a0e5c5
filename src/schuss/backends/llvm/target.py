"""The CPU that code is generated for."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Target:
    """A CPU to generate code for, in LLVM's terms."""

    triple: str
    cpu: str
    features: str = ""

    @property
    def native_float16(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64")) or "+f16c" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def register_bytes(self) -> int:
        features = self.features.split(",")
        return 64 if "+avx512f" in features else 32 if "+avx2" in features else 16

    @property
    def prefetch_distance(self) -> int:
        """The distance in bytes. 2048 gains up to 10% on Skylake, and loses as much on Zen 4."""
        is_intel = self.is_x86 and "+sse4a" not in self.features.split(",")  # only AMD has SSE4a
        return 2048 if is_intel else 256

    def create_machine(self) -> Any:
        """Return an llvmlite `TargetMachine` for this CPU."""
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, self.features, opt=2, jit=True)


@cache
def get_host_target() -> Target:
    """Return the target that describes this machine's CPU."""
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # On some systems LLVM cannot list them, and infers them from the CPU.
        features = ""
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
