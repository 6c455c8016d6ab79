"""Atomic updates on every dtype that a buffer can have."""

import numpy as np
import pytest

import shark_tk.lang as tkl
from tests.devices import GPU
from tests.numerics.checking import DTYPES, launch, operand_pairs

STORED = [dtype for dtype in DTYPES if dtype.bits != 4]
UPDATES = [(tkl.atomic_add, np.add), (tkl.atomic_max, np.maximum), (tkl.atomic_min, np.minimum)]


def atomic_dtypes(mode, dtypes):
    """Vulkan refuses the others."""
    return [dtype for dtype in dtypes if (mode, GPU) != ("gpu", "vulkan") or dtype.bits == 32]


def comparable(x):
    """NumPy's assertions do not know that NaN is special in ml_dtypes' types."""
    return x if x.dtype.kind in "biu" else x.astype(np.float64)


@pytest.mark.parametrize(("atomic", "reference"), UPDATES, ids=["add", "max", "min"])
@np.errstate(all="ignore")
def test_each_dtype_combines_and_returns_the_old_value(mode, atomic, reference):
    dtypes = atomic_dtypes(mode, STORED)
    pairs = [operand_pairs(dtype) for dtype in dtypes]
    rows = [np.stack([a, b]) for a, b in pairs]

    def body(*buffers):
        for buffer in buffers:
            buffer[1, :] = atomic(buffer, tkl.s_[0, :], buffer[1, :])

    launch(body, [], rows)
    for dtype, (a, b), (new, old) in zip(dtypes, pairs, rows, strict=True):
        np.testing.assert_array_equal(comparable(new), comparable(reference(a, b)), dtype.name)
        np.testing.assert_array_equal(old.view(np.uint8), a.view(np.uint8), dtype.name)


def test_an_update_whose_result_is_the_same_whatever_it_finds(mode):
    """Such an update folds to a constant, which a compare-and-swap loop must still store."""
    cases = [
        (tkl.atomic_add, tkl.bool, True),
        (tkl.atomic_min, tkl.bool, False),
        (tkl.atomic_max, tkl.u8, 255),
        (tkl.atomic_min, tkl.u32, 0),
        (tkl.atomic_max, tkl.i32, 2**31 - 1),
        *((tkl.atomic_max, x, np.nan) for x in (tkl.f8e5m2, tkl.bf16, tkl.f16, tkl.f32, tkl.f64)),
    ]
    cases = [x for x in cases if atomic_dtypes(mode, [x[1]])]
    starts = [0 if constant is True else 1 for *_, constant in cases]
    rows = [
        np.array([x, 1 - x], dtype.numpy) for x, (_, dtype, _) in zip(starts, cases, strict=True)
    ]

    def body(*buffers):
        for buffer, (atomic, _, constant) in zip(buffers, cases, strict=True):
            buffer[1] = atomic(buffer, 0, constant)

    launch(body, [], rows)
    for row, start, (*_, constant) in zip(rows, starts, cases, strict=True):
        np.testing.assert_array_equal(comparable(row), [constant, start])


def test_no_update_is_lost_among_programs(mode):
    """Neighbouring narrow elements share a word, and every program hits each one several times."""
    programs = 20 if mode == "debugger" else 20_000
    dtypes = atomic_dtypes(mode, [tkl.u8, tkl.i16, tkl.i32, tkl.u64, tkl.f32, tkl.f64])
    counts = [np.zeros(3, dtype.numpy) for dtype in dtypes]
    counter, tickets = np.zeros(1, np.int32), np.zeros(programs, np.int64)

    def body(counter, tickets, *counts):
        tickets[tkl.program_id(0)] = tkl.atomic_add(counter, 0, 1)
        for buffer in counts:
            tkl.atomic_add(buffer, tkl.arange(7) % 3, 1)

    launch(body, [], [counter, tickets, *counts], programs)
    np.testing.assert_array_equal(np.sort(tickets), np.arange(programs))
    for count in counts:
        np.testing.assert_array_equal(count, (np.array([3, 2, 2]) * programs).astype(count.dtype))


def test_a_masked_or_out_of_range_update_is_dropped(mode):
    indices = np.array([0, 1, -1, 3, 2, 1 << 40])
    memory, old = np.array([9, 10, 20, 30, 9], np.float32), np.full(6, -1, np.float32)

    def body(indices, totals, old):
        old[:] = tkl.atomic_add(totals, indices[:], 0.5, where=indices[:] != 1)

    launch(body, [indices], [memory[1:4], old])
    np.testing.assert_array_equal(memory, [9, 10.5, 20, 30.5, 9])
    np.testing.assert_array_equal(old, [10, 0, 0, 0, 30, 0])


@pytest.mark.parametrize(
    "dtype", [tkl.i32, pytest.param(tkl.f32, marks=pytest.mark.thorough)], ids=str
)
def test_exchanges_lose_nothing_and_one_swap_wins(mode, dtype):
    def body(held, claims, olds, won):
        p = tkl.program_id(0)
        olds[p] = tkl.atomic_xchg(held, 0, p + 1)
        found = tkl.atomic_cas(claims, tkl.arange(4), 0, p + 1, where=tkl.arange(4) != 2)
        won[p, :] = found == 0

    held, claims, olds = (np.zeros(n, dtype.numpy) for n in (1, 3, 50))
    won = np.zeros((50, 4), np.int32)
    claims[1] = -1
    if (mode, GPU) == ("gpu", "vulkan"):
        with pytest.raises(TypeError, match=r"has no tkl\.atomic_xchg"):
            launch(body, [], [held, claims, olds, won], programs=50)
        return
    launch(body, [], [held, claims, olds, won], programs=50)
    assert sorted([*olds, *held]) == list(range(51))
    assert claims.tolist() == [won[:, 0].argmax() + 1, -1, 0]
    assert won.sum(0).tolist() == [1, 0, 50, 50]  # an element that is skipped gives 0
