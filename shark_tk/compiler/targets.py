"""What the code generator needs to know about each target."""

from __future__ import annotations

import functools
import hashlib
import platform
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shark_tk.errors import BadValueError

_COMMON_FLAGS = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-input-demote-f64-to-f32=false",  # else f64 silently becomes f32, even in a dispatch
)


@dataclass(frozen=True)
class Target:
    name: str
    vector_bytes: int
    registers: int
    flags: tuple[str, ...]
    identity: str = ""  # tells one host CPU from another, for the cache
    needs: tuple[str, ...] = ()  # the features that a host must have to run the code

    @property
    def has_avx512(self) -> bool:
        return self.vector_bytes == 64

    def runs_here(self) -> bool:
        return all(_host_features().get(feature) for feature in self.needs)


def _cross(
    name: str, triple: str, cpu: str, vector_bytes: int, registers: int, *needs: str
) -> Target:
    flags = f"--iree-llvmcpu-target-triple={triple}", f"--iree-llvmcpu-target-cpu={cpu}"
    return Target(name, vector_bytes, registers, _COMMON_FLAGS + flags, needs=needs)


_X86, _ARM = "x86_64-unknown-unknown-eabi-elf", "aarch64-unknown-unknown-eabi-elf"
_AVX512 = "AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL"
_NAMED = {
    target.name: target
    for target in (
        _cross("cpu:x86-64-v3", _X86, "x86-64-v3", 32, 16, "AVX2", "FMA3", "F16C"),
        _cross("cpu:x86-64-v4", _X86, "x86-64-v4", 64, 32, *_AVX512),
        _cross("cpu:aarch64", _ARM, "generic", 16, 32, "ASIMD"),
    )
}


def find_target(name: str | None) -> Target:
    if name is None or name == "cpu":
        return host()
    if not isinstance(name, str) or name not in _NAMED:
        raise BadValueError(f"unknown target {name!r}. Choose from {', '.join(['cpu', *_NAMED])}.")
    return _NAMED[name]


@functools.cache
def host() -> Target:
    """Found without IREE's compiler, which a launch from a warm cache never imports."""
    like = [target for target in _NAMED.values() if target.runs_here()]
    vector_bytes, registers = max(((x.vector_bytes, x.registers) for x in like), default=(16, 16))
    flags = (*_COMMON_FLAGS, "--iree-llvmcpu-target-cpu=host")
    return Target("cpu", vector_bytes, registers, flags, _host_identity())


def _host_features() -> dict[str, bool]:
    features: dict[str, bool] = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    return features


def _host_identity() -> str:
    facts = [platform.machine(), *sorted(name for name, has in _host_features().items() if has)]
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
