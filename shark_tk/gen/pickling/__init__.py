"""Pickles of kernels and of the language's objects. Users store them, so every release loads them.

A pickle names `restore` and nothing else that is internal. That name must never change.
"""

from __future__ import annotations

import copyreg
from typing import Any

from shark_tk import lang
from shark_tk.errors import BadValueError
from shark_tk.gen.kernels import Kernel, LoadedKernel, TunedKernel
from shark_tk.gen.pickling import old_names
from shark_tk.gen.vjp import VjpKernel
from shark_tk.lang.debugger import DEBUG
from shark_tk.lang.symbols import Relation
from shark_tk.runtime.arrays.device_arrays import Array
from shark_tk.runtime.devices.device import Device

FORMAT_VERSION = 1  # a change in the meaning of a form needs a new one


def restore(version: int, form: str, *parts: Any) -> Any:
    from shark_tk.gen.pickling.forms import RESTORERS

    if version > FORMAT_VERSION or form not in RESTORERS:
        raise BadValueError(
            f"this pickle holds a `{form}` in format {version}, which a later release of shark_tk "
            "wrote. Upgrade shark_tk to load it."
        )
    return RESTORERS[form](*parts)


def _reduce(value: Any) -> tuple[Any, ...]:
    from shark_tk.gen.pickling.forms import FormWriter

    return FormWriter(restore, FORMAT_VERSION).reduce(value)


def install() -> None:
    """Tells `pickle` how to store our objects, and where to find what release 0.1 named."""
    for cls in (
        *(Kernel, TunedKernel, LoadedKernel, VjpKernel),
        *(lang.DType, lang.DTypeVar, lang.Expr, Relation, Array, Device),
        *map(type, (lang.InputBuffer, lang.Grid, lang.sym, lang.s_, DEBUG)),
    ):
        copyreg.pickle(cls, _reduce)
    old_names.install()
