"""Products of narrow operands, by the library and as a user would write them."""

import functools

import torch

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk import kernels
from shark_tk.lang import InputBuffer, OutputBuffer

M, N, K = tkl.sym.M, tkl.sym.N, tkl.sym.K
T, U = tkl.DTypeVar("T"), tkl.DTypeVar("U")
_SIDE, _DEPTH = 256, 512


@tk.gen.thread(tkl.cdiv(M, _SIDE), tkl.cdiv(N, _SIDE))
def matmul(a: InputBuffer[M, K, T], b: InputBuffer[K, N, T], out: OutputBuffer[M, N, U]):
    m, n, total = tkl.program_id(0) * _SIDE, tkl.program_id(1) * _SIDE, 0
    for k in range(0, K, _DEPTH):
        total += a[m : m + _SIDE, k : k + _DEPTH] @ b[k : k + _DEPTH, n : n + _SIDE]
    out[m : m + _SIDE, n : n + _SIDE] = total


@tk.gen.kernel(M)
def matvec_by_bitcast(q: InputBuffer[M, K, tkl.i8], x: InputBuffer[2 * K], y: OutputBuffer[M]):
    i = tkl.program_id(0)
    y[i] = tkl.sum(tkl.bitcast(q[i, :], tkl.i4) * x[:])


@tk.gen.kernel(M)
def matvec_by_shifts(q: InputBuffer[M, K, tkl.i8], x: InputBuffer[2, K], y: OutputBuffer[M]):
    """`x` has been split into its even and its odd elements."""
    i = tkl.program_id(0)
    y[i] = tkl.sum((q[i, :] << 4 >> 4) * x[0, :] + (q[i, :] >> 4) * x[1, :])


def contests():
    """Each is a name, our call, and a peer's name and call."""
    for dtype, result, peer in (
        (torch.int8, torch.int32, torch._int_mm),
        (torch.bfloat16, torch.bfloat16, torch.mm),
    ):
        # Small whole numbers, so that every order of summing gives the same result.
        a, b = torch.randint(-8, 8, (2, 1024, 1024)).to(dtype)
        for right, label in (b, ""), (b.T, ", `b` transposed"):
            ours, also, theirs = torch.zeros(3, 1024, 1024, dtype=result)
            name = f"{str(dtype).removeprefix('torch.')}, 1024 cubed{label}"
            against = f"`torch.{peer.__name__}`", functools.partial(peer, a, right, out=theirs)
            mine = lambda a=a, b=right, out=ours: matmul(a, b, out) or out  # noqa: E731
            yield f"A blocked kernel's product of {name}", mine, *against
            library = functools.partial(kernels.matmul, a, b, transpose_b=bool(label), out=also)
            yield f"`kernels.matmul` of {name}", library, *against
    q, x = torch.randint(-128, 128, (4096, 2048), dtype=torch.int8), torch.randn(4096)
    yield (
        "4096x4096 of `i4` by a vector, unpacked with `bitcast`",
        functools.partial(matvec_by_bitcast, q, x),
        "shifts",
        functools.partial(matvec_by_shifts, q, x.view(-1, 2).T.contiguous()),
    )
    # Quantising keeps whole numbers, so both sides give the same result.
    packed, row = kernels.pack_int4(torch.randn(4096, 4096)), torch.randint(-99, 99, (1, 4096))
    exact = functools.partial(kernels.matmul, row.float(), packed)
    name = "`kernels.matmul` of a row by 4096x4096 of int4, with `quantize_a`"
    yield name, functools.partial(exact, quantize_a=True), "without", exact
