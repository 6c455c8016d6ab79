"""Sorts and selections beside PyTorch's, and the ways in which a scan can be read."""

import functools

import torch

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.lang import InputBuffer, OutputBuffer, i64

M, N = tkl.sym.M, tkl.sym.N


@tk.gen.kernel(1)
def top(x: InputBuffer[N], values: OutputBuffer[50], positions: OutputBuffer[50, i64]):
    values[:], positions[:] = tkl.topk(x[:], 50)


@tk.gen.kernel(M)
def sort(x: InputBuffer[M, N], values: OutputBuffer[M, N], positions: OutputBuffer[M, N, i64]):
    i = tkl.program_id(0)
    values[i, :], positions[i, :] = tkl.sort(x[i, :]), tkl.argsort(x[i, :])


def contests():
    """Each is a name, our call, and a peer's name and call."""
    logits, rows = torch.randperm(50_000) / 1000, torch.randperm(256 * 1024).view(256, -1) / 1000
    for name, ours, peer, *arguments in (
        ("The top 50 of 50,000", functools.partial(top, logits), torch.topk, logits, 50),
        ("Sorting 256 rows of 1,024", functools.partial(sort, rows), torch.sort, rows),
    ):
        yield name, ours, f"`torch.{peer.__name__}`", lambda f=peer, x=arguments: tuple(f(*x))


def _reading(read):
    @tk.gen.kernel(1)
    def scanned(x: InputBuffer[16, N], y: OutputBuffer[N]):
        y[:] = read(x)

    return scanned


@tk.gen.kernel(1)
def _in_a_loop(x: InputBuffer[16, N], y: OutputBuffer[N]):
    sums, y[0] = tkl.cumsum(x[0]), 0
    for i in range(1, N):
        y[i] = 0.5 * y[i - 1] + sums[i]


SCANS = {
    "read in order": _reading(lambda x: tkl.cumsum(x[0])),
    "in 16 rows that are summed": _reading(lambda x: tkl.sum(tkl.cumsum(x[:], axis=1), axis=0)),
    "gathered from": _reading(lambda x: tkl.cumsum(x[0])[tkl.arange(N) * 7 % N]),
    "beside one in reverse": _reading(
        lambda x: tkl.cumsum(x[0]) + tkl.scan(tkl.maximum, x[1], 0, reverse=True)
    ),
    "read by a scalar loop": _in_a_loop,
}
