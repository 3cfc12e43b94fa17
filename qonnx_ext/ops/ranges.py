"""Ranges of integer tensors, and the QONNX datatypes that hold them."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from qonnx_ext.graph.values import datatype_of
from qonnx_ext.ops.arrays import is_whole, shrink, with_rank

FLOAT_BITS = 32
EXACT_IN_FLOAT32 = 2**24
LARGEST_FLOAT = np.finfo(np.float32).max
MAX_INTEGER = 2**47  # bounds are kept in float64, which must hold them and their differences exactly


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
    def of_each(cls, whole: np.ndarray) -> Range:
        """Return the range of a constant of whole numbers, element by element."""
        return cls.between(whole, whole, bipolar=bool((np.abs(whole) == 1).all()))

    @classmethod
    def of_data(cls, data: np.ndarray) -> Range | None:
        """Return one range for all of a constant, or None unless it holds whole numbers."""
        if not data.size or not is_whole(data):
            return None
        low, high = data.min(), data.max()
        return cls.between(low, high, bool(low == -1 and high == 1 and data.all()))

    @classmethod
    @functools.lru_cache(maxsize=256)
    def of_datatype(cls, name: str | None) -> Range | None:
        """Return the range of an integer datatype of QONNX or ONNX, and None for any other name."""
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
    def magnitude(self) -> np.ndarray:
        return np.maximum(-self.low, self.high)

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
        """Return one range for all elements."""
        return Range.between(self.min, self.max, self.bipolar)

    def with_zero(self) -> Range:
        return Range.between(np.minimum(self.low, 0), np.maximum(self.high, 0))

    def rectified(self) -> Range:
        return Range.between(np.maximum(self.low, 0), np.maximum(self.high, 0))

    def merged(self, axes: tuple[int, ...], rank: int, keep_axes: bool = True) -> Range:
        """Return one range for all elements along these axes of a tensor of this rank."""
        low = with_rank(self.low, rank).min(axis=axes, keepdims=keep_axes)
        high = with_rank(self.high, rank).max(axis=axes, keepdims=keep_axes)
        return Range.between(low, high, self.bipolar)

    def merged_to(self, shape: tuple[int, ...]) -> Range:
        """Return one range for each element of a parameter of this shape."""
        if {self.low.shape, self.high.shape} <= {(), shape}:
            return self
        rank = max(len(shape), self.low.ndim, self.high.ndim)
        sizes = (1,) * (rank - len(shape)) + shape
        return self.merged(tuple(axis for axis, size in enumerate(sizes) if size == 1), rank)

    def summed(self, count: int) -> Range:
        """Return the range of a sum of up to so many elements."""
        terms = self.with_zero()
        return Range.between(terms.low * count, terms.high * count).with_rounding_of(count)

    def with_rounding_of(self, count: int) -> Range:
        """Widen the range of a sum of so many products, which includes 0, by what float32 may add past 2^24."""
        if self.is_exact_in_float32:
            return self
        growth = 1 + count / EXACT_IN_FLOAT32
        return Range.between(np.floor(self.low * growth), np.ceil(self.high * growth))

    def rounded_outward(self) -> Range:
        """Widen the bounds to float32 values, so that they also hold for a result that was rounded to float32."""
        if self.is_exact_in_float32:
            return self
        return Range.between(-float32_ceiling(-self.low), float32_ceiling(self.high))

    def __sub__(self, other: Range) -> Range:
        return Range.between(self.low - other.high, self.high - other.low)

    def __add__(self, other: Range) -> Range:
        return Range.between(self.low + other.low, self.high + other.high)

    def __mul__(self, other: Range) -> Range:
        corners = np.broadcast_arrays(*(a * b for a in (self.low, self.high) for b in (other.low, other.high)))
        return Range.between(np.min(corners, axis=0), np.max(corners, axis=0), self.bipolar and other.bipolar)


def weighted_sum_range(weights: np.ndarray, inputs: Range) -> Range:
    """Return the exact range of each output of a layer, as vectors with one bound for each output channel.

    `weights` is `[group, output, input, tap]`. `inputs` has one bound in all, or one for each input channel.
    """
    groups, _, inputs_per_group, _ = weights.shape
    low, high = (
        np.broadcast_to(end.reshape(-1), groups * inputs_per_group).reshape(groups, -1, 1)
        for end in (inputs.low, inputs.high)
    )
    positive = np.einsum("goit->goi", np.maximum(weights, 0), dtype=np.float64)
    negative = np.einsum("goit->goi", weights, dtype=np.float64) - positive
    return Range((positive @ low + negative @ high).reshape(-1), (positive @ high + negative @ low).reshape(-1))


def declared_range(value: ir.Value) -> Range | None:
    """Return the range of the tensor's QONNX datatype, or None for floats."""
    return Range.of_datatype(datatype_of(value))


def element_range(value: ir.Value) -> Range | None:
    """Return the range of the tensor's ONNX element type, or None unless that is an integer type."""
    return Range.of_datatype(value.dtype.name if value.dtype else None)


def declared_bits(value: ir.Value) -> int:
    """Return the bits that hardware takes for one element of the tensor."""
    bounds = declared_range(value)
    return FLOAT_BITS if bounds is None else bounds.bits


def float32_ceiling(values: ArrayLike) -> np.ndarray:
    """Return, as float64, the smallest whole numbers that are no less than these and that float32 can hold."""
    whole = np.ceil(np.asarray(values, np.float64))
    with np.errstate(over="ignore"):
        nearest = whole.astype(np.float32)
    if (is_short := nearest < whole).any():
        nearest = np.where(is_short, np.nextafter(nearest, np.float32(np.inf)), nearest)
    return np.asarray(nearest, np.float64)
