"""The table of GPU targets: all that differs between them in the one GPU lowering."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from shark_tk.errors import BadValueError
from shark_tk.targets.base import KEEP_F64, Target

TENSOR_CORES = "+tensor-cores"

# The widths other than 32 bits, and the atomics beyond those of 32-bit integers. With
# "atomic_swap", any other atomic is a loop round a compare-and-swap.
Feature = Literal["i8", "i16", "i64", "f16", "f64", "atomic_i64", "atomic_f32_add", "atomic_swap"]
_ALL: frozenset[Feature] = frozenset(get_args(Feature))
_PORTABLE: frozenset[Feature] = frozenset(["i8", "i16", "i64", "f16"])
# IREE has no compare-and-swap on SPIR-V, and omits the capability that 64-bit atomics need.
_BEYOND_SPIRV: frozenset[Feature] = frozenset(["atomic_i64", "atomic_swap"])
# Those that IREE compiles for.
_AMD_CHIPS = [
    f"gfx{x}" for x in (908, "90a", 942, 950, 1100, 1101, 1103, 1150, 1151, 1200, 1201, 1250)
]
_COMPUTE = {"f64": "fp64", "f16": "fp16", "i64": "int64", "i16": "int16", "i8": "int8"}

# Before 1.4, one flag cannot choose between vectors.
_SPIRV = "spirv:v1.4,cap:Shader"
# With 32 bits, an offset of 2**32 would pass a bounds check.
_WIDE_INDICES = "--iree-spirv-index-bits=64"


@dataclass(frozen=True)
class GpuTarget(Target):
    subgroup_size: int  # with 1, threads meet only through shared memory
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
    # The driver compiles PTX for any later card, and we use nothing newer than sm_90.
    version = max(x for x in (70, 75, 80, 86, 89, 90) if x <= int(match[1]))
    shared_bytes = 48 << 10  # what every card gives a workgroup unasked
    described = _described(f"sm_{version}", "+ptx80", _ALL, 32, 1024, shared_bytes)
    flags = _device_flag("cuda", "cuda", "cuda-nvptx-fb", described), KEEP_F64
    unit: Literal["mma"] | None = "mma" if version >= 80 else None
    return GpuTarget(f"cuda:{architecture}", flags, 32, 1024, shared_bytes, _ALL, matrix_unit=unit)


def hip(architecture: str) -> GpuTarget:
    """For an architecture such as "gfx942"."""
    if architecture not in _AMD_CHIPS:
        raise BadValueError(f"HIP targets are {', '.join(_AMD_CHIPS)}, but got {architecture!r}")
    flags = ("--iree-hal-target-device=hip", f"--iree-rocm-target={architecture}", KEEP_F64)
    lanes = 64 if architecture.startswith("gfx9") else 32
    unit: Literal["mfma"] | None = "mfma" if architecture in ("gfx942", "gfx950") else None
    return GpuTarget(f"hip:{architecture}", flags, lanes, 1024, 64 << 10, _ALL, matrix_unit=unit)


def vulkan(
    *,
    subgroup_size: int = 1,
    max_threads: int = 256,
    shared_bytes: int = 32 << 10,
    push_constant_bytes: int = 128,
    features: Iterable[Feature] = _PORTABLE,
) -> GpuTarget:
    """For a device with these readings. The defaults suit desktop GPUs of any subgroup size."""
    usable = frozenset(features) - _BEYOND_SPIRV
    extras = _SPIRV
    if "atomic_f32_add" in usable:
        extras += ",cap:AtomicFloat32AddEXT,ext:SPV_EXT_shader_atomic_float_add"
    described = _described("", extras, usable, subgroup_size, max_threads, shared_bytes)
    device = _device_flag("vulkan", "vulkan-spirv", "vulkan-spirv-fb", described)
    flags, words = (device, _WIDE_INDICES, KEEP_F64), min(push_constant_bytes // 4, 64)
    return GpuTarget("vulkan", flags, subgroup_size, max_threads, shared_bytes, usable, words)


def metal() -> GpuTarget:
    described = _described("apple", _SPIRV, _PORTABLE, 32, 1024, 32 << 10)
    device = _device_flag("metal", "metal-spirv", "metal-msl-fb", described)
    flags = device, "--iree-metal-compile-to-metallib=false", _WIDE_INDICES, KEEP_F64
    return GpuTarget("metal", flags, 32, 1024, 32 << 10, _PORTABLE)


def _device_flag(device: str, backend: str, format: str, described: str) -> str:
    """IREE's own table lacks sm_90, and its default Vulkan target mangles narrow types."""
    executable = f'"{backend}","{format}",{{iree_codegen.target_info={described}}}'
    target = f'#hal.device.target<"{device}",[#hal.executable.target<{executable}>]>'
    return f"--iree-hal-target-device={target}"


def _described(
    architecture: str,
    extras: str,
    features: frozenset[Feature],
    lanes: int,
    threads: int,
    shared_bytes: int,
) -> str:
    compute = ["fp32", "int32", *(name for x, name in _COMPUTE.items() if x in features)]
    storage = ["b64", "b32", *(f"b{bits}" for bits in (16, 8) if f"i{bits}" in features)]
    limits = {
        "compute": "|".join(compute),
        "storage": "|".join(storage),
        "subgroup": "shuffle" if lanes > 1 else "none",
        "subgroup_size_choices": f"[{lanes}]",
        "max_workgroup_sizes": f"[{threads},1,1]",
        "max_thread_count_per_workgroup": threads,
        "max_workgroup_memory_bytes": shared_bytes,
        "max_workgroup_counts": "[65535,65535,65535]",
    }
    listed = ",".join(f"{name}={value}" for name, value in limits.items())
    return f'#iree_gpu.target<arch="{architecture}",features="{extras}",wgp=<{listed}>>'
