"""What `Kernel.register_backward` was given."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Formula:
    function: Callable[..., Any]
    keeps_outputs: bool


@dataclass(eq=False)
class Backward:
    """A kernel that was made from another follows that one, until it gets a formula of its own."""

    inherited: Backward | None = None
    own: Formula | None = None

    def formula(self) -> Formula | None:
        if self.own is None and self.inherited is not None:
            return self.inherited.formula()
        return self.own
