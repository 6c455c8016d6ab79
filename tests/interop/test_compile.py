"""Kernels under `torch.compile`."""

import collections
import dataclasses
import functools

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import shark_tk as tk
import shark_tk.lang as tkl
from tests.interop.kernels import (
    B,
    affine,
    affine_reference,
    applied,
    block_sums,
    exchange,
    loaded_pairs,
    normal,
    pairs,
    pairs_reference,
)
from tests.launching import copy, two_outputs

TRACES_DICTS_OF_SYMBOLS = torch.__version__ >= (2, 13)
# Later versions of PyTorch take this from `fullgraph=True`.
with_dynamic_outputs = torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    """It has `graphs.frame_count`, the number of times that it has been compiled."""
    graphs = CompileCounterWithBackend(backend)
    result = torch.compile(function, backend=graphs, **{"fullgraph": True, **options})
    result.graphs = graphs
    return result


def test_one_graph_serves_every_size_and_scalar():
    def model(affine, pairs):
        return lambda x, bias, factor, steps: pairs(affine(x, bias, factor, squared=True), steps)

    function = compiled(model(affine, pairs), dynamic=True)
    for rows, columns, factor, steps in (3, 8, 0.5, 2), (7, 20, -1.25, 5), (2, 4, 3.0, 9):
        given = normal(rows, columns), normal(columns), factor, steps
        assert_close(function(*given), model(affine_reference, pairs_reference)(*given))
    assert function.graphs.frame_count == 1


def test_a_kernel_is_compiled_directly_and_as_a_module_attribute():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.kernel = affine

        def forward(self, x):
            return self.kernel(x, factor=np.float32(3))

    x = normal(3, 5)
    assert_close(compiled(affine)(x, factor=torch.tensor(4.0)), 4 * x)
    assert_close(compiled(Layer())(x), 3 * x)


def test_gradients_with_dynamic_sizes():
    function = compiled(lambda x, bias: affine(x, bias, squared=True).sin(), dynamic=True)
    for rows in 3, 8:
        inputs = normal(rows, 5, grad=True), normal(5, grad=True)
        results = function(*inputs), affine_reference(*inputs, squared=True).sin()
        assert_close(*(torch.autograd.grad(y.sum(), inputs) for y in results))
    assert function.graphs.frame_count == 1


def test_a_missing_backward_raises_only_when_it_is_run(tmp_path):
    x, kernel = normal(2, 4, grad=True), loaded_pairs(tmp_path)
    function = compiled(lambda x: kernel(x, 1)[0].sum())
    loss = function(x)
    assert_close(loss, x.sum())
    with pytest.raises(tk.Error, match="`pairs` has no backward"):
        loss.backward()
    kernel.register_backward(lambda inputs, outputs, grads: grads[0].repeat(1, 2))
    function(x).backward()
    assert_close(x.grad, torch.ones(2, 4))


SLOPE = 1.0


def test_inductor_never_reuses_an_outdated_backward(monkeypatch):
    kernel = affine.bind({})
    kernel.register_backward(lambda _, outputs, grads: (affine(grads[0], None, SLOPE), None))
    for slope in 3.0, 4.0:
        monkeypatch.setitem(globals(), "SLOPE", slope)
        torch.compiler.reset()  # as in a new process, where only the disk cache is left
        x = normal(3, 5, grad=True)
        torch.compile(lambda x: kernel(x), fullgraph=True)(x).backward(torch.ones(3, 5))
        assert_close(x.grad, torch.full((3, 5), slope))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_kernels_that_write_to_their_arguments(backend):
    def step(x, z, state):
        y = torch.empty_like(x)
        two_outputs(x, y, z[1:])
        copy(y, x)
        return y, exchange(state, y[0])

    function = compiled(step, backend, dynamic=True)
    for rows, columns in (3, 5), (6, 2):
        ours, theirs = (
            (normal(rows, columns), normal(rows + 1, columns), normal(columns)) for _ in range(2)
        )
        assert_close(function(*ours), step(*theirs))
        assert_close(ours, theirs)
    assert function.graphs.frame_count == 1


def test_a_thread_kernel_refuses_gradients_but_updates_parameters():
    weight, function = torch.nn.Parameter(torch.zeros(2, 3)), compiled(lambda x, y: copy(x, y))
    with pytest.raises(Exception, match="`y` requires grad"):
        function(torch.ones(2, 3), weight)
    with torch.no_grad():
        function(torch.ones(2, 3), weight)
    assert weight.all()


def test_each_const_gets_its_own_graph():
    def times(factor):
        return lambda x: x * factor

    function, x = compiled(lambda x, *given: applied(x, given), dynamic=True), torch.ones(2)
    cases = [(times(2), 0), (times(3), 0), (tkl.abs, 4), (tkl.abs, 5), (tkl.abs, -np.inf)]
    with tk.gen.DebugLaunchContext():
        assert [function(x, *case)[0].item() for case in cases] == [2, 3, 5, 6, -np.inf]
        assert compiled(lambda x: applied(x, (lambda tile: -tile, 0.5)))(x)[0] == -0.5


def test_a_graph_follows_the_context_that_it_is_called_in():
    function, x = compiled(lambda x: block_sums(x).flip(0), dynamic=True), torch.ones(7)
    assert function(x).tolist() == [3, 4]
    with tk.gen.TestLaunchContext({B: 3}) as context:
        assert function(x).tolist() == [1, 3, 3]
    assert [launch.grid for launch in context.launches] == [(3,)]
    assert function(x).tolist() == [3, 4]


def test_a_context_inside_a_compiled_function():
    def function(x):
        with tk.gen.LaunchContext({B: 3}):
            y = block_sums(x + 1)
        return block_sums.bind({B: 4})(y * 2), y

    got = compiled(function, fullgraph=False)(torch.zeros(7))
    assert [x.tolist() for x in got] == [[14], [3, 3, 1]]


@with_dynamic_outputs
def test_autotuning_may_decide_a_size():
    tuned = tk.autotune({B: [3, 4]})(block_sums)
    function = compiled(lambda x: (tuned(x).sum(), tuned(x)), dynamic=True)
    total, parts = function(torch.ones(24))
    assert (total, len(parts)) == (24, 24 // tuned.best_config[B])


@with_dynamic_outputs
def test_sizes_that_depend_on_data():
    function, x = compiled(lambda x: affine(x[x[:, 0] > 0])), normal(9, 5)
    assert_close(function(x), 2 * x[x[:, 0] > 0])


def test_numpy_arrays_break_the_graph():
    function = compiled(lambda x, bias: affine(x + 1, bias) + 1, fullgraph=False)
    assert function(torch.zeros(1, 2), np.float32([1, 2])).tolist() == [[4, 5]]


def test_a_wrong_shape_is_named():
    with pytest.raises(Exception, match="dim 0 of `bias` is 4"):
        compiled(lambda x, bias: affine(x, bias), dynamic=True)(normal(3, 5), normal(4))


def test_bind_inside_a_compiled_function():
    function = compiled(
        lambda x, size: block_sums.bind({B: 2}).bind({B: size})(x),
        dynamic=True,
        fullgraph=TRACES_DICTS_OF_SYMBOLS,
    )
    assert [function(torch.ones(7), size).tolist() for size in (3, 4)] == [[3, 3, 1], [4, 3]]
    _, kernel = compiled(
        lambda x: (x + 1, block_sums.bind({B: 3})), fullgraph=TRACES_DICTS_OF_SYMBOLS
    )(torch.ones(1))
    assert kernel(torch.ones(7)).tolist() == [3, 3, 1]


@dataclasses.dataclass(frozen=True)
class Times:
    factor: int = 1

    def __call__(self, tile):
        return tile * self.factor


def test_a_const_object_that_is_made_outside_or_inside():
    x, outside = torch.ones(2), compiled(lambda x, times: applied(x, (times, 0)))
    inside = compiled(lambda x, shift: applied(x, (Times(4), shift)), fullgraph=False)
    with tk.gen.DebugLaunchContext():
        assert [outside(x, Times(factor))[0] for factor in (2, 3)] == [2, 3]
        assert inside(x, 1)[0] == 5


def closure(factor):
    return lambda tile, unused=None: tile * factor


Pair = collections.namedtuple("Pair", "function shift")


@pytest.mark.parametrize(
    "make",
    [
        lambda n: (functools.partial(closure(n), unused=1), 0),
        lambda n: (lambda tile, n=n: tile * n, 0),
        lambda n: (Times(n).__call__, 0),
        lambda n: Pair(closure(n), 0),
        lambda n: Pair(tkl.abs, n - 1),
    ],
    ids=["partial", "default", "method", "named closure", "named number"],
)
def test_consts_that_share_their_code_do_not_share_a_graph(make):
    function = compiled(lambda x, const: applied(x, const) + 1, "eager", fullgraph=False)
    with tk.gen.DebugLaunchContext():
        assert [function(torch.ones(1), const).item() for const in (make(2), make(3))] == [3, 4]


def test_an_autotuned_size_breaks_the_graph_where_pytorch_allows_none():
    tuned = tk.autotune({B: [3, 4]})(block_sums)
    assert compiled(lambda x: tuned(x + 1).sum(), fullgraph=False)(torch.ones(24)) == 48


def test_transforms_inside_a_compiled_function():
    x = normal(3, 5)
    assert_close(compiled(torch.func.grad(lambda x: affine(x).sum()))(x), torch.full_like(x, 2))
    with pytest.raises(RuntimeError, match="`x` has a forward-mode tangent"):
        compiled(lambda x: torch.func.jvp(lambda x: affine(x), (x,), (x,)), fullgraph=False)(x)


@pytest.mark.thorough
def test_launches_that_outlast_the_limit_on_recompiles():
    """After a break, PyTorch compiles each of our frames by itself, until it gives up on them."""

    @torch.compile(backend="eager")
    def function(x, kernel, const):
        return kernel(x + 1, const)

    with torch._dynamo.config.patch(recompile_limit=2), tk.gen.DebugLaunchContext():
        assert function(np.zeros(1, np.float32), applied, (tkl.abs, 0)) == 1
        for n in [*range(5)] * 2:
            for x in torch.zeros(1), np.zeros(1, np.float32):
                assert function(x, applied.bind({B: n}), (Times(n).__call__, 0)) == n
                assert function(x, applied, (Times(n), 0)) == n
