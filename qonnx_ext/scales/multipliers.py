"""Moves unequal scales and biases into the integers, by whole multipliers.

A tensor gets a finer unit, of which its scales and biases are whole multiples. So do the terms of a sum.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.ops.arrays import shrink
from qonnx_ext.ops.elementwise import Elementwise
from qonnx_ext.ops.ranges import EXACT_IN_FLOAT32
from qonnx_ext.scales.form import BASE, TRUE_SUM_NAME, Expression, ScaledIntegers, plus_bias
from qonnx_ext.scales.integer_graph import IntegerGraph
from qonnx_ext.scales.ratios import (
    FLOAT64_NOISE,
    close_denominators,
    common_denominator,
    denominators,
    nearest_multiple,
    simplest_fraction,
    whole_quotient,
)

# A bias is added to values that have noise of their own. An accumulator's usual values are far below its bounds.
_USUAL_SHARE_OF_BOUND = 2.0**-12
_MAX_EXACT_PARTS = 2**16
_MAX_ORDERED_PAIRS = 2**16


def exact_unit(operand: ScaledIntegers) -> np.ndarray | None:
    """Return the scale or half of it, if the bias is a whole number of those, and otherwise None."""
    for unit in (operand.scale, operand.scale / 2):
        offset = whole_quotient(operand.bias, unit)
        if offset is not None and np.abs(offset).max() <= EXACT_IN_FLOAT32:
            return np.asarray(unit)
    return None


def unit_of_each(operand: ScaledIntegers) -> np.ndarray:
    """Find a unit for each channel of which its scale and bias are whole multiples, as far as float32 can tell."""
    if (unit := exact_unit(operand)) is not None:
        return unit
    scale = np.where(operand.scale == 0, operand.bias, operand.scale)  # a constant channel is its own unit
    scale = np.where(scale == 0, 1, scale)
    offset = operand.bias / scale
    return shrink(scale / close_denominators(offset, np.maximum(np.abs(offset), _usual_level(operand))))


def unit_of_all(operand: ScaledIntegers, with_bias: bool) -> np.ndarray:
    """Find one positive unit of which all scales are whole multiples, and if so asked all biases."""
    sizes = np.abs(operand.scale).reshape(-1)
    smallest = sizes[sizes > 0].min() if sizes.any() else np.abs(operand.bias).max() or 1.0
    ratios = magnitudes = sizes / smallest
    if with_bias:
        offsets = np.abs(operand.bias).reshape(-1) / smallest
        ratios = np.append(ratios, offsets)
        magnitudes = np.append(magnitudes, np.maximum(offsets, _usual_level(operand)))
    return np.asarray(smallest / common_denominator(ratios, np.maximum(magnitudes, 1)))


def rescaled(graph: IntegerGraph, operand: ScaledIntegers, unit: np.ndarray) -> ScaledIntegers:
    """Multiply the integers, so that the tensor has this unit as its scale."""
    multipliers = _multiples(operand.scale, unit, neutral=1)
    finer = graph.with_constant("Mul", operand, multipliers)
    return replace(finer, scale=unit, bias=operand.with_scale(multipliers * unit).bias)


def centered(graph: IntegerGraph, operand: ScaledIntegers, unit: np.ndarray) -> ScaledIntegers:
    """Multiply and shift the integers, so that the tensor has this unit as its scale and no bias."""
    finer = rescaled(graph, operand, unit)
    shifted = graph.with_constant("Add", finer, _multiples(finer.bias, unit, neutral=0))
    return replace(shifted, scale=unit)


def without_bias(graph: IntegerGraph, operand: ScaledIntegers) -> ScaledIntegers:
    return centered(graph, operand, unit_of_each(operand)) if operand.bias.any() else operand


def on_one_scale(graph: IntegerGraph, operand: ScaledIntegers, with_bias: bool = False) -> ScaledIntegers:
    """Give the tensor one positive scale. `with_bias` moves its bias into the integers too."""
    if operand.scale.ndim and (steps := exact_unit(operand)) is not None:
        operand = centered(graph, operand, steps)  # a zero point must cancel before float32 rounds wide integers
    unit = unit_of_all(operand, with_bias)
    return centered(graph, operand, unit) if with_bias else rescaled(graph, operand, unit)


def _multiples(value: np.ndarray, unit: np.ndarray, neutral: int) -> np.ndarray:
    """Count the units in the value. Where the unit is 0 the integers do not matter, and the count is `neutral`."""
    return np.where(unit == 0, neutral, nearest_multiple(value, np.where(unit == 0, 1, unit)))


def _usual_level(operand: ScaledIntegers) -> float:
    return max(1.0, float(operand.range.magnitude.max()) * _USUAL_SHARE_OF_BOUND)


@dataclass(frozen=True, eq=False)
class SumPlan:
    """A plan for a sum of terms, which is about `unit * sum(multiplier * base) + bias`."""

    terms: Sequence[ScaledIntegers]
    multipliers: Sequence[np.ndarray]
    unit: np.ndarray

    @property
    def bias(self) -> np.ndarray:
        return shrink(functools.reduce(np.add, (term.bias for term in self.terms)))

    @functools.cached_property
    def reach(self) -> float:
        """A bound on the magnitude of its integers."""
        return float(np.max(sum(np.abs(m) * term.range.magnitude for m, term in zip(self.multipliers, self.terms))))

    def build(self, graph: IntegerGraph) -> ScaledIntegers:
        total = graph.with_constant("Mul", self.terms[0], self.multipliers[0])
        for term, multiplier in zip(self.terms[1:], self.multipliers[1:]):
            if (multiplier < 0).all():
                total = graph.combine("Sub", total, graph.with_constant("Mul", term, -multiplier))
            else:
                total = graph.combine("Add", total, graph.with_constant("Mul", term, multiplier))
        return replace(total, scale=shrink(self.unit), bias=self.bias)


def exact_sum(a: ScaledIntegers, b: ScaledIntegers) -> SumPlan | None:
    """Plan the sum if the scales are small whole multiples of one unit, and otherwise return None."""
    if a.scale.ndim == b.scale.ndim == 0 and a.scale == b.scale:
        return SumPlan((a, b), (np.ones(()), np.ones(())), a.scale)
    finer, ratio = _finer_and_ratio(a, b)
    parts = denominators(ratio, FLOAT64_NOISE * ratio)
    return _in_unit((a, b), finer / parts) if parts.max() <= _MAX_EXACT_PARTS else None


def close_sum(*terms: ScaledIntegers) -> SumPlan:
    """Plan the sum with multipliers whose ratios are those of the scales, as far as float32 can tell.

    Two terms may have a scale per channel. More must have one scale each.
    """
    if len(terms) == 2:
        finer, ratio = _finer_and_ratio(*terms)
        return _in_unit(terms, finer / close_denominators(ratio, ratio))
    sizes = np.array([abs(float(term.scale)) for term in terms if term.scale] or [1.0])
    ratios = sizes / sizes.min()
    return _in_unit(terms, np.asarray(sizes.min() / common_denominator(ratios, ratios)))


def _finer_and_ratio(a: ScaledIntegers, b: ScaledIntegers) -> tuple[np.ndarray, np.ndarray]:
    """Return the smaller scale that is not 0, and how many times the larger one holds it."""
    smaller, larger = np.minimum(np.abs(a.scale), np.abs(b.scale)), np.maximum(np.abs(a.scale), np.abs(b.scale))
    larger = np.where(larger == 0, 1, larger)
    smaller = np.where(smaller == 0, larger, smaller)
    return smaller, np.asarray(larger / smaller)


def _in_unit(terms: Sequence[ScaledIntegers], size: np.ndarray) -> SumPlan:
    unit = np.where(terms[0].scale < 0, -size, size)  # so that the first term needs no sign
    multipliers = [shrink(nearest_multiple(term.scale, unit)) for term in terms]
    return SumPlan([term.with_scale(m * unit) for term, m in zip(terms, multipliers)], multipliers, unit)


class _Ordering(NamedTuple):
    """For one channel: `scale_a * a + scale_b * b` is `unit * (p * a + q * b) + excess * a`."""

    p: float
    q: float
    unit: float
    excess: float
    inverse: float  # of p, modulo q


def ordered_sum(a: ScaledIntegers, b: ScaledIntegers) -> tuple[SumPlan, Expression]:
    """Plan `p*a + q*b` with the order of the true sum, and return the true sum as a rising function of it.

    The order is all that a quantizer needs to know. With `q` above the span of `a` and coprime to `p`, the
    integer sum determines `a`, and so the true sum.
    """
    if a.range.max - a.range.min > b.range.max - b.range.min:
        a, b = b, a
    shape = np.broadcast_shapes(a.scale.shape, b.scale.shape)
    if math.prod(shape) > _MAX_ORDERED_PAIRS:
        raise Refusal(f"its branches have more than {_MAX_ORDERED_PAIRS} different scales", Cause.MIXED_SCALES)
    reached = a.range.merged_to(shape)
    spans = np.maximum(reached.high - reached.low, 1)
    channels = np.stack(np.broadcast_arrays(a.scale, b.scale, spans), axis=-1)
    table = np.array([_ordering(*channel) for channel in channels.reshape(-1, 3).tolist()], np.float64)
    p, q, unit, excess, inverse = (shrink(column.reshape(channels.shape[:-1])) for column in table.T)
    plan = SumPlan((a, b), (p, q), unit)
    modulus = np.asarray(np.maximum(np.abs(q), 1))
    return plan, Expression(_TRUE_SUM, BASE, unit, plan.bias, excess, modulus, inverse, reached.low)


def _ordering(scale_a: float, scale_b: float, span: float) -> _Ordering:
    if not scale_b:
        return _Ordering(p=math.copysign(1, scale_a), q=0, unit=abs(scale_a), excess=0, inverse=0)
    p, q, is_exact = simplest_fraction(scale_a / scale_b, int(span))
    if scale_b < 0:
        p, q = -p, -q
    unit = scale_b / q
    if is_exact:
        return _Ordering(p, q, unit, excess=0, inverse=0)
    return _Ordering(p, q, unit, excess=scale_a - unit * p, inverse=pow(p, -1, abs(q)))


def _true_sum(total: np.ndarray, unit: np.ndarray, bias: np.ndarray, *decoding: np.ndarray) -> np.ndarray:
    """Recover `a` from the ordered sum by its remainder modulo `q`, and return the true sum."""
    excess, modulus, inverse, lowest = decoding
    total = total.astype(np.float64)
    a = lowest + _remainder(_remainder(total, modulus) * inverse - lowest, modulus)
    return plus_bias(unit * total + excess * a, bias)


def _remainder(whole: np.ndarray, modulus: np.ndarray) -> np.ndarray:
    """Return the remainder, exactly below 2^52, and several times faster than `np.mod`."""
    return whole - np.floor(whole / modulus) * modulus


_TRUE_SUM = Elementwise(TRUE_SUM_NAME, _true_sum)
