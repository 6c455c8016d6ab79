"""What to write in place of a name from NumPy, PyTorch, Triton or `math`."""

from __future__ import annotations

import difflib
from typing import NoReturn

from shark_tk.errors import BadTypeError, Location, NoSuchNameError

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
    "round rint": "tkl.floor(x + 0.5), which rounds halves up",
    "size numel": "x.shape",
    "unsqueeze expand_dims": "x[None] or x[:, None]",
    "view flatten ravel": "tkl.reshape",
    "zeros zeros_like ones ones_like full full_like empty": "tkl.constant(shape, dtype, value)",
}
_EQUIVALENT_OF = {name: text for names, text in _EQUIVALENTS.items() for name in names.split()}


def equivalent_of(name: str) -> str | None:
    from shark_tk import lang

    return f"tkl.{name}" if name in lang.__all__ else _EQUIVALENT_OF.get(name)


def refuse_function(library: str, name: str) -> NoReturn:
    advice = equivalent_of(name) or "operators and the functions in tkl"
    if (library, name) == ("math", "ceil"):
        advice += ", or tkl.cdiv(a, b) for a quotient"
    raise BadTypeError(f"{library}.{name} cannot take a traced value. Use {advice}.")


def refuse_name(name: str) -> NoReturn:
    """For a name that `shark_tk.lang` does not have."""
    from shark_tk import lang

    message = f"shark_tk.lang has no attribute {name!r}"
    if advice := equivalent_of(name):
        message += f". Use {advice}."
    elif name.isupper():
        message += f". A symbol is written tkl.sym.{name}."
    elif close := difflib.get_close_matches(name, lang.__all__, n=1):
        message += f". Did you mean tkl.{close[0]}?"
    raise NoSuchNameError(message, Location.of_caller())
