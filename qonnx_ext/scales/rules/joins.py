"""Rules for the nodes at which two activations meet: Add, Sub, Mul and Concat."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.labels import describe
from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import attribute, constant_of, has_one_reader, input_of, inputs_of, shape_of
from qonnx_ext.ops.arrays import along, shrink, with_rank
from qonnx_ext.ops.ranges import EXACT_IN_FLOAT32, Range
from qonnx_ext.scales.analysis import Analysis
from qonnx_ext.scales.form import MAX_STEPS, SELECT, Expression, FloatInput, Form, NoRule, ScaledIntegers, scaled
from qonnx_ext.scales.multipliers import close_sum, exact_sum, exact_unit, ordered_sum
from qonnx_ext.scales.needs import Need
from qonnx_ext.scales.piecewise import product

_MAX_TERMS = 8  # whose multipliers are chosen together; more would gain nothing
_MAX_ORDERED_SPAN = 2**24  # decoding an ordered sum multiplies two numbers of this size in float64


def arithmetic(analysis: Analysis, node: ir.Node) -> list[Form]:
    if node.op_type not in ("Add", "Sub", "Mul"):
        raise NoRule("it has no integer form for two activations")
    a, b = (analysis.integers(input_of(node, position)) for position in (0, 1))
    if node.op_type != "Mul":
        return _sum(analysis, node, a, b.times(np.array(-1.0)) if node.op_type == "Sub" else b)
    if analysis.need(node) is Need.FLOATS and any(exact_unit(factor) is None for factor in (a, b)):
        raise NoRule("a factor has an offset that is no whole number of its steps", Cause.FRACTIONAL_OFFSET)
    return analysis.result_of(node, product(analysis, a, b))


def _sum(analysis: Analysis, node: ir.Node, a: ScaledIntegers, b: ScaledIntegers) -> list[Form]:
    """Add exactly if the integers stay small. Otherwise keep the order if that is enough and no wider, or add
    closely.
    """
    exact = exact_sum(a, b)
    if exact is not None and exact.reach <= EXACT_IN_FLOAT32:
        return analysis.result_of(node, exact.build(analysis))
    terms = _terms(analysis, node, a, b)
    span = min(term.range.max - term.range.min for term in (a, b))
    if analysis.need(node) is not Need.INTEGERS and len(terms) == 2 and span <= _MAX_ORDERED_SPAN:
        ordered, true_sum = ordered_sum(a, b)
        fits_constants = max(np.abs(multiplier).max() for multiplier in ordered.multipliers) <= EXACT_IN_FLOAT32
        if fits_constants and (ordered.reach <= EXACT_IN_FLOAT32 or ordered.reach < close_sum(a, b).reach):
            total = ordered.build(analysis)
            message = f"{describe(node)} adds branches of unequal scale, and its integers keep only the order"
            return [Form(total.base, total.range, true_sum, cause=Refusal(message, Cause.MIXED_SCALES, node))]
    total = close_sum(*terms).build(analysis)
    analysis.terms[node.outputs[0]] = terms
    return analysis.result_of(node, total)


def _terms(analysis: Analysis, node: ir.Node, a: ScaledIntegers, b: ScaledIntegers) -> Sequence[ScaledIntegers]:
    """Return the terms, with those of a sum that only this one reads. Multipliers chosen together are smaller."""
    first, second = (
        analysis.terms.get(value, [operand]) if has_one_reader(value) else [operand]
        for value, operand in zip(inputs_of(node), (a, b))
    )
    if node.op_type == "Sub" and len(second) > 1:
        second = [term.times(np.array(-1.0)) for term in second]
    terms = [*first, *second]
    return terms if len(terms) <= _MAX_TERMS and not any(term.scale.ndim for term in terms) else (a, b)


def concat(analysis: Analysis, node: ir.Node) -> list[Form]:
    """Concatenate the bases and the parameters. Branches with different functions keep them, chosen by position."""
    values, shape = inputs_of(node), shape_of(node.outputs[0])
    axis = attribute(node, "axis") % len(shape)
    sizes = [shape_of(value)[axis] for value in values]

    def joined(parameters: list[np.ndarray]) -> np.ndarray:
        full = [with_rank(parameter, len(shape)) for parameter in parameters]
        rest = np.max([parameter.shape for parameter in full], axis=0).tolist()
        parts = [np.broadcast_to(p, (*rest[:axis], size, *rest[axis + 1 :])) for p, size in zip(full, sizes)]
        return shrink(np.concatenate(parts, axis))

    forms = [_branch(analysis, node, value) for value in values]
    if floats := [form for form in forms if form.range is None]:
        raise floats[0].float_input()
    ranges = [form.range for form in forms if form.range is not None]
    bounds = Range(joined([r.low for r in ranges]), joined([r.high for r in ranges]), all(r.bipolar for r in ranges))
    constants = [data for form in forms if (data := constant_of(form.base)) is not None]
    if len(constants) == len(forms):
        base = analysis.editor.constant(np.concatenate(constants, axis))
    else:
        base = analysis.on_bases(node, *(form.base for form in forms))[0]
    affines = [affine for form in forms if (affine := form.expression.affine) is not None]
    if len(affines) == len(forms):
        return analysis.result(node, base, bounds, *(joined(list(column)) for column in zip(*affines)))
    if sum(form.expression.size for form in forms) > MAX_STEPS:
        raise Refusal("it joins too many elementwise chains")
    analysis.integer_result(base, bounds)
    # Each branch's function is extended over the whole axis, and the position selects among them.
    starts = np.cumsum([0, *sizes[:-1]]).tolist()
    positions = along(np.arange(shape[axis]), axis, len(shape))
    branches = [_extended(form.expression, axis, shape, start) for form, start in zip(forms, starts)]
    expression = branches[0]
    for start, branch in zip(starts[1:], branches[1:]):
        expression = Expression(SELECT, positions >= start, branch, expression)
    cause = next(form.cause for form in forms if form.expression.affine is None)
    return [Form(base, bounds, expression, cause=cause)]


def _branch(analysis: Analysis, node: ir.Node, value: ir.Value) -> Form:
    """Return a branch's form. If the Concat is needed as integers, its activation is computed on them first."""
    form = analysis.form(value)
    if analysis.need(node) is Need.INTEGERS and form.expression.affine is None:
        with contextlib.suppress(FloatInput):
            found = analysis.integers(value)
            return Form(found.base, found.range, scaled(found.scale, found.bias))
    return form


def _extended(expression: Expression, axis: int, shape: tuple[int, ...], start: int) -> Expression:
    """Extend a branch's function over the whole concatenated axis."""

    def extend(constant: np.ndarray) -> np.ndarray:
        constant = with_rank(constant, len(shape))
        if constant.shape[axis] == 1:
            return constant
        return constant.take(np.arange(shape[axis]) - start, axis, mode="clip")

    return expression.mapped(extend)
