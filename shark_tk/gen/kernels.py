"""The object that a decorator returns."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from typing import Any

from shark_tk.gen.binding import Bindings
from shark_tk.gen.definition import Definition
from shark_tk.gen.launching import Launcher
from shark_tk.lang.symbols import Expr


class Kernel(Launcher):
    """Call it to launch it. It compiles on first use."""

    def __init__(self, definition: Definition, bound: Bindings) -> None:
        super().__init__(definition, bound)
        functools.update_wrapper(self, definition.function, updated=())
        self.__signature__ = definition.signature

    def __repr__(self) -> str:
        return f"<kernel {self.__name__} on {self._definition.grid}>"

    def __deepcopy__(self, memo: object) -> Kernel:
        return self  # as for a function, so that a model that holds a kernel can be copied

    def __copy__(self) -> Kernel:
        return self

    def __reduce__(self) -> Any:
        from shark_tk.gen.pickling import reduce_kernel

        return reduce_kernel(self)

    def bind(self, constants: Mapping[Expr, int], *, on: str | None = None) -> Kernel:
        """A new kernel with these constants, which override the context's and the decorator's.

        With `on`, they hold only for some targets: "cpu", "gpu", a kind such as "cuda", or one
        target such as "cuda:sm_90".
        """
        return self._rebound(self._bound.extended(constants, on))

    def export(self, path: str | os.PathLike[str], target: str | None = None) -> None:
        """Write a `.vmfb` that `tk.load` opens, with no compiler."""
        from shark_tk.gen.exporting import export_kernel

        export_kernel(self, path, target)

    def _rebound(self, bound: Bindings) -> Kernel:
        return Kernel(self._definition, bound)
