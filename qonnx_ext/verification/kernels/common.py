"""What all kernels share."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir
from qonnx.core.datatype import DataType

from qonnx_ext.graph.values import attribute

# From the tensors that a node reads, in the order of `values_read`, to the outputs that it does not
# omit.
Kernel = Callable[[Sequence[np.ndarray]], list[np.ndarray]]
Prepared = TypeVar("Prepared")

EXACT_IN_FLOAT32 = 2**24  # it holds every integer up to this


class DiscreteType(NamedTuple):
    """An integer or fixed-point datatype, which holds the multiples of `step` from `low` to `high`."""

    name: str
    low: float
    high: float
    step: float

    def spans(self, data: np.ndarray) -> bool:
        """Tell whether the data lies within its range."""
        # Past 2^24, float32 rounds the largest value of a type up to the next power of two.
        high = max(self.high, float(np.float32(self.high))) if data.dtype == np.float32 else self.high
        return not (float(data.min()) < self.low or float(data.max()) > high)

    def holds(self, data: np.ndarray) -> bool:
        """Tell whether it can represent all of the data."""
        if self.name == "BIPOLAR":
            return bool((np.abs(data) == 1).all())
        return self.spans(data) and is_whole(data if self.step == 1 else data / self.step)

    def wrapped(self, data: np.ndarray) -> np.ndarray:
        """Drop the high bits of values past its range, as hardware does."""
        if not data.size or self.name in ("BIPOLAR", "TERNARY") or self.spans(data):
            return data
        period = self.high - self.low + self.step
        return np.asarray((data.astype(np.float64) - self.low) % period + self.low, data.dtype)


@functools.lru_cache(maxsize=256)
def discrete_type(name: str) -> DiscreteType | None:
    """Look a FINN datatype up. A float type gives None, and an unknown one raises ValueError."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            datatype = DataType[name]
    except (KeyError, ValueError, IndexError, AssertionError, AttributeError) as error:
        raise ValueError(f"the unknown datatype {name!r}") from error
    if not (datatype.is_integer() or datatype.is_fixed_point()):
        return None
    step = 1 if datatype.is_integer() else datatype.scale_factor()
    return DiscreteType(datatype.name, datatype.min(), datatype.max(), step)


def widened(data: np.ndarray) -> np.ndarray:
    """Hold float16 values in float32, in which all their arithmetic is done."""
    return data.astype(np.float32) if data.dtype == np.float16 else data


def required(node: ir.Node, name: str) -> Any:
    """Return an attribute that has no default."""
    if (found := attribute(node, name)) is None:
        raise ValueError(f"it lacks the attribute {name!r}")
    return found


def by_position(node: ir.Node, operands: Sequence[np.ndarray]) -> dict[int, np.ndarray]:
    """Key the operands by their position among the node's inputs, of which some may be omitted."""
    return dict(zip((position for position, value in enumerate(node.inputs) if value is not None), operands))


def remembering(prepare: Callable[[np.ndarray], Prepared]) -> Callable[[np.ndarray], Prepared]:
    """Wrap a function so that it prepares a node's constant once, since each run passes the very same array."""
    last: list[tuple[np.ndarray, Prepared]] = []

    def recall(data: np.ndarray) -> Prepared:
        if not last or last[0][0] is not data:
            last[:] = [(data, prepare(data))]
        return last[0][1]

    return recall


def largest(data: np.ndarray) -> float:
    """Return the largest magnitude, without a copy of the data."""
    return max(float(data.max(initial=0)), -float(data.min(initial=0)))


def is_whole(data: np.ndarray) -> bool:
    """Tell whether all values are integers."""
    return data.dtype.kind != "f" or not np.count_nonzero(np.rint(data) != data)
