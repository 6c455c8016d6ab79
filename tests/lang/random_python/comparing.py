"""Runs a generated module as plain Python, as a traced kernel and in the debugger."""

import contextlib
import contextvars
import importlib.util
import warnings

import numpy as np

import shark_tk as tk
import shark_tk.lang as tkl
from tests.lang.random_python.control_flow import RESULTS
from tests.lang.tracing import InterpretingContext

N = tkl.sym.N
INPUTS = [[3, 0, 2, 5, 1], [0], [2, 4], [1, 3, 3]]


def verdict(path, traced=InterpretingContext):
    """Gives "equal", "refused", or else what is wrong. Each way has its own copy of the module."""
    expected = _results(path, None)
    compiled, debugged = _results(path, traced), _results(path, tk.gen.DebugLaunchContext)
    for name, found in (("compiled code", compiled), ("the debugger", debugged)):
        if any(x not in (y, "refused") for x, y in zip(found, expected, strict=False)):
            return f"{name} gave {found}, and Python gave {expected}"
    # Later, only the debugger runs the Python again. It cannot try out an outside iterator.
    # Its check starts in mid-launch, so it may see what compiled code refuses one launch later.
    is_early = debugged == compiled[1:] == ["refused"]
    if compiled[0] != debugged[0] and not is_early and "ITERATOR" not in path.read_text():
        return f"compiled code gave {compiled}, and the debugger gave {debugged}"
    return "refused" if "refused" in (*compiled, *debugged) else "equal"


def _results(path, context):
    return contextvars.Context().run(lambda: list(_launches(_load(path), context)))


def _load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _launches(module, context):
    """One result for each input, until one is refused on a line of the module."""

    @tk.gen.thread(1)
    def kernel(x: tkl.InputBuffer[N, tkl.i64], out: tkl.KernelBuffer[RESULTS, tkl.i64]):
        module.program(x, N, out)

    changes = iter(getattr(module, "CHANGES", ()))
    for values in INPUTS:
        x, out = np.array(values), np.zeros(RESULTS, np.int64)
        try:
            with context() if context else contextlib.nullcontext(), warnings.catch_warnings():
                warnings.simplefilter("ignore", tk.KernelWarning)
                kernel(x, out) if context else module.program(x, len(x), out)
        except tk.Error as error:
            yield "refused" if module.__file__ in str(error) else f"no line in: {error}"
            return
        except Exception as error:
            if context is None and isinstance(error, OverflowError):
                return  # the program has outgrown i64, so only its earlier launches are compared
            if context is None:
                raise
            yield repr(error)
            return
        yield out.tolist()
        next(changes, lambda: None)()
