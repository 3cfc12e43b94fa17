"""Computes activations that are made of straight pieces, or of their products, on integers with Relu, Add and Mul."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from qonnx_ext.ops.arrays import shrink
from qonnx_ext.ops.elementwise import ADD, MAX, MIN, MUL, SUB
from qonnx_ext.scales.form import Expression, NoRule, ScaledIntegers, scaled
from qonnx_ext.scales.integer_graph import IntegerGraph
from qonnx_ext.scales.multipliers import centered, close_sum, unit_of_each, without_bias
from qonnx_ext.scales.ratios import nearest_multiple

_ZERO, _ONE = np.zeros(()), np.ones(())


def on_integers(graph: IntegerGraph, function: Expression, base: ScaledIntegers) -> ScaledIntegers:
    """Compute the function of a base as scaled integers, to within float32's noise. Refuses a curved function."""
    if (affine := function.affine) is not None:
        return ScaledIntegers(base.base, base.range, *affine)
    function = _with_lower_limit_last(function)
    operator = function.operator
    operands = [on_integers(graph, x, base) if isinstance(x, Expression) else x for x in function.operands]
    variables = [x for x in operands if isinstance(x, ScaledIntegers)]
    constants = [x.astype(np.float64) for x in operands if isinstance(x, np.ndarray)]
    if len(variables) == 1:
        x = variables[0]
        if operator.name in _PIECEWISE:
            return _PIECEWISE[operator.name](graph, x, *constants, *map(np.array, operator.settings))
        line = Expression(operator, *(y if isinstance(y, np.ndarray) else scaled(x.scale, x.bias) for y in operands))
        if (affine := line.affine) is not None:
            return ScaledIntegers(x.base, x.range, *affine)
    elif operator is MUL:
        return product(graph, *variables)
    elif operator in (ADD, SUB):
        return _sum(graph, variables[0], variables[1] if operator is ADD else variables[1].times(-_ONE))
    raise NoRule(f"{operator.name} has no integer form")


def product(graph: IntegerGraph, a: ScaledIntegers, b: ScaledIntegers) -> ScaledIntegers:
    a, b = without_bias(graph, a), without_bias(graph, b)
    return replace(graph.combine("Mul", a, b), scale=shrink(a.scale * b.scale))


def at_least(graph: IntegerGraph, x: ScaledIntegers, limit: np.ndarray = _ZERO) -> ScaledIntegers:
    """Compute `max(x, limit)` as `limit + relu(x - limit)`. The limit is met exactly."""
    if (x.ends()[0] >= limit).all():
        return x
    return _rectified(graph, x.plus(-limit)).plus(limit)


def at_most(graph: IntegerGraph, x: ScaledIntegers, limit: np.ndarray) -> ScaledIntegers:
    """Compute `min(x, limit)` as `limit - relu(limit - x)`. Values below the limit are met exactly."""
    if (x.ends()[1] <= limit).all():
        return x
    room = _rectified(graph, x.times(-_ONE).plus(limit))
    steps_to_limit = nearest_multiple(limit - x.bias, np.where(room.scale == 0, 1, room.scale))
    return room.times(-_ONE).plus(x.bias + steps_to_limit * room.scale)


def _with_lower_limit_last(function: Expression) -> Expression:
    """Reorder a Clip to end on its lower limit. It then has a positive scale, and at a limit of 0 no bias."""
    inner, upper = function.operands if function.operator is MIN else (None, None)
    if isinstance(inner, Expression) and inner.operator is MAX and isinstance(upper, np.ndarray):
        x, lower = inner.operands
        if isinstance(lower, np.ndarray) and (lower <= upper).all():
            return Expression(MAX, Expression(MIN, x, upper), lower)
    return function


def _rectified(graph: IntegerGraph, x: ScaledIntegers) -> ScaledIntegers:
    """Apply Relu to the integers, after giving them a positive scale and no bias, with which it commutes."""
    x = centered(graph, x, np.asarray(np.abs(unit_of_each(x))))
    return replace(graph.relu(x), scale=x.scale)


def _sum(graph: IntegerGraph, a: ScaledIntegers, b: ScaledIntegers) -> ScaledIntegers:
    if a.base is b.base:
        return replace(a, scale=shrink(a.scale + b.scale)).plus(b.bias)
    return close_sum(a, b).build(graph)


def _leaky(graph: IntegerGraph, x: ScaledIntegers, slope: np.ndarray) -> ScaledIntegers:
    x = without_bias(graph, x)
    return _sum(graph, at_least(graph, x), at_least(graph, x.times(-_ONE)).times(-slope))


def _hard_sigmoid(graph: IntegerGraph, x: ScaledIntegers, alpha: np.ndarray, beta: np.ndarray) -> ScaledIntegers:
    return at_least(graph, at_most(graph, x.times(alpha).plus(beta), _ONE))


def _hard_swish(graph: IntegerGraph, x: ScaledIntegers) -> ScaledIntegers:
    return product(graph, x, _hard_sigmoid(graph, x, np.array(1 / 6), np.array(0.5)))


_PIECEWISE: dict[str, Callable[..., ScaledIntegers]] = {
    "Relu": at_least,
    "Max": at_least,
    "Min": at_most,
    "PRelu": _leaky,
    "Abs": lambda graph, x: _leaky(graph, x, -_ONE),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": _hard_swish,
}
