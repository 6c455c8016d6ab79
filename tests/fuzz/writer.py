"""The state of a kernel as it is written: its text, its buffers and the values in scope.

Every result is exact, so the comparison needs no tolerance. Integers wrap. Floats hold whole
numbers, infinities or NaN, and each carries a bound on its size, so that no sum or product is
written that could round differently in another order. Only rounding.py writes other floats.
"""

import contextlib
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import shark_tk.lang as tkl

EXACT = 1 << 23  # whole numbers up to here, and sums of two, are exact in f32
STORED = 64  # the bound on floats in a buffer that the kernel reads
MOST_ELEMENTS = 200_000

FLOATS = [tkl.f32] * 8 + [tkl.f64, tkl.f64, tkl.f16, tkl.bf16, tkl.f8e4m3fn, tkl.f8e5m2]
INTEGERS = [tkl.i32] * 6 + [tkl.index] * 3
INTEGERS += [tkl.i8, tkl.i16, tkl.i64, tkl.u8, tkl.u16, tkl.u32, tkl.u64]
DTYPES = [*FLOATS, *INTEGERS, tkl.bool]

_SCRIPT = """\
import shark_tk as tk
import shark_tk.lang as tkl

G, K, N = tkl.sym.G, tkl.sym.K, tkl.sym.N


@tk.gen.{decorator}({grid})
def kernel(
    {parameters},
):
{body}


{settings}

if __name__ == "__main__":
    from tests.fuzz.comparing import replay
    from tests.fuzz.{checker} import compare

    replay(__file__, compare)
"""


class Extent(NamedTuple):
    text: str
    most: int
    kind: str = "static"  # or "symbolic", or "loaded" if it comes from data
    room: str = ""  # a buffer dim that is large enough, if `text` cannot be one

    def __str__(self):
        return self.text


def static(size):
    return Extent(str(size), size)


ONE = static(1)


def spell(items):
    items = list(map(str, items))
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def most_elements(shape):
    return math.prod(max(extent.most, 1) for extent in shape)


def is_loaded(shape):
    return any(extent.kind == "loaded" for extent in shape)


def is_static(shape):
    return all(extent.kind == "static" for extent in shape)


@dataclass(eq=False)
class Value:
    text: str
    shape: tuple
    dtype: tkl.DType
    bound: int = 0  # for floats
    is_used: bool = False

    def __str__(self):
        self.is_used = True
        return self.text


@dataclass
class Buffer:
    name: str
    shape: tuple  # without the leading dims that give each program a part of its own
    dtype: tkl.DType
    prefix: tuple = ()

    def at(self, *items):
        return ", ".join(map(str, (*self.prefix, *items))) or "..."


@dataclass
class Scope:
    values: list = field(default_factory=list)
    extents: list = field(default_factory=list)
    offsets: list = field(default_factory=list)  # names of index scalars
    variables: list = field(default_factory=list)  # the values that may be assigned to
    iterations: int = 1
    depth: int = 0
    jumps: tuple = ("return",)


class Writer:
    def __init__(self, random, grid, extents, target):
        self.random, self.grid, self.target = random, grid, target
        self.ids = tuple(f"p{axis}" for axis in range(len(grid)))
        self.lines = []
        self.parameters = [
            "g: G",
            "k: K",
            "n: N",
            "s: tkl.index",
            "d: tkl.InputBuffer[8, tkl.index]",
        ]
        self.inputs, self.states = [], []
        self.scope = Scope(extents=list(extents), offsets=[*self.ids, "s"])
        self.dtypes = [self.pick(DTYPES) for _ in range(2)]
        self._names = 0
        for axis, name in enumerate(self.ids):
            self.line(f"{name} = tkl.program_id({axis})")

    def script(self, decorator, checker, **settings):
        """The whole file. Run by itself, it calls `compare` in the module `checker`."""
        settings["TARGET"] = self.target
        return _SCRIPT.format(
            decorator=decorator,
            grid=", ".join(self.grid),
            parameters=",\n    ".join(self.parameters),
            body="\n".join(self.lines),
            settings="\n".join(f"{name} = {value!r}" for name, value in settings.items()),
            checker=checker,
        )

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, options):
        return self.random.choice(list(options))

    def between(self, least, greatest):
        return self.random.randint(least, greatest)

    def name(self, letter):
        self._names += 1
        return f"{letter}{self._names}"

    def line(self, text):
        self.lines.append("    " * (self.scope.depth + 1) + text)

    def let(self, text, shape, dtype, bound=0, letter="v"):
        if dtype.is_float and dtype.bits < 32:
            bound += bound // 4  # it may have been rounded up
        value = Value(self.name(letter), tuple(shape), dtype, bound)
        self.line(f"{value.text} = {text}")
        self.scope.values.append(value)
        return value

    @contextlib.contextmanager
    def block(self, **changes):
        outer = self.scope
        fields = {k: list(v) if isinstance(v, list) else v for k, v in vars(outer).items()}
        self.scope = Scope(**fields | {"depth": outer.depth + 1} | changes)
        yield
        self.scope = outer

    def buffer(self, letter, role, shape, dtype, *, is_private):
        buffer = Buffer(self.name(letter), tuple(shape), dtype, self.ids * is_private)
        dims = [*self.grid * is_private, *(extent.room or extent.text for extent in shape)]
        self.parameters.append(f"{buffer.name}: tkl.{role}[{', '.join([*dims, f'tkl.{dtype}'])}]")
        return buffer

    def dtype(self):
        return self.pick(self.dtypes if self.chance(0.8) else DTYPES)

    def extent(self, others=(), *, kinds=("static", "symbolic", "loaded")):
        """One that keeps a tile with the other extents small enough."""
        room = MOST_ELEMENTS // most_elements(others)
        fitting = [x for x in self.scope.extents if x.most <= room and x.kind in kinds]
        return self.pick(fitting[-2:] + fitting or [ONE])

    def shape(self, rank=None, **options):
        shape = ()
        for _ in range(self.pick([1, 1, 1, 2, 2, 2, 2, 3]) if rank is None else rank):
            shape = (ONE if self.chance(0.05) else self.extent(shape, **options), *shape)
        return shape

    def find(self, wanted=lambda value: True):
        """A value in scope, most often a recent one that nothing uses yet."""
        found = [value for value in self.scope.values if wanted(value)]
        fresh = [value for value in found if not value.is_used]
        if fresh and self.chance(0.7):
            return fresh[-1]
        return self.pick(found + found[-3:]) if found else None

    def offset(self):
        """An index scalar that is not a literal: mostly small, at times negative or huge."""
        base = self.pick(self.scope.offsets)
        if self.chance(0.03):
            return f"{base} + {self.pick([2**31, 2**32, 2**63 - 3, -(2**63) + 1, -(2**32)])}"
        if self.chance(0.3):
            return f"tkl.constant((), tkl.index, {self.pick([0, 0, 0, 1, 1, 2, -1, -2])})"
        forms = ["{}", "{}", "{} - 1", "{} + 1", "2 * {}", "{} * 8", "2 - {}", "{} % 3", "{} // 2"]
        return self.pick(forms).format(base)

    def window(self, extent, size):
        """A slice of `extent` elements in a dim of `size`."""
        if extent == size and self.chance(0.55):
            return self.pick([":", ":", ":", "::-1"])
        step = self.pick([1] * 7 + [2, 3, -1, -1, -2])
        start = self.offset() if step > 0 else f"{size} - 1 - ({self.offset()})"
        if step < 0 or " " in start:
            name = self.name("a")
            self.line(f"{name} = {start}")
            start = name
        if step == 1:
            return f"{start} : {start} + {extent}"
        return f"{start} : {start} + {step} * {extent} : {step}"

    def name_extent(self, text, most, sources):
        """An extent that the kernel works out from others."""
        kind = "loaded" if is_loaded(sources) else "symbolic"
        extent = Extent(self.name("e"), most, kind, str(most))
        self.line(f"{extent} = {text}")
        self.scope.extents.append(extent)
        return extent
