"""Runs one case: checks every contender's values, then times them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks import timing
from benchmarks.cases import Case

OURS = "shark_tk"
PEERS = "PyTorch", "torch.compile", "JAX", "Numba", "NumPy"


class Result(NamedTuple):
    case: Case
    seconds: dict[str, float]
    bytes_moved: int

    @property
    def fastest_peer(self):
        return min((name for name in self.seconds if name != OURS), key=self.seconds.get)

    def speed_against(self, peer):
        return self.seconds[peer] / self.seconds[OURS]


def run(case, rounds):
    torch.manual_seed(0)
    inputs = case.inputs()
    exact = _as_tuple(
        case.peers.torch(*(x.double() if x.is_floating_point() else x for x in inputs))
    )
    outputs = tuple(torch.empty(x.shape) for x in exact)
    contenders = _contenders(case, inputs, outputs)
    for name, call in contenders.items():
        for output in outputs:
            output.fill_(torch.nan)
        returned = call()
        for got, want in zip(
            outputs if returned is None else _as_tuple(returned), exact, strict=True
        ):
            tolerance = 2e-5 * float(want.abs().max())
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=tolerance, err_msg=name)
    moved = sum(x.nbytes for x in (*inputs, *outputs))
    return Result(case, timing.race(contenders, rounds), moved)


def _contenders(case, inputs, outputs):
    """All that can do so write to the same outputs, and all but JAX read the same inputs."""
    out, peers = outputs if len(outputs) > 1 else outputs[0], case.peers
    contenders = {OURS: lambda: case.ours(*inputs, out=out)}
    eager, options = (peers.torch_out, {"out": out}) if peers.torch_out else (peers.torch, {})
    contenders["PyTorch"] = lambda: eager(*inputs, **options)
    torch.compiler.reset()
    compiled = torch.compile(peers.torch, dynamic=False)
    contenders["torch.compile"] = lambda: compiled(*inputs)
    jitted, arrays = jax.jit(peers.jax), [jnp.array(x.numpy()) for x in inputs]
    contenders["JAX"] = lambda: jax.block_until_ready(jitted(*arrays))
    if peers.numba:
        views = [x.numpy() for x in (*inputs, *outputs)]
        contenders["Numba"] = lambda: peers.numba(*views)
    if peers.numpy:
        *operands, result = (x.numpy() for x in (*inputs, *outputs))
        contenders["NumPy"] = lambda: peers.numpy(*operands, out=result)
    return contenders


def _as_tuple(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)
