"""Plain launches need no private part of PyTorch, and operators name the version that they need."""

import re
from pathlib import Path

import pytest

import shark_tk as tk
from tests.launching import run_python

# PyTorch itself needs what is hidden here, so it is back once our module has looked for it.
SCRIPT = """
    import sys, warnings
    import torch
    from torch.autograd import forward_ad
    from torch.fx.experimental.proxy_tensor import make_fx
    import shark_tk as tk
    from tests.launching import scaled

    warnings.simplefilter("ignore")
    if sys.argv[1] == "old":
        torch.__version__ = type(torch.__version__)("2.7.1+cpu")
    else:
        owners = torch._C, forward_ad, torch.autograd.profiler, torch.autograd.function
        hidden = [
            (owner, name, value)
            for owner in owners
            for name, value in vars(owner).items()
            if name.startswith("_") and not name.startswith("__")
        ]
        for owner, name, _ in hidden:
            delattr(owner, name)
        import shark_tk.interop.torch.tensors, shark_tk.interop.torch.routing
        for owner, name, value in hidden:
            setattr(owner, name, value)

    def with_tangent(x):
        with forward_ad.dual_level():
            return scaled(forward_ad.make_dual(x, x), 3)

    x = torch.ones(1, 2)
    print(scaled(x, 3).tolist())
    with torch.no_grad(), torch.profiler.profile():
        print(scaled(torch.nn.Parameter(x), 4).tolist())
    for call in [
        lambda: scaled(torch.nn.Parameter(x), 3),
        lambda: torch.vmap(scaled, (0, None))(x[None], 3),
        lambda: torch.func.grad(lambda y: (y * scaled(x, 3)).sum())(x),
        lambda: with_tangent(x),
        lambda: make_fx(lambda x: scaled(x, 3))(x),
        lambda: torch.jit.trace(lambda x: scaled(x, 3), x),
        lambda: torch.compile(lambda x: scaled(x, 3), backend="eager")(x),
        lambda: scaled.torch_op(x, 3),
        tk.gen.register_operators,
    ]:
        try:
            print("no error:", call())
        except RuntimeError as error:  # `torch.compile` wraps our error in its own
            print(str(error).splitlines()[0])
    print(scaled(x, 5).tolist())
"""


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("old", "needs PyTorch 2.8 or later, but this is 2.7.1+cpu"),
        pytest.param("hooks", "use PyTorch 2.8 to", marks=pytest.mark.thorough),
    ],
    ids=["old", "hooks"],
)
@pytest.mark.thorough
def test_launches_work_and_operators_say_what_they_lack(tmp_path, fault, message):
    printed = run_python(tmp_path, SCRIPT, fault, KINETO_LOG_LEVEL=6)  # the profiler is noisy
    first, second, *errors, last = printed.splitlines()
    assert [first, second, last] == [str([[n, n]]) for n in (3.0, 4.0, 5.0)]
    assert len(errors) == 9
    assert [error for error in errors if message not in error] == []


def test_private_parts_of_pytorch_are_named_in_two_files():
    private = re.compile(r"\b(torch|forward_ad|profiler)(\.\w+)*(\.| import )_(?!_)")
    package = Path(tk.__file__).parent
    found = {x.name for x in package.rglob("*.py") if private.search(x.read_text("utf-8"))}
    assert found == {"private.py", "offsets.py"}
