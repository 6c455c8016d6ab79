"""`make bench-gpu`: the kernel library on an NVIDIA card, beside PyTorch and Triton.

Every contender's values are checked against PyTorch in f64 before it is timed.
"""

import argparse
import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812

from benchmarks.timing import race
from shark_tk import kernels

# One rounding of the result, plus arithmetic in f32.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
_LAUNCHES = 200  # between two waits


class Contest(NamedTuple):
    operation: str  # in shark_tk.kernels, and in triton_peers if Triton takes part
    pytorch: Callable
    shapes: tuple
    dtype: torch.dtype
    aim: str = ""

    @property
    def name(self):
        size, dtype = "x".join(map(str, self.shapes[0])), str(self.dtype).removeprefix("torch.")
        return f"{self.operation} {size} {dtype}"


def contests(rows, columns, side):
    def layernorm(x, weight, bias):
        return F.layer_norm(x, x.shape[-1:], weight, bias)

    matrix, square, heads = (rows, columns), (side, side), (1, 16, side // 2, 64)
    for dtype in (torch.float32, torch.float16):
        aim = "0.95 of the faster"
        yield Contest("softmax", lambda x: x.softmax(-1), (matrix,), dtype, aim)
        yield Contest("layernorm", layernorm, (matrix, (columns,), (columns,)), dtype, aim)
    for dtype in TOLERANCE:
        aim = "0.8 of Triton" * (dtype is torch.float16)
        yield Contest("matmul", torch.matmul, (square, square), dtype, aim)
        yield Contest("attention", F.scaled_dot_product_attention, (heads,) * 3, dtype, aim)


def checked_contenders(contest, device, peers):
    """A call for each contender. Raises AssertionError if one gives wrong values."""
    torch.manual_seed(0)
    inputs = [torch.randn(x, device=device).to(contest.dtype) for x in contest.shapes]

    functions = {"shark_tk": getattr(kernels, contest.operation), "PyTorch": contest.pytorch}
    if hasattr(peers, contest.operation):
        functions["Triton"] = getattr(peers, contest.operation)
    expected, tolerance = contest.pytorch(*(x.double() for x in inputs)), TOLERANCE[contest.dtype]
    for name, function in functions.items():
        torch.testing.assert_close(
            function(*inputs).double(),
            expected,
            rtol=tolerance,
            atol=5 * tolerance * float(expected.abs().mean()),
            msg=lambda text, name=name: f"{name} is wrong on {contest.name}. {text}",
        )
    return {name: functools.partial(function, *inputs) for name, function in functions.items()}


def table(entries, rounds, synchronize):
    """Each time is that of one call and the wait for it."""
    yield "| Kernel | shark_tk, ms | Speed over PyTorch's | Speed over Triton's | Aim |"
    yield "|---|--:|--:|--:|---|"
    for contest, calls in entries:
        waited = {name: lambda call=call: (call(), synchronize()) for name, call in calls.items()}
        times = race(waited, rounds)
        ours = times["shark_tk"]
        ratios = [f"{times[x] / ours:.2f}" if x in times else "" for x in ("PyTorch", "Triton")]
        yield f"| {contest.name} | {ours * 1e3:.3f} | {' | '.join(ratios)} | {contest.aim} |"


def launch_costs(device, peers, rounds, synchronize):
    """What a softmax that is too small to keep the card busy costs the host, with its output."""
    x = torch.randn(8, 128, device=device)
    functions = {"shark_tk": kernels.softmax, "PyTorch": lambda x: x.softmax(-1)}
    functions |= {"Triton": peers.softmax} if peers else {}

    def launch_many(function):
        for _ in range(_LAUNCHES):
            function(x)
        synchronize()

    times = race({n: functools.partial(launch_many, f) for n, f in functions.items()}, rounds)
    costs = (f"{name} {seconds / _LAUNCHES * 1e6:.1f}" for name, seconds in times.items())
    return f"A launch, in microseconds: {', '.join(costs)}."


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA card, and a build of PyTorch that can use it.")
    has_triton = importlib.util.find_spec("triton")
    peers = importlib.import_module("benchmarks.triton_peers") if has_triton else None
    torch.set_float32_matmul_precision("highest")  # no TF32, as in our products
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    entries = ((x, checked_contenders(x, "cuda", peers)) for x in contests(32768, 4096, 8192))
    print("Triton is not installed.\n" * (peers is None), end="")
    for line in table(entries, options.rounds, torch.cuda.synchronize):
        print(line, flush=True)
    print(launch_costs("cuda", peers, options.rounds, torch.cuda.synchronize))


if __name__ == "__main__":
    main()
