"""Kernels inside a user's program: small launches, models, time steps, views, `vmap` and more."""

import functools
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F  # noqa: N812

import shark_tk as tk
import shark_tk.lang as tkl
from benchmarks import narrow, ordering, timing
from shark_tk import kernels

HEADER = "| Case | shark_tk | Against | Its time | Ratio |\n|---|--:|---|--:|--:|"
_ROOT = Path(__file__).parents[1]
_CALLS = 100  # in one sample of a call that is too short to time alone
_WIDTH, _HIDDEN = 512, 1024
_CROWD = 4
_CROWDED = """
import sys, time
import numpy as np
{imports}
from shark_tk import kernels
x, y = np.ones((2, 64, 1000), np.float32)
kernels.softmax(x, out=y)
print(flush=True)
sys.stdin.readline()
start, launches = time.perf_counter(), 0
while time.perf_counter() < start + 1:
    kernels.softmax(x, out=y)
    launches += 1
print((time.perf_counter() - start) / launches)
"""

N = tkl.sym.N


class Comparison(NamedTuple):
    case: str
    ours: float
    against: str
    peer: float

    def row(self):
        ours, peer = (f"{x * 1e6:,.{1 if x < 1e-4 else 0}f}" for x in (self.ours, self.peer))
        return f"| {self.case} | {ours} | {self.against} | {peer} | {self.peer / self.ours:.2f} |"


def _add(a: tkl.InputBuffer[N], b: tkl.InputBuffer[N], out: tkl.OutputBuffer[N]):
    out[:] = a[:] + b[:]


add_into, add = tk.gen.thread(1)(_add), tk.gen.kernel(1)(_add)


@tk.gen.kernel(tkl.sym.M)
def row_softmax(x: tkl.InputBuffer[tkl.sym.M, N], y: tkl.OutputBuffer[tkl.sym.M, N]):
    i = tkl.program_id(0)
    e = tkl.exp(x[i, :] - tkl.max(x[i, :]))
    y[i, :] = e * (1 / tkl.sum(e))


def _compare(case, ours, against, peer, rounds, calls=1, tolerance=1e-4):
    """Each call gives tensors or arrays, which must agree."""
    for got, want in zip(*(_flat(call()) for call in (ours, peer)), strict=True):
        np.testing.assert_allclose(
            got, want, rtol=1e-3, atol=tolerance * np.abs(want).max(), err_msg=case
        )

    def repeated(call):
        def run():
            for _ in range(calls):
                call()

        return run

    seconds = timing.race({"ours": repeated(ours), "peer": repeated(peer)}, rounds)
    return Comparison(case, seconds["ours"] / calls, against, seconds["peer"] / calls)


def _flat(result):
    results = result if isinstance(result, tuple) else [result]
    return [
        np.array(x.detach().double().numpy() if torch.is_tensor(x) else x).ravel() for x in results
    ]


def launches(rounds):
    a, b, out, theirs = (torch.randn(64) for _ in range(4))
    x, y, z = a.numpy(), b.numpy(), out.numpy()
    into = "`torch.add(out=)`", lambda: torch.add(a, b, out=theirs)
    new = "`torch.add`", lambda: torch.add(a, b)
    for case, ours, peer in [
        ("in place, on NumPy arrays", lambda: add_into(x, y, z) or z, into),
        ("in place, on tensors", lambda: add_into(a, b, out) or out, into),
        ("functional, on NumPy arrays", lambda: add(x, y), new),
        ("functional, on tensors", lambda: add(a, b), new),
        ("`kernels.add(out=)` on tensors", lambda: kernels.add(a, b, out=out), into),
    ]:
        out.fill_(torch.nan)
        yield _compare(f"Add of 64 elements: {case}", ours, *peer, rounds, _CALLS)

    # More shapes than a kernel remembers, so that each is new when its turn comes again.
    pieces = [torch.ones(size) for size in range(1, 2049)]
    ours, peer = itertools.cycle(pieces), itertools.cycle(pieces)
    calls = lambda: add(x := next(ours), x), "`torch.add`", lambda: torch.add(x := next(peer), x)
    yield _compare("Add of a new shape each time, on tensors", *calls, rounds, _CALLS)


class Block(torch.nn.Module):
    """Layernorm, a linear layer, SwiGLU on the two halves of its result, and a linear layer."""

    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(_WIDTH)
        self.up, self.down = torch.nn.Linear(_WIDTH, 2 * _HIDDEN), torch.nn.Linear(_HIDDEN, _WIDTH)

    def forward(self, x, is_ours):
        x = kernels.layernorm(x, self.norm.weight, self.norm.bias) if is_ours else self.norm(x)
        gate, up = self.up(x).chunk(2, -1)
        return self.down(kernels.swiglu(gate, up) if is_ours else F.silu(gate) * up)


def models(rounds):
    block = Block()
    for rows in 8, 256, 1024:
        x = torch.randn(rows, _WIDTH)
        ours, peer = (lambda x=x, is_ours=is_ours: block(x, is_ours) for is_ours in (True, False))
        with torch.no_grad():
            found = _compare(f"Block, inference, {rows} rows", ours, "PyTorch", peer, rounds)
        yield found
    for rows in 256, 1024:
        x, grad = torch.randn(rows, _WIDTH, requires_grad=True), torch.randn(rows, _WIDTH)

        def train(is_ours, x=x, grad=grad):
            return lambda: torch.autograd.grad(block(x, is_ours), [x, *block.parameters()], grad)

        yield _compare(
            f"Block, training, {rows} rows", train(True), "PyTorch", train(False), rounds
        )

    x, weight, bias = inputs = [torch.randn(x, requires_grad=True) for x in ((8, 512), 512, 512)]
    grad = torch.randn(8, 512)
    yield _compare(
        "Layernorm, forward and backward, 8x512",
        lambda: torch.autograd.grad(kernels.layernorm(x, weight, bias), inputs, grad),
        "PyTorch",
        lambda: torch.autograd.grad(F.layer_norm(x, (512,), weight, bias), inputs, grad),
        rounds,
    )


def time_steps(rounds):
    for imports, label in ([], ""), (["torch"], ", with PyTorch imported"):
        command = [sys.executable, "-m", "benchmarks.time_steps", str(rounds), *imports]
        for name, seconds in json.loads(subprocess.check_output(command, cwd=_ROOT)).items():
            yield Comparison(name + label, seconds["ours"], "Numba", seconds["peer"])


def views(rounds):
    def against_copies(case, function, *given):
        copies = [x.contiguous() for x in given]
        calls = lambda: function(*given), "contiguous", lambda: function(*copies)
        return _compare(case, *calls, rounds)

    for rows in 64, 2048:
        wide = torch.randn(rows, 2048)
        yield against_copies(
            f"Softmax of a column slice, {rows}x1024", kernels.softmax, wide[:, :1024]
        )
        yield against_copies(
            f"SwiGLU of two halves, {rows}x1024", kernels.swiglu, *wide.chunk(2, 1)
        )
    cache, queries = torch.randn(2, 2, 8, 2048, 64)[..., :1000, :], torch.randn(2, 8, 1, 64)
    yield against_copies(
        "Attention on 1000 of a KV cache's 2048", kernels.attention, queries, *cache
    )
    images = torch.randn(2, 8, 64, 32, 32)
    pair = [x.contiguous(memory_format=torch.channels_last) for x in images]
    yield against_copies("Add of `channels_last` images, 8x64x32x32", kernels.add, *pair)
    yield against_copies(
        "The same, into a `channels_last` output",
        lambda a, b, out: kernels.add(a, b, out=out),
        *pair,
        torch.empty_like(pair[0]),
    )


def maps(rounds):
    row, rows = torch.randn(256, 1, 1000), torch.randn(256, 8, 1000)
    for name, softmax, x in [
        ("`kernels.softmax`", kernels.softmax, rows),
        ("a softmax with no batch dims", row_softmax, rows),
        ("`kernels.softmax`", kernels.softmax, row),
    ]:
        case = f"`vmap` of {name}, 256 items of {x.shape[1]}x1000"
        mapped = functools.partial(torch.vmap(softmax), x)
        direct = functools.partial(softmax, x.flatten(0, 1))
        yield _compare(case, mapped, "one call", direct, rounds)
    # PyTorch's own cost of entering and leaving a `vmap`, which no kernel can avoid.
    empty = torch.vmap(lambda x: x)
    yield _compare(case, mapped, "one call, and an empty `vmap`", lambda: empty(direct()), rounds)


def narrow_products(rounds):
    for contest in narrow.contests():
        yield _compare(*contest, rounds)


def decoding(rounds):
    for dtype, (heads, groups, keys, size) in itertools.product(
        (torch.float32, torch.bfloat16), [(8, 8, 1000, 64), (9, 3, 300, 64), (32, 8, 2000, 128)]
    ):
        query = torch.randn(1, heads, 1, size).to(dtype)
        cache = torch.randn(2, 1, groups, 4096, size).to(dtype)[..., :keys, :]
        ours = functools.partial(kernels.attention, query, *cache)
        peer = functools.partial(F.scaled_dot_product_attention, query, *cache, enable_gqa=True)
        name = str(dtype).removeprefix("torch.")
        case = f"One query in {name}, {heads} heads of {size} on {groups}, {keys} keys of a cache"
        tolerance = 1e-4 if dtype is torch.float32 else torch.finfo(dtype).eps
        yield _compare(case, ours, "PyTorch", peer, rounds, tolerance=tolerance)


def orders(rounds):
    for contest in ordering.contests():
        yield _compare(*contest, rounds)


def scans(rounds):
    """A ratio near 1 or above means that the time is linear in the length."""
    for name, kernel in ordering.SCANS.items():
        long, short = (np.ones((16, length), np.float32) for length in (400_000, 40_000))
        with tk.gen.DebugLaunchContext():
            expected = kernel(short[:, :1000])
        np.testing.assert_array_equal(kernel(short[:, :1000].copy()), expected)
        calls = {n: functools.partial(kernel, x) for n, x in enumerate((long, short))}
        long, short = timing.race(calls, rounds).values()
        yield Comparison(f"A scan of 400,000, {name}", long, "ten of 40,000", 10 * short)


def crowds(rounds):
    for imports, label in ("", ""), ("import torch", ", with PyTorch imported"):
        script = _CROWDED.format(imports=imports)
        seen = [(_crowded(script, ""), _crowded(script, "1")) for _ in range(min(rounds, 3))]
        ours, alone = map(statistics.median, zip(*seen, strict=True))
        case = f"Softmax of 64x1000 in {_CROWD} processes at once{label}"
        yield Comparison(case, ours, "one thread each", alone)


def _crowded(script, threads):
    """The seconds that a launch takes, from the launches of all the processes together."""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": _ROOT}
    environment = os.environ | {"SHARK_TK_NUM_THREADS": threads}
    command = [sys.executable, "-c", script]
    processes = [subprocess.Popen(command, env=environment, **options) for _ in range(_CROWD)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    return statistics.harmonic_mean([float(x.communicate()[0]) for x in processes])


def rows(only, rounds):
    """`only` is a pattern of the names of the groups."""
    groups = launches, models, time_steps, views, maps, narrow_products, decoding, orders, scans
    for group in *groups, crowds:
        if re.search(only or "", group.__name__):
            yield from (comparison.row() for comparison in group(rounds))
