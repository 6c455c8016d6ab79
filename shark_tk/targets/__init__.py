"""What the code generator needs to know about each target. Internal."""

from __future__ import annotations

from shark_tk.errors import BadValueError
from shark_tk.targets import cpu, gpu
from shark_tk.targets.base import Target

__all__ = ["NAMES", "Target", "find_target"]

NAMES = (
    "cpu",
    *cpu.NAMED,
    "vulkan",
    "cuda:sm_80",
    "cuda:sm_90",
    "hip:gfx942",
    "hip:gfx1100",
    "metal",
)


def find_target(name: str | None) -> Target:
    """By name alone: "vulkan" here is the portable target, not that of a device."""
    if name is None or name == "cpu":
        return cpu.host()
    if isinstance(name, str):
        if name in cpu.NAMED:
            return cpu.NAMED[name]
        plain = name.removesuffix(gpu.TENSOR_CORES)
        if target := _find_gpu(plain):
            if plain != name and not target.matrix_unit:
                raise BadValueError(f"shark_tk uses no tensor cores on {plain}")
            return target if plain == name else target.with_tensor_cores()
    raise BadValueError(f"unknown target {name!r}. Choose from {', '.join(NAMES)}.")


def _find_gpu(name: str) -> gpu.GpuTarget | None:
    match name.split(":"):
        case ["vulkan"]:
            return gpu.vulkan()
        case ["metal"]:
            return gpu.metal()
        case ["cuda", architecture]:
            return gpu.cuda(architecture)
        case ["hip", architecture]:
            return gpu.hip(architecture)
    return None
