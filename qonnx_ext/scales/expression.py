"""An elementwise function of one tensor, kept as the steps that the graph takes so that it can be replayed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from qonnx_ext.ops.arrays import shrink
from qonnx_ext.ops.elementwise import ADD, DIV, MAX, MIN, MUL, RELU, SUB, Elementwise
from qonnx_ext.scales.ratios import FLOAT64_NOISE

Affine = tuple[np.ndarray, np.ndarray]  # scale and bias: minimal broadcastable float64 arrays
Interval = tuple[np.ndarray, np.ndarray]

MAX_STEPS = 200  # in one expression; keeps the propagation linear, and replays shallow


def plus_bias(product: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Their float64 sum as float32. What cancels on paper is exactly 0, since a sign or a floor tells it from noise."""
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
        self._affine: list[Affine | None] = []
        turns = operator.turns and isinstance(operands[operator.turning_operand], Expression)
        is_one_path = len(inner) <= 1 or operator is SELECT
        self.is_monotone: bool = is_one_path and not turns and all(operand.is_monotone for operand in inner)

    @property
    def affine(self) -> Affine | None:
        """The function as `scale * base + bias`, if it is linear."""
        if not self._affine:
            self._affine.append(self._compose())
        return self._affine[0]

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
        """Encloses the results for all bases from `low` to `high`."""
        if self is BASE:
            return low, high
        operator = self.operator
        candidates = [[*x.bounds(low, high)] if isinstance(x, Expression) else [x] for x in self.operands]
        if len(ends := candidates[operator.turning_operand]) == 2:
            ends += [np.clip(np.array(turn, np.float32), ends[0], ends[1]) for turn in operator.turns]
        results = np.broadcast_arrays(*itertools.starmap(operator.function, itertools.product(*candidates)))
        return np.min(results, axis=0), np.max(results, axis=0)

    def constants(self) -> Iterator[np.ndarray]:
        for operand in self.operands:
            yield from operand.constants() if isinstance(operand, Expression) else [operand]

    def mapped(self, change: Callable[[np.ndarray], np.ndarray], base: Expression | None = None) -> Expression:
        """With `change` applied to each constant that is no scalar, and `base` in place of the base."""
        if self is BASE:
            return base or self
        operands = (
            x.mapped(change, base) if isinstance(x, Expression) else change(x) if x.ndim else x for x in self.operands
        )
        return Expression(self.operator, *operands)

    def _compose(self) -> Affine | None:
        if self is BASE:
            return np.ones(()), np.zeros(())
        if self.operator not in (ADD, SUB, MUL, DIV, _SCALED):
            return None
        terms = [x.affine if isinstance(x, Expression) else (np.zeros(()), x.astype(np.float64)) for x in self.operands]
        linear = [term for term in terms if term is not None]
        if len(linear) < len(terms):
            return None
        (a, b), (c, d), *offset = linear
        with np.errstate(all="ignore"):
            if self.operator in (ADD, SUB):
                scale, bias = self.operator.function(a, c), self.operator.function(b, d)
            elif self.operator is DIV and not c.any():
                scale, bias = a / d, b / d
            elif self.operator is not DIV and not (a.any() and c.any()):
                scale, bias = a * d + c * b, b * d + (offset[0][1] if offset else 0)
            else:
                return None
        return (shrink(scale), shrink(bias)) if np.isfinite(scale).all() and np.isfinite(bias).all() else None


BASE = Expression(Elementwise("Base", np.asarray))


def scaled(scale: ArrayLike, bias: ArrayLike = 0.0) -> Expression:
    """`scale * base + bias`, rounded to float32 once."""
    scale, bias = shrink(np.asarray(scale, np.float64)), shrink(np.asarray(bias, np.float64))
    if scale.ndim == bias.ndim == 0 and (scale, bias) == (1, 0):
        return BASE
    return Expression(_SCALED, BASE, scale, bias)
