"""An elementwise operator on one tensor extends that tensor's expression, and adds no node."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.labels import describe
from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import attribute, input_of, inputs_of, is_constant, optional_input, shape_of
from qonnx_ext.ops import elementwise as ops
from qonnx_ext.ops.arrays import along, shrink
from qonnx_ext.ops.ranges import Range, declared_range, element_range
from qonnx_ext.scales.analysis import Analysis
from qonnx_ext.scales.form import MAX_STEPS, Expression, Form, NoRule
from qonnx_ext.scales.ratios import whole_quotient
from qonnx_ext.scales.rules import joins


def elementwise(analysis: Analysis, node: ir.Node) -> list[Form]:
    output = node.outputs[0]
    if output.dtype != ir.DataType.FLOAT or len(node.outputs) > 1:
        raise Refusal("it does not compute one float32 result", Cause.NOT_FLOAT32)
    variables = [value for value in inputs_of(node) if not is_constant(analysis.form(value).base)] or [input_of(node)]
    forms = [analysis.form(value) for value in variables]
    if any(form.base is not forms[0].base for form in forms):
        return joins.arithmetic(analysis, node)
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
