"""A branch that updates a tile in place, and those that must not."""

import re

import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from tests.schedules import stages_of

M = tkl.sym.M
SIZE = 16


def masked(xp, tile, test):
    if test:
        tile = xp.where(tile > 0, tile, -1)
    return tile


def old_is_read_later(xp, tile, test):
    return masked(xp, tile, test) + tile


def transposed(xp, tile, test):
    if test:
        tile = tile.T + 1
    return tile


def read_twice(xp, tile, test):
    first, second = tile, tile
    if test:
        first, second = tile + 1, tile * 2
    return first - 3 * second


def swapped(xp, tile, test):
    other = tile @ tile
    if test:
        tile, other = other, tile
    return tile - 3 * other


def from_outside_a_loop(xp, tile, test):
    total = tile * 0
    for _ in range(3) if xp is np else tkl.range(3):
        new = tile
        if test:
            new = tile + 1
        total = total + new
    return total


@pytest.mark.parametrize(
    ("body", "copies"),
    [
        (masked, False),
        (old_is_read_later, True),
        (transposed, True),
        (read_twice, True),
        (swapped, True),
        (from_outside_a_loop, True),
    ],
)
def test_a_tile_that_one_arm_passes_on_is_copied_only_if_it_must_be(body, copies):
    @tk.gen.kernel(M)
    def kernel(x: tkl.InputBuffer[M, SIZE, SIZE], out: tkl.OutputBuffer[M, SIZE, SIZE]):
        i = tkl.program_id(0)
        out[i] = body(tkl, x[i] @ x[i], i == 1)

    x = np.random.default_rng(0).integers(-3, 4, (2, SIZE, SIZE)).astype(np.float32)
    np.testing.assert_array_equal(kernel(x), [body(np, x[i] @ x[i], i == 1) for i in range(2)])
    _, _, otherwise = stages_of(kernel, x)["plan.txt"].partition("else\n")
    assert bool(re.match(r" {4,}nest", otherwise)) == copies
