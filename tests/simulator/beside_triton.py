"""The library's kernels and Triton's builds of the same, with the same blocks, on the simulator.

`python -m tests.simulator.beside_triton` prints their counts, for SIMULATED_CUDA's architecture.
"""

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
from tests.simulator import Counts, install, ptx

TRITON = Path(sys.prefix, "triton")  # apart, since PyTorch would import it
_TOOLS = TRITON / "triton/backends/nvidia/bin"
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


_BY_ROWS = (_LENGTH,), {"BLOCK": _LENGTH}, (_ROWS,), 8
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
    "softmax": Case(((_ROWS, _LENGTH),), _softmax, *_BY_ROWS),
    "layernorm": Case(((_ROWS, _LENGTH), (_LENGTH,), (_LENGTH,)), _layernorm, *_BY_ROWS),
}


class Measures(NamedTuple):
    counts: Counts
    spilled_bytes: int
    loop_instructions: int | None  # machine instructions in the loop that has the products


def measure(name, run):
    """Checks the values that `run`, which is `ours` or `tritons`, gives on f16 arrays."""
    case, random = CASES[name], np.random.default_rng(0)
    inputs = [random.standard_normal(x).astype(np.float16) for x in case.shapes]
    expected = case.reference(*(x.astype(np.float64) for x in inputs))
    with install("cuda").counting() as counts:
        result, text = run(name, inputs, expected.shape)
    np.testing.assert_allclose(result, expected, rtol=2e-3, atol=2e-3 * abs(expected).mean())
    return Measures(counts, *_machine_code(text))


def ours(name, inputs, shape):
    with dump.capturing() as captured, tk.gen.LaunchContext(device="cuda"):
        result = getattr(kernels, name)(*inputs)
    (stages,) = captured.values()
    return result, stages["assembly.ptx"]


def tritons(name, inputs, shape):
    """It is compiled as a launch would be, knowing that pointers and sizes divide by 16."""
    sys.path.append(str(TRITON))
    os.environ["DISABLE_MMA_V3"] = "1"  # on sm_90 it would use wgmma, which we do not
    import triton
    from triton.backends.compiler import GPUTarget

    from benchmarks import triton_peers

    case, function = CASES[name], getattr(triton_peers, f"_{name}")
    result = np.empty(shape, np.float16)
    arguments = *inputs, result, *case.scalars
    types = [{np.ndarray: "*fp16", int: "i32", float: "fp32"}[type(x)] for x in arguments]
    signature = zip(function.arg_names, types + ["constexpr"] * len(case.constants), strict=True)
    hints = {(n,): [["tt.divisibility", 16]] for n, x in enumerate(types) if x != "fp32"}
    built = triton.compile(
        triton.compiler.ASTSource(function, dict(signature), case.constants, hints),
        target=GPUTarget("cuda", int(_architecture()[3:]), 32),
        options={"num_warps": case.warps, "num_stages": 3, "enable_fp_fusion": True},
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
        report = _run("ptxas", f"-arch={architecture}", "--verbose", "-o", binary, source).stderr
        listing = _run("cuobjdump", "--dump-sass", binary).stdout
    if os.environ.get("KEEP"):
        Path(
            os.environ["KEEP"] + str(len(text) % 2 * 0) + ("t" if "triton" in text else "o")
        ).write_text(listing)
    spilled = sum(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill stores)", report)))
    code = re.findall(r"/\*[0-9a-f]{4,}\*/ +(.*?) ?;", listing)
    jumps = {n: re.search(r"\bBRA\b.*0x(\w+)$", x) for n, x in enumerate(code)}
    targets = {n: int(found[1], 16) // 16 for n, found in jumps.items() if found}
    loops = [
        _main_path(code, targets, first, last) for last, first in targets.items() if first < last
    ]
    _, length = max(loops, default=(0, 0))
    return spilled, -length if any("HMMA" in x for x in code) else None


def _main_path(code, targets, first, last):
    """One trip of a loop for a block that meets no edge: the shortest way with the most work.

    Gives that work, and minus the number of instructions.
    """
    best = {first: (0, 0)}
    for at in range(first, last + 1):
        if at in best:
            here = best[at][0] + bool(re.search("HMMA|LDGSTS", code[at])), best[at][1] - 1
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
    install("cuda")
    for name in sys.argv[1:] or CASES:
        both = [measure(name, run) for run in (ours, tritons)]
        columns = [
            [x.spilled_bytes for x in both],
            [x.counts.bank_conflicts_in_loops for x in both],
            [x.counts.sectors for x in both],
            [x.loop_instructions for x in both],
            [x.counts.instructions for x in both],
        ]
        cells = ["" if None in pair else "{:,} / {:,}".format(*pair) for pair in columns]
        print(f"| {name} | `{_architecture()}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
