"""The table of CPU targets, and which of them this machine is like."""

from __future__ import annotations

import functools
import hashlib
import itertools
import os
import platform
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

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
_FEATURES_FLAG = "--iree-llvmcpu-target-cpu-features="
_IDENTIFYING_FIELDS = "model", "flags", "Features", "CPU part", "CPU implementer"  # in cpuinfo
# The features that NumPy may not report, by their names in cpuinfo.
_LINUX_FEATURES = {"avx_vnni": "AVXVNNI", "avx512_bf16": "AVX512BF16", "bf16": "ARMBF16"}


class DotInstruction(NamedTuple):
    """Multiplies the parts of two 32-bit words in each lane, and sums the products."""

    intrinsic: str  # LLVM's
    operands: tuple[str, str]  # these are the names of dtypes
    result: str
    accumulates: bool = True  # whether it adds to a first operand


_MADD_256 = DotInstruction("llvm.x86.avx2.pmadd.wd", ("i16", "i16"), "i32", accumulates=False)
_MADD_512 = DotInstruction("llvm.x86.avx512.pmaddw.d.512", ("i16", "i16"), "i32", accumulates=False)
_VNNI_256 = DotInstruction("llvm.x86.avx512.vpdpbusd.256", ("u8", "i8"), "i32")
_VNNI_512 = DotInstruction("llvm.x86.avx512.vpdpbusd.512", ("u8", "i8"), "i32")
_BF16_512 = DotInstruction("llvm.x86.avx512bf16.dpbf16ps.512", ("bf16", "bf16"), "f32")
_SDOT = DotInstruction("llvm.aarch64.neon.sdot", ("i8", "i8"), "i32")
_UDOT = DotInstruction("llvm.aarch64.neon.udot", ("u8", "u8"), "i32")
_BFDOT = DotInstruction("llvm.aarch64.neon.bfdot", ("bf16", "bf16"), "f32")


@dataclass(frozen=True)
class CpuTarget(Target):
    vector_bytes: int  # in one vector register
    registers: int  # how many vector registers there are
    cache_line_bytes: int = 64
    last_level_cache_bytes: int = 0  # of all the cores. It is 0 unless AVX's stores may bypass it.
    # The hardware's prefetcher keeps up with a plain map unaided, as AMD's does from Zen 4 on.
    has_strong_prefetcher: bool = False
    identity: str = ""  # tells one host CPU from another, for the cache
    needs: tuple[str, ...] = ()  # the features that a host must have to run the code
    dot_instructions: tuple[DotInstruction, ...] = ()  # the fastest first

    def runs_here(self) -> bool:
        return all(host_features().get(feature) for feature in self.needs)


def _flags(architecture: str, cpu: str) -> tuple[str, ...]:
    common = _X86_FLAGS if architecture == "x86_64" else _COMMON_FLAGS
    triple = f"{architecture}-unknown-unknown-eabi-elf"
    return *common, f"--iree-llvmcpu-target-triple={triple}", f"--iree-llvmcpu-target-cpu={cpu}"


def _extended(
    base: CpuTarget, suffix: str, feature: str, llvm_feature: str, *instructions: DotInstruction
) -> CpuTarget:
    """A target with one more feature. It has a new name, as exported files hold the old."""
    *flags, last = base.flags
    is_listed = last.startswith(_FEATURES_FLAG)
    listed = (
        [f"{last},+{llvm_feature}"] if is_listed else [last, f"{_FEATURES_FLAG}+{llvm_feature}"]
    )
    return replace(
        base,
        name=f"{base.name}-{suffix}",
        flags=(*flags, *listed),
        needs=(*base.needs, feature),
        dot_instructions=(*instructions, *base.dot_instructions),
    )


_V3 = CpuTarget(
    "cpu:x86-64-v3",
    _flags("x86_64", "x86-64-v3"),
    vector_bytes=32,
    registers=16,
    has_only_avx2=True,
    needs=("AVX2", "FMA3", "F16C"),
    dot_instructions=(_MADD_256,),
)
_V4 = CpuTarget(
    "cpu:x86-64-v4",
    _flags("x86_64", "x86-64-v4"),
    vector_bytes=64,
    registers=32,
    has_avx512=True,
    needs=("AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL"),
    dot_instructions=(_MADD_512,),
)
_V4_VNNI = _extended(_V4, "vnni", "AVX512VNNI", "avx512vnni", _VNNI_512)
_ARM = CpuTarget(
    "cpu:aarch64", _flags("aarch64", "generic"), vector_bytes=16, registers=32, needs=("ASIMD",)
)
_ARM_DOT = _extended(_ARM, "dotprod", "ASIMDDP", "dotprod", _SDOT, _UDOT)
NAMED = {
    target.name: target
    for target in (
        _V3,
        _extended(_V3, "vnni", "AVXVNNI", "avxvnni", _VNNI_256),
        _V4,
        _V4_VNNI,
        _extended(_V4_VNNI, "bf16", "AVX512BF16", "avx512bf16", _BF16_512),
        _ARM,
        _ARM_DOT,
        _extended(_ARM_DOT, "bf16", "ARMBF16", "bf16", _BFDOT),
    )
}
# What is assumed of a host that can run none of those.
_BASELINE = CpuTarget("cpu", (), vector_bytes=16, registers=16)


@functools.cache
def host() -> CpuTarget:
    """This machine, with the facts of the best named target that it runs.

    It is found without IREE's compiler, which a launch from a warm cache never imports.
    """
    runnable = [target for target in NAMED.values() if target.runs_here()]
    best = max(runnable, key=lambda x: (x.vector_bytes, len(x.needs)), default=_BASELINE)
    is_x86 = platform.machine() in ("x86_64", "AMD64")
    return replace(
        best,
        name="cpu",
        flags=(*(_X86_FLAGS if is_x86 else _COMMON_FLAGS), "--iree-llvmcpu-target-cpu=host"),
        last_level_cache_bytes=_third_level_cache_bytes() if best.vector_bytes >= 32 else 0,
        has_strong_prefetcher=best.has_avx512 and "AuthenticAMD" in "".join(_first_processor()),
        identity=_host_identity(),
        needs=(),
    )


def _third_level_cache_bytes() -> int:
    """The sum over all such caches, or 0 if the system does not say."""
    folder = Path("/sys/devices/system/cpu/cpu0/cache/index3")
    try:
        size = int((folder / "size").read_text().strip().removesuffix("K")) << 10
        sharers = int((folder / "shared_cpu_map").read_text().replace(",", ""), 16).bit_count()
    except (OSError, ValueError):
        return 0
    return size * max((os.cpu_count() or 1) // max(sharers, 1), 1)


@functools.cache
def host_features() -> dict[str, bool]:
    features: dict[str, bool] = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    words = "".join(_first_processor()).split()
    return features | {name: True for word, name in _LINUX_FEATURES.items() if word in words}


@functools.cache
def _first_processor() -> list[str]:
    """Its lines in cpuinfo, if there is such a file."""
    try:
        with Path("/proc/cpuinfo").open() as lines:
            return list(itertools.takewhile(str.strip, lines))
    except OSError:
        return []


def _host_identity() -> str:
    features = sorted(name for name, has in host_features().items() if has)
    described = [x for x in _first_processor() if x.startswith(_IDENTIFYING_FIELDS)]
    facts = platform.machine(), *features, *(described or [platform.processor()])
    return hashlib.sha256("\n".join(facts).encode()).hexdigest()[:16]
