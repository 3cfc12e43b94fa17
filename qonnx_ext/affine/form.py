"""What the sweep knows about a tensor."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qonnx_ext.affine.expression import BASE, Expression
from qonnx_ext.ops.ranges import Range
from qonnx_ext.ops.refusal import Refusal


class FloatInput(Refusal):
    """A node reads floats. The message is the first cause upstream, so that it does not grow along the graph."""


@dataclass(frozen=True, eq=False)
class Form:
    """A tensor is `expression(base)`, where the base is a tensor of the same shape."""

    base: ir.Value
    range: Range | None  # of the base, if that holds integers
    expression: Expression = BASE
    distance: int | None = None  # how many nodes lead from the base to the tensor, if the graph has such a path
    cause: str = ""  # why the tensor is not a scaled integer


@dataclass(frozen=True, eq=False)
class Integers:
    """A tensor is `scale * base + bias`, and the base holds integers."""

    base: ir.Value
    range: Range
    scale: np.ndarray
    bias: np.ndarray

    @classmethod
    def plain(cls, base: ir.Value, bounds: Range) -> Integers:
        return cls(base, bounds, np.ones(()), np.zeros(()))
