"""Steps that write. Each program has its own part of every buffer, except where it is atomic."""

import shark_tk.lang as tkl
from tests.fuzz import tiles
from tests.fuzz.tiles import convert, fit, mask, partner, subscript, tile
from tests.fuzz.writer import STORED, is_loaded, spell

_ATOMIC_DTYPES = [tkl.i32, tkl.i32, tkl.f32, tkl.f32, tkl.i64, tkl.u8, tkl.i16, tkl.u32, tkl.f64]


def observe(w, x):
    """Give a value an output of its own."""
    out = w.buffer("out", "OutputBuffer", x.shape, x.dtype, is_private=True)
    if any(extent.room for extent in x.shape) or (x.shape and w.chance(0.2)):
        w.line(f"tkl.store({out.name}, {spell([*w.ids, *[0] * len(x.shape)])}, {x})")
    elif w.scope.iterations > 1 and x.dtype.is_integer:
        w.line(f"{out.name}[{out.at()}] = {out.name}[{out.at()}] * 3 + {x}")
    else:
        flips = [w.pick([":"] * 5 + ["::-1"]) for _ in x.shape]
        w.line(f"{out.name}[{out.at(*flips)}] = {x}")


def store(w):
    state = w.pick(w.states)
    x = tile(w)
    x = convert(fit(w, x, x.shape[-len(state.shape) :]), state.dtype, STORED // 2)
    if w.chance(0.5):
        w.line(f"{state.name}[{state.at(*subscript(w, x.shape, state.shape))}] = {x}")
    else:
        starts = [*w.ids, *(w.offset() if w.chance(0.6) else 0 for _ in state.shape)]
        where = f", where={mask(w, x.shape)}" if w.chance(0.4) else ""
        w.line(f"tkl.store({state.name}, {spell(starts)}, {x}{where})")


def update(w):
    """Load, compute and store back: to the same elements, or to some that overlap them."""
    state = w.pick(w.states)
    rank = w.between(1, len(state.shape))
    shape = state.shape[-rank:] if w.chance(0.6) else w.shape(rank, kinds=("static", "symbolic"))
    source = state.at(*subscript(w, shape, state.shape))
    old = w.let(f"{state.name}[{source}]", shape, state.dtype, STORED)
    new = old
    for _ in range(w.between(0, 2)):
        new = w.pick([tiles.arithmetic, tiles.arithmetic, tiles.scan, tiles.reduce, tiles.unary])(w)
    new = convert(fit(w, new, shape), state.dtype, STORED // 2)
    target = source if w.chance(0.6) else state.at(*subscript(w, shape, state.shape))
    w.line(f"{state.name}[{target}] = {new}")


def scatter(w):
    state, extent = w.pick(w.states), w.extent()
    axis = w.between(0, len(state.shape) - 1)
    items = [tiles.position(w, size) for size in state.shape]
    if w.chance(0.5):
        items[axis] = _distinct(w, extent)
        x = partner(w, (extent,))
    else:  # of duplicates any may be kept, so they all write the same
        x = w.let(tiles.indices(w, [extent], state.shape[axis]), [extent], tkl.index)
        items[axis] = x
    at, value = state.at(*items), convert(x, state.dtype, STORED // 2)
    if w.chance(0.4):
        return w.line(f"tkl.scatter({state.name}, tkl.s_[{at}], {value}, {mask(w, (extent,))})")
    return w.line(f"{state.name}[{at}] = {value}")


def _distinct(w, extent):
    return f"(tkl.arange({extent}) ^ {w.between(0, 3)}) * {w.pick([1, 2, 3])} + {w.offset()}"


def _has_atomics(w, dtype):
    return w.target != "vulkan" or dtype.bits == 32


def shared_atomic(w):
    """All programs combine into one buffer, which none reads."""
    x, size = tile(w), w.extent(kinds=("static", "symbolic"))
    dtype = w.pick([dtype for dtype in _ATOMIC_DTYPES if _has_atomics(w, dtype)])
    total = w.buffer("total", "KernelBuffer", [size], dtype, is_private=False)
    if len(x.shape) == 1 and w.chance(0.4):
        index = f"tkl.s_[{w.window(x.shape[0], size)}]"
    else:
        index = tiles.indices(w, x.shape, size)
    where = f", where={mask(w, x.shape)}" if w.chance(0.3) else ""
    adds = not total.dtype.is_float or tiles.most_elements(x.shape) * w.scope.iterations < 100_000
    name = w.pick(["add"] * 2 * adds + ["max", "min"])
    w.line(f"tkl.atomic_{name}({total.name}, {index}, {convert(x, total.dtype, 8)}{where})")


def private_atomic(w):
    """With distinct indices, the old values are determined."""
    state, extent = w.pick(w.states), w.extent()
    if not _has_atomics(w, state.dtype):
        return shared_atomic(w)
    items = [tiles.position(w, size) for size in state.shape[:-1]]
    items.append(_distinct(w, extent) if w.chance(0.4) else w.window(extent, state.shape[-1]))
    x = convert(partner(w, (extent,)), state.dtype, STORED // 2)
    exchanges = ["xchg", "cas"] * (w.target != "vulkan")
    name = w.pick(["max", "min", *exchanges] + ["add"] * 2 * (not state.dtype.is_float))
    if name == "cas":  # not 0, since a reordered sum may have stored either zero
        x = f"{w.between(1, 3)}, {x}"
    where = f", where={mask(w, (extent,))}" if w.chance(0.3) else ""
    text = f"tkl.atomic_{name}({state.name}, tkl.s_[{state.at(*items)}], {x}{where})"
    if is_loaded([extent]) or w.chance(0.4):
        w.line(text)
    else:
        w.let(text, [extent], state.dtype, STORED)


def blocked(w):
    """The programs share out a buffer in blocks, of which the last is ragged."""
    x = tile(w, lambda value: len(value.shape) <= 2 and not is_loaded(value.shape))
    if is_loaded(x.shape) or len(x.shape) > len(w.ids) + 1:
        return observe(w, x)
    dims = [w.extent(x.shape[:-1], kinds=("static", "symbolic")), *x.shape[:-1]][::-1]
    out = w.buffer("out", "OutputBuffer", dims, x.dtype, is_private=False)
    number = w.ids[0]
    for name, size in zip(w.ids[1:], w.grid[1:], strict=True):
        number = f"({number} * {size} + {name})"
    starts = [*[0] * (len(dims) - 1), f"{number} * {x.shape[-1]}"]
    return w.line(f"tkl.store({out.name}, {spell(starts)}, {x})")


STEPS = {store: 4, update: 4, scatter: 1, shared_atomic: 1, private_atomic: 1, blocked: 1}
