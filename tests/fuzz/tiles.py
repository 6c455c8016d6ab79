"""Steps that compute a tile from others."""

import math

import shark_tk.lang as tkl
from tests.fuzz.oracle.tiles import promoted
from tests.fuzz.writer import (
    DTYPES,
    EXACT,
    MOST_ELEMENTS,
    ONE,
    STORED,
    Value,
    is_loaded,
    is_static,
    most_elements,
    spell,
    static,
)


def tile(w, wanted=lambda value: True):
    return w.find(lambda value: value.shape and wanted(value)) or load(w)


def load(w, shape=None, buffer=None):
    """A block or a strided slice of an input, or of a buffer that the kernel also writes."""
    if buffer is None:
        may_be_held = shape is None or not is_loaded(shape)
        buffer = w.pick(w.inputs + w.states * may_be_held)
    if shape is None:
        kinds = ("static", "symbolic") if buffer.prefix else ("static", "symbolic", "loaded")
        rank = w.between(1, len(buffer.shape))
        shape = buffer.shape[-rank:] if w.chance(0.5) else w.shape(rank, kinds=kinds)
    if len(shape) > len(buffer.shape):
        return fit(w, load(w, shape[-len(buffer.shape) :], buffer), shape)
    if w.chance(0.6):
        text = f"{buffer.name}[{buffer.at(*subscript(w, shape, buffer.shape))}]"
    else:
        starts = [w.offset() if w.chance(0.6) else 0 for _ in buffer.shape]
        options = f", pad={literal(w, buffer.dtype)}" * w.chance(0.5)
        options += f", where={mask(w, shape)}" if w.chance(0.25) else ""
        text = (
            f"tkl.load({buffer.name}, {spell([*buffer.prefix, *starts])}, {spell(shape)}{options})"
        )
    return w.let(text, shape, buffer.dtype, STORED)


def subscript(w, shape, dims):
    """Selects `shape` from `dims`, of which any that are left over get a scalar index."""
    kept = sorted(w.random.sample(range(len(dims)), len(shape)))
    if w.chance(0.6):
        kept = range(len(dims) - len(shape), len(dims))
    extents = dict(zip(kept, shape, strict=True))
    return [
        w.window(extents[axis], size) if axis in extents else position(w, size)
        for axis, size in enumerate(dims)
    ]


def position(w, size):
    if size.most and w.chance(0.3):
        return w.pick(["0", "-1"])
    return f"({w.offset()}) % {size}" if w.chance(0.5) else w.offset()


def fit(w, x, shape):
    """Any value, sliced or broadcast to exactly this shape."""
    shape = tuple(shape)
    if x.shape == shape and not (len(shape) == 2 and shape[0] == shape[1] and w.chance(0.3)):
        return x
    if x.shape[::-1] == shape:
        return w.let(f"{x}.T", shape, x.dtype, x.bound)
    if not shape and w.chance(0.6):
        return w.let(f"tkl.{w.pick(['max', 'min'])}({x})", (), x.dtype, x.bound)
    rank = min(len(shape), len(x.shape))
    part = shape[len(shape) - rank :]
    if x.shape != part:
        x = w.let(f"{x}[{', '.join(subscript(w, part, x.shape))}]", part, x.dtype, x.bound)
    if part != shape:
        leading = spell(shape[: len(shape) - rank])
        x = w.let(f"tkl.broadcast({x}, {leading})", shape, x.dtype, x.bound)
    return x


def partner(w, shape):
    """A value that broadcasts to the shape."""

    def broadcasts(x):
        pairs = zip(x.shape[::-1], shape[::-1], strict=False)
        return len(x.shape) <= len(shape) and all(a in (b, ONE) for a, b in pairs)

    if w.chance(0.6) and (found := w.find(broadcasts)):
        return found
    if w.chance(0.3):
        shape = [ONE if w.chance(0.4) else x for x in shape[w.between(0, len(shape)) :]]
    return fit(w, tile(w), shape) if w.chance(0.6) else load(w, tuple(shape))


def joined(*values):
    rank = max(len(x.shape) for x in values)
    shapes = [(ONE,) * (rank - len(x.shape)) + x.shape for x in values]
    return tuple(next((x for x in dims if x != ONE), ONE) for dims in zip(*shapes, strict=True))


def literal(w, dtype):
    if dtype is tkl.bool:
        return w.pick(["True", "False"])
    return str(w.between(0 if dtype.kind == "unsigned" else -3, 7))


def mask(w, shape):
    if shape and w.chance(0.4):
        axis = w.between(0, len(shape) - 1)
        lanes = f"tkl.arange({shape[axis]})[:{', None' * (len(shape) - 1 - axis)}]"
        return w.pick([f"{lanes} % 3 != 1", f"{lanes} + {w.offset()} < {w.extent()}"])
    x = partner(w, shape)
    return str(x) if x.dtype is tkl.bool else f"{x} {w.pick(['<', '>', '>=', '!='])} 2"


def convert(x, dtype, bound=STORED):
    """The value in a dtype, and if that is a float, within the bound."""
    text = str(x)
    if dtype.is_float and x.dtype.is_integer:
        text, reached = f"{text} % 7", 8
    elif dtype.is_float and x.bound > bound:
        limit = min(bound, STORED) // 2
        text, reached = f"tkl.clip({text}, -{limit}, {limit})", limit
    else:
        reached = max(1, x.bound)
    if x.dtype is not dtype:
        text = f"tkl.to_dtype({text}, tkl.{dtype})"
        reached += reached // 4 * (dtype.bits < 32)
    return Value(text, x.shape, dtype, reached if dtype.is_float else 0)


def number(x, bound=STORED):
    return convert(x, tkl.i32 if x.dtype is tkl.bool else x.dtype, bound)


def promote(a, b):
    """By the oracle's rule. An output of the compiler's choosing would hide a wrong one."""
    if {a, b} == {tkl.i64, tkl.index}:
        return tkl.index
    return next(x for x in (a, b, tkl.i64, *DTYPES) if x.numpy == promoted(a.numpy, b.numpy))


def alike(w, x, y, bound):
    """Two operands, and the dtype that they promote to."""
    x = number(x, bound)
    mixes = tkl.u64 not in (x.dtype, y.dtype) and x.dtype.is_float == y.dtype.is_float
    y = convert(y, y.dtype if mixes and w.chance(0.5) else x.dtype, bound)
    return x, y, promote(x.dtype, y.dtype)


def arithmetic(w):
    x = w.find() or load(w)
    y = partner(w, x.shape)
    form = w.pick(["{} + {}", "{} + {}", "{} - {}", "{} * {}", "tkl.maximum({}, {})"])
    form = w.pick([form, form, form, "tkl.minimum({}, {})", "{0} * {1} + {0}"])
    x, y, dtype = alike(w, *w.random.sample([x, y], 2), 1000)
    if dtype.is_integer and w.chance(0.35):
        form = w.pick(["{} // ({})", "{} % ({})", "{} & {}", "{} | {}", "{} ^ {}"])
        form = w.pick([form, form, "{} << ({} & 7)", "{} >> ({} & 7)", "({}) ** ({} & 3)"])
    elif dtype.is_float and w.chance(0.2):
        form = w.pick(["tkl.floor({} / (abs({}) + 1))", "tkl.fma({0}, {1}, {0})"])
        form = w.pick([form, form, "{} // (abs({}) + 1)", "{} % (abs({}) + 1)"])
    bound = (x.bound + 1) * (y.bound + 1) if "*" in form or "fma" in form else x.bound + y.bound + 1
    texts = (f"({v})" if " % " in v.text else v.text for v in (x, y))
    return w.let(form.format(*texts), joined(x, y), dtype, bound)


def unary(w):
    x = number(tile(w), 1000)
    if x.dtype.is_integer:
        forms = ["-{}", "abs({})", "~{}", "{} // 3", "{} % 5", "{} * 3 + 1", "{} ** 2", "{} >> 1"]
        if x.dtype.bits == 32 and w.chance(0.2):
            other = tkl.u32 if x.dtype is tkl.i32 else tkl.i32
            return w.let(f"tkl.bitcast({x}, tkl.{other})", x.shape, other)
        return w.let(w.pick(forms).format(x), x.shape, x.dtype)
    if x.dtype.bits >= 32 and w.chance(0.5):
        # At these seven arguments no function comes near a step of the floor.
        function = w.pick(["exp", "exp2", "tanh", "sin", "cos", "erf", "sigmoid"])
        if w.chance(0.5):
            function = w.pick(["tan", "atan", "sinh", "cosh", "expm1", "cbrt", "erfc"])
        text = f"tkl.floor(tkl.{function}(tkl.clip({x}, -3, 3)) * 4 + 0.3)"
        return w.let(text, x.shape, x.dtype, 81)
    if x.dtype.bits >= 32 and w.chance(0.3):
        forms = ["asin({} / 4)", "acos({} / 4)", "atan2({}, -2)", "hypot({}, 2)", "log10({} + 5)"]
        call = w.pick(forms).format(f"tkl.clip({x}, -3, 3)")
        return w.let(f"tkl.floor(tkl.{call} * 4 + 0.3)", x.shape, x.dtype, 16)
    forms = ["-{}", "abs({})", "{} * 2 - 1", "tkl.ceil({} / 4)", "tkl.floor(tkl.sqrt(abs({})))"]
    forms += ["tkl.round({} / 2)", "tkl.trunc({} / 4)", "tkl.sign({})", "tkl.copysign({}, -1)"]
    forms += ["tkl.where(tkl.isfinite({0}), {0}, 1)", "tkl.where(tkl.isinf({0}), 1, {0})"]
    return w.let(w.pick(forms).format(x), x.shape, x.dtype, 2 * x.bound + 1)


def cast(w):
    x = convert(w.find() or load(w), w.dtype(), 1000)
    return w.let(x.text, x.shape, x.dtype, x.bound)


def compare(w):
    x = tile(w)
    x, y, _ = alike(w, x, partner(w, x.shape), EXACT)
    text = f"{x} {w.pick(['<', '<=', '==', '!=', '>', '>='])} {y}"
    if w.chance(0.4):
        text = f"{w.pick(['', '~'])}({text}) {w.pick('&|^')} ({mask(w, x.shape)})"
    return w.let(text, x.shape, tkl.bool)


def select(w):
    x = tile(w)
    x, y, dtype = alike(w, x, partner(w, x.shape), EXACT // 2)
    other = y if w.chance(0.7) else Value(literal(w, dtype), (), x.dtype)
    text = f"tkl.where({mask(w, x.shape)}, {x}, {other})"
    return w.let(text, x.shape, promote(x.dtype, other.dtype), max(x.bound, y.bound, 7))


def make(w):
    extent = w.extent()
    if w.chance(0.15):
        text = f"tkl.floor(tkl.rand({w.offset()}, tkl.arange({extent})) * 16)"
        return w.let(text, [extent], tkl.f32, 16)
    if w.chance(0.2):
        shape, dtype = w.shape(), w.dtype()
        text = f"tkl.constant({spell(shape)}, tkl.{dtype}, {literal(w, dtype)})"
        return w.let(text, shape, dtype, 8)
    return w.let(indices(w, [extent], w.extent()), [extent], tkl.index)


def indices(w, shape, size):
    """Positions in a dim of `size`, with repeats, and with some out of range."""
    if w.chance(0.4):
        x = convert(fit(w, tile(w), shape), tkl.index)
        return w.pick([f"{x}", f"{x} % {size}", f"{x} % ({size} + 2) - 1"])
    terms = [
        f"tkl.arange({extent})[:{', None' * (len(shape) - 1 - axis)}] * {w.pick([1, 1, 2, 3, -1])}"
        for axis, extent in enumerate(shape)
    ]
    total = " + ".join([*terms, w.offset()])
    forms = [total, f"({total}) % {size}", f"({total}) // 2", f"tkl.clip({total}, 0, {size} - 1)"]
    return w.pick([*forms, f"({total}) % {w.pick([3, 4, 16, -3])}"])


def gather(w):
    buffer = w.pick(w.inputs + w.states) if w.chance(0.5) else None
    source = buffer or tile(w)
    axis = w.between(0, len(source.shape) - 1)
    before, after = source.shape[:axis], source.shape[axis + 1 :]
    kinds = ("static",) if buffer and buffer.prefix else ("static", "symbolic", "loaded")
    block = (w.extent(before + after, kinds=kinds),)
    if len(source.shape) == 1 and w.chance(0.3):
        block = (w.extent(block, kinds=kinds), *block)
    items = [*":" * axis, indices(w, block, source.shape[axis])]
    if after and w.chance(0.4):
        items, after = [*items, indices(w, block, after[0])], after[1:]
    text = f"{buffer.name}[{buffer.at(*items)}]" if buffer else f"{source}[{', '.join(items)}]"
    if buffer and w.chance(0.4):
        options = f"pad={literal(w, buffer.dtype)}, where={mask(w, before + block + after)}"
        text = f"tkl.gather({buffer.name}, tkl.s_[{buffer.at(*items)}], {options})"
    return w.let(text, before + block + after, source.dtype, STORED if buffer else source.bound)


def rearrange(w):
    x = tile(w)
    order = w.random.sample(range(len(x.shape)), len(x.shape))
    if order != sorted(order) or len(order) > 2:
        text = f"tkl.transpose({x}, {spell(order)})"
        return w.let(text, [x.shape[axis] for axis in order], x.dtype, x.bound)
    axis = w.between(0, len(x.shape))
    shape = (*x.shape[:axis], w.extent(x.shape) if w.chance(0.7) else ONE, *x.shape[axis:])
    dims = spell(n for n in range(len(shape)) if n != axis)
    return w.let(f"tkl.broadcast_in_dim({x}, {spell(shape)}, {dims})", shape, x.dtype, x.bound)


def reshape(w):
    x = tile(w)
    if is_static(x.shape) and (total := math.prod(extent.most for extent in x.shape)):
        shape = []
        for _ in range(w.between(0, 2)):
            shape.append(w.pick(n for n in range(1, min(total, 200) + 1) if total % n == 0))
            total //= shape[-1]
        shape = [*map(static, shape), static(total)]
    elif len(x.shape) > 1 and w.chance(0.5):
        first, second = x.shape[-2:]
        shape = [
            *x.shape[:-2],
            w.name_extent(f"{first} * {second}", most_elements(x.shape[-2:]), x.shape),
        ]
    else:
        shape = [*x.shape, *[ONE] * (len(x.shape) < 3)]
        w.random.shuffle(shape)
    return w.let(f"tkl.reshape({x}, {spell(shape)})", shape, x.dtype, x.bound)


def concatenate(w):
    x = tile(w, lambda value: most_elements(value.shape) <= MOST_ELEMENTS // 2)
    axis = w.between(0, len(x.shape) - 1)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    pieces = [convert(x, x.dtype, EXACT)]
    for _ in range(w.pick([1, 1, 2])):
        extent = x.shape[axis] if w.chance(0.4) else w.extent(before + after)
        pieces.append(convert(fit(w, tile(w), (*before, extent, *after)), x.dtype))
    w.random.shuffle(pieces)
    extents = [piece.shape[axis] for piece in pieces]
    most, text = sum(extent.most for extent in extents), " + ".join(map(str, extents))
    total = static(most) if is_static(extents) else w.name_extent(text, most, extents)
    text = f"tkl.concatenate([{', '.join(map(str, pieces))}], {axis})"
    return w.let(text, (*before, total, *after), x.dtype, max(x.bound for x in pieces))


def cut(w):
    x = tile(w)
    if w.chance(0.5):
        return fit(w, x, w.shape(w.between(0, len(x.shape))))
    axis = w.between(0, len(x.shape) - 1)
    bounds = w.pick([None, None, 1, 2, -3]), w.pick([None, None, -1, 5, 70])
    step = w.pick([None, None, 2, -1, 3])
    part = slice(*(bounds[::-1] if step == -1 else bounds), step)
    text = ":".join("" if n is None else str(n) for n in (part.start, part.stop, step))
    old = x.shape[axis]
    result = w.let(f"{x}[{':, ' * axis}{text}]", x.shape, x.dtype, x.bound)
    if old.kind == "static":
        new = static(len(range(old.most)[part]))
    else:
        new = w.name_extent(f"{result.text}.shape[{axis}]", old.most, [old])
    result.shape = (*x.shape[:axis], new, *x.shape[axis + 1 :])
    return result


def widened(dtype):
    if dtype.is_float or dtype.bits == 64:
        return dtype if dtype.bits >= 32 else tkl.f32
    return tkl.u64 if dtype.kind == "unsigned" else tkl.i64


def reduce(w):
    x = tile(w)
    axes = sorted(w.random.sample(range(len(x.shape)), w.pick([1, w.between(1, len(x.shape))])))
    count = most_elements([x.shape[axis] for axis in axes])
    name = w.pick(
        ["sum"] * 5 + ["max", "max", "min", "prod", "mean", "any", "all", "argmax", "argmin"]
    )
    keeps = w.chance(0.5)
    shape = [ONE if n in axes else e for n, e in enumerate(x.shape) if keeps or n not in axes]
    options = ", keepdims=True" * keeps + (f", where={mask(w, x.shape)}" if w.chance(0.3) else "")
    text, dtype, bound = str(x), x.dtype, x.bound
    if name == "prod":
        text, dtype = f"{convert(x, tkl.i32)} | 1", tkl.i64
    elif name in ("sum", "mean"):
        terms = convert(x, tkl.f32 if name == "mean" else x.dtype, EXACT // count)
        text, dtype, bound = str(terms), widened(terms.dtype), terms.bound * count
    elif name not in ("max", "min"):
        dtype = tkl.index if name.startswith("arg") else tkl.bool
    if name in ("sum", "max", "min") and w.chance(0.15):
        options, bound = f", {literal(w, dtype)}{options}", bound + 8
    text = f"tkl.{name}({text}, {spell(axes)}{options})"
    return w.let(f"tkl.floor({text})" if name == "mean" else text, shape, dtype, bound)


def scan(w):
    x = tile(w)
    axis = w.between(0, len(x.shape) - 1)
    count, tail = max(1, x.shape[axis].most), f"{axis}, reverse={w.chance(0.5)}"
    if w.chance(0.45):
        x = convert(x, x.dtype, EXACT // count)
        return w.let(f"tkl.cumsum({x}, {axis})", x.shape, widened(x.dtype), x.bound * count)
    if w.chance(0.6):
        combines = ["tkl.maximum", "tkl.minimum", "lambda a, b: tkl.where(b != 0, b, a)"]
        combines += ["lambda a, b: a if a != 0 else b"]
        if x.dtype.is_integer:
            scalar = f"tkl.to_dtype({w.pick(w.scope.offsets)}, tkl.{x.dtype})"
            combines += [
                "lambda a, b: a + b",
                "lambda a, b: a ^ b",
                f"lambda a, b: a + b + {scalar}",
            ]
        if x.dtype is tkl.bool:
            combines = ["lambda a, b: a ^ b", "tkl.maximum"]
        return w.let(f"tkl.scan({w.pick(combines)}, {x}, {tail})", x.shape, x.dtype, x.bound)
    # Composing affine maps does not commute, so it shows any slip in the order.
    pair = f"({convert(partner(w, x.shape), tkl.i32)} | 1, {convert(x, tkl.i32)})"
    combine = "lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1])"
    both = w.name("t")
    w.line(f"{both} = tkl.scan({combine}, {pair}, {tail})")
    if w.chance(0.3):
        w.let(f"{both}[0]", x.shape, tkl.i32)
    return w.let(f"{both}[1]", x.shape, tkl.i32)


def order(w):
    x = tile(w, lambda value: is_static(value.shape) and most_elements(value.shape) <= 2000)
    if not is_static(x.shape) or most_elements(x.shape) > 2000:
        x = fit(w, x, [w.extent(kinds=("static", "symbolic"))])
    axis = w.between(0, len(x.shape) - 1)
    length, wants_positions = x.shape[axis], w.chance(0.5)
    if length.kind == "static" and w.chance(0.6):
        text = f"tkl.{'arg' * wants_positions}sort({x}, {axis}, descending={w.chance(0.5)})"
    else:
        length = static(min(w.pick([1, 3, 20]), length.most))
        text = f"tkl.topk({x}, {length}, {axis})[{int(wants_positions)}]"
    shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
    return w.let(text, shape, tkl.index if wants_positions else x.dtype, x.bound)


def is_dot_extent(extent):
    return extent.kind == "static" and extent.most <= 200


def factors(w, rows, columns, dtype):
    depth = w.pick([x for x in w.scope.extents if is_dot_extent(x)] + [ONE, static(5)])
    shapes = (rows, depth), (depth, columns)
    sources = [shape[::-1] if w.chance(0.3) else shape for shape in shapes]
    found = [fit(w, tile(w), s) if w.chance(0.5) else load(w, s) for s in sources]
    operands = [fit(w, x, shape) for x, shape in zip(found, shapes, strict=True)]
    return ", ".join(str(convert(x, dtype, 8)) for x in operands)


def dot(w):
    sizes = [x for x in w.scope.extents if is_dot_extent(x)] * 3 + [ONE, static(7), static(18)]
    shape, narrow = (w.pick(sizes), w.pick(sizes)), w.dtype()
    narrow = tkl.i8 if narrow is tkl.bool else narrow
    dtype = narrow if narrow.bits >= 32 else tkl.f32 if narrow.is_float else tkl.i32
    operands, form = factors(w, *shape, narrow), w.pick(["", ", ", ") + "])
    acc = convert(partner(w, shape), dtype) if form else ""
    text = f"tkl.dot({operands}{form}{acc}{')' * (form != ') + ')}"
    return w.let(text, shape, dtype, 200 * 100 + 2 * STORED)


def stacked_dot(w):
    """A product with a vector, or with leading axes."""
    depth, rows, stack = (w.pick([static(2), static(3), static(9)]) for _ in range(3))
    left = w.pick([(depth,), (rows, depth), (stack, rows, depth)])
    right = w.pick([(depth,), (stack, depth, rows), *[(depth, rows)] * (len(left) != 2)])
    dtype = w.pick([tkl.f32, tkl.i32])
    a, b = (convert(fit(w, tile(w), shape), dtype, 8) for shape in (left, right))
    shape = [stack] * (3 in (len(left), len(right))) + [rows] * ((len(left) > 1) + (len(right) > 1))
    return w.let(f"tkl.dot({a}, {b})", shape, dtype, 9 * 100)


def loaded_extent(w):
    """The extent of a slice whose bounds come from data."""
    longest, buffer = w.extent(kinds=("static", "symbolic")), w.inputs[0]
    count = w.name("n")
    w.line(f"{count} = ({w.offset()} + d[{w.between(0, 7)}] * 37) % ({longest} + 3) - 2")
    start = w.pick(w.scope.offsets)
    text = f"{buffer.name}[{'0, ' * (len(buffer.shape) - 1)}{start} : {start} + {count}].shape[0]"
    extent = w.name_extent(text, longest.most, [longest._replace(kind="loaded")])
    return load(
        w, (*w.shape(1, kinds=("static",)) * (longest.most < 500 and w.chance(0.4)), extent)
    )


def new_offset(w):
    name = w.name("j")
    if w.chance(0.6):
        w.line(f"{name} = d[{w.between(0, 7)}]")
    else:
        w.line(f"{name} = {convert(fit(w, tile(w), ()), tkl.index)} % 5 - 1")
    w.scope.offsets.append(name)


STEPS = {
    load: 4,
    arithmetic: 9,
    unary: 3,
    cast: 1,
    compare: 1,
    select: 2,
    make: 1,
    gather: 3,
    rearrange: 3,
    reshape: 2,
    concatenate: 2,
    cut: 3,
    reduce: 6,
    scan: 4,
    order: 2,
    dot: 3,
    stacked_dot: 1,
    loaded_extent: 2,
    new_offset: 1,
}
