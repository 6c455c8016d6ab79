"""The subset of Python means in native code what it means in Python."""

import ctypes
import itertools
import runpy
from typing import Annotated, Any

import pytest

from shark_tk.compiler.dump import Dump
from shark_tk.compiler.toolchain import iree_compiler
from shark_tk.native import loader, translate
from shark_tk.native.language import Int32, Struct, Word, struct

pytestmark = pytest.mark.skipif(not loader.is_supported(), reason="has no native path")
LIMIT = 7


@struct
class Tally(Struct):
    narrow: Int32
    steps: Word
    items: Annotated[Any, ctypes.c_int32 * 4]


def count(tally: Tally, value: int) -> int:
    tally.steps += 1
    return value


def mixed(tally: Tally, a: int, b: int) -> int:
    total, other = a and count(tally, b), a or b or count(tally, 5)
    total, other = other, total
    for n in range(b):
        if n == 1:
            continue
        elif n >= LIMIT:
            break
        tally.items[n % 4] += min(a, n) - max(-a, b) * (n << 2 | 1)
    while not total > 20:
        total += 9 if total < 0 else (total >> 1) + 1
    tally.narrow = -other
    return total // 3 + (a != b) + (a <= b) + (tally.narrow & 255) + tally.narrow


def raising(a: int) -> int:
    raise ValueError


def compiled(monkeypatch, *functions):
    monkeypatch.setattr(translate, "FUNCTIONS", {x.__name__: x for x in functions})
    monkeypatch.setattr(translate, "EXPORTS", {functions[0].__name__})
    module = translate.translate_launcher().encode()
    library = loader.Library(iree_compiler.compile_llvm_dialect("f", module, Dump("f", "")))
    address = ctypes.c_int64()
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(library.function)(0, ctypes.byref(address), 0)
    return library, address.value


def test_it_agrees_with_python(monkeypatch):
    _library, address = compiled(monkeypatch, mixed, count)
    word = ctypes.c_int64
    function = ctypes.CFUNCTYPE(word, ctypes.POINTER(Tally), word, word)(address)
    for a, b in itertools.product([-30, -1, 0, 1, 25], [-2, 0, 1, 3, 12]):
        ours, pythons = Tally(), Tally()
        assert (function(ours, a, b), bytes(ours)) == (mixed(pythons, a, b), bytes(pythons))


def test_what_it_lacks_is_refused(monkeypatch):
    with pytest.raises(SyntaxError, match="native code cannot have `raise ValueError`"):
        compiled(monkeypatch, raising)


def test_a_second_import_of_the_loader_does_not_get_the_first_ones_library(monkeypatch):
    found = []
    for function in count, mixed:
        again = runpy.run_path(loader.__file__)
        monkeypatch.setattr(loader, "Library", again["Library"])
        found.append(compiled(monkeypatch, function, count))
    assert found[0][1] != found[1][1]
