"""Rules for elementwise operators, and for the nodes at which activations meet: Add, Sub, Mul and Concat."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import (
    attribute,
    constant_of,
    describe,
    has_one_reader,
    input_of,
    inputs_of,
    is_constant,
    optional_input,
    shape_of,
)
from qonnx_ext.ops import elementwise as ops
from qonnx_ext.ops.arrays import along, shrink, with_rank
from qonnx_ext.ops.ranges import EXACT_IN_FLOAT32, Range, declared_range, element_range
from qonnx_ext.scales.analysis import Analysis
from qonnx_ext.scales.form import MAX_STEPS, SELECT, Expression, Form, Need, NoRule, ScaledIntegers, scaled
from qonnx_ext.scales.multipliers import close_sum, exact_sum, exact_unit, ordered_sum
from qonnx_ext.scales.piecewise import product
from qonnx_ext.scales.ratios import whole_quotient

_MAX_TERMS = 8  # whose multipliers are chosen together; more would gain nothing
_MAX_ORDERED_SPAN = 2**24  # decoding an ordered sum multiplies two numbers of this size in float64


def elementwise(analysis: Analysis, node: ir.Node) -> list[Form]:
    """Extend the expression of the one tensor that the node reads, which adds no node. Two tensors are joined."""
    output = node.outputs[0]
    if output.dtype != ir.DataType.FLOAT or len(node.outputs) > 1:
        raise Refusal("it does not compute one float32 result", Cause.NOT_FLOAT32)
    variables = [value for value in inputs_of(node) if not is_constant(analysis.form(value).base)] or [input_of(node)]
    forms = [analysis.form(value) for value in variables]
    if any(form.base is not forms[0].base for form in forms):
        return _join(analysis, node)
    if shape_of(variables[0]) != shape_of(output) or variables[0].dtype != output.dtype:
        raise Refusal("its constant is larger than its input")
    if (bounds := _declared_integer_range(analysis, node)) is not None:
        return analysis.result(node, output, bounds)
    operands = {
        value: analysis.form(value).expression if value in variables else _constant(analysis, value)
        for value in inputs_of(node)
    }
    expression = _apply(node, operands)
    if expression.size > MAX_STEPS:
        raise Refusal(f"it ends a chain of more than {MAX_STEPS} elementwise steps")
    distances = [form.distance for form in forms if form.distance is not None]
    distance = sum(distances) + 1 if len(distances) == len(forms) else None
    cause = next((form.cause for form in forms if form.range is None or form.expression.affine is None), None)
    if cause is None and expression.affine is None:
        cause = Refusal(
            f"{describe(node)} is not linear, and no quantizer follows it", Cause.NO_QUANTIZER_FOLLOWS, node
        )
    return [replace(forms[0], expression=expression, distance=distance, cause=cause)]


def cast(analysis: Analysis, node: ir.Node) -> list[Form]:
    """Pass a form through a Cast that changes no value, as between a QuantizeLinear and a distant DequantizeLinear."""
    source, output = input_of(node), node.outputs[0]
    form = analysis.form(source)
    source_range, target_range = element_range(source), element_range(output)
    if source_range is not None and source.is_graph_input():
        source_range = declared_range(source) or source_range
    if output.dtype == ir.DataType.FLOAT and (form.range is not None or source.dtype == output.dtype):
        return [replace(form, distance=None)]
    if output.dtype == ir.DataType.FLOAT and source_range is not None:
        return analysis.result(node, output, source_range)
    affine = form.expression.affine
    if form.range is not None and affine is not None and target_range is not None:
        scale, bias = (whole_quotient(parameter, np.ones(())) for parameter in affine)
        if scale is not None and bias is not None:
            values = form.range * Range.between(scale, scale) + Range.between(bias, bias)
            if target_range.min <= values.min and values.max <= target_range.max and values.is_exact_in_float32:
                return [replace(form, distance=None)]
    raise (Refusal if target_range else NoRule)("it may change values", Cause.NOT_FLOAT32)


def _constant(analysis: Analysis, value: ir.Value) -> np.ndarray:
    data = analysis.constant(value)
    assert data is not None
    return shrink(data.astype(np.float32))


def _declared_integer_range(analysis: Analysis, node: ir.Node) -> Range | None:
    """Return the range of arithmetic that is annotated as integer throughout, and so in the integer graph already."""
    inputs = inputs_of(node)
    if node.op_type not in ("Add", "Mul", "Relu"):
        return None
    ranges = [form.range for value in inputs if (form := analysis.form(value)).base is value and form.range is not None]
    if len(ranges) < len(inputs) or not all(declared_range(v) for v in (*inputs, *node.outputs)):
        return None
    if node.op_type == "Relu":
        return ranges[0].rectified()
    for position, value in enumerate(inputs):
        if is_constant(value):
            ranges[position] = Range.of_each(_constant(analysis, value))
    return ranges[0] + ranges[1] if node.op_type == "Add" else ranges[0] * ranges[1]


def _apply(node: ir.Node, operands: dict[ir.Value, Expression | np.ndarray]) -> Expression:
    """Return the node's function of these operands."""
    x, *rest = (operands[value] for value in inputs_of(node))
    if node.op_type in ops.OP_TYPES and node.op_type != "Pow":  # any operand of these may vary
        if len(rest) > 1 or (node.op_type in ("Max", "Min") and not rest):
            raise Refusal("it does not have two operands")
        return Expression(ops.elementwise_of(node), x, *rest)
    constants = [operand for operand in rest if isinstance(operand, np.ndarray)]
    if not isinstance(x, Expression) or len(constants) < len(rest):
        raise Refusal("its parameters are computed at run time", Cause.NOT_STATIC)
    if node.op_type == "Pow":
        return Expression(ops.elementwise_of(node), x, *constants)
    if node.op_type == "Neg":
        return Expression(ops.MUL, x, np.array(-1, np.float32))
    if node.op_type == "Clip":
        for position, name, operator in ((1, "min", ops.MAX), (2, "max", ops.MIN)):
            value = optional_input(node, position)
            limit = attribute(node, name) if value is None else operands[value]
            x = x if limit is None else Expression(operator, x, np.asarray(limit, np.float32))
        return x
    if node.op_type == "BatchNormalization":
        return _batch_normalization(node, x, *constants)
    slope = constants[0] if constants else np.array(attribute(node, "alpha", 0.01), np.float32)
    return Expression(ops.MONOTONE_PRELU if (slope >= 0).all() else ops.PRELU, x, slope)


def _batch_normalization(node: ir.Node, x: Expression, *statistics: np.ndarray) -> Expression:
    """Return a BatchNormalization as the Mul and the Add that onnxruntime computes."""
    gamma, beta, mean, variance = statistics
    with np.errstate(all="ignore"):
        scale = np.float32(1) / np.sqrt(variance + np.float32(attribute(node, "epsilon", 1e-5))) * gamma
        bias = beta - mean * scale
    rank = len(shape_of(node.outputs[0]))
    scale, bias = (shrink(along(np.asarray(vector), 1, rank)) for vector in (scale, bias))
    return Expression(ops.ADD, Expression(ops.MUL, x, scale), bias)


def _join(analysis: Analysis, node: ir.Node) -> list[Form]:
    """Add, subtract or multiply the integers of two activations."""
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
    finer, coarser = sorted(np.abs(term.scale).max() for term in (a, b))
    if analysis.need(node) is Need.FLOATS and coarser > finer * EXACT_IN_FLOAT32 > 0:
        raise NoRule("one term drowns the other, as a mask does", Cause.TOO_WIDE)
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
    stream = next((form for form in forms if not is_constant(form.base)), None)
    if stream is not None and stream.range is not None:
        forms = [
            _like(analysis, value, stream, axis) if is_constant(form.base) else form
            for value, form in zip(values, forms)
        ]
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


def _like(analysis: Analysis, constant: ir.Value, stream: Form, axis: int) -> Form:
    """Give a constant that is joined to a stream, such as a class token, that stream's scale.

    If it is no level of the stream, its integers are 0 and its bias is all of it.
    """
    data, rank = analysis.constant(constant), len(shape_of(constant))
    assert data is not None and stream.range is not None
    if not np.isfinite(data).all():
        return analysis.form(constant)
    line = stream.expression.affine or (np.ones(()), np.zeros(()))
    scale, bias = (with_rank(parameter, rank).take([0], axis) for parameter in line)
    levels = whole_quotient(data - bias, scale)
    if levels is None or np.abs(levels).max() > stream.range.magnitude.max():
        levels, bias = np.zeros(()), data
    levels = np.broadcast_to(levels, data.shape)
    is_unchanged = is_constant(constant) and np.array_equal(levels, data)
    base = constant if is_unchanged else analysis.editor.constant(levels + 0.0)
    return Form(base, analysis.form(base).range, scaled(scale, bias))


def _branch(analysis: Analysis, node: ir.Node, value: ir.Value) -> Form:
    """Return a branch's form. If the Concat is needed as integers, its activation is computed on them first."""
    form = analysis.form(value)
    is_pending = analysis.need(node) is Need.INTEGERS and form.expression.affine is None
    if is_pending and (found := analysis.integers_if_any(value)):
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
