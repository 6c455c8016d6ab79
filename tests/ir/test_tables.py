"""The tables of dtypes, functions and reductions agree with NumPy, and an unknown name raises."""

import dataclasses
import math

import ml_dtypes
import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.ir import dtypes, functions, ops
from shark_tk.ir.builder import OpBuilder
from shark_tk.ir.dtypes import Encoding, FloatFormat
from shark_tk.lang.tile import operate


@pytest.mark.parametrize("dtype", dtypes.FLOAT_FORMATS, ids=str)
def test_a_float_format_describes_its_numpy_dtype(dtype):
    format, info = dtypes.FLOAT_FORMATS[dtype], ml_dtypes.finfo(dtype.numpy)
    assert (format.exponent_bits, format.mantissa_bits) == (info.nexp, info.nmant)
    assert (1 - format.bias, format.largest) == (info.minexp, float(info.max))
    codes = np.array([format.nan, format.overflow], dtypes.UNSIGNED[dtype.bits].numpy)
    nan, overflow = map(float, codes.view(dtype.numpy))
    assert math.isnan(nan)
    assert overflow == math.inf if format.has_infinity else math.isnan(overflow)


def test_every_dtype_is_exported():
    assert [x for x in dtypes.ALL if x.name not in tkl.__all__] == []


@pytest.mark.parametrize("name", functions.REDUCTIONS)
def test_a_reductions_row_agrees_with_itself(name):
    row = functions.REDUCTIONS[name]
    combiner = functions.FUNCTIONS[row.combiner]
    for dtype in dtypes.OF_NUMPY.values():
        if dtype.kind in combiner.domain.value:
            x = np.array([-3, 0, 1, 2]).astype(dtype.numpy)
            identity = np.array(functions.identity(name, dtype), dtype.numpy)
            assert combiner.numpy(identity, x).tolist() == x.tolist(), dtype
            assert row.numpy(x[2:], 0, x.dtype) == combiner.numpy(x[2], x[3]), dtype


@pytest.mark.parametrize("primitive", [ops.Elementwise("gamma"), ops.Reduce("gamma", ())], ids=repr)
def test_an_operation_with_no_row_is_named(primitive):
    builder = OpBuilder()
    with pytest.raises(tk.CompileError, match="`gamma` has no row"):
        builder.add(primitive, builder.constant(1, dtypes.f32))


def test_a_function_with_no_lowering_is_named(monkeypatch):
    row = dataclasses.replace(functions.FUNCTIONS["floor"], instruction=None)
    monkeypatch.setitem(functions.FUNCTIONS, "unlowered", row)

    @tk.gen.kernel(1)
    def kernel(x: tkl.InputBuffer[4], y: tkl.OutputBuffer[4]):
        y[:] = operate("unlowered", x[:])

    with pytest.raises(tk.CompileError, match="`unlowered` has no lowering for f32"):
        kernel(np.zeros(4, np.float32))


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("float8_e5m2fnuz", FloatFormat(5, 2, 16, Encoding.FNUZ, nan=0x80)),
        ("float8_e3m4", FloatFormat(3, 4, 3, Encoding.IEEE, nan=0x7F)),
    ],
)
@np.errstate(all="ignore")
def test_a_new_fp8_format_converts_by_its_row_alone(name, format, monkeypatch):
    """These two take the paths of the conversions that the exported formats do not."""
    dtype = tkl.DType(name, "float", 8, np.dtype(getattr(ml_dtypes, name)))
    monkeypatch.setitem(dtypes.FLOAT_FORMATS, dtype, format)
    codes = np.arange(256, dtype=np.uint8)
    values = codes.view(dtype.numpy).astype(np.float32)
    ties = (values[1:] + values[:-1]) / 2
    wide = np.concatenate(
        [values, ties, np.nextafter(ties, np.inf), np.float32([1e9, -1e9, -1e-9])]
    )

    @tk.gen.kernel(1)
    def convert(
        bits: tkl.InputBuffer[256, tkl.u8],
        x: tkl.InputBuffer[len(wide)],
        decoded: tkl.OutputBuffer[256],
        encoded: tkl.OutputBuffer[len(wide), tkl.u8],
    ):
        decoded[:] = tkl.bitcast(bits[:], dtype)
        encoded[:] = tkl.bitcast(tkl.to_dtype(x[:], dtype), tkl.u8)

    decoded, encoded = convert(codes, wide)
    assert repr(decoded.tolist()) == repr(values.tolist())
    got, expected = (
        x.astype(np.float32) for x in (encoded.view(dtype.numpy), wide.astype(dtype.numpy))
    )
    assert repr(got.tolist()) == repr(expected.tolist())
