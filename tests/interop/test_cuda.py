"""Launches on PyTorch's CUDA tensors. They need a card, so only `make test-gpu` runs them."""

import concurrent.futures

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import shark_tk as tk
import shark_tk.lang as tkl
from examples import custom_op_cuda
from shark_tk import kernels
from tests.devices import GPU, IS_SIMULATED
from tests.interop.kernels import affine, affine_reference, normal, pairs, pairs_reference
from tests.kernels import comparing
from tests.kernels.cases import CASES
from tests.launching import M, N, copy, run_python, scaled, two_outputs

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        GPU != "cuda" or IS_SIMULATED, reason="needs an NVIDIA card: run `make test-gpu`"
    ),
]
REPEATS = 4  # the third launch is the first that native code makes


def on_card(*shape, **options):
    return normal(*shape, **options).cuda()


def delay():
    """Keeps the current stream busy for a good part of a second."""
    torch.cuda._sleep(500_000_000)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_the_library_forward_and_backward(name, dtype):
    case = CASES[name]
    inputs = case.inputs(dtype)
    results = comparing.evaluate(lambda *xs: case.call(kernels, *xs), [x.cuda() for x in inputs])
    assert all(x.is_cuda for x in results)
    exact = comparing.exactly(case.call, inputs)
    comparing.assert_agree([x.cpu() for x in results], exact, limited_by=dtype)


def test_a_launch_joins_the_current_stream_and_does_not_wait():
    x, stream = on_card(8, 100), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        stream.wait_stream(torch.cuda.default_stream())
        for _ in range(REPEATS):
            scaled(x + 1) - 1
        stream.synchronize()
    for factor, tensor in enumerate([x, on_card(9, 100)]):  # a repeat, and then a new shape
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            delay()
            result = scaled(tensor + 1, factor) - 1
            assert not stream.query()
        stream.synchronize()
        assert_close(result, (tensor + 1) * factor - 1)


def test_a_graph_replays_launches_with_their_temporaries_and_copies():
    x = on_card(5, 9)

    def step():
        sums, _ = pairs(x[:, 1:], 2)  # misaligned, so it is copied
        return kernels.softmax(sums)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [step() for _ in range(REPEATS)] + [affine.bind({tkl.sym.NEW: 1})(x)]
    x.copy_(on_card(5, 9) * 3 + 1)
    graph.replay()
    expected = pairs_reference(x[:, 1:], 2)[0].softmax(-1)
    assert_close(results, [expected] * REPEATS + [2 * x])


def test_a_launch_with_a_host_array_is_refused_in_a_graph():
    x = on_card(2, 4)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        y = x + 1
        with pytest.raises(tk.DeviceError, match="cannot be captured"):
            copy(y, np.zeros((2, 4), np.float32))


def test_torch_compile_puts_a_kernel_in_its_graphs():
    compiled = torch.compile(lambda x: affine(x, None, 3) + 1, mode="reduce-overhead")
    for step in range(REPEATS):
        x = on_card(4, 50) + step
        assert_close(compiled(x), 3 * x + 1)
    assert torch.Tag.cudagraph_unsafe not in affine.torch_op(x)[0].tags


def test_the_example_operator():
    custom_op_cuda.check("cuda")


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x[:, 4:],
        lambda x: x[:, 1:],
        lambda x: x.flatten()[1:61].view(5, 12),
        lambda x: x[::2, ::3],
        lambda x: x.T,
        lambda x: x[:0],
        lambda x: x[:, :0],
    ],
    ids=["whole", "slice", "misaligned slice", "misaligned", "steps", "T", "no rows", "no columns"],
)
def test_views_are_read_and_written(view):
    x, y = on_card(6, 12), torch.zeros(6, 12, device="cuda")
    for step in range(REPEATS):
        x += step
        expected = y.clone()
        view(expected).copy_(view(x))
        copy(view(x), view(y))
        assert_close((y, scaled(view(x), step)), (expected, view(x) * step), rtol=0, atol=0)


def test_a_repeat_checks_alignment_and_overlap_again():
    memory, z = on_card(200), torch.zeros(4, 8, device="cuda")
    for first, second in [(0, 64)] * REPEATS + [(1, 64), (0, 65), (0, 8), (64, 64)]:
        x, y = (memory[start : start + 32].view(4, 8) for start in (first, second))
        expected = x.flip(0), z + x
        two_outputs(x, y, z)
        assert_close((y, z), expected, rtol=0, atol=0)
    with pytest.raises(tk.Error, match="both written"):
        two_outputs(x, z, z)


def test_a_thread_that_has_not_used_cuda():
    x, bias = on_card(3, 7), on_card(7)
    for _ in range(REPEATS):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            assert_close(pool.submit(affine, x, bias).result(), affine_reference(x, bias))


def test_an_array_that_shares_a_tensors_memory_sees_a_queued_launch():
    x, y = on_card(2, 8), torch.zeros(2, 8, device="cuda")
    shared = tk.asarray(y, copy=False)
    for step in range(REPEATS):
        x += step
        expected = x.cpu().numpy()
        delay()
        copy(x, y)
        np.testing.assert_array_equal((scaled(shared, 1) if step % 2 else shared).numpy(), expected)
    delay()
    copy(x, y)
    tk.Device("cuda").sync()
    assert torch.cuda.current_stream().query()


def test_more_programs_than_one_axis_of_the_grid_holds():
    @tk.gen.kernel(M, N)
    def numbered(like: tkl.InputBuffer[M, N, tkl.i8], y: tkl.OutputBuffer[M, N, tkl.i32]):
        y[tkl.program_id(0), tkl.program_id(1)] = tkl.program_id(0) * N + tkl.program_id(1)

    like = torch.empty(70_001, 301, dtype=torch.int8, device="cuda")
    expected = torch.arange(like.numel(), dtype=torch.int32, device="cuda").view_as(like)
    assert torch.equal(numbered(like), expected)
    assert torch.equal(scaled(expected), 2 * expected)


def test_an_array_of_more_than_2_to_the_32_elements():
    x = torch.zeros(1 << 12, (1 << 20) + 16, dtype=torch.int8, device="cuda")
    x[-1, -5:] = 3
    y = scaled(x)
    assert (y[-1, -6:].tolist(), int(y[0].max())) == ([0, 6, 6, 6, 6, 6], 0)


def test_autotuning():
    B = tkl.sym.B

    @tk.autotune([{B: 64}, {B: 1024}])
    @tk.gen.kernel(tkl.cdiv(N, B))
    def negated(x: tkl.InputBuffer[N, tkl.f32], y: tkl.OutputBuffer[N, tkl.f32]):
        at = tkl.program_id(0) * B
        y[at : at + B] = -x[at : at + B]

    x = on_card(100_000)
    assert_close([negated(x) for _ in range(REPEATS)], [-x] * REPEATS)


def test_a_process_exits_with_launches_queued(tmp_path):
    source = """
        import torch
        from tests.launching import scaled

        x = torch.ones(4096, 1024, device="cuda")
        print(scaled(x).max().item(), flush=True)
        for _ in range(200):
            scaled(x)
    """
    assert run_python(tmp_path, source) == "2.0"
