"""What all targets have in common."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """Plain data. All of it is part of the cache key."""

    name: str
    flags: tuple[str, ...]  # for iree-compile

    @property
    def kind(self) -> str:
        """One of cpu, vulkan, cuda, hip and metal."""
        return self.name.partition(":")[0]

    @property
    def groups(self) -> tuple[str, ...]:
        """The names by which `Kernel.bind(on=...)` picks this target, the widest first."""
        return self.kind, self.name.partition("+")[0]


# Without it f64 silently becomes f32, even inside a dispatch.
KEEP_F64 = "--iree-input-demote-f64-to-f32=false"
