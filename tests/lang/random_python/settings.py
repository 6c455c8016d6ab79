"""Writes modules whose `read()` reaches a number through a chain of objects, and `CHANGES` to it.

A change replaces the number, any link of the chain, or the code of a function that follows it.
"""

import random
from typing import NamedTuple

_PRELUDE = """\
import collections
import contextvars
import copy
import dataclasses
import functools
import operator
import threading
import types
import weakref

import numpy as np


class Box:
    def __init__(self, item):
        self.item = item

    def get(self):
        return self.item

    def __call__(self):
        return self.item

    def __getitem__(self, key):
        return self.item

    def __iter__(self):
        yield self.item

    @property
    def shown(self):
        return self.item

    @functools.cached_property
    def kept(self):
        return self.item


class Derived(Box):
    def get(self):
        return super().get()


@dataclasses.dataclass(slots=True)
class Slotted:
    item: object


@dataclasses.dataclass(frozen=True)
class Frozen:
    item: object


class Forwarding:
    def __init__(self, item):
        self.table = {"item": item}

    def __getattr__(self, name):
        return self.table[name]


Pair = collections.namedtuple("Pair", "item other")


def closure(item):
    def get():
        return item

    return get


def with_default(item):
    return lambda value=item: value


def with_keyword(item):
    return lambda *, value=item: value


def identity(value):
    return value


def filled(owner, item):
    owner.item = item
    return owner


def variable(item):
    return contextvars.ContextVar("setting", default=item)


def objects(item):
    array = np.empty(2, object)
    array[1] = item
    return array


def without_source(text):
    exec(text, globals())

"""


class Link(NamedTuple):
    """In the templates, `@` is the holder and `#` what it holds."""

    make: str
    reads: list[str]
    changes: list[str]


_ATTRIBUTE = ["@.item", "getattr(@, 'item')", "operator.attrgetter('item')(@)"]
_ASSIGN = ["@.item = #", "setattr(@, 'item', #)"]
_METHODS = ["@.get()", "@()", "@[0]", "@.shown", "@.kept", "next(iter(@))", "[*@][0]"]
_LINKS = [
    Link("Box(#)", [*_ATTRIBUTE, *_METHODS], [*_ASSIGN, "@.__dict__ = {'item': #}"]),
    Link("Derived(#)", _METHODS, [*_ASSIGN, "@.get = closure(#)", "@.kept = #"]),
    Link("Slotted(#)", [*_ATTRIBUTE, "copy.copy(@).item"], _ASSIGN),
    Link("Frozen(#)", _ATTRIBUTE, ["object.__setattr__(@, 'item', #)"]),
    Link("Forwarding(#)", _ATTRIBUTE, [*_ASSIGN, "@.table['item'] = #"]),
    Link("types.SimpleNamespace(item=#)", [*_ATTRIBUTE, "vars(@)['item']"], _ASSIGN),
    Link("filled(types.ModuleType('settings'), #)", _ATTRIBUTE, _ASSIGN),
    Link("filled(threading.local(), #)", _ATTRIBUTE, _ASSIGN),
    Link("filled(closure(0), #)", _ATTRIBUTE, _ASSIGN),
    Link("type('Holder', (), {'item': [#]})", ["@.item[0]", "@().item[0]"], ["@.item = [#]"]),
    Link(
        "type('Holder', (), {'item': [#]})()", ["@.item[0]"], ["type(@).item = [#]", "@.item = [#]"]
    ),
    Link(
        "[None, #]",
        ["@[1]", "@[-1]", "@[1:][0]", "list(@)[1]", "[v for v in @][1]", "next(reversed(@))"],
        ["@[1] = #", "@.append(#)", "@.insert(1, #)", "@[:] = [None, #]"],
    ),
    Link(
        "{'item': #}",
        ["@['item']", "@.get('item')", "[*@.values()][-1]", "{**@}['item']", "dict(@)['item']"],
        ["@['item'] = #", "@.update(item=#)", "@['other'] = #"],
    ),
    Link("{'item': #}", ["@.get('other', @['item'])"], ["@['other'] = #"]),
    Link("collections.deque([#])", ["@[0]", "@[-1]"], ["@[0] = #", "@.appendleft(#)"]),
    Link("collections.OrderedDict(item=#)", ["@['item']"], ["@['item'] = #"]),
    Link("collections.ChainMap({}, {'item': #})", ["@['item']"], ["@['item'] = #"]),
    Link("collections.UserList([#])", ["@[0]"], ["@[0] = #", "@.data = [#]"]),
    Link("(#, 0)", ["@[0]", "(*@,)[0]"], []),
    Link("Pair(#, 0)", ["@.item", "@[0]", "@._asdict()['item']"], []),
    Link("objects(#)", ["@[1]", "@.tolist()[1]"], ["@[1] = #"]),
    Link("closure(#)", ["@()"], ["@.__closure__[0].cell_contents = #"]),
    Link("with_default(#)", ["@()"], ["@.__defaults__ = (#,)"]),
    Link("with_keyword(#)", ["@()"], ["@.__kwdefaults__['value'] = #"]),
    Link("functools.partial(identity, value=#)", ["@()"], ["@.keywords['value'] = #"]),
    Link("Box(#).get", ["@()"], ["@.__self__.item = #"]),
    Link("variable(#)", ["@.get()"], ["@.set(#)"]),
]
# These hold a number, and end a chain.
_ENDS = [
    Link(
        "np.full(3000, #)", ["int(@[1500])", "int(@.max())", "int(@.T[::2][750])"], ["@[1500] = #"]
    ),
    Link(
        "np.full((2, 2), #)", ["int(@[1, 1])", "int(@[1][1])", "@.item(3)"], ["@[1] = #", "@ *= 2"]
    ),
    Link("bytearray([#])", ["@[0]", "sum(@)"], ["@[0] = #"]),
    Link("{#}", ["max(@)", "sum(@)", "len(@)"], ["@.add(#)"]),
    Link("['x' * #]", ["len(@[0])"], ["@[0] = 'x' * #"]),
    Link("Box(None)", ["(@.item or 1)", "(1 if @.item is None else 2)"], _ASSIGN),
]
# The bodies of a function of `value`. `#` is what it should return.
_BODIES = [
    ["return #"],
    ["alias = value", "value = None", "value = alias", "return #"],
    ["return (lambda value: #)(value)"],
    ["return [# for value in [value]][0]"],
    ["return next(# for value in (value,))"],
    ["return next(map(lambda value: #, [value]))"],
    ["log = []", "log.append(#)", "return log.pop()"],
    ["box = Box(None)", "box.item = #", "return box.item"],
    ["found, _ = #, 0", "return found"],
    ["try:", "    raise ValueError(#)", "except ValueError as error:", "    return error.args[0]"],
    ["match [#]:", "    case [found]:", "        return found"],
    ["def items():", "    yield #", "for found in items():", "    return found"],
    ["found = []", "sorted([value], key=lambda value: found.append(#))", "return found[0]"],
]
# How `program(x, n, out)` uses `#`, the number.
_USES = [
    ["out[0] = #"],
    ["for i in range(n):", "    out[0] = # + x[i]"],
    ["if x[0] > -9:", "    out[0] = #"],
    ["for i in range(# % 3):", "    out[i] = 1"],
    ["total = 0", "total += #", "out[0] = total"],
    ["if # % 2:", "    out[1] = 1"],
]


def module(seed):
    """The module's `CHANGES` are functions to call between launches."""
    chooser = random.Random(seed)
    chain = [chooser.choice(_LINKS) for _ in range(chooser.randint(1, 4))]
    chain += [chooser.choice(_ENDS)] * (chooser.random() < 0.3)
    lines = _building(chain, 0, 2)
    lines += ["ROOT = held0"]
    changes = [_change(chooser, chain, value) for value in (3, 5, 8)]
    value = "ROOT"
    for depth, link in enumerate(chain):
        read = chooser.choice(link.reads)
        if chooser.random() < 0.5:
            value = read.replace("@", value)
            continue
        lines += _helper(chooser, f"follow{depth}", read.replace("@", "value"))
        value = f"follow{depth}({value})"
    lines += _helper(chooser, "finish", "value")
    if chooser.random() < 0.25:
        lines += _helper(chooser, "other", "value + 10")
        forms = ["globals()['finish'] = other", "finish.__code__ = other.__code__"]
        changes[chooser.randrange(3)] = [
            chooser.choice(forms[: 1 + ("@functools.cache" not in lines)])
        ]
    use = [line.replace("#", f"finish({value})") for line in chooser.choice(_USES)]
    lines += ["def program(x, n, out):", *_indented(use)]
    for number, change in enumerate(changes):
        holders = ", ".join(f"held{depth}" for depth in range(len(chain) + 1))
        lines += [f"def change{number}():", f"    global ROOT, {holders}", *_indented(change)]
    return "\n".join([_PRELUDE, *lines, "CHANGES = [change0, change1, change2]", ""])


def _building(chain, start, value):
    """Makes the chain from one link to its end. `held0` is the first holder."""
    lines = [f"held{len(chain)} = {value}"]
    for depth in reversed(range(start, len(chain))):
        lines.append(f"held{depth} = {chain[depth].make.replace('#', f'held{depth + 1}')}")
    return lines


def _change(chooser, chain, value):
    depth = chooser.choice([-1, *(x for x, link in enumerate(chain) if link.changes)] * 1)
    if depth < 0:
        return [*_building(chain, 0, value), "ROOT = held0"]
    change = chooser.choice(chain[depth].changes)
    change = change.replace("@", f"held{depth}").replace("#", f"held{depth + 1}")
    return [*_building(chain, depth + 1, value), change]


def _helper(chooser, name, result):
    body = [line.replace("#", result) for line in chooser.choice(_BODIES)]
    lines = [f"def {name}(value):", *_indented(body)]
    if chooser.random() < 0.2:
        text = "\n".join(lines)
        return [f"without_source({text!r})"]
    return ["@functools.cache"] * (name == "finish" and chooser.random() < 0.1) + lines


def _indented(lines):
    return ["    " + line for line in lines]
