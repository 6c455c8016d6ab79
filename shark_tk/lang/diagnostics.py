"""Diagnostics: puts an error on the user's line, and says what to write instead."""

from __future__ import annotations

import difflib
import dis
import inspect
import re
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn

from shark_tk import errors
from shark_tk.ir.core import BufferRole, Program
from shark_tk.lang.tracing.builder import TraceBuilder

PUBLIC_API: dict[str, Any] = {}  # what `shark_tk.lang` exports, which that package fills in

# What to write in place of a name from NumPy, PyTorch, Triton or `math`.
_EQUIVALENTS = {
    "absolute fabs": "tkl.abs",
    "amax": "tkl.max",
    "amin": "tkl.min",
    "astype cast to type float half long int": "tkl.to_dtype(x, dtype)",
    "cat concat stack": "tkl.concatenate",
    "clamp": "tkl.clip",
    "constexpr": "tkl.Const, or a symbol",
    "bfloat16": "tkl.bf16",
    "float16": "tkl.f16",
    "float32": "tkl.f32",
    "float64": "tkl.f64",
    "int32": "tkl.i32",
    "int64": "tkl.i64",
    "inf": 'float("inf")',
    "item": "the scalar tile itself",
    "matmul mm": "tkl.dot",
    "permute trans t": "tkl.transpose, or x.T",
    "pow power square": "the operator **",
    "relu": "tkl.maximum(x, 0)",
    "rint": "tkl.round",
    "size numel": "x.shape",
    "unsqueeze expand_dims": "x[None] or x[:, None]",
    "view flatten ravel": "tkl.reshape",
    "zeros_like ones ones_like full full_like empty": "tkl.constant(shape, dtype, value)",
}
_EQUIVALENT_OF = {name: text for names, text in _EQUIVALENTS.items() for name in names.split()}

_BAD_CALL = re.compile(r"(\w+)\(\) (got|missing|takes) ")
# What to add to a TypeError from Python that names one of our classes.
_ADVICE_BY_PATTERN = {
    r"\bExpr'? object is not iterable": "Loop with `for i in range(N)`.",
    r"\bRange\b": "A range over traced bounds works only as the iterable of a `for` statement.",
    r"\bDType\b": "Convert a value with tkl.to_dtype(x, dtype).",
    r"\b(Tile|Expr|BufferRef)\b": "Traced values work with operators and the functions in tkl.",
}


def equivalent_of(name: str) -> str | None:
    return f"tkl.{name}" if name in PUBLIC_API else _EQUIVALENT_OF.get(name)


def refuse_function(library: str, name: str) -> NoReturn:
    """Raise for a function of NumPy, PyTorch or `math` that was called on a traced value."""
    advice = equivalent_of(name) or "operators and the functions in tkl"
    if (library, name) == ("math", "ceil"):
        advice += ", or tkl.cdiv(a, b) for a quotient"
    raise errors.BadTypeError(f"{library}.{name} cannot take a traced value. Use {advice}.")


def refuse_name(name: str) -> NoReturn:
    """Raise for a name that `shark_tk.lang` does not have."""
    message = f"shark_tk.lang has no attribute {name!r}"
    if advice := equivalent_of(name):
        message += f". Use {advice}."
    elif name.isupper():
        message += f". A symbol is written tkl.sym.{name}."
    elif close := difflib.get_close_matches(name, PUBLIC_API, n=1):
        message += f". Did you mean tkl.{close[0]}?"
    raise errors.NoSuchNameError(message, errors.Location.of_caller())


def explain(error: Exception, builder: TraceBuilder) -> Exception:
    """The error to raise in place of one that a kernel's function raised. It may be the same."""
    location, is_raised_by_user = _innermost_user_line(error.__traceback__)
    if isinstance(error, errors.Error):
        error.location = error.location or location
    elif isinstance(error, NameError | AttributeError):
        name = re.search(r"(?:variable|attribute) '(\w+)'", str(error))
        if name and name[1] in builder.undefined:
            return errors.BadVariableError(builder.undefined[name[1]][1], location)
    elif isinstance(error, RecursionError):
        return errors.LimitError(
            "the kernel exceeds Python's recursion limit while tracing. Both sides of a traced "
            "`if` are traced, so recursion must end on Python values. Use a loop.",
            location,
        )
    elif isinstance(error, TypeError) and is_raised_by_user and (message := _reworded(str(error))):
        return errors.BadTypeError(message, location)
    return error


def warn_of_rebound_outputs(function: Callable[..., Any], program: Program) -> None:
    """Warns if an output gets no store, and its name is assigned to before it is read."""
    stored = {buffer.name for op in program.body.walk() if (buffer := op.primitive.writes)}
    unused = {x.name for x in program.buffers if x.role is BufferRole.OUTPUT} - stored
    if not unused or not inspect.isfunction(function):
        return
    for x in dis.get_instructions(function):
        # From Python 3.13, one instruction can access two variables.
        actions = re.findall(r"(LOAD|STORE)_(?:FAST|DEREF|CLOSURE)", x.opname)
        for action, name in zip(actions, x.argval if actions[1:] else [x.argval], strict=False):
            if action == "STORE" and name in unused and x.positions:
                errors.warn_at(
                    f"this assigns to the name `{name}`, and nothing is stored to that buffer. "
                    f"Give it a subscript, as in `{name}[:] = ...`.",
                    errors.Location(function.__code__, x.positions.lineno or 0, x.offset),
                )
            unused.discard(name)


def _reworded(message: str) -> str | None:
    """Python's TypeError with advice added, or None if it is not about the language."""
    if (call := _BAD_CALL.match(message)) and call[1] in PUBLIC_API:
        signature = inspect.signature(PUBLIC_API[call[1]])
        parameters = [x.replace(annotation=x.empty) for x in signature.parameters.values()]
        return f"{message}. The signature is tkl.{call[1]}{inspect.Signature(parameters)}."
    for pattern, advice in _ADVICE_BY_PATTERN.items():
        if re.search(pattern, message):
            return f"{message}. {advice}"
    return None


def _innermost_user_line(traceback: TracebackType | None) -> tuple[errors.Location | None, bool]:
    """The user's innermost line in a traceback, and whether the traceback ends there."""
    location, is_last = None, False
    while traceback is not None:
        if is_last := errors.is_users(traceback.tb_frame):
            code = traceback.tb_frame.f_code
            location = errors.Location(code, traceback.tb_lineno, traceback.tb_lasti)
        traceback = traceback.tb_next
    return location, is_last
