"""Calls into the launcher: a launch that Python has checked, and the tables of repeats."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from shark_tk.errors import BadValueError, OutOfMemoryError
from shark_tk.native import abi, linking, loader, repeat, scheduler, vendor
from shark_tk.native.language import Struct
from shark_tk.runtime.devices.threads import num_threads
from shark_tk.runtime.launch.vendor import VendorDispatch

MISS = NotImplemented
RepeatFunction = Callable[[tuple[Any, ...], dict[str, Any]], Any]

_VARIABLE = "SHARK_TK_NATIVE"
_BYTES_PER_TICK = 16  # a guess, which serves until a launch has been timed
_FEW_PROGRAMS = 64
_INTEGERS = frozenset({int, *(np.dtype(x).type for x in np.typecodes["AllInteger"])})
NUMBERS = _INTEGERS | {bool, float, np.float16, np.float32, np.float64}  # that a scalar may be


class NativeLauncher:
    """The linked launcher. A process has one."""

    current: NativeLauncher | None = None
    is_broken = False  # whether this process has failed to load native code

    def __init__(self, elf: bytes) -> None:
        found = linking.link(elf)
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3)
        self.run_grid = signature(found["run_grid"])
        self._methods = {
            name: abi.PyMethodDef(name.encode(), found[name], abi.METH_FASTCALL)
            for name in ("repeat_launch", "key_of_launch")
        }
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        python = repeat.python
        python.none, python.true, python.false, python.miss = None, True, False, MISS
        python.exception, python.float_type, python.ndarray = Exception, float, np.ndarray
        python.integer_types, python.number_types = _INTEGERS, NUMBERS

    def builtin(self, name: str, table: repeat.RepeatTable) -> RepeatFunction:
        signature = ctypes.PYFUNCTYPE(
            ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
        )
        new = signature(("PyCFunction_NewEx", ctypes.pythonapi))
        function: RepeatFunction = new(ctypes.byref(self._methods[name]), _handle(table), None)
        return function


def is_enabled() -> bool:
    """Whether launches should try the native path."""
    return _is_wanted() and not NativeLauncher.is_broken


@functools.cache
def _is_wanted() -> bool:
    text = os.environ.get(_VARIABLE, "").strip() or "1"
    if text not in ("0", "1"):
        raise BadValueError(f"{_VARIABLE} must be 0 or 1, but is {text!r}")
    return text == "1" and loader.is_supported()


def watch_variables(
    tracing: ContextVar[Any], placement: ContextVar[Any], context: ContextVar[Any], key: int
) -> None:
    """Names the context variables that a repeat reads. See `repeat.Interpreter`."""
    python = repeat.python
    python.tracing, python.placement, python.context = tracing, placement, context
    python.context_key = key


class NativeDispatch:
    """A compiled kernel with one workload."""

    def __init__(
        self, library: loader.Library, programs: int, nbytes: int, has_loops: bool, has_merges: bool
    ) -> None:
        num_threads()  # a bad setting is refused by the first launch, however small
        assert NativeLauncher.current
        self.library, self._run_grid = library, NativeLauncher.current.run_grid
        # To time one of a few long programs alone would waste much of the launch.
        is_long = has_loops and programs < _FEW_PROGRAMS
        guess = scheduler.LONG_WORK if is_long else nbytes // _BYTES_PER_TICK
        parts = min(programs, scheduler.MAX_PARTS)
        self.workload = scheduler.Workload(
            library.function, library.scratch_bytes, parts, has_loops, has_merges, guess, guess
        )

    def run(self, addresses: Sequence[int], constants: bytes) -> None:
        """The caller keeps the arrays alive."""
        bindings = struct.pack(f"{len(addresses)}Q", *addresses)
        workload = self.workload
        if workload.parts and not self._run_grid(ctypes.byref(workload), bindings, constants):
            raise OutOfMemoryError(
                "the CPU could not run the kernel: there is no memory for its "
                f"{workload.scratch_bytes} bytes of scratch"
            )


def vendor_launch(
    dispatch: VendorDispatch, current_stream: Callable[[], int]
) -> vendor.VendorLaunch:
    """A dispatch, as native code takes it."""
    kernel, driver = dispatch.kernel, dispatch.kernel.driver
    names = driver.functions.get_current, driver.functions.set_current, driver.functions.launch
    return vendor.VendorLaunch(
        *map(linking.address_of, (*(getattr(driver.library, x) for x in names), kernel.function)),
        driver.current_value(kernel.device._require()),
        *dispatch.workgroups,
        kernel.code.threads,
        kernel.code.shared_bytes,
        dispatch.words,
        ctypes.addressof(kernel.device._foreign_launches.queued),
        current_stream,
    )


class Repeats:
    """The launches that one launcher may repeat with no Python. `launch` gives MISS for others."""

    def __init__(self, parameters: Sequence[repeat.PassedParameter]) -> None:
        assert NativeLauncher.current
        self._by_context: dict[Hashable, dict[bytes, object]] = {}
        passed = counted(repeat.PassedParameter, parameters)
        table = repeat.RepeatTable(*passed, self._by_context, [b""])
        self.launch = NativeLauncher.current.builtin("repeat_launch", table)
        self.key_of = NativeLauncher.current.builtin("key_of_launch", table)
        self.clear = self._by_context.clear

    def add(self, context: Hashable, key: bytes, found: repeat.Repeat) -> None:
        self._by_context.setdefault(context, {})[key] = _handle(found)


def counted(cls: Any, items: Sequence[Any]) -> tuple[Any, int]:
    """A C array, and its length."""
    return (cls * len(items))(*items), len(items)


def guard_list(dicts: Sequence[tuple[Any, ...]], calls: Sequence[tuple[Any, ...]]) -> Any:
    """Each tuple has the fields of a `DictGuard` or a `CallGuard`."""
    return repeat.GuardList(*counted(repeat.DictGuard, dicts), *counted(repeat.CallGuard, calls))


def _handle(target: Struct) -> tuple[int, Struct]:
    return ctypes.addressof(target), target
