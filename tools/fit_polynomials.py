"""Fits the polynomials of the math functions, and prints the module that holds them.

python tools/fit_polynomials.py > shark_tk/compiler/codegen/math/coefficients.py
"""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import mpmath as mp
import numpy as np

mp.mp.dps = 80
_POINTS = 300
_MOST_EXCHANGES = 30

_HEADER = '''"""Polynomial coefficients, lowest power first. Written by tools/fit_polynomials.py.

Each is a minimax fit by Remez exchange, weighted to minimise the relative error of the function
that uses it. Coefficients are rounded one at a time, and the rest fitted again after each.
The errors are those of the fit alone, in units of 2**-24 for f32 and 2**-53 for f64.
"""

from shark_tk.ir.dtypes import f32, f64
'''


@dataclass(frozen=True)
class Fit:
    name: str
    meaning: str
    target: Callable[[Any], Any]
    weight: Callable[[Any], Any]  # the function's relative error per unit of the polynomial's
    interval: tuple[float, float]
    terms: dict[int, int]  # by the width of the float


def _atanh_tail(z: Any, skipped: int) -> Any:
    """The series of 2 atanh(s) / s in z = s**2, less its first terms, over z**skipped."""
    whole = 2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z)
    return (whole - sum(2 * z**k / (2 * k + 1) for k in range(skipped))) / z**skipped


def _scaled_erfc(y: Any) -> Any:
    return (1 + 2 * y) * mp.exp(y**2) * mp.erfc(y)


def _erf(name: str, limit: float, terms: dict[int, int]) -> Fit:
    return Fit(
        name,
        "erf(x) = -expm1(x P(x) - x)",
        lambda x: mp.log(mp.erfc(x)) / x + 1,
        lambda x: x * mp.erfc(x) / mp.erf(x),
        (0, limit),
        terms,
    )


FITS = (
    Fit(
        "EXP",
        "exp(x) = 1 + x P(x)",
        lambda x: mp.expm1(x) / x,
        lambda x: x / mp.exp(x),
        (-0.3466, 0.3466),
        {32: 5, 64: 11},
    ),
    Fit(
        "EXP2",
        "2**x = 1 + x P(x)",
        lambda x: (2**x - 1) / x,
        lambda x: x / 2**x,
        (-0.5, 0.5),
        {32: 5, 64: 11},
    ),
    Fit(
        "EXPM1",
        "expm1(x) = x + x**2 P(x)",
        lambda x: (mp.expm1(x) - x) / x**2,
        lambda x: x**2 / mp.expm1(x),
        (-0.3466, 0.3466),
        {32: 5, 64: 10},
    ),
    Fit(
        "ATANH",
        "2 atanh(s) = 2 s + s x P(x), with x = s**2",
        lambda x: _atanh_tail(x, 1),
        lambda x: x / 2,
        (0, 0.02944),
        {32: 3, 64: 7},
    ),
    Fit(
        "ATANH_TAIL",
        "2 atanh(s) = 2 s + 2 s**3 / 3 + s x**2 P(x), with x = s**2",
        lambda x: _atanh_tail(x, 2),
        lambda x: x**2 / 2,
        (0, 0.02944),
        {64: 7},
    ),
    Fit(
        "SIN",
        "sin(r) = r + r x P(x), with x = r**2",
        lambda x: (mp.sinc(mp.sqrt(x)) - 1) / x,
        lambda x: x / mp.sinc(mp.sqrt(x)),
        (0, 0.625),
        {32: 3, 64: 6},
    ),
    Fit(
        "COS",
        "cos(r) = 1 + x P(x), with x = r**2",
        lambda x: (mp.cos(mp.sqrt(x)) - 1) / x,
        lambda x: x / mp.cos(mp.sqrt(x)),
        (0, 0.625),
        {32: 4, 64: 7},
    ),
    Fit(
        "ATAN",
        "atan(t) = t + t x P(x), with x = t**2",
        lambda x: (mp.atan(mp.sqrt(x)) / mp.sqrt(x) - 1) / x,
        lambda x: x * mp.sqrt(x) / mp.atan(mp.sqrt(x)),
        (0, 1),
        {32: 8, 64: 20},
    ),
    Fit(
        "ERFC",
        "(1 + 2 y) exp(y**2) erfc(y) = 1 + P(x), with x = (y - 4) / (y + 4)",
        lambda x: _scaled_erfc(4 * (1 + x) / (1 - x)) - 1,
        lambda x: 1 / _scaled_erfc(4 * (1 + x) / (1 - x)),
        (-1, 0.74),
        {32: 12, 64: 23},
    ),
    _erf("ERF_F32", 4, {32: 8}),
    _erf("ERF_F64", 6, {64: 23}),
)


def _remez(xs: list[Any], ys: list[Any], weights: list[Any], terms: int) -> list[Any]:
    """The polynomial with the least weighted error on these points."""
    reference = [(2 * k + 1) * len(xs) // (2 * terms + 2) for k in range(terms + 1)]
    for _ in range(_MOST_EXCHANGES):
        rows = [
            [*(xs[i] ** power for power in range(terms)), (-1) ** k / weights[i]]
            for k, i in enumerate(reference)
        ]
        *coefficients, level = mp.lu_solve(rows, [ys[i] for i in reference])
        errors = [
            w * (mp.polyval(coefficients[::-1], x) - y)
            for x, y, w in zip(xs, ys, weights, strict=True)
        ]
        if max(map(abs, errors)) <= abs(level) * 1.01:
            return coefficients
        reference = _alternating_peaks(errors, terms + 1)
    raise ArithmeticError(f"the fit of {terms} terms does not converge")


def _alternating_peaks(errors: list[Any], count: int) -> list[int]:
    peaks = [0]
    for i, error in enumerate(errors):
        if (error > 0) != (errors[peaks[-1]] > 0):
            peaks.append(i)
        elif abs(error) > abs(errors[peaks[-1]]):
            peaks[-1] = i
    while len(peaks) > count:
        sizes = [abs(errors[i]) for i in peaks]
        least = sizes.index(min(sizes))
        if len(peaks) == count + 1 or least in (0, len(peaks) - 1):
            del peaks[0 if sizes[0] < sizes[-1] else -1]
        else:  # a pair, so that the signs still alternate
            first = least - 1 if sizes[least - 1] < sizes[least + 1] else least
            del peaks[first : first + 2]
    return peaks


def solve(fit: Fit, bits: int) -> tuple[list[Any], float]:
    """The rounded coefficients, and their worst error in units of the float's roundoff."""
    float_type = np.float32 if bits == 32 else np.float64
    low, high = map(mp.mpf, fit.interval)
    nodes = (mp.cos(mp.pi * (k + 0.5) / _POINTS) for k in range(_POINTS))
    xs = [(low + high + (low - high) * node) / 2 for node in nodes]
    ys, weights = [fit.target(x) for x in xs], [abs(fit.weight(x)) for x in xs]
    coefficients = []
    for terms in range(fit.terms[bits], 0, -1):
        coefficients.append(float_type(float(_remez(xs, ys, weights, terms)[0])))
        ys = [(y - float(coefficients[-1])) / x for x, y in zip(xs, ys, strict=True)]
        weights = [abs(w * x) for x, w in zip(xs, weights, strict=True)]
    error = max(abs(w * y) for w, y in zip(weights, ys, strict=True))
    return coefficients, float(2 * error / float(np.finfo(float_type).eps))


def _lines() -> Iterator[str]:
    yield _HEADER
    for fit in FITS:
        yield f"# {fit.meaning}, for x in {list(fit.interval)}"
        yield f"{fit.name} = {{"
        for bits in fit.terms:
            coefficients, error = solve(fit, bits)
            yield f"    f{bits}: (  # error {error:.2g}"
            text, indent = ", ".join(map(str, coefficients)) + ",", " " * 8
            yield from textwrap.wrap(text, 100, initial_indent=indent, subsequent_indent=indent)
            yield "    ),"
        yield "}  # fmt: skip"


if __name__ == "__main__":
    print("\n".join(_lines()))
