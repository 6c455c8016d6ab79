"""The table of GPU targets: all that differs between them in the one GPU lowering."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from shark_tk.errors import BadValueError
from shark_tk.targets.base import KEEP_F64, Target

TENSOR_CORES = "+tensor-cores"

# Arithmetic and storage of each width beyond 32 bits, and the atomics beyond those on i32.
Feature = Literal["i8", "i16", "i64", "f16", "f64", "atomic_i64", "atomic_f32_add"]
_ALL: frozenset[Feature] = frozenset(
    ["i8", "i16", "i64", "f16", "f64", "atomic_i64", "atomic_f32_add"]
)
_PORTABLE: frozenset[Feature] = frozenset(["i8", "i16", "i64", "f16"])


@dataclass(frozen=True)
class GpuTarget(Target):
    subgroup_size: int
    max_threads: int
    shared_bytes: int
    features: frozenset[Feature] = dataclasses.field(repr=False)  # the flags cover them
    operand_words: int = 64
    matrix_unit: Literal["mma", "mfma"] | None = None
    uses_tensor_cores: bool = False

    @property
    def groups(self) -> tuple[str, ...]:
        return "gpu", *super().groups

    @property
    def is_spirv(self) -> bool:
        """Metal's code is made from SPIR-V too. The others go through LLVM."""
        return self.kind in ("vulkan", "metal")

    def with_tensor_cores(self) -> GpuTarget:
        """A target that has none is left as it is."""
        if self.uses_tensor_cores or not self.matrix_unit:
            return self
        return dataclasses.replace(self, name=self.name + TENSOR_CORES, uses_tensor_cores=True)


def cuda(architecture: str) -> GpuTarget:
    """For an architecture such as "sm_86"."""
    match = re.fullmatch(r"sm_([0-9]{2,3})", architecture)
    if not match or int(match[1]) < 70:
        raise BadValueError(f"CUDA targets start at sm_70, but got {architecture!r}")
    flags = ("--iree-hal-target-device=cuda", f"--iree-cuda-target={architecture}", KEEP_F64)
    unit: Literal["mma"] | None = "mma" if int(match[1]) >= 80 else None
    return GpuTarget(f"cuda:{architecture}", flags, 32, 1024, 48 << 10, _ALL, matrix_unit=unit)


def hip(architecture: str) -> GpuTarget:
    """For an architecture such as "gfx942"."""
    if not re.fullmatch(r"gfx(9[0-9a-f]{2}|1[0-2][0-9a-f]{2})", architecture):
        raise BadValueError(f"HIP targets are gfx9xx to gfx12xx, but got {architecture!r}")
    flags = ("--iree-hal-target-device=hip", f"--iree-rocm-target={architecture}", KEEP_F64)
    lanes = 64 if architecture.startswith("gfx9") else 32
    unit: Literal["mfma"] | None = "mfma" if architecture in ("gfx942", "gfx950") else None
    return GpuTarget(f"hip:{architecture}", flags, lanes, 1024, 64 << 10, _ALL, matrix_unit=unit)


def vulkan(
    *,
    subgroup_size: int = 32,
    max_threads: int = 256,
    shared_bytes: int = 32 << 10,
    push_constant_bytes: int = 128,
    features: Iterable[Feature] = _PORTABLE,
) -> GpuTarget:
    """For a device with these readings. The defaults suit most desktop GPUs."""
    flags = (
        "--iree-hal-target-device=vulkan",
        "--iree-vulkan-target=llvmpipe",
        "--iree-vulkan-target-features=spirv:v1.3,cap:Shader",
        KEEP_F64,
    )
    words = push_constant_bytes // 4
    return GpuTarget(
        "vulkan", flags, subgroup_size, max_threads, shared_bytes, frozenset(features), words
    )


def metal() -> GpuTarget:
    flags = ("--iree-hal-target-device=metal", "--iree-metal-compile-to-metallib=false", KEEP_F64)
    return GpuTarget("metal", flags, 32, 1024, 32 << 10, _PORTABLE)
