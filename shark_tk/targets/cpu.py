"""The CPU targets."""

from __future__ import annotations

import functools
import hashlib
import platform
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shark_tk.targets.base import KEEP_F64, Target

_COMMON_FLAGS = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    KEEP_F64,
)
# Inner loops start on a cache line. On Zen 3 a product otherwise varies by a fifth with where its
# loop happens to lie.
_X86_FLAGS = (*_COMMON_FLAGS, "--x86-experimental-pref-innermost-loop-alignment=6")


@dataclass(frozen=True)
class CpuTarget(Target):
    vector_bytes: int
    registers: int
    identity: str = ""  # tells one host CPU from another, for the cache
    needs: tuple[str, ...] = ()  # the features that a host must have to run the code

    @property
    def has_avx512(self) -> bool:
        return self.vector_bytes == 64

    def runs_here(self) -> bool:
        return all(host_features().get(feature) for feature in self.needs)


def _cross(
    name: str, triple: str, cpu: str, vector_bytes: int, registers: int, *needs: str
) -> CpuTarget:
    flags = f"--iree-llvmcpu-target-triple={triple}", f"--iree-llvmcpu-target-cpu={cpu}"
    common = _X86_FLAGS if triple == _X86 else _COMMON_FLAGS
    return CpuTarget(name, common + flags, vector_bytes, registers, needs=needs)


_X86, _ARM = "x86_64-unknown-unknown-eabi-elf", "aarch64-unknown-unknown-eabi-elf"
_AVX512 = "AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL"
NAMED = {
    target.name: target
    for target in (
        _cross("cpu:x86-64-v3", _X86, "x86-64-v3", 32, 16, "AVX2", "FMA3", "F16C"),
        _cross("cpu:x86-64-v4", _X86, "x86-64-v4", 64, 32, *_AVX512),
        _cross("cpu:aarch64", _ARM, "generic", 16, 32, "ASIMD"),
    )
}


@functools.cache
def host() -> CpuTarget:
    """Found without IREE's compiler, which a launch from a warm cache never imports."""
    like = [target for target in NAMED.values() if target.runs_here()]
    vector_bytes, registers = max(((x.vector_bytes, x.registers) for x in like), default=(16, 16))
    common = _X86_FLAGS if platform.machine() in ("x86_64", "AMD64") else _COMMON_FLAGS
    flags = (*common, "--iree-llvmcpu-target-cpu=host")
    return CpuTarget("cpu", flags, vector_bytes, registers, _host_identity())


def host_features() -> dict[str, bool]:
    features: dict[str, bool] = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    return features


def _host_identity() -> str:
    facts = [platform.machine(), *sorted(name for name, has in host_features().items() if has)]
    try:
        with Path("/proc/cpuinfo").open() as lines:
            for line in iter(lines.readline, "\n"):  # the first processor
                if not line:
                    break
                if line.startswith(("model", "flags", "Features", "CPU part", "CPU implementer")):
                    facts.append(line)
    except OSError:
        facts.append(platform.processor())
    return hashlib.sha256("\n".join(facts).encode()).hexdigest()[:16]
