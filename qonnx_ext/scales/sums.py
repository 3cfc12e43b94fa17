"""Sums of tensors with any scales, as sums of their integers with whole multipliers."""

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
from qonnx_ext.scales.expression import BASE, TRUE_SUM_NAME, Expression, plus_bias
from qonnx_ext.scales.form import ScaledIntegers
from qonnx_ext.scales.integer_graph import IntegerGraph
from qonnx_ext.scales.ratios import (
    FLOAT64_NOISE,
    close_denominators,
    common_denominator,
    denominators,
    nearest_multiple,
    simplest_fraction,
)

_MAX_EXACT_PARTS = 2**16
_MAX_ORDERED_PAIRS = 2**16


@dataclass(frozen=True, eq=False)
class WeightedSum:
    """A plan: the sum of the terms is about `unit * sum(multiplier * base) + bias`."""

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


def exact_sum(a: ScaledIntegers, b: ScaledIntegers) -> WeightedSum | None:
    """If the scales are whole multiples of one unit."""
    if a.scale.ndim == b.scale.ndim == 0 and a.scale == b.scale:
        return WeightedSum((a, b), (np.ones(()), np.ones(())), a.scale)
    finer, ratio = _finer_and_ratio(a, b)
    parts = denominators(ratio, FLOAT64_NOISE * ratio)
    return _in_unit((a, b), finer / parts) if parts.max() <= _MAX_EXACT_PARTS else None


def close_sum(*terms: ScaledIntegers) -> WeightedSum:
    """With multipliers whose ratios are those of the scales, as far as float32 can tell.

    Two terms may have a scale per channel. More must have one scale each.
    """
    if len(terms) == 2:
        finer, ratio = _finer_and_ratio(*terms)
        return _in_unit(terms, finer / close_denominators(ratio, ratio))
    sizes = np.array([abs(float(term.scale)) for term in terms if term.scale] or [1.0])
    ratios = sizes / sizes.min()
    return _in_unit(terms, np.asarray(sizes.min() / common_denominator(ratios, ratios)))


def _finer_and_ratio(a: ScaledIntegers, b: ScaledIntegers) -> tuple[np.ndarray, np.ndarray]:
    """The smaller scale that is not 0, and how many times the larger one holds it."""
    smaller, larger = np.minimum(np.abs(a.scale), np.abs(b.scale)), np.maximum(np.abs(a.scale), np.abs(b.scale))
    larger = np.where(larger == 0, 1, larger)
    smaller = np.where(smaller == 0, larger, smaller)
    return smaller, np.asarray(larger / smaller)


def _in_unit(terms: Sequence[ScaledIntegers], size: np.ndarray) -> WeightedSum:
    unit = np.where(terms[0].scale < 0, -size, size)  # so that the first term needs no sign
    multipliers = [shrink(nearest_multiple(term.scale, unit)) for term in terms]
    return WeightedSum([term.with_scale(m * unit) for term, m in zip(terms, multipliers)], multipliers, unit)


class _Ordering(NamedTuple):
    """For one channel: `scale_a * a + scale_b * b` is `unit * (p * a + q * b) + excess * a`."""

    p: float
    q: float
    unit: float
    excess: float
    inverse: float  # of p, modulo q


def ordered_sum(a: ScaledIntegers, b: ScaledIntegers) -> tuple[WeightedSum, Expression]:
    """`p*a + q*b` with the same order as the true sum, and the true sum as a rising function of it.

    The order is all that a quantizer needs to know. With `q` above the span of `a` and coprime to `p`, the integer
    sum determines `a`, and so the true sum.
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
    plan = WeightedSum((a, b), (p, q), unit)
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
    excess, modulus, inverse, lowest = decoding
    total = total.astype(np.float64)
    a = lowest + _remainder(_remainder(total, modulus) * inverse - lowest, modulus)
    return plus_bias(unit * total + excess * a, bias)


def _remainder(whole: np.ndarray, modulus: np.ndarray) -> np.ndarray:
    """Exact below 2^52, and several times faster than `np.mod`."""
    return whole - np.floor(whole / modulus) * modulus


_TRUE_SUM = Elementwise(TRUE_SUM_NAME, _true_sum)
