"""Steps for kernels that are differentiated. Their floats are not whole numbers, and may round."""

import shark_tk.lang as tkl
from tests.fuzz.tiles import convert, load, partner, tile
from tests.fuzz.writer import STORED, spell

_FORMS = ["tkl.tanh({0})", "tkl.sin({0}) * {1}", "tkl.exp(-abs({0}))", "{0} / ({1} * {1} + 1)"]
_FORMS += ["tkl.log(abs({0}))", "tkl.sqrt({0} * {0} + 1)", "tkl.sigmoid({0}) * scale"]
_FORMS += ["tkl.atan2({0}, {1} + 9)", "({0} * {0} + 1) ** tkl.cos({1})", "{0} * scale + {1}"]
_FORMS += ["tkl.where({0} > 0, tkl.sqrt({0}), {1})", "tkl.erf({0} - scale)"]


def _float(x):
    return convert(x, tkl.f64)


def function(w):
    x = w.find() or load(w)
    a, b = (w.let(str(_float(y)), y.shape, tkl.f64, STORED) for y in (x, partner(w, x.shape)))
    return w.let(w.pick(_FORMS).format(a, b), x.shape, tkl.f64, STORED)


def product(w):
    x = _float(tile(w))
    axes = sorted(w.random.sample(range(len(x.shape)), w.between(1, len(x.shape))))
    shape = [extent for axis, extent in enumerate(x.shape) if axis not in axes]
    return w.let(f"tkl.prod(1 + tkl.sin({x}) / 4, {spell(axes)})", shape, tkl.f64, STORED)


def softmax(w):
    """Its maximum cancels only if the sum is along the same axes, or fewer."""
    x = _float(tile(w))
    x = w.let(str(x), x.shape, tkl.f64, STORED)
    first, second = (w.pick([None, *range(len(x.shape))]) for _ in range(2))
    top = f"tkl.max({x}, {first}, keepdims=True)"
    total = f"tkl.sum(tkl.exp({x} - {top}), {second}, keepdims=True)"
    forms = [f"tkl.exp({x} - {top}) / {total}", f"tkl.log({total}) {w.pick('++-')} {top} - {x}"]
    return w.let(w.pick(forms), x.shape, tkl.f64, STORED)


def recurrence(w):
    x = _float(tile(w))
    pair = f"(tkl.cos({_float(partner(w, x.shape))}), {x})"
    combine = "lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1])"
    combine = w.pick([combine, "lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1] * a[0])"])
    tail = f"{w.between(0, len(x.shape) - 1)}, reverse={w.chance(0.5)}"
    text = f"tkl.scan({combine}, {pair}, {tail})[{w.pick([0, 1, 1])}]"
    return w.let(text, x.shape, tkl.f64, STORED)


def block(w):
    """A part of an input that follows the program's ids, and may overlap its neighbours'."""
    buffer = w.pick(w.inputs)
    shape, starts = w.shape(w.between(0, len(buffer.shape)), kinds=("static", "symbolic")), []
    for extent in [*[1] * (len(buffer.shape) - len(shape)), *shape]:
        at, stride = w.pick(w.ids), w.pick([extent, extent, 1, 2, 3, -2])
        at = w.pick([at] * 4 + [f"({at} // 2)", f"({at} % 2)", f"({at} + {w.pick(w.ids)})"])
        starts.append(w.pick([f"{at} * {stride} + {w.between(-1, 2)}"] * 4 + ["0"]))
    pad = w.pick(["0", "0", "scale"])
    text = f"tkl.load({buffer.name}, {spell(starts)}, {spell(shape)}, pad={pad})"
    if buffer.dtype is not tkl.f64:
        text = text.replace("scale", "0")
    return w.let(text, shape, buffer.dtype, STORED)


STEPS = {function: 8, product: 1, softmax: 2, recurrence: 2, block: 6}
