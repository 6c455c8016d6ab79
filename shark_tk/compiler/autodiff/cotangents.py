"""The cotangents of one region's values, as the sweep sums them."""

from __future__ import annotations

from collections.abc import Mapping

from shark_tk.compiler.autodiff.activity import Activity
from shark_tk.compiler.autodiff.forward import Frame
from shark_tk.compiler.autodiff.tapes import TapeBuilder
from shark_tk.compiler.autodiff.terms import cotangent_type
from shark_tk.ir.core import Buffer, Value


class Cotangents:
    """Sums each forward value's cotangent. The values in `tapes` are summed in memory."""

    def __init__(
        self, builder: TapeBuilder, activity: Activity, frame: Frame, tapes: Mapping[Value, Buffer]
    ) -> None:
        self.builder, self.activity, self.frame, self.tapes = builder, activity, frame, tapes
        self._sums: dict[Value, Value] = {}

    def add(self, value: Value, term: Value | None) -> None:
        if term is None or value not in self.activity:
            return
        if value in self.tapes:
            self.builder.accumulate(self.tapes[value], term)
        elif value in self._sums:
            self._sums[value] = self.builder.apply("add", self._sums[value], term)
        else:
            self._sums[value] = term

    def get(self, value: Value) -> Value | None:
        return self._sums.get(value)

    def total(self, value: Value) -> Value:
        return self.get(value) or self.zeros(value)

    def zeros(self, value: Value) -> Value:
        return self.builder.zeros(cotangent_type(value, self.frame.dim))
