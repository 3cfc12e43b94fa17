"""Ranges of integer tensors, and the QONNX datatypes that hold them."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from qonnx_ext.ops.arrays import is_whole, shrink

EXACT_IN_FLOAT32 = 2**24


@dataclass(frozen=True, eq=False)
class Range:
    """Inclusive bounds that broadcast to the tensor. A bipolar tensor holds only -1 and 1."""

    low: np.ndarray
    high: np.ndarray
    bipolar: bool = False

    @classmethod
    def between(cls, low: ArrayLike, high: ArrayLike, bipolar: bool = False) -> Range:
        return cls(shrink(np.asarray(low, np.float64)), shrink(np.asarray(high, np.float64)), bipolar)

    @classmethod
    def of_data(cls, data: np.ndarray) -> Range | None:
        """None unless all values are integers."""
        if not data.size or not is_whole(data):
            return None
        low, high = data.min(), data.max()
        return cls.between(low, high, bool(low == -1 and high == 1 and data.all()))

    @classmethod
    @functools.lru_cache(maxsize=256)
    def of_datatype(cls, name: str | None) -> Range | None:
        """None unless this names an integer datatype of QONNX or ONNX."""
        if name in ("BIPOLAR", "TERNARY"):
            return cls.between(-1, 1, name == "BIPOLAR")
        found = re.fullmatch(r"(U?)INT([1-9]\d?)", "UINT1" if name in ("BINARY", "BOOL") else name or "")
        if not found:
            return None
        count = 2.0 ** int(found[2])
        return cls.between(0, count - 1) if found[1] else cls.between(-count / 2, count / 2 - 1)

    @functools.cached_property
    def min(self) -> int:
        return int(self.low.min())

    @functools.cached_property
    def max(self) -> int:
        return int(self.high.max())

    @property
    def is_exact_in_float32(self) -> bool:
        return max(-self.min, self.max) <= EXACT_IN_FLOAT32

    @property
    def bits(self) -> int:
        low, high = self.min, self.max
        if self.bipolar or low >= 0:
            return max(high.bit_length(), 1)
        return max((-low - 1).bit_length(), max(high, 1).bit_length()) + 1

    @property
    def datatype(self) -> str:
        """The name of the smallest QONNX datatype that holds the range."""
        if self.bipolar:
            return "BIPOLAR"
        if self.min < 0:
            return f"INT{self.bits}"
        return "BINARY" if self.bits == 1 else f"UINT{self.bits}"

    def hull(self) -> Range:
        """One range for all elements."""
        return Range.between(self.min, self.max, self.bipolar)

    def with_zero(self) -> Range:
        return Range.between(np.minimum(self.low, 0), np.maximum(self.high, 0))

    def __add__(self, other: Range) -> Range:
        return Range.between(self.low + other.low, self.high + other.high)

    def __mul__(self, other: Range) -> Range:
        corners = np.broadcast_arrays(*(a * b for a in (self.low, self.high) for b in (other.low, other.high)))
        return Range.between(np.min(corners, axis=0), np.max(corners, axis=0), self.bipolar and other.bipolar)
