"""What a target cannot do is refused on the user's line. No device is needed."""

import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.lang import InputBuffer, KernelBuffer, OutputBuffer
from tests.launching import B, N, T


def refusal(target, kernel, *args):
    with tk.gen.TestLaunchContext(target=target, run=False), pytest.raises(tk.Error) as caught:
        kernel(*args)
    return str(caught.value)


def accepts(target, kernel, *args):
    with tk.gen.TestLaunchContext(target=target, run=False) as context:
        kernel(*args)
    return "stream.executable" in context.launches[0].mlir


@pytest.mark.parametrize("target", ["metal", "vulkan"])
def test_f64(target):
    @tk.gen.kernel(1)
    def precise(x: InputBuffer[N, tkl.f32], y: OutputBuffer[N, tkl.f32]):
        wide = tkl.to_dtype(x[:], tkl.f64)
        y[:] = wide * wide

    message = refusal(target, precise, np.ones(3, np.float32))
    assert f"the target {target} cannot compute with f64. Use f32." in message
    assert "wide = tkl.to_dtype(x[:], tkl.f64)" in message
    assert accepts("cuda:sm_80", precise, np.ones(3, np.float32))


def test_an_f64_scalar_is_refused_where_it_is_used():
    @tk.gen.kernel(1)
    def fill(value: tkl.f64, y: OutputBuffer[3, tkl.f32]):
        y[:] = value

    assert "y[:] = value" in refusal("metal", fill, 1.0)


@tk.gen.thread(1)
def total(x: KernelBuffer[N, T]):
    tkl.atomic_add(x, 0, 1)


@pytest.mark.parametrize(
    ("dtype", "name"),
    [(np.int64, "i64"), (np.uint8, "u8"), (np.float16, "f16"), (np.float32, "f32")],
)
def test_atomics(dtype, name):
    message = refusal("metal", total, np.ones(3, dtype))
    assert (
        f"has no tkl.atomic_add on {name}, the dtype of `x`. It has one on i32 and u32" in message
    )
    assert "tkl.atomic_add(x, 0, 1)" in message
    assert accepts("hip:gfx942", total, np.ones(3, dtype))


def test_a_tile_too_large_for_shared_memory_names_its_constant_and_the_limit():
    @tk.gen.thread(1, constants={B: 1 << 17, tkl.sym.OTHER: 3})
    def reverse(x: KernelBuffer[N, tkl.f32]):
        block = tkl.load(x, (0,), (B,))
        tkl.store(x, (0,), block[::-1])

    x = np.ones(5, np.float32)
    message = refusal("cuda:sm_90", reverse, x)
    assert "512.0 KiB for each program, and the limit on cuda:sm_90 is 227 KiB" in message
    assert "Lower B (now 131072):" in message
    assert "block = tkl.load(x, (0,), (B,))" in message
    assert accepts("cuda:sm_90", reverse.bind({B: 1 << 16}, on="gpu"), x)


def test_a_size_that_comes_from_the_arguments_is_not_one_to_lower():
    @tk.gen.thread(1)
    def reverse(x: KernelBuffer[N, tkl.f32]):
        x[:] = x[:][::-1]

    message = refusal("metal", reverse, np.ones(1 << 17, np.float32))
    assert "the limit on metal is 32 KiB. Use smaller tiles" in message


@pytest.mark.parametrize("chip", ["gfx906", "gfx1010"])
def test_a_chip_that_iree_does_not_know(chip):
    with pytest.raises(tk.Error, match=f"HIP targets are gfx908, .* but got '{chip}'"):
        accepts(f"hip:{chip}", total, np.ones(3, np.int32))


def test_a_tile_too_large_for_the_threads():
    @tk.gen.thread(1, constants={B: 1 << 20})
    def repeat(x: KernelBuffer[N, tkl.f32]):
        block = tkl.load(x, (0,), (B,))
        for _ in range(N):
            block = block * block
        tkl.store(x, (0,), block)

    message = refusal("metal", repeat, np.ones(5, np.float32))
    assert "16.0 KiB for each thread, and the limit on metal is 8 KiB. Lower B" in message


def test_more_scalars_than_vulkan_can_pass():
    names = [f"s{n}" for n in range(17)]
    scope = {"tkl": tkl}
    parameters = ", ".join(f"{name}: tkl.i64" for name in names)
    exec(
        f"def many(y: tkl.OutputBuffer[1, tkl.i64], {parameters}): y[0] = {'+'.join(names)}", scope
    )
    kernel = tk.gen.kernel(1)(scope["many"])
    assert "take 34 32-bit words, but the limit is 32" in refusal("vulkan", kernel, *range(17))
    assert accepts("cuda:sm_80", kernel, *range(17))


@pytest.mark.parametrize("target", ["cuda:sm_80", "hip:gfx942", "metal"])
def test_more_buffers_than_irees_driver_binds(target, tmp_path):
    names, scope = [f"x{n}" for n in range(16)], {"In": InputBuffer[N], "Out": OutputBuffer[N]}
    exec(f"def many({': In, '.join(names)}: In, y: Out): y[:] = {'[:] + '.join(names)}[:]", scope)
    kernel = tk.gen.kernel(1)(scope["many"])
    with pytest.raises(tk.LimitError, match=r"`many` has 17 buffers, .* driver takes at most 16"):
        kernel.export(tmp_path / "many.vmfb", target=target)
    assert not list(tmp_path.iterdir())
