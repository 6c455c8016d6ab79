"""Programs of scalars, whose branches and loops diverge. The compiler runs many at a time."""

from tests.fuzz import tiles
from tests.fuzz.writer import STORED, spell, static


def write_body(w, rows):
    source = w.buffer("x", "InputBuffer", [rows], w.dtype(), is_private=False)
    # Each program owns a column: the grid's dims come last, and may be longer than the grid.
    margin = w.pick(["", "", " + 2"])
    dims = [static(3), *(rows._replace(text=size + margin) for size in w.grid)]
    states = [w.buffer("y", "KernelBuffer", dims, w.dtype(), is_private=False) for _ in range(2)]
    w.inputs, w.states = [source], states
    _load(w)
    _steps(w, w.between(3, 7))


def _steps(w, count):
    for _ in range(count):
        blocks = [_branch, _loop, _jump] * (w.scope.depth < 2) + [_jump] * (w.scope.depth == 2)
        w.pick([_load, _load, _compute, _compute, _store, *blocks])(w)
    _store(w)


def _row(w):
    return w.pick([0, 1, 2, f"({w.offset()}) % 4"])


def _condition(w):
    return w.pick([f"{tiles.number(w.find())} > 1", f"({w.offset()}) % 3 != 1"])


def _load(w):
    buffer = w.pick(w.inputs + w.states)
    starts = [w.offset()] if buffer in w.inputs else [_row(w), *w.ids]
    options = f", pad={tiles.literal(w, buffer.dtype)}" * w.chance(0.3)
    options += f", where={_condition(w)}" if w.scope.values and w.chance(0.2) else ""
    w.let(f"tkl.load({buffer.name}, {spell(starts)}, (){options})", (), buffer.dtype, STORED)


def _compute(w):
    x, y, dtype = tiles.alike(w, w.find(), w.find(), 1000)
    form = w.pick(["({}) + ({})", "({}) * ({})", "tkl.maximum({}, {})"])
    w.let(form.format(x, y), (), dtype, (x.bound + 1) * (y.bound + 1))


def _store(w):
    state = w.pick(w.states)
    value = tiles.convert(w.find(), state.dtype, STORED // 2)
    w.line(f"{state.name}[{state.at(_row(w), *w.ids)}] = {value}")


def _jump(w):
    w.line(f"if {_condition(w)}:")
    with w.block():
        w.line(w.pick(w.scope.jumps))


def _loop(w):
    start, counter, count = w.find(), w.name("i"), f"({w.offset()}) % 5"
    variable = w.let(tiles.convert(start, start.dtype), (), start.dtype, 2 * STORED, letter="c")
    is_while = w.chance(0.4)
    if is_while:
        w.line(f"{counter} = {w.pick(['0', f'({w.offset()}) % 2'])}")
        w.line(f"while {counter} < {count}{f' and {_condition(w)}' * w.chance(0.3)}:")
    else:
        bounds = [count, "3", f"{count}, 4", f"{count}, -1, -2", f"0, 4, 1 + {count}"]
        w.line(f"for {counter} in tkl.range({w.pick(bounds)}):")
    with w.block(jumps=("break", "break", "continue", "return")):
        if is_while:
            w.line(f"{counter} += 1")
        w.scope.offsets += [counter] * 2
        _steps(w, w.between(0, 2))
        w.line(f"{variable.text} = {tiles.convert(w.find(), variable.dtype)}")
    variable.is_used = w.chance(0.3)


def _branch(w):
    start, condition = w.find(), _condition(w)
    variable = w.let(tiles.convert(start, start.dtype), (), start.dtype, 2 * STORED, letter="c")
    for header in [f"if {condition}:", "else:"][: w.between(1, 2)]:
        w.line(header)
        with w.block():
            _steps(w, w.between(0, 1))
            leaves = header != "else:" and w.chance(0.15)
            value = tiles.convert(w.find(), variable.dtype)
            w.line("return" if leaves else f"{variable.text} = {value}")
