"""What the propagation knows about a tensor."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.ops.arrays import shrink
from qonnx_ext.ops.ranges import Range
from qonnx_ext.scales.expression import BASE, Expression
from qonnx_ext.scales.ratios import FLOAT64_NOISE


class FloatInput(Refusal):
    """A node reads floats. The message is the first cause upstream, so that it does not grow along the graph."""

    def __init__(self, first: Refusal) -> None:
        super().__init__(str(first), first.code, first.node, first.tensor)


class NoRule(Refusal):
    """The operator is float by nature."""

    def __init__(self, message: str, code: Cause = Cause.FLOAT_OPERATOR) -> None:
        super().__init__(message, code)


@dataclass(frozen=True, eq=False)
class Form:
    """A tensor is `expression(base)`, where the base is a tensor of the same shape."""

    base: ir.Value
    range: Range | None  # of the base, if that holds integers
    expression: Expression = BASE
    distance: int | None = None  # how many nodes lead from the base to the tensor, if the graph has such a path
    cause: Refusal | None = None  # why the tensor is not a scaled integer

    def float_input(self) -> FloatInput:
        """The refusal for a reader that needs the tensor as scaled integers."""
        return FloatInput(self.cause or Refusal(f"{self.base.name!r} is not of type float32", Cause.NOT_FLOAT32))


@dataclass(frozen=True, eq=False)
class ScaledIntegers:
    """A tensor is `scale * base + bias`, and the base holds integers."""

    base: ir.Value
    range: Range
    scale: np.ndarray
    bias: np.ndarray

    @classmethod
    def plain(cls, base: ir.Value, bounds: Range) -> ScaledIntegers:
        return cls(base, bounds, np.ones(()), np.zeros(()))

    def times(self, factor: np.ndarray) -> ScaledIntegers:
        return replace(self, scale=shrink(self.scale * factor), bias=shrink(self.bias * factor))

    def plus(self, offset: np.ndarray) -> ScaledIntegers:
        return replace(self, bias=shrink(self.bias + offset))

    def with_scale(self, close: np.ndarray) -> ScaledIntegers:
        """With a scale that is within noise of its own. The bias follows, so that a value of exactly 0 stays one."""
        if not self.bias.any():
            return replace(self, scale=close)
        change = np.divide(close, self.scale, out=np.ones(np.broadcast(close, self.scale).shape), where=self.scale != 0)
        return replace(self, scale=close, bias=shrink(self.bias * np.where(abs(change - 1) < FLOAT64_NOISE, 1, change)))

    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the most that the tensor can be."""
        first, last = (self.scale * end + self.bias for end in (self.range.low, self.range.high))
        return np.minimum(first, last), np.maximum(first, last)
