"""The facts that every target states."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from shark_tk import limits

# Without this flag f64 silently becomes f32, even inside a dispatch.
KEEP_F64 = "--iree-input-demote-f64-to-f32=false"


@dataclass(frozen=True)
class Target:
    """What to generate code for. It is plain data, and its repr is part of the cache key.

    A code generator reads these fields, and never asks which target it has. The defaults
    describe a CPU.
    """

    name: str
    flags: tuple[str, ...]  # for iree-compile
    _: KW_ONLY

    # How the code is launched.

    # The IREE driver that runs the code, as IREE's tools name it.
    driver: str = "local-task"
    # Scratch is memory of IREE's worker threads, so the runtime must be told how much is needed.
    has_worker_scratch: bool = True
    # The most 32-bit words that a dispatch's scalar arguments may take.
    operand_words: int = limits.OPERAND_WORDS
    # The most buffers that the driver binds.
    driver_buffers: int = limits.BUFFERS
    # A binding is a whole number of 32-bit words, and at least one. The runtime pads to match.
    pads_bindings: bool = False

    # The instruction set.

    # The code goes through SPIR-V and not LLVM, so some operations are spelled differently.
    is_spirv: bool = False
    # x86's AVX-512 instructions are available.
    has_avx512: bool = False
    # x86's AVX2 instructions are the widest, with their sixteen registers.
    has_only_avx2: bool = False
    # NVIDIA's f32 `ex2.approx` and `sqrt.rn` are available.
    has_ptx_math: bool = False
    # One instruction gives an f32 maximum or minimum that passes NaN on. IREE would drop the NaN
    # on an older NVIDIA card.
    has_nan_extremes: bool = False
    # `fma` rounds once. Vulkan does not promise that, and lavapipe rounds twice.
    fuses_fma: bool = True
    # The conversion from f32 to f16 rounds to nearest. A Vulkan driver may round toward zero.
    rounds_to_f16: bool = True

    # Faults of a compiler or a driver, which the generated code works around.

    # The driver fuses and reassociates floats, taking `x + c - c` for x, unless each operation
    # forbids it. Elsewhere LLVM at most fuses, and a fence on each product prevents that.
    relaxes_floats: bool = False
    # The driver takes `x * 0` for 0 and `x + 0` for x even where that is forbidden, as lavapipe
    # does. This loses a NaN, or the sign of a zero.
    folds_literal_zeros: bool = False
    # The driver drops `abs` from a square root, which can be -0, and from its reciprocal.
    drops_float_abs: bool = False
    # The driver unrolls loops unless it is told not to, which can take it minutes.
    overunrolls_loops: bool = False
    # LLVM's back end crashes on the arithmetic fence of a value that is the same in every thread.
    crashes_on_uniform_fence: bool = False
    # IREE merges two arms of a branch that differ only in operands, and then always takes one.
    merges_similar_arms: bool = False

    @property
    def has_f64(self) -> bool:
        """Whether the code can compute in f64."""
        return True

    @property
    def kind(self) -> str:
        """One of cpu, vulkan, cuda, hip and metal: for finding a device, not for making code."""
        return self.name.partition(":")[0]

    @property
    def architecture(self) -> str:
        """The part of the name such as "sm_80". It is empty if the name has none."""
        return self.name.partition("+")[0].partition(":")[2]

    @property
    def groups(self) -> tuple[str, ...]:
        """The names by which `Kernel.bind(on=...)` picks this target, the widest first."""
        return self.kind, self.name.partition("+")[0]
