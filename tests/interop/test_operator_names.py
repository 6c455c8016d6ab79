"""Users' `.pt2` files know an operator by its name alone, so no name may change or go."""

import hashlib
import json
import platform
import re
from importlib import resources
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import shark_tk as tk
from shark_tk import kernels
from shark_tk.gen.kernels import launcher_of
from shark_tk.interop.torch.naming import object_name
from shark_tk.interop.torch.operators import OPERATORS, operator_of
from shark_tk.interop.torch.schema import spell_const
from tests.gen.stored import named
from tests.gen.stored import release_0_1 as made

LISTED = Path(named.__file__).parent / "operators.txt"
ALIASES = resources.files("shark_tk.interop.torch").joinpath("aliases.json").read_text()


def signature(operator, batch_rank=1):
    """Its schema and its buffers' dims, with the symbols numbered in order of appearance."""
    batch, symbols = [tk.lang.sym.Batch0, tk.lang.sym.Batch1][:batch_rank], {}
    buffers = operator.launcher.signature.buffers
    dims = " ".join(str([*batch * x.is_batched, *x.type.symbolic_shape]) for x in buffers)
    dims = re.sub(r"\b[A-Z]\w*", lambda x: symbols.setdefault(x[0], f"d{len(symbols)}"), dims)
    return f"{operator.overload._schema} {dims}".removeprefix("shark_tk::")


def library_operators():
    tk.gen.register_operators()
    return {name: x for name, x in OPERATORS.items() if x.launcher.operator_name}


def test_each_name_keeps_its_signature():
    """A new kernel gets a new line in operators.txt. A line that is there is never edited."""
    found = {signature(x): {signature(x), signature(x, 2)} for x in library_operators().values()}
    listed = set(LISTED.read_text().splitlines())
    assert not listed.difference(*found.values()), "saved programs call these"
    new = sorted(line for line, forms in found.items() if not forms & listed)
    assert not new, "add to operators.txt:\n" + "\n".join(new)


def test_the_library_launches_only_kernels_that_have_names():
    def everything(x, v):
        written = made.library_calls(kernels, x, v, made.into_out)
        return written, made.library_gradients(kernels, x, v)

    graph = make_fx(everything, tracing_mode="fake")(*made.inputs()).graph
    called = {str(x.target).split(".")[1] for x in graph.nodes if "shark_tk" in str(x.target)}
    assert "softmax_backward" in called
    assert not called - library_operators().keys()


def test_the_names_of_release_0_1_on_every_python_are_defined():
    assert hashlib.sha256(ALIASES.encode()).hexdigest()[:16] == "e831b8ac97cde714"
    operators = library_operators()
    for name, aliases in json.loads(ALIASES).items():
        for alias in aliases:
            schema = str(getattr(torch.ops.shark_tk, alias).default._schema)
            assert schema.replace(alias, name) == str(operators[name].overload._schema)


def test_users_kernels_and_objects_have_the_names_that_release_0_1_gave():
    released = json.loads(LISTED.with_name("named.json").read_text("utf-8"))
    version = platform.python_version()
    expected = released.get(version) or released.get(version.rpartition(".")[0])
    if expected is None:
        pytest.skip("release 0.1 never ran on this Python")
    found = {label: operator_of(launcher_of(x)).name for label, x in named.KERNELS.items()}
    for label, objects in named.OBJECTS.items():
        found[label] = hashlib.sha256(spell_const("x", tuple(objects)).encode()).hexdigest()[:12]
    assert found == expected


@pytest.mark.parametrize(
    ("held", "others"),
    [
        ((tk.lang.sigmoid, kernels.matmul), (tk.lang.tanh, kernels.matmul)),
        ((tk.lang.sort, kernels.rope), (tk.lang.argsort, kernels.rope)),
    ],
    ids=["in release 0.1", "later"],
)
def test_an_edit_of_our_own_function_changes_no_name(monkeypatch, held, others):
    def holder(tile, functions=held):
        pass

    before = object_name(holder)
    for function in holder.__defaults__[0]:
        monkeypatch.setattr(function, "__code__", (lambda: "edited").__code__)
    assert object_name(holder) == before
    holder.__defaults__ = (others,)
    assert object_name(holder) != before
