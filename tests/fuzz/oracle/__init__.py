"""Runs a generated kernel as plain Python on NumPy, by the rules in docs/language.md.

The debugger shares the compiler's type rules, identities and front end, so the two can agree on a
wrong answer. This package imports nothing from shark_tk.
"""

import ast
import itertools
import types

import numpy as np

from tests.fuzz.oracle import language
from tests.fuzz.oracle.memory import Buffer
from tests.fuzz.oracle.tiles import index


def run(script, sizes, arguments):
    """Updates the arrays among the arguments, as a launch of the script's kernel would."""
    (function,) = (x for x in ast.parse(script).body if isinstance(x, ast.FunctionDef))
    gen = types.SimpleNamespace(thread=lambda *grid: lambda kernel: (grid, kernel))
    names = {name: index(size) for name, size in sizes.items()}
    names |= {"tk": types.SimpleNamespace(gen=gen), "tkl": language}
    module = ast.fix_missing_locations(ast.Module([_Lambdas().visit(function)], []))
    exec(compile(module, "<oracle>", "exec"), names)
    grid, kernel = names[function.name]
    values = {
        name: _argument(annotation, arguments.get(name))
        for name, annotation in kernel.__annotations__.items()
    }
    with np.errstate(all="ignore"):
        for language.position in itertools.product(*map(range, grid)):
            kernel(**values)


def _argument(annotation, given):
    if not isinstance(annotation, tuple):
        return index(given)
    *shape, dtype = annotation
    return Buffer(np.zeros(tuple(map(int, shape)), dtype) if given is None else given)


class _Lambdas(ast.NodeTransformer):
    """A scan gives its function whole arrays, so a choice in it must be made by element."""

    def visit_Lambda(self, node):
        if isinstance(choice := node.body, ast.IfExp):
            where = ast.parse("tkl.where", mode="eval").body
            node.body = ast.Call(where, [choice.test, choice.body, choice.orelse], [])
        return node
