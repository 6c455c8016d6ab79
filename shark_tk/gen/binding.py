"""The constants that `Kernel.bind` has given, each for all targets or for some."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from shark_tk import targets
from shark_tk.errors import BadValueError
from shark_tk.ir.symbolic import Symbol
from shark_tk.lang.symbols import Expr, as_constants

_KINDS = "cpu", "gpu", "vulkan", "cuda", "hip", "metal"


@dataclass(frozen=True)
class Bindings:
    layers: tuple[tuple[str | None, dict[Symbol, int]], ...] = ()  # a later one overrides

    def extended(self, constants: Mapping[Expr, int], on: str | None) -> Bindings:
        if on is not None and on not in _KINDS:
            try:
                on = targets.find_target(on).groups[-1]
            except BadValueError:
                raise BadValueError(
                    f"`on` must be one of {', '.join(_KINDS)}, or a target such as cuda:sm_90, "
                    f"but got {on!r}"
                ) from None
        return Bindings((*self.layers, (on, as_constants(constants))))

    def for_target(self, target: targets.Target) -> dict[Symbol, int]:
        chosen = (values for on, values in self.layers if on is None or on in target.groups)
        return {sym: value for values in chosen for sym, value in values.items()}
