"""Files that earlier releases exported. Every release must open them."""

import hashlib
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shark_tk as tk
import shark_tk.lang as tkl
from tests.devices import needs_avx2
from tests.launching import ramp

VERSION_1 = Path(__file__).parents[1] / "gen" / "stored" / "version1.vmfb"
VERSION_2 = VERSION_1.with_name("version2.vmfb")


def test_version_1_is_the_original():
    digest = hashlib.sha256(VERSION_1.read_bytes()).hexdigest()
    assert digest == "e8f2f17c4e5e18d48ed414a54955c63f92d779118938ebbd5819a21e7cc40efe"


@needs_avx2
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_version_1_runs(dtype):
    affine, a, b = tk.load(VERSION_1), ramp(9, 6, dtype=dtype) % 5, 2 - ramp(6, 5, dtype=dtype) % 7
    y, scalars = affine(a, b, 9)
    assert y.dtype == dtype
    assert_array_equal(y, abs(3 * a @ b))
    assert scalars.tolist() == [np.inf, 2.0**63, 1, 0, 0, 0, 0]
    given = {"scale": 2, "offset": 0.1, "seed": 7, "flag": False}
    with tk.Device("cpu").create_stream() as stream:
        y, scalars = affine(a, b, 2, ramp(5), options=("scaled", 2, tkl.f32, tkl.abs), **given)
        stream.sync()
    assert_array_equal(y, [*abs(4 * (a[:2] @ b + ramp(5))), *np.zeros((7, 5))])
    assert scalars[:3].tolist() == [0.1, 7, 0]


@needs_avx2
def test_version_1_keeps_its_checks():
    affine = tk.load(VERSION_1)
    for args, options, message in [
        ((ramp(2, 2), ramp(2, 3), 1), {}, "requires `N % 2 == 0`"),
        ((ramp(2, 2), ramp(2, 5), 3), {}, "requires `ROWS <= M`"),
        ((ramp(2, 2), ramp(3, 5), 1), {}, "dim 0 of `b` is 3"),
        ((np.ones((2, 2)), np.ones((2, 5)), 1), {}, "no variant of `affine` for T=f64"),
        ((ramp(2, 2), ramp(2, 5), 1), {"options": ()}, "no variant"),
        ((ramp(2, 2), ramp(2, 5), 1), {"seed": -1}, "cannot hold -1"),
    ]:
        with pytest.raises(tk.Error, match=message):
            affine(*args, **options)


def test_version_2_is_the_original():
    digest = hashlib.sha256(VERSION_2.read_bytes()).hexdigest()
    assert digest == "410ac7c6c0b0d4efc4a594c18a4845ee98064b745fd2521c8a55eae690a4a88e"


@needs_avx2
def test_version_2_runs():
    affine, x, weight = tk.load(VERSION_2), ramp(2, 1, 3, 5), ramp(5)
    assert_array_equal(affine(x[0, 0], weight), x[0, 0] * weight)
    assert_array_equal(affine(x, weight, ramp(4)), x * weight + ramp(4, 1, 1))
    with pytest.raises(tk.Error, match="do not broadcast"):
        affine(x, weight, ramp(3, 1))
