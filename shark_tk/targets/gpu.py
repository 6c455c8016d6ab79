"""The GPU targets: everything that differs among them in the one GPU back end."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

from shark_tk import limits
from shark_tk.errors import BadValueError
from shark_tk.targets.base import KEEP_F64, Target

# The targets that messages and help list. Other CUDA and HIP architectures are found by name too.
NAMES = "vulkan", "cuda:sm_80", "cuda:sm_90", "hip:gfx942", "hip:gfx1100", "metal"
ON_TENSOR_CORES = "tensor-cores"  # the group of the targets that use them
TENSOR_CORES = f"+{ON_TENSOR_CORES}"
MOST_WORKGROUPS = 65535  # along one axis: all that Vulkan promises, and CUDA's limit on y and z

# What a GPU may lack: widths other than 32 bits, and atomics beyond those on 32-bit integers.
# "atomic_swap" is a compare-and-swap, from which a loop builds any other atomic.
Feature = Literal["i8", "i16", "i64", "f16", "f64", "atomic_i64", "atomic_f32_add", "atomic_swap"]
_ALL: frozenset[Feature] = frozenset(get_args(Feature))
_PORTABLE: frozenset[Feature] = frozenset(["i8", "i16", "i64", "f16"])
# IREE has no compare-and-swap on SPIR-V, and omits the capability that 64-bit atomics need.
_BEYOND_SPIRV: frozenset[Feature] = frozenset(["atomic_i64", "atomic_swap"])
_AMD_CHIPS = [
    f"gfx{x}" for x in (908, "90a", 942, 950, 1100, 1101, 1103, 1150, 1151, 1200, 1201, 1250)
]
_UNLISTED_AMD_CHIPS = [f"gfx{x}" for x in (1030, 1031, 1032, 1102, 1152)]  # not in IREE's table
_CUDA_SHARED_KIB = {70: 96, 72: 96, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}
_DRIVER_BINDINGS = 16  # the most that IREE's CUDA, HIP and Metal drivers load
_COMPUTE = {"f64": "fp64", "f16": "fp16", "i64": "int64", "i16": "int16", "i8": "int8"}

# Before SPIR-V 1.4, a scalar condition cannot select between vectors.
_SPIRV = "spirv:v1.4,cap:Shader"
# With 32-bit indices, an offset of 2**32 would pass a bounds check.
_WIDE_INDICES = "--iree-spirv-index-bits=64"


class MatrixInstruction(NamedTuple):
    """A tensor-core instruction, with which a subgroup multiplies matrices into f32 or i32.

    To add one, describe it here, list it in its target's `matrix_instructions`, and give it an
    emitter in compiler/codegen/gpu/dot.py.
    """

    name: str
    size: int  # the side of the square result
    depth: int
    # Which part of the result a lane holds. These bits of the lane's id give its row, and which
    # group of `vector_width` adjacent columns it has.
    row_bits: tuple[int, ...]
    column_bits: tuple[int, ...]
    vector_width: int


# NVIDIA's: lane l has row l / 4, and the two columns from 2 * (l % 4).
MMA_SYNC = MatrixInstruction("mma.sync", 16, 16, (2, 3, 4), (0, 1), 2)
MMA_SYNC_BYTES = MMA_SYNC._replace(name="mma.sync on bytes", depth=32)
_ON_AMPERE = {"f16": MMA_SYNC, "bf16": MMA_SYNC, "i8": MMA_SYNC_BYTES, "u8": MMA_SYNC_BYTES}
# AMD's: the product is computed transposed, so that a lane's four values lie along a row.
MFMA = MatrixInstruction("mfma", 16, 16, (0, 1, 2, 3), (4, 5), 4)


@dataclass(frozen=True, kw_only=True)
class GpuTarget(Target):
    has_worker_scratch: bool = False
    pads_bindings: bool = True

    subgroup_size: int  # 1 means no shuffles: threads communicate only through shared memory
    max_threads: int  # in a workgroup
    shared_bytes: int  # for a workgroup
    # The flags already state these, and a set's repr is not stable enough for the cache key.
    features: frozenset[Feature] = field(repr=False)
    # The most elements in a thread's vector. SPIR-V's vectors have at most four.
    max_vector_width: int = 8
    # The tensor-core instruction for each dtype of operands, by the dtype's name.
    matrix_instructions: Mapping[str, MatrixInstruction] = field(default_factory=dict, hash=False)
    # Whether products use those instructions. The user may choose.
    uses_tensor_cores: bool = False
    # Threads can copy from arrays to shared memory without waiting, with `cp.async`.
    has_async_copies: bool = False
    # A launch must ask for the kernel's shared memory, which is not part of its code.
    has_dynamic_shared_memory: bool = False
    # The driver compiles code for an older architecture too, as CUDA's does PTX.
    runs_older_architectures: bool = False
    # The constraint that passes a pointer to LLVM's inline assembly.
    pointer_constraint: str = ""
    # The assembler spills registers to fit one more workgroup, unless it is told that one will do.
    spills_for_occupancy: bool = False
    # IREE writes the entry point as SPIR-V 1.4 wants it, but declares the oldest version that has
    # every operation in the module. A module that uses nothing from 1.4 is then invalid.
    understates_spirv_version: bool = False

    @property
    def has_f64(self) -> bool:
        return "f64" in self.features

    @property
    def groups(self) -> tuple[str, ...]:
        return "gpu", *[ON_TENSOR_CORES] * self.uses_tensor_cores, *super().groups

    @property
    def tensor_core_instructions(self) -> Mapping[str, MatrixInstruction]:
        """The matrix instructions that products are to use."""
        return self.matrix_instructions if self.uses_tensor_cores else {}

    def with_tensor_cores(self, are_used: bool = True) -> GpuTarget:
        """This target with its tensor cores on or off. One that has none is returned as it is."""
        if self.uses_tensor_cores == are_used or not self.matrix_instructions:
            return self
        name = self.name.removesuffix(TENSOR_CORES) + TENSOR_CORES * are_used
        return dataclasses.replace(self, name=name, uses_tensor_cores=are_used)


def cuda(architecture: str, shared_bytes: int = 0) -> GpuTarget:
    """The target for an NVIDIA architecture, such as "sm_86". A card gives its own limit."""
    match = re.fullmatch(r"sm_([0-9]{2,3})", architecture)
    if not match or int(match[1]) < 70:
        raise BadValueError(f"CUDA targets start at sm_70, but got {architecture!r}")
    # The driver compiles PTX for any later card, and we use nothing newer than sm_90.
    version = max(x for x in (70, 75, 80, 86, 89, 90) if x <= int(match[1]))
    least = 99 if version >= 80 else 64
    target = GpuTarget(
        f"cuda:{architecture}",
        (KEEP_F64,),
        driver="cuda",
        driver_buffers=_DRIVER_BINDINGS,
        subgroup_size=32,
        max_threads=1024,
        shared_bytes=shared_bytes or _CUDA_SHARED_KIB.get(int(match[1]), least) << 10,
        has_dynamic_shared_memory=True,
        uses_tensor_cores=version >= 80,
        features=_ALL,
        matrix_instructions=_ON_AMPERE if version >= 80 else {},
        has_async_copies=version >= 80,
        has_ptx_math=True,
        has_nan_extremes=version >= 80,
        runs_older_architectures=True,
        pointer_constraint="l",
        spills_for_occupancy=True,
    )
    return _with_device_flag(target, "cuda", "cuda-nvptx-fb", f"sm_{version}", "+ptx80")


def hip(architecture: str) -> GpuTarget:
    """The target for an AMD architecture, such as "gfx942"."""
    if architecture not in (chips := [*_AMD_CHIPS, *_UNLISTED_AMD_CHIPS]):
        raise BadValueError(f"HIP targets are {', '.join(chips)}, but got {architecture!r}")
    has_mfma = architecture in ("gfx942", "gfx950")
    target = GpuTarget(
        f"hip:{architecture}",
        ("--iree-hal-target-device=hip", f"--iree-rocm-target={architecture}", KEEP_F64),
        driver="hip",
        driver_buffers=_DRIVER_BINDINGS,
        subgroup_size=64 if architecture.startswith("gfx9") else 32,
        max_threads=1024,
        shared_bytes=64 << 10,
        features=_ALL,
        matrix_instructions={"f16": MFMA, "bf16": MFMA} if has_mfma else {},
        pointer_constraint="v",
        crashes_on_uniform_fence=True,
    )
    if architecture in _AMD_CHIPS:
        return target
    target = dataclasses.replace(target, flags=(KEEP_F64,))
    return _with_device_flag(target, "rocm", "rocm-hsaco-fb", architecture, "")


# Metal's source is translated from SPIR-V, so it shares these with Vulkan.
_spirv_target = functools.partial(
    GpuTarget,
    is_spirv=True,
    max_vector_width=4,
    relaxes_floats=True,
    merges_similar_arms=True,
    understates_spirv_version=True,
)


def vulkan(
    *,
    subgroup_size: int = 1,
    max_threads: int = 256,
    shared_bytes: int = 32 << 10,
    push_constant_bytes: int = 128,
    features: Iterable[Feature] = _PORTABLE,
) -> GpuTarget:
    """The target for a device with these limits. The defaults suit any desktop GPU."""
    usable = frozenset(features) - _BEYOND_SPIRV
    extras = _SPIRV
    if "atomic_f32_add" in usable:
        extras += ",cap:AtomicFloat32AddEXT,ext:SPV_EXT_shader_atomic_float_add"
    target = _spirv_target(
        "vulkan",
        (_WIDE_INDICES, KEEP_F64),
        driver="vulkan",
        subgroup_size=subgroup_size,
        max_threads=max_threads,
        shared_bytes=shared_bytes,
        features=usable,
        operand_words=min(push_constant_bytes // 4, limits.OPERAND_WORDS),
        fuses_fma=False,
        rounds_to_f16=False,
        folds_literal_zeros=True,
        drops_float_abs=True,
        overunrolls_loops=True,
    )
    return _with_device_flag(target, "vulkan-spirv", "vulkan-spirv-fb", "", extras)


def metal() -> GpuTarget:
    """The target for Apple's GPUs."""
    target = _spirv_target(
        "metal",
        ("--iree-metal-compile-to-metallib=false", _WIDE_INDICES, KEEP_F64),
        driver="metal",
        driver_buffers=_DRIVER_BINDINGS,
        subgroup_size=32,
        max_threads=1024,
        shared_bytes=32 << 10,
        features=_PORTABLE,
    )
    return _with_device_flag(target, "metal-spirv", "metal-msl-fb", "apple", _SPIRV)


def _with_device_flag(
    target: GpuTarget, backend: str, format: str, architecture: str, extras: str
) -> GpuTarget:
    """Spells a target out: IREE's table lacks sm_90, and its Vulkan one mangles narrow types."""
    compute = ["fp32", "int32", *(name for x, name in _COMPUTE.items() if x in target.features)]
    storage = ["b64", "b32", *(f"b{bits}" for bits in (16, 8) if f"i{bits}" in target.features)]
    entries = {
        "compute": "|".join(compute),
        "storage": "|".join(storage),
        "subgroup": "shuffle" if target.subgroup_size > 1 else "none",
        "subgroup_size_choices": f"[{target.subgroup_size}]",
        "max_workgroup_sizes": f"[{target.max_threads},1,1]",
        "max_thread_count_per_workgroup": target.max_threads,
        "max_workgroup_memory_bytes": target.shared_bytes,
        "max_workgroup_counts": "[65535,65535,65535]",
    }
    listed = ",".join(f"{name}={value}" for name, value in entries.items())
    info = f'#iree_gpu.target<arch="{architecture}",features="{extras}",wgp=<{listed}>>'
    executable = f'"{backend}","{format}",{{iree_codegen.target_info={info}}}'
    device = f'#hal.device.target<"{target.driver}",[#hal.executable.target<{executable}>]>'
    return dataclasses.replace(target, flags=(f"--iree-hal-target-device={device}", *target.flags))


def spread_workgroups(
    count: Any, ceil_divide: Callable[[Any, Any], Any], multiply: Callable[[Any, Any], Any]
) -> tuple[Any, Any, Any]:
    """At least `count` workgroups, as counts along x, y and z. They are numbers or IR alike."""
    z = ceil_divide(count, MOST_WORKGROUPS**2)
    y = ceil_divide(count, multiply(z, MOST_WORKGROUPS))
    return ceil_divide(count, multiply(y, z)), y, z
