"""Writes modules whose `program(x, n, out)` changes Python objects under loops and branches.

In a kernel `x` is a buffer and `n` its size, so the loops and branches on them are traced. Each
module draws only a few kinds of state: with all of them, nearly every one would be refused.
"""

import random
from typing import NamedTuple

RESULTS = 4

_PRELUDE = """\
import collections
import dataclasses
import functools
import itertools

import numpy as np

TOTAL = 1
LOG = []
MEMO = {}


class Box:
    shared = 1

    def __init__(self, value):
        self.value = value

    def add(self, amount):
        self.value += amount

    def get(self):
        return self.value

    @property
    def twice(self):
        return self.value * 2

    @twice.setter
    def twice(self, value):
        self.value = value // 2


@dataclasses.dataclass(slots=True)
class Slotted:
    value: int


def bump(items, key, amount):
    items[key] += amount


def first(items):
    return items[0]


def raise_total(amount):
    global TOTAL
    TOTAL += amount


def remembered(key):
    if key not in MEMO:
        MEMO[key] = key * key
    return MEMO[key]


@functools.cache
def cached(key):
    return key + 5


def counting():
    value = 0
    while True:
        value += 2
        yield value


def clipped(value, items):
    if value > 2:
        return items[0]
    return value

"""


class State(NamedTuple):
    """In the templates, `@` is either of its two names, and `$` is one of them throughout.

    `#` is a number, which may be traced, and `?` is a Python int.
    """

    starts: list[str]
    reads: list[str]
    changes: list[str]
    is_shareable: bool = True


_STATES = {
    "pair": State(
        ["[#, #]"],
        ["@[0]", "@[1]", "@[-1]", "sum(@)", "first(@)", "max(@)", "clipped(#, @)", "(# in @) * 1"],
        [
            *("@[0] = #", "@[1] += #", "@[0], @[1] = @[1], @[0]", "bump(@, 0, #)", "@.reverse()"),
            *("@ = [#, #]", "@ = list(@)", "@ = @", "@ += []", "@[:] = [#, #]"),
            *("@ = [item + 1 for item in @]", "for k in range(2): @[k] += #"),
        ],
    ),
    "stack": State(
        ["[]", "[#]", "collections.deque([#])"],
        ["len(@)", "sum(@)", "($[-1] if $ else 0)", "bool(@) * 1", "len([*@])"],
        [
            "@.append(#)",
            "@.extend([#])",
            "@ += [#]",
            "@.clear()",
            "if $: $.pop()",
            "@.insert(0, #)",
        ],
    ),
    "rows": State(
        ["[[#], [#]]", "[[#]] * 2"],
        ["@[0][0]", "@[1][0]", "sum(row[0] for row in @)", "(@[0] is @[1]) * 1"],
        [
            *("@[0][0] += #", "@[1] = [#]", "@[0] = @[1]", "@[0], @[1] = @[1], @[0]"),
            *("for row in @: row[0] += #", "bump(@[1], 0, #)"),
        ],
    ),
    "table": State(
        ["{'u': #, 'v': #}", "collections.defaultdict(int, u=#, v=#)"],
        ["@['u']", "@.get('w', 3)", "len(@)", "sum(@.values())", "('w' in @) * 1"],
        [
            *("@['u'] += #", "@['v'] = #", "@['w'] = #", "@.pop('w', None)", "@.update(u=#)"),
            *("@.setdefault('w', #)", "bump(@, 'v', #)", "@ = {**@, 'u': #}", "@ |= {'v': #}"),
        ],
    ),
    "members": State(
        ["{?}", "set()"],
        ["len(@)", "(? in @) * 1", "(# in @) * 1", "sum(@)"],
        ["@.add(?)", "@.discard(?)", "@ |= {?}", "@ = @ | {?}"],
    ),
    "box": State(
        ["Box(#)"],
        ["@.value", "@.get()", "@.twice", "@.shared", "getattr(@, 'extra', 0)", "(@ is @) * 1"],
        [
            *("@.value += #", "@.value = #", "@.add(#)", "@.twice = # * 2", "@.extra = #"),
            *("setattr(@, 'value', #)", "Box.shared += 1", "@.shared = #", "@ = Box(#)", "@ = @"),
            "vars(@)['value'] = #",
        ],
    ),
    "slotted": State(
        ["Slotted(#)"], ["@.value"], ["@.value += #", "@.value = #", "Box.add(@, #)", "@ = @"]
    ),
    "iterator": State(
        [
            *("iter([3, 1, 4, 1, 5, 9, 2, 6])", "counting()", "itertools.count(1)"),
            *("itertools.cycle([1, 2])", "(k * k for k in range(9))", "map(abs, range(7))"),
        ],
        ["next(@, 0)"],
        ["next(@, 0)", "@ = iter([?, ?])", "for k, _ in zip(range(2), @): pass"],
    ),
    "array": State(
        ["np.array([?, ?])"],
        ["int(@[0])", "int(@[1])", "int(@.sum())", "len(@)"],
        ["@[0] += ?", "@[1] = ?", "@ += 1", "@.fill(?)", "@[1:][0] -= 1", "np.add(@, 1, out=@)"],
    ),
    "flag": State(
        ["True", "False"],
        ["(1 if @ else 2)", "(@ is True) * 1", "(@ is not None) * 1", "(@ == @) * 1"],
        ["@ = False", "@ = True", "@ = not @", "@ = # > 1"],
        is_shareable=False,
    ),
    "total": State(["0"], ["TOTAL"], ["TOTAL += ?", "raise_total(?)", "TOTAL = ?"], False),
    "log": State(["0"], ["len(LOG)"], ["LOG.append(?)", "LOG.append(len(LOG))"], False),
    "memo": State(["0"], ["remembered(?)", "cached(?)"], ["remembered(?)", "MEMO.clear()"], False),
    "closure": State(["0"], ["peek()", "step(#)"], ["step(#)", "hidden += #"], False),
    "keys": State(
        ["{4: 2, 1: 7}", "{n: 3}"],
        ["@.get(#, -1)", "@.get(n, -1)", "(n in @) * 1", "len({#, #})"],
        ["@[?] = ?", "@[n] = ?"],
    ),
}
_CLOSURE = """\
hidden = 0
def step(amount):
    nonlocal hidden
    hidden += amount
    return hidden
def peek():
    return hidden"""


def module(seed):
    return _Writer(random.Random(seed), is_across_launches=seed % 4 == 3).module()


class _Writer:
    def __init__(self, chooser, is_across_launches):
        """Across launches, state is global and is read before it changes."""
        self.random, self.loops, self.is_across_launches = chooser, 0, is_across_launches
        self.kinds = chooser.sample(sorted(_STATES), chooser.choice([1, 1, 2, 3]))
        # Some state is only changed, as a log is, and some is only read.
        self.read = [kind for kind in self.kinds if chooser.random() < 0.85]
        self.changes = {kind: self.some(_STATES[kind].changes) for kind in self.kinds}

    def some(self, options):
        return self.random.sample(options, self.random.randint(1, min(3, len(options))))

    def module(self):
        outside, lines = [], ["global TOTAL", "a, b = x[0], 0"]
        lines += _CLOSURE.splitlines() * ("closure" in self.kinds)
        for kind in self.kinds:
            lines += self.start(kind, outside)
        if self.is_across_launches:
            lines += [f"{name} = {name} * 3 + {self.reading([])}" for name in "ab"]
            self.read = []
        lines += self.block(3, [], is_in_loop=False)
        results = ["a", "b", *(self.reading([]) for _ in range(RESULTS - 2))]
        lines += [f"out[{position}] = {text}" for position, text in enumerate(results)]
        return "\n".join([_PRELUDE, *outside, "def program(x, n, out):", *_indented(lines), ""])

    def start(self, kind, outside):
        state, atoms = _STATES[kind], ["a", "x[0]", "1", "2"]
        first, second = (self.random.choice(state.starts) for _ in range(2))
        share = 1 if self.is_across_launches else 0.2
        if state.is_shareable and "{n" not in first and self.random.random() < share:
            outside.append(f"{kind.upper()} = {self.filled(first, kind, lambda: '2')}")
            first = kind.upper()
        if state.is_shareable and self.random.random() < 0.4:
            second = f"{kind}0"
        starts = (self.filled(x, kind, lambda: self.random.choice(atoms)) for x in (first, second))
        return [f"{kind}{position} = {text}" for position, text in enumerate(starts)]

    def filled(self, template, kind, number):
        name = kind + self.random.choice("01")
        fillers = {
            "$": lambda: name,
            "@": lambda: kind + self.random.choice("001"),
            "#": number,
            "?": lambda: str(self.random.randrange(5)),
        }
        return "".join(fillers[x]() if x in fillers else x for x in template)

    def atom(self, counters):
        items = [f"x[{counter}]" for counter in counters if counter.startswith("i")]
        return self.random.choice(["a", "b", "1", "1", "2", "3", *items, *items])

    def reading(self, counters):
        if not self.read:
            return self.atom(counters)
        kind = self.random.choice(self.read)
        template = self.random.choice(_STATES[kind].reads)
        return self.filled(template, kind, lambda: self.atom(counters))

    def number(self, counters):
        return self.reading(counters) if self.random.random() < 0.35 else self.atom(counters)

    def test(self, counters):
        p, q = self.number(counters), self.number(counters)
        item = f"x[{next((x for x in counters if x.startswith('i')), 0)}]"
        forms = [
            f"{item} > 1",
            f"{item} % 2 == 0",
            "n > 2",
            f"{p} < {q}",
            f"{item} > 0 and {p} > 1",
        ]
        return self.random.choice(forms)

    def block(self, depth, counters, is_in_loop):
        count = self.random.randint(1, 3)
        return [x for _ in range(count) for x in self.statement(depth, counters, is_in_loop)]

    def statement(self, depth, counters, is_in_loop):
        shapes = ["change"] * 3 + ["sum"] + ["jump"] * is_in_loop
        shapes += ["if", "if", "loop", "loop", "unrolled", "while", "helper"] * (depth > 1)
        shapes += ["if", "loop", "loop"] * (depth == 3)
        shape = self.random.choice(shapes)
        if shape == "change":
            kind = self.random.choice(self.kinds)
            template = self.random.choice(self.changes[kind])
            if self.is_across_launches:  # a tile left in a global would always be refused
                template = template.replace("#", "?")
            return [self.filled(template, kind, lambda: self.number(counters))]
        if shape == "sum":
            name = self.random.choice("ab")
            return [f"{name} = ({name} * 3 + {self.reading(counters)}) % 101"]
        if shape == "jump":
            return [
                f"if {self.test(counters)}:",
                "    " + self.random.choice(["break", "continue"]),
            ]
        if shape == "if":
            arms = [_indented(self.block(depth - 1, counters, is_in_loop)) for _ in range(2)]
            other = ["else:", *arms[1]] * (self.random.random() < 0.4)
            return [f"if {self.test(counters)}:", *arms[0], *other]
        self.loops += 1
        number = self.loops
        if shape == "helper":
            names = ["a", "b", *(kind + x for kind in self.kinds for x in "01")]
            names += ["hidden"] * ("closure" in self.kinds)
            body = ["global TOTAL", f"nonlocal {', '.join(names)}"]
            body += [f"if {self.test(counters)}:", "    return"] * (self.random.random() < 0.5)
            body += self.block(depth - 1, counters, is_in_loop=False)
            return [f"def helper{number}():", *_indented(body), f"helper{number}()"]
        if shape == "while":
            body = [f"w{number} += 1", *self.block(depth - 1, counters, is_in_loop=True)]
            return [f"w{number} = 0", f"while w{number} < x[0]:", *_indented(body)]
        counter = f"i{number}" if shape == "loop" else f"j{number}"
        bounds = self.random.choice(["n", "n", "1, n"]) if shape == "loop" else "2"
        body = self.block(depth - 1, [*counters, counter], is_in_loop=True)
        return [f"for {counter} in range({bounds}):", *_indented(body)]


def _indented(lines):
    return ["    " + line for line in lines]
