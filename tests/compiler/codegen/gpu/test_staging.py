"""Tiles of 64 KiB, whose elements pass between threads through 32 KiB of shared memory."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.lang import InputBuffer, OutputBuffer
from tests.compiler.codegen.gpu.test_threads import whole_numbers
from tests.devices import gpu_device

LONG, SIDE = 16384, 128
Square = InputBuffer[SIDE, SIDE, tkl.f32]


@pytest.fixture(autouse=True)
def _little_shared_memory(gpu, monkeypatch):
    target = dataclasses.replace(gpu_device()._target, shared_bytes=32 << 10)
    monkeypatch.setitem(vars(gpu_device()), "_target", target)


def test_one_element_a_slice_and_a_gather(last_schedule):
    @tk.gen.kernel(1)
    def pick(
        x: InputBuffer[LONG, tkl.f32], at: InputBuffer[50, tkl.i32], y: OutputBuffer[50, tkl.f32]
    ):
        running = tkl.cumsum(x[:], 0)
        y[:] = running[at[:]] + running[9000:8900:-2] - running[-1]

    x, at = whole_numbers(LONG), np.linspace(-300, LONG + 300, 50).astype(np.int32)
    running = x.cumsum()
    gathered = np.where((at >= 0) & (at < LONG), running[at % LONG], 0)
    assert_array_equal(pick(x, at), gathered + running[9000:8900:-2] - running[-1])
    assert ", stages s" in last_schedule()


def test_a_carried_tile_and_its_transpose(last_schedule):
    @tk.gen.kernel(1)
    def mix(x: Square, y: OutputBuffer[SIDE, SIDE, tkl.f32]):
        tile = x[:, :]
        for _ in tkl.range(2):
            tile = tile + 2 * tile.T
        y[:, :] = tile

    x = whole_numbers(SIDE, SIDE)
    assert_array_equal(mix(x), 5 * x + 4 * x.T)
    assert ", stages s" in last_schedule()


def test_a_carried_tile_that_a_product_and_a_scan_would_lay_out_differently(last_schedule):
    @tk.gen.kernel(1)
    def alternate(x: Square, y: OutputBuffer[SIDE, SIDE, tkl.f32]):
        tile = x[:, :]
        for iteration in tkl.range(3):
            tile = tkl.cumsum(tile, 1) if iteration == 1 else tkl.dot(x[:, :2], x[:2, :], tile)
        y[:, :] = tile

    x = whole_numbers(SIDE, SIDE)
    product = x[:, :2] @ x[:2, :]
    assert_array_equal(alternate(x), (x + product).cumsum(1) + product)
    assert ", stages s" in last_schedule()


def test_a_product_as_the_operand_of_others(last_schedule):
    @tk.gen.kernel(1)
    def chain(x: Square, y: OutputBuffer[SIDE, 8, tkl.f32]):
        hidden = tkl.maximum(x[:, :4] @ x[:4, :], 0)
        y[:, :] = hidden @ x[:, :8] + hidden @ x[:, 8:9]

    x = whole_numbers(SIDE, SIDE)
    hidden = np.maximum(x[:, :4] @ x[:4, :], 0)
    assert_array_equal(chain(x), hidden @ x[:, :8] + hidden @ x[:, 8:9])
    assert ", stages s" in last_schedule()
