"""Writes the generated IR of the library, the examples and random kernels to a folder.

It runs against whichever `shark_tk` comes first on the path, so it uses only the public API.
"""

import argparse
import contextlib
import fnmatch
import functools
import io
import os
import re
import runpy
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import shark_tk as tk
from tests.fuzz.comparing import first_launch
from tests.fuzz.generator import write_script

EXAMPLES = Path(__file__).parents[2] / "examples"
# These compare their results with PyTorch's, download a model, or only call other examples.
_SKIPPED_EXAMPLES = "custom_op_*", "demo", "gpt2", "llama"
# Each target, with the dtype of the library's arguments there.
TARGETS = {
    "cpu:x86-64-v3": "float32",
    "cpu:x86-64-v4": "float32",
    "cpu:aarch64": "float16",
    "vulkan": "float32",
    "metal": "float16",
    "cuda:sm_80": "float32",
    "cuda:sm_90+tensor-cores": "bfloat16",
    "hip:gfx942+tensor-cores": "float16",
}
RANDOM_TARGETS = "cpu:x86-64-v3", "cpu:x86-64-v4", "vulkan", "cuda:sm_80"


def cases(kernels):
    """Each case's name, and a function that gives its IR."""
    examples = [
        path
        for path in sorted(EXAMPLES.glob("*.py"))
        if not any(fnmatch.fnmatch(path.stem, x) for x in _SKIPPED_EXAMPLES)
    ]
    for path in examples:
        yield f"examples/{path.stem}/launch", functools.partial(_launch_modules, path)
        for target in TARGETS:
            launch = functools.partial(_run_unchecked, path)
            yield f"examples/{path.stem}/{target}", functools.partial(_dispatch_ir, target, launch)
    for seed in range(kernels):
        for target in RANDOM_TARGETS:
            launch = functools.partial(_launch_random, seed, target)
            yield f"random/{seed}/{target}", functools.partial(_dispatch_ir, target, launch)


def library_cases():
    import torch

    from tests.kernels.cases import CASES

    for name, case in CASES.items():
        for target, dtype in TARGETS.items():
            launch = functools.partial(case.launch, getattr(torch, dtype))
            yield f"library/{name}/{target}", functools.partial(_dispatch_ir, target, launch)


def _dispatch_ir(target, launch):
    """A refusal is recorded too, since a change must not add or remove one unnoticed."""
    refusal = []
    with tk.gen.TestLaunchContext(target=target, run=False) as context:
        try:
            launch()
        except tk.Error as error:
            refusal = [f"// refused with {type(error).__name__}\n"]
    return "".join([*dict.fromkeys(x.mlir for x in context.launches), *refusal])


def _launch_modules(path):
    """The host functions of a real launch, which test dispatch IR lacks."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, SHARK_TK_DUMP_DIR=folder),
    ):
        _run_unchecked(path)
        return "".join(sorted(x.read_text("utf-8") for x in Path(folder).glob("*/*launch.mlir")))


def _run_unchecked(path):
    """A launch that does not run leaves its results wrong."""
    checks = dict.fromkeys(["assert_allclose", "assert_array_equal"], mock.DEFAULT)
    with mock.patch.multiple(np.testing, **checks), contextlib.redirect_stdout(io.StringIO()):
        runpy.run_path(str(path), run_name="__main__")


def _launch_random(seed, target):
    first_launch(write_script(seed, None if target.startswith("cpu") else "vulkan"))


def without_locations(text):
    """Moving a kernel's source changes no code."""
    text = re.sub(r"^#loc\d* = .*\n", "", text, flags=re.MULTILINE)
    return re.sub(r' loc\((?:#loc\d*|"[^"]*":\d+:\d+)\)', "", text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("kernels", type=int)
    parser.add_argument("prefix")
    options = parser.parse_args()
    wants_library = "library".startswith(options.prefix.partition("/")[0])  # PyTorch loads slowly
    for name, generate in [*cases(options.kernels), *(library_cases() if wants_library else ())]:
        if name.startswith(options.prefix):
            path = options.folder / f"{name.replace(':', '-')}.mlir"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(without_locations(generate()), "utf-8")


if __name__ == "__main__":
    main()
