"""A tensor in a finer unit, so that its bias, or its several scales, move into the integers."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from qonnx_ext.ops.arrays import shrink
from qonnx_ext.ops.ranges import EXACT_IN_FLOAT32
from qonnx_ext.scales.form import ScaledIntegers
from qonnx_ext.scales.integer_graph import IntegerGraph
from qonnx_ext.scales.ratios import close_denominators, common_denominator, nearest_multiple, whole_quotient

# A bias is added to values that have noise of their own. An accumulator's usual values are far below its bounds.
_USUAL_SHARE_OF_BOUND = 2.0**-12


def exact_unit(operand: ScaledIntegers) -> np.ndarray | None:
    """The scale or half of it, if the bias is a whole number of those."""
    for unit in (operand.scale, operand.scale / 2):
        offset = whole_quotient(operand.bias, unit)
        if offset is not None and np.abs(offset).max() <= EXACT_IN_FLOAT32:
            return np.asarray(unit)
    return None


def unit_of_each(operand: ScaledIntegers) -> np.ndarray:
    """For each channel, a unit of which its scale and its bias are whole multiples, as far as float32 can tell."""
    if (unit := exact_unit(operand)) is not None:
        return unit
    scale = np.where(operand.scale == 0, operand.bias, operand.scale)  # a constant channel is its own unit
    scale = np.where(scale == 0, 1, scale)
    offset = operand.bias / scale
    return shrink(scale / close_denominators(offset, np.maximum(np.abs(offset), _usual_level(operand))))


def unit_of_all(operand: ScaledIntegers, with_bias: bool) -> np.ndarray:
    """One positive unit of which all scales are whole multiples, and if so asked all biases."""
    sizes = np.abs(operand.scale).reshape(-1)
    smallest = sizes[sizes > 0].min() if sizes.any() else np.abs(operand.bias).max() or 1.0
    ratios = magnitudes = sizes / smallest
    if with_bias:
        offsets = np.abs(operand.bias).reshape(-1) / smallest
        ratios = np.append(ratios, offsets)
        magnitudes = np.append(magnitudes, np.maximum(offsets, _usual_level(operand)))
    return np.asarray(smallest / common_denominator(ratios, np.maximum(magnitudes, 1)))


def rescaled(graph: IntegerGraph, operand: ScaledIntegers, unit: np.ndarray) -> ScaledIntegers:
    """The tensor with this unit as its scale."""
    multipliers = _multiples(operand.scale, unit, neutral=1)
    finer = graph.with_constant("Mul", operand, multipliers)
    return replace(finer, scale=unit, bias=operand.with_scale(multipliers * unit).bias)


def centered(graph: IntegerGraph, operand: ScaledIntegers, unit: np.ndarray) -> ScaledIntegers:
    """The tensor with this unit as its scale, and no bias."""
    finer = rescaled(graph, operand, unit)
    shifted = graph.with_constant("Add", finer, _multiples(finer.bias, unit, neutral=0))
    return replace(shifted, scale=unit)


def without_bias(graph: IntegerGraph, operand: ScaledIntegers) -> ScaledIntegers:
    return centered(graph, operand, unit_of_each(operand)) if operand.bias.any() else operand


def on_one_scale(graph: IntegerGraph, operand: ScaledIntegers, with_bias: bool = False) -> ScaledIntegers:
    """The tensor with one positive scale. `with_bias` moves its bias into the integers too."""
    if operand.scale.ndim and (steps := exact_unit(operand)) is not None:
        operand = centered(graph, operand, steps)  # a zero point must cancel before float32 rounds wide integers
    unit = unit_of_all(operand, with_bias)
    return centered(graph, operand, unit) if with_bias else rescaled(graph, operand, unit)


def _multiples(value: np.ndarray, unit: np.ndarray, neutral: int) -> np.ndarray:
    """Where the unit is 0 the integers do not matter."""
    return np.where(unit == 0, neutral, nearest_multiple(value, np.where(unit == 0, 1, unit)))


def _usual_level(operand: ScaledIntegers) -> float:
    return max(1.0, float(operand.range.magnitude.max()) * _USUAL_SHARE_OF_BOUND)
