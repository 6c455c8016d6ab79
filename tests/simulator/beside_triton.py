"""The library's kernels and Triton's builds of the same, with the same blocks, on the simulator.

`python -m tests.simulator.beside_triton` prints their counts, on SIMULATED_CUDA.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import shark_tk as tk
from shark_tk import kernels
from shark_tk.compiler import dump
from tests.simulator import install, ptx

TRITON = Path(sys.prefix, "triton")  # apart, since PyTorch would import it
_TOOLS = TRITON / "triton/backends/nvidia/bin"
_PTXAS = "ptxas-blackwell"  # the newer of its two, which takes its PTX for every architecture
_ROWS, _LENGTH, _SIDE, _DEPTH, _HEAD = 8, 4096, 512, 256, 64


class Case(NamedTuple):
    shapes: tuple
    reference: object
    # Triton's launch
    scalars: tuple
    constants: dict
    grid: tuple
    warps: int


def _softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _layernorm(x, weight, bias):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * weight + bias


def _by_rows(length):
    launch = (length,), {"BLOCK": _LENGTH}, (_ROWS,), 8
    return {
        f"softmax {length}": Case(((_ROWS, length),), _softmax, *launch),
        f"layernorm {length}": Case(((_ROWS, length), (length,), (length,)), _layernorm, *launch),
    }


CASES = {
    "matmul": Case(
        ((_SIDE, _DEPTH), (_DEPTH, _SIDE)),
        np.matmul,
        (_SIDE, _SIDE, _DEPTH),
        {"SIDE": 128, "DEPTH": 32},
        (_SIDE // 128,) * 2,
        4,
    ),
    "attention": Case(
        ((2, _DEPTH, _HEAD),) * 3,
        lambda q, k, v: _softmax(q @ k.swapaxes(1, 2) * _HEAD**-0.5) @ v,
        (_DEPTH, _DEPTH, _HEAD**-0.5),
        {"BM": 64, "BN": 64, "D": _HEAD},
        (_DEPTH // 64, 2),
        4,
    ),
    **_by_rows(_LENGTH),
    **_by_rows(4000),
}


class Measures(NamedTuple):
    spilled_bytes: int
    instructions: int  # of the machine, in one trip of the main loop or else in the whole kernel
    bank_conflicts: int
    sectors: int


def measure(name, run):
    """Checks the values that `run`, which is `ours` or `tritons`, gives on f16 arrays."""
    case, random = CASES[name], np.random.default_rng(0)
    inputs = [random.standard_normal(x).astype(np.float16) for x in case.shapes]
    expected = case.reference(*(x.astype(np.float64) for x in inputs))
    with install("cuda").counting() as counts:
        result, text = run(name, inputs, expected.shape)
    np.testing.assert_allclose(result, expected, rtol=2e-3, atol=2e-3 * abs(expected).mean())
    found = counts.bank_conflicts, counts.sectors
    return Measures(*_machine_code(text), *found)._asdict()


def ours(name, inputs, shape):
    with dump.capturing() as captured, tk.gen.LaunchContext(device="cuda"):
        result = getattr(kernels, name.split()[0])(*inputs)
    (text,) = (x["assembly.ptx"] for x in captured.values() if "assembly.ptx" in x)
    return result, text


def tritons(name, inputs, shape):
    """It is compiled as a launch would be, knowing that pointers and sizes divide by 16."""
    os.environ["DISABLE_MMA_V3"] = "1"  # on sm_90 it would use wgmma, which we do not
    os.environ["TRITON_DEFAULT_FP_FUSION"] = "1"
    sys.path.append(str(TRITON))
    import triton
    from triton.backends.compiler import GPUTarget

    from benchmarks import triton_peers

    case, function = CASES[name], getattr(triton_peers, f"_{name.split()[0]}")
    result = np.empty(shape, np.float16)
    arguments = *inputs, result, *case.scalars
    types = [{np.ndarray: "*fp16", int: "i32", float: "fp32"}[type(x)] for x in arguments]
    signature = zip(function.arg_names, types + ["constexpr"] * len(case.constants), strict=True)
    hints = {(n,): [["tt.divisibility", 16]] for n, x in enumerate(types) if x != "fp32"}
    built = triton.compile(
        triton.compiler.ASTSource(function, dict(signature), case.constants, hints),
        target=GPUTarget("cuda", int(_architecture()[3:]), 32),
        options={"num_warps": case.warps, "num_stages": 3},
    )
    ptx.launch(built.asm["ptx"], case.grid, 32 * case.warps, built.metadata.shared, *arguments)
    return result, built.asm["ptx"]


def _architecture():
    return tk.Device("cuda")._target.architecture


def _machine_code(text):
    """The bytes that `ptxas` spills, and the length of the main loop."""
    architecture = re.search(r"\.target (\w+)", text)[1]
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "kernel.ptx")).write_text(text)
        binary = source.with_suffix(".cubin")
        report = _run(_PTXAS, f"-arch={architecture}", "--verbose", "-o", binary, source).stderr
        listing = _run("cuobjdump", "--dump-sass", binary).stdout
    spilled = sum(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill stores)", report)))
    code = re.findall(r"/\*[0-9a-f]{4,}\*/ +(.*?) ?;", listing)
    jumps = {n: re.search(r"\bBRA\b.*0x(\w+)$", x) for n, x in enumerate(code)}
    targets = {n: int(found[1], 16) // 16 for n, found in jumps.items() if found}
    spans = [(first, last) for last, first in targets.items() if first < last]
    if not any("HMMA" in x for x in code):
        spans = [(0, last) for last, x in enumerate(code) if x == "EXIT"]
    _, length = max(_main_path(code, targets, *span) for span in spans)
    return spilled, -length


def _main_path(code, targets, first, last):
    """The path of a block that meets no edge: the shortest of those with the most work.

    Gives that work, and minus the number of instructions.
    """
    best = {first: (0, 0)}
    for at in range(first, last + 1):
        if at in best:
            is_work = bool(re.search(r"HMMA|(LDG|STG)\S*\.128", code[at]))
            here = best[at][0] + is_work, best[at][1] - 1
            is_jump = re.match(r"BRA 0x|EXIT", code[at]) and at != last
            for following in [targets.get(at, 0), *[at + 1] * (not is_jump)]:
                if following > at:
                    best[following] = max(best.get(following, here), here)
    return best.get(last + 1, (0, 0))


def _run(tool, *arguments):
    variables = {**os.environ, "NVDISASM_PATH": str(_TOOLS)}
    command = [_TOOLS / tool, *arguments]
    return subprocess.run(command, env=variables, capture_output=True, text=True, check=True)


def main():
    """A kernel is dumped only as it first compiles, so this needs a process of its own."""
    install("cuda")
    print(json.dumps({name: [measure(name, run) for run in (ours, tritons)] for name in CASES}))


if __name__ == "__main__":
    main()
