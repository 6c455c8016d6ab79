"""Scalar loops over a program's own arrays, with dependences of every distance and direction."""

import shark_tk.lang as tkl
from tests.fuzz import tiles, writes
from tests.fuzz.writer import EXACT, STORED, static

_DTYPES = [tkl.i32, tkl.i64, tkl.f32, tkl.f64, tkl.u8]


def write_body(w, columns):
    width = w.pick([columns, static(w.pick([9, 24, 45]))])
    w.inputs = [w.buffer("x", "InputBuffer", [width, static(3)], w.dtype(), is_private=False)]
    for _ in range(2):
        shape, dtype = [static(2), width], w.pick(_DTYPES)
        w.states.append(w.buffer("y", "KernelBuffer", shape, dtype, is_private=True))
    w.scope.offsets.append(w.let("d[0]", (), tkl.index, letter="j").text)
    for _ in range(w.between(1, 2)):
        _loop(w, width, [])


def _loop(w, width, outer):
    counter, offset = w.name("i"), f"({w.offset()}) % 7"
    bounds = [f"{width}", f"1, {width} - 1", f"{width} - 1, -1, -1", f"{offset}, {width}, 2"]
    bounds = ["3", offset] if outer else [*bounds, offset, f"{offset}, {offset} + 12"]
    totals = [_total(w) for _ in range(w.pick([0, 1, 1, 2]))]
    w.line(f"for {counter} in tkl.range({w.pick(bounds)}):")
    with w.block():
        counters, changes = [*outer, counter], [*totals, *[None] * w.between(not totals, 2)]
        w.random.shuffle(changes)
        for total in changes:
            if not outer and w.chance(0.1):
                _loop(w, width, counters)
            _change(w, counters, total)
    for total in totals:
        for value in total:
            writes.observe(w, value)
    w.scope.values = [x for x in w.scope.values if not any(x in total for total in totals)]


def _total(w):
    """A variable, and one for its position."""
    dtype = w.pick(_DTYPES)
    start = f"tkl.constant((), tkl.{dtype}, {tiles.literal(w, dtype)})"
    return w.let(start, (), dtype, EXACT // 2, "c"), w.let("d[1]", (), tkl.index, letter="c")


def _element(w, buffer, counters):
    i, offset = w.pick(counters), w.pick(w.scope.offsets)
    forms = [i] * 9 + [f"{i} + 1", f"{i} - 1", f"{i} + {offset}", f"{i} + {offset}", offset, "1"]
    along = w.pick(
        [*forms, f"2 * {i}", f"2 * {i} + 1", f"9 - {i}", f"{i} // 2", " + ".join(counters)]
    )
    across = w.pick(["0", "0", "1", f"{offset} % 2"])
    return f"{buffer.name}[{buffer.at(*((across, along) if buffer.prefix else (along, across)))}]"


def _load(w, counters):
    buffer = w.pick(w.inputs * 2 + w.states)
    return w.let(_element(w, buffer, counters), (), buffer.dtype, STORED)


def _change(w, counters, total):
    x, y, dtype = tiles.alike(w, _load(w, counters), _load(w, counters), 8)
    term = w.let(w.pick(["({}) + ({})", "({}) * ({})"]).format(x, y), (), dtype, 100)
    if w.chance(0.25):
        w.line(f"if {tiles.number(_load(w, counters))} > 1:")
        with w.block():
            _update(w, counters, total, term)
    else:
        _update(w, counters, total, term)


def _update(w, counters, total, term):
    if total is None:
        state = w.pick(w.states)
        element, value = _element(w, state, counters), tiles.convert(term, state.dtype, STORED // 2)
        forms = ["{1}", "{1}", "tkl.maximum({0}, {1})", *["{0} + ({1})"] * state.dtype.is_integer]
        return w.line(f"{element} = {w.pick(forms).format(element, value)}")
    (variable, place), value = total, w.name("v")
    w.line(f"{value} = {tiles.convert(term, variable.dtype, 100)}")
    if w.chance(0.3):
        w.line(f"if {value} {w.pick(['<', '>', '>='])} {variable}:")
        with w.block():
            return w.line(f"{variable}, {place} = {value}, {counters[-1]}")
    forms = ["{0} + {1}", "{1} + {0}", "{0} - {1}", "{1} - {0}", "tkl.minimum({1}, {0})"]
    return w.line(f"{variable} = {w.pick([*forms, '{0} + {1} * {1}']).format(variable, value)}")
