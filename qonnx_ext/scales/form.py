"""What scale propagation knows about a tensor: its form, an elementwise function of a base tensor.

The base mostly holds integers. The function is kept as the steps that the graph takes, so that it can be
replayed.
"""

from __future__ import annotations

import enum
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.ops.arrays import shrink
from qonnx_ext.ops.elementwise import ADD, DIV, MAX, MIN, MUL, RELU, SUB, Elementwise
from qonnx_ext.ops.ranges import Range
from qonnx_ext.scales.ratios import FLOAT32_NOISE, FLOAT64_NOISE

Affine = tuple[np.ndarray, np.ndarray]  # scale and bias: minimal broadcastable float64 arrays
Interval = tuple[np.ndarray, np.ndarray]

MAX_STEPS = 200  # in one expression; keeps the propagation linear, and replays shallow


def plus_bias(product: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Return the float64 sum as float32. What cancels on paper is exactly 0, since a sign or a floor would show
    noise.
    """
    if not bias.ndim and not bias:
        return np.asarray(product, np.float32)
    total = product + bias
    return np.where(np.abs(total) <= FLOAT64_NOISE * np.abs(bias), 0, total).astype(np.float32)


_SCALED = Elementwise("Scaled", lambda x, scale, bias: plus_bias(x.astype(np.float64) * scale, bias))
TRUE_SUM_NAME = "TrueSum"  # close to `_SCALED` of its first three operands
SELECT = Elementwise("Select", np.where)


class Expression:
    """An operator applied to expressions and constants. `BASE` stands for the tensor itself."""

    def __init__(self, operator: Elementwise, *operands: Expression | np.ndarray) -> None:
        self.operator = operator
        self.operands = operands
        self.inner = inner = [operand for operand in operands if isinstance(operand, Expression)]
        self.size: int = 1 + sum(operand.size for operand in inner)
        turns = operator.turns and isinstance(operands[operator.turning_operand], Expression)
        is_one_path = len(inner) <= 1 or operator is SELECT
        self.is_monotone: bool = is_one_path and not turns and all(operand.is_monotone for operand in inner)

    @property
    def trend(self) -> Affine | None:
        """A line that the function follows closely wherever it is not flat."""
        if self.affine is not None or len(self.inner) != 1 or (line := self.inner[0].trend) is None:
            return self.affine
        if self.operator in (RELU, MAX, MIN):
            return line
        operands = [scaled(*line) if isinstance(x, Expression) else x for x in self.operands]
        if self.operator.name == TRUE_SUM_NAME:
            return Expression(_SCALED, *operands[:3]).affine
        return Expression(self.operator, *operands).affine

    @property
    def divides(self) -> bool:
        """Whether it has a division that no float32 multiplication reproduces."""
        divisor = self.operands[1] if self.operator is DIV else None
        if isinstance(divisor, np.ndarray) and (np.abs(np.frexp(divisor)[0]) != 0.5).any():
            return True
        return any(operand.divides for operand in self.inner)

    def __call__(self, base: np.ndarray) -> np.ndarray:
        if self is BASE:
            return base
        return self.operator.function(*(x(base) if isinstance(x, Expression) else x for x in self.operands))

    def bounds(self, low: np.ndarray, high: np.ndarray) -> Interval:
        """Return bounds that enclose the results for all bases from `low` to `high`."""
        if self is BASE:
            return low, high
        operator = self.operator
        # The extremes lie at the ends of each operand's interval, or where the operator turns.
        candidates = [[*x.bounds(low, high)] if isinstance(x, Expression) else [x] for x in self.operands]
        if len(ends := candidates[operator.turning_operand]) == 2:
            ends += [np.clip(np.array(turn, np.float32), ends[0], ends[1]) for turn in operator.turns]
        results = np.broadcast_arrays(*itertools.starmap(operator.function, itertools.product(*candidates)))
        return np.min(results, axis=0), np.max(results, axis=0)

    def constants(self) -> Iterator[np.ndarray]:
        for operand in self.operands:
            yield from operand.constants() if isinstance(operand, Expression) else [operand]

    def mapped(self, change: Callable[[np.ndarray], np.ndarray], base: Expression | None = None) -> Expression:
        """Return the expression with `change` applied to each constant that is no scalar, and on another `base`."""
        if self is BASE:
            return base or self
        operands = (
            x.mapped(change, base) if isinstance(x, Expression) else change(x) if x.ndim else x for x in self.operands
        )
        return Expression(self.operator, *operands)

    @functools.cached_property
    def affine(self) -> Affine | None:
        """The function as `scale * base + bias`, or None if it is not linear."""
        if self is BASE:
            return np.ones(()), np.zeros(())
        if self.operator not in (ADD, SUB, MUL, DIV, _SCALED):
            return None
        terms = [x.affine if isinstance(x, Expression) else (np.zeros(()), x.astype(np.float64)) for x in self.operands]
        linear = [term for term in terms if term is not None]
        if len(linear) < len(terms):
            return None
        (a, b), (c, d), *offset = linear  # the operands are `a * base + b` and `c * base + d`
        with np.errstate(all="ignore"):
            if self.operator in (ADD, SUB):
                scale, bias = self.operator.function(a, c), self.operator.function(b, d)
                bias = _without_residue(scale, bias, addend=d)
            elif self.operator is DIV and not c.any():
                scale, bias = a / d, b / d
            elif self.operator is not DIV and not (a.any() and c.any()):
                scale, bias = a * d + c * b, b * d + (offset[0][1] if offset else 0)
            else:
                return None
        return (shrink(scale), shrink(bias)) if np.isfinite(scale).all() and np.isfinite(bias).all() else None


def _without_residue(scale: np.ndarray, bias: np.ndarray, addend: np.ndarray) -> np.ndarray:
    """Where an addend has nearly cancelled, as a zero point can, take its float32 rounding out of what is left."""
    whole_steps = np.rint(bias / scale) * scale + 0.0
    has_cancelled = np.abs(bias) < np.abs(addend) / 2
    return np.where(
        has_cancelled & (np.abs(bias - whole_steps) <= FLOAT32_NOISE / 2 * np.abs(addend)), whole_steps, bias
    )


BASE = Expression(Elementwise("Base", np.asarray))


def scaled(scale: ArrayLike, bias: ArrayLike = 0.0) -> Expression:
    """Return the expression `scale * base + bias`, which is rounded to float32 once."""
    scale, bias = shrink(np.asarray(scale, np.float64)), shrink(np.asarray(bias, np.float64))
    if scale.ndim == bias.ndim == 0 and (scale, bias) == (1, 0):
        return BASE
    return Expression(_SCALED, BASE, scale, bias)


class Need(enum.IntEnum):
    """What a tensor's readers need of it, which decides which of its integer forms is worth building.

    A form that meets one need also meets those before it.
    """

    FLOATS = 0  # only graph outputs and float operators follow
    ORDER = 1  # thresholds follow, which take any function of an integer
    INTEGERS = 2  # a layer, a sum or the like follows, which takes `scale * integer + bias`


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
        """Return the refusal for a reader that needs the tensor as scaled integers."""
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
        """Take a scale that is within noise of the present one. The bias follows, so that an exact 0 stays one."""
        if not self.bias.any():
            return replace(self, scale=close)
        change = np.divide(close, self.scale, out=np.ones(np.broadcast(close, self.scale).shape), where=self.scale != 0)
        return replace(self, scale=close, bias=shrink(self.bias * np.where(abs(change - 1) < FLOAT64_NOISE, 1, change)))

    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the least and the most that the tensor can be."""
        first, last = (self.scale * end + self.bias for end in (self.range.low, self.range.high))
        return np.minimum(first, last), np.maximum(first, last)
