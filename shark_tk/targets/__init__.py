"""Every fact about each target that code is generated for: instructions, limits and faults."""

from __future__ import annotations

from dataclasses import replace

from shark_tk.errors import BadValueError
from shark_tk.targets import cpu, gpu
from shark_tk.targets.base import Target

__all__ = ["GROUPS", "NAMES", "Target", "find_target"]

# The names that `Kernel.bind(on=...)` takes for several targets at once.
GROUPS = "cpu", "gpu", "vulkan", "cuda", "hip", "metal", gpu.ON_TENSOR_CORES
NAMES = "cpu", *cpu.NAMED, *gpu.NAMES


def find_target(name: str | None) -> Target:
    """The target with this name. "vulkan" gives the portable target, and not a device's own."""
    if name is None or name == "cpu":
        return cpu.host()
    if isinstance(name, str):
        if name in cpu.NAMED:
            return cpu.NAMED[name]
        plain = name.removesuffix(gpu.TENSOR_CORES)
        if target := _find_gpu(plain):
            if plain != name and not target.matrix_instructions:
                raise BadValueError(f"shark_tk uses no tensor cores on {plain}")
            return target if plain == name else replace(target, name=name, uses_tensor_cores=True)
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
