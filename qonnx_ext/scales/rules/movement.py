"""Data movement and padding apply to the base, and to each parameter of the expression."""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.refusal import Cause
from qonnx_ext.graph.values import constant_of, has_constant_parameters, input_of, shape_of
from qonnx_ext.ops.arrays import varying_axes, with_rank
from qonnx_ext.ops.movement import is_movement, move_data, move_parameter
from qonnx_ext.ops.ranges import Range
from qonnx_ext.ops.windows import constant_padding
from qonnx_ext.scales.analysis import Analysis
from qonnx_ext.scales.form import Form, NoRule
from qonnx_ext.scales.multipliers import exact_unit, without_bias
from qonnx_ext.scales.needs import Need


def movement(analysis: Analysis, node: ir.Node) -> list[Form]:
    if not is_movement(node):
        if node.op_type == "Pad":
            return _constant_padding(analysis, node)
        raise NoRule("it interpolates between values")
    form = analysis.form(input_of(node))
    moves = [functools.partial(move_parameter, node, output=index) for index in range(len(node.outputs))]
    expressions = [form.expression.mapped(move) for move in moves]  # this may refuse, so it comes before any edit
    data = constant_of(form.base)
    if data is not None and has_constant_parameters(node):
        bases = [analysis.editor.constant(moved, None) for moved in move_data(node, data)]
    else:
        bases = list(analysis.on_bases(node, form.base))
    results = []
    for output, base, expression, move in zip(node.outputs, bases, expressions, moves):
        bounds = form.range
        if bounds is not None and has_constant_parameters(node):
            bounds = Range(move(bounds.low), move(bounds.high), bounds.bipolar)
        elif bounds is not None:
            bounds = bounds.hull()
        analysis.forms[base] = Form(base, bounds, distance=0, cause=form.cause)
        results.append(Form(base, bounds, expression, 0 if base is output else None, form.cause))
    return results


def _constant_padding(analysis: Analysis, node: ir.Node) -> list[Form]:
    """Pad the base with 0, after shifting it so that 0 stands for the pad value."""
    operand = analysis.integers(input_of(node))
    amounts, fill = constant_padding(node)
    operand = operand.plus(np.array(-fill))
    if analysis.need(node) is Need.FLOATS and exact_unit(operand) is None:
        raise NoRule("its pad value is no whole number of steps from the values that it pads", Cause.FRACTIONAL_OFFSET)
    shifted = without_bias(analysis, operand)
    editor = analysis.editor
    if fill == 0:
        (base,) = analysis.on_bases(node, shifted.base)
    elif len(node.inputs) == 1:  # the pad value is an attribute
        (base,) = editor.copy(node, [shifted.base], value=0.0)
    else:
        (base,) = editor.copy(node, [shifted.base, node.inputs[1], editor.constant(0), *node.inputs[3:]])
    shape = shape_of(node.outputs[0])

    def extended(parameter: np.ndarray) -> np.ndarray:
        """Any scale suits the integer 0, so the new elements take their neighbour's."""
        for axis in varying_axes(parameter, len(shape)):
            positions = np.arange(shape[axis]) - amounts[0, axis]
            parameter = with_rank(parameter, len(shape)).take(positions, axis, mode="clip")
        return parameter

    bounds = Range(extended(shifted.range.low), extended(shifted.range.high)).with_zero()
    return analysis.result(node, base, bounds, extended(shifted.scale), fill)
