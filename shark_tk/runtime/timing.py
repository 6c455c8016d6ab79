"""Times a function."""

from __future__ import annotations

import math
import numbers
import time
from collections.abc import Callable

from shark_tk.errors import BadTypeError, BadValueError
from shark_tk.runtime.devices import foreign_streams
from shark_tk.runtime.devices.device import Stream

_WARM_UP_SHARE = 0.2
_SAMPLE_SECONDS = 200e-6  # long enough that reading the clock does not count
_LEAST_SAMPLES = 3


def benchmark(function: Callable[[], object], *, seconds: float = 0.2) -> float:
    """The median time of a call, in seconds.

    The first call, which may compile, is not counted, and nor is a short warm-up. Work that a call
    queues on the current stream, or on PyTorch's, is counted.

    Args:
        function: What to call, with no arguments.
        seconds: About how long to measure for.

    Example:
        >>> x = np.ones(1000, np.float32)
        >>> tk.benchmark(lambda: kernels.add(x, x), seconds=0.01) > 0
        True
    """
    if not callable(function):
        raise BadTypeError(
            "tk.benchmark takes a function to call, as in `tk.benchmark(lambda: kernel(x, y))`, "
            f"but got {type(function).__name__}"
        )
    check_seconds("seconds", seconds)
    if math.isinf(seconds):
        raise BadValueError("`seconds` must be finite")
    function()
    typical = median(_samples(function, 1, seconds * _WARM_UP_SHARE, 1))
    calls = math.ceil(_SAMPLE_SECONDS / max(typical, 1e-8))
    return median(_samples(function, calls, seconds, _LEAST_SAMPLES))


def check_seconds(name: str, seconds: object) -> None:
    if not isinstance(seconds, numbers.Real) or isinstance(seconds, bool):
        raise BadTypeError(f"`{name}` must be a number of seconds, but got {seconds!r}")
    if not float(seconds) >= 0:
        raise BadValueError(f"`{name}` must be zero or more seconds, but got {seconds}")


def median(times: list[float]) -> float:
    return sorted(times)[len(times) // 2]


def _samples(function: Callable[[], object], calls: int, seconds: float, least: int) -> list[float]:
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(samples) < least:
        for _ in range(calls):
            function()
        if stream := Stream.current():
            stream.sync()
        foreign_streams.wait_for_all()
        samples.append((time.perf_counter() - start) / calls)
    return samples
