"""A step whose results show what a reduction starts from, which data of both signs would hide."""

import shark_tk.lang as tkl
from tests.fuzz import tiles, writes
from tests.fuzz.writer import FLOATS, INTEGERS, Value


def extremes(w):
    """The greatest of negative numbers and the least of positive ones, perhaps of none at all."""
    x, dtype = tiles.tile(w), w.pick(FLOATS + INTEGERS)
    axis = w.between(0, len(x.shape) - 1)
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    for name, sign in (("max", "-"), ("min", "")):
        terms = f"tkl.to_dtype({sign}({tiles.convert(x, tkl.i32)} % 7 + 1), tkl.{dtype})"
        where = f", where={tiles.mask(w, x.shape)}" if w.chance(0.5) else ""
        function, result = (f"arg{name}", tkl.index) if w.chance(0.2) else (name, dtype)
        writes.observe(w, Value(f"tkl.{function}({terms}, ({axis},){where})", shape, result))


STEPS = {extremes: 3}
