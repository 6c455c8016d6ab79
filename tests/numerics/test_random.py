"""tkl.rand and tkl.randn, against a plain Philox4x32-10."""

import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from tests.numerics.checking import Case, check, launch

N = tkl.sym.N


def philox(counter, key):
    for _ in range(10):
        high0, low0 = divmod(0xD2511F53 * counter[0], 2**32)
        high1, low1 = divmod(0xCD9E8D57 * counter[2], 2**32)
        counter = high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0
        key = (key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32
    return counter


def uniform(seed, offsets, word=0):
    def halves(number):
        return divmod(int(number) % 2**64, 2**32)[::-1]

    words = [philox((*halves(offset), 0, 0), halves(seed))[word] for offset in offsets]
    return ((np.array(words) >> 8) / 2**24).astype(np.float32)


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ([0] * 4, [0] * 2, (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        ([2**32 - 1] * 4, [2**32 - 1] * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
)
def test_the_reference_gives_the_known_answers_of_random123(counter, key, expected):
    assert philox(counter, key) == expected


def test_rand_takes_any_integer_as_seed_and_offset(mode):
    offsets = np.array([*range(30), -1, -(2**63), 2**32, 2**32 - 1, 2**63 - 1])
    narrow = offsets.astype(np.int32)
    cases = {
        "known answer": Case(lambda o, n: tkl.rand(0, 0), np.float32(0x6627E8 / 2**24)),
        "large seed": Case(lambda o, n: tkl.rand(2**64 - 3, o), uniform(-3, offsets)),
        "negative seed": Case(lambda o, n: tkl.rand(-3, n), uniform(-3, narrow)),
        "tile of seeds": Case(
            lambda o, n: tkl.rand(o, 5), np.concatenate([uniform(seed, [5]) for seed in offsets])
        ),
    }
    check([offsets, narrow], cases)


def test_values_and_distributions(mode):
    @tk.gen.thread(1)
    def draw(seed: tkl.u64, out: tkl.OutputBuffer[2, N, tkl.f32]):
        out[0, :] = tkl.rand(seed, tkl.arange(N))
        out[1, :] = tkl.randn(seed, tkl.arange(N))

    seed, out = 0x299F31D0_A4093822, np.zeros((2, 200_003), np.float32)
    draw(seed, out)
    flat, normal = out.astype(np.float64)
    first, second = (uniform(seed, range(100), word).astype(np.float64) for word in (0, 1))
    np.testing.assert_array_equal(flat[:100], first)
    box_muller = np.sqrt(-2 * np.log(1 - first)) * np.cos(2 * np.pi * second)
    np.testing.assert_allclose(normal[:100], box_muller, atol=3e-6)

    # Each bound is about 4 standard errors.
    assert 0 <= flat.min() <= flat.max() < 1
    assert flat.mean() == pytest.approx(0.5, abs=0.003)
    assert normal.mean() == pytest.approx(0, abs=0.01)
    assert normal.var() == pytest.approx(1, abs=0.013)
    assert (normal**4).mean() == pytest.approx(3, abs=0.09)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tkl.rand(0.5, 0),
        lambda x: tkl.randn(0, x),
        lambda x: tkl.rand(2**64, 0),
        lambda x: tkl.rand(-(2**63) - 1, 0),
    ],
)
def test_a_seed_or_offset_must_be_an_integer_of_64_bits(mode, function):
    with pytest.raises(tk.Error, match=r"must be an integer|does not fit"):
        launch(lambda x: function(x[:]), [], [np.zeros(3, np.float32)])
