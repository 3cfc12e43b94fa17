"""Rules for the operators that move or combine the elements of one tensor.

Data movement and padding apply to the base and to each parameter. Averages become integer sums with 1/N in
the scale. A maximum commutes with any rising function.
"""

from __future__ import annotations

import functools
import math

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import attribute, constant_of, has_constant_parameters, input_of, shape_of
from qonnx_ext.ops.arrays import shrink, varying_axes, with_rank
from qonnx_ext.ops.builders import add_reduce_sum
from qonnx_ext.ops.movement import is_movement, move_data, move_parameter
from qonnx_ext.ops.ranges import Range
from qonnx_ext.ops.runtime import kernel_of
from qonnx_ext.ops.windows import Window, constant_padding, keeps_axes, pool_shift, pooled_axes
from qonnx_ext.scales.analysis import Analysis
from qonnx_ext.scales.form import BASE, Form, Need, NoRule, ScaledIntegers, scaled
from qonnx_ext.scales.multipliers import centered, exact_unit, on_one_scale, without_bias
from qonnx_ext.scales.ratios import FLOAT32_NOISE
from qonnx_ext.scales.rules.thresholds import made_rising, only_flips_signs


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
    return analysis.result(node, base, bounds, extended(_dividing(fill, shifted.scale)), fill)


def _dividing(fill: float, unit: np.ndarray) -> np.ndarray:
    """Make a unit that nearly divides the pad value do so exactly. Then a 0 stays one, as a sign behind it needs."""
    with np.errstate(all="ignore"):
        close = fill / np.rint(fill / unit)
        return np.where(np.abs(close / unit - 1) <= FLOAT32_NOISE, close, unit)


def maximum(analysis: Analysis, node: ir.Node) -> list[Form]:
    form, axes = _rising_input(analysis, node), pooled_axes(node)
    base = analysis.on_bases(node, form.base)[0]
    rank, keep = len(shape_of(form.base)), keeps_axes(node)
    bounds = form.range and analysis.integer_result(base, form.range.merged(axes, rank, keep)).range
    expression = form.expression.mapped(lambda uniform: shrink(with_rank(uniform, rank).max(axis=axes, keepdims=keep)))
    return [Form(base, bounds, expression, 0 if base is node.outputs[0] else None, form.cause)]


def _rising_input(analysis: Analysis, node: ir.Node) -> Form:
    """Return the input of a maximum as a function that rises, and is the same within each window."""
    form = analysis.form(input_of(node))
    is_absorbed = analysis.need(node) is Need.ORDER and form.expression is not BASE and not only_flips_signs(form)
    if form.range is None and not is_absorbed:
        raise form.float_input()
    if len(node.outputs) > 1:
        raise Refusal("it returns indices")
    is_uniform = not any(_varies_in_window(node, constant) for constant in form.expression.constants())
    if not (form.expression.is_monotone and is_uniform):
        if analysis.need(node) is Need.FLOATS:
            raise NoRule("the function before it is no monotone one within each window", Cause.NOT_MONOTONE)
        operand = analysis.integers(input_of(node), is_needed=True)
        if _varies_in_window(node, operand.scale) or _varies_in_window(node, operand.bias):
            operand = on_one_scale(analysis, operand, with_bias=_varies_in_window(node, operand.bias))
        form = Form(operand.base, operand.range, scaled(operand.scale, operand.bias))
    return made_rising(analysis, form)


def reduction(analysis: Analysis, node: ir.Node) -> list[Form]:
    """Turn a GlobalAveragePool, ReduceMean or ReduceSum into a ReduceSum of integers."""
    editor, operand, axes = analysis.editor, _summands(analysis, node, may_vary_in_bias=True), pooled_axes(node)
    if not axes:
        raise Refusal("it reduces over no axis")
    shape, keep = shape_of(operand.base), keeps_axes(node)
    count = math.prod(shape[axis] for axis in axes)
    if node.op_type == "ReduceSum":
        base, divisor = analysis.on_bases(node, operand.base)[0], 1
    else:
        base = add_reduce_sum(editor, operand.base, axes, shape_of(node.outputs[0]), keepdims=int(keep))
        divisor = count
    scale, bias = (with_rank(p, len(shape)).mean(axis=axes, keepdims=keep) for p in (operand.scale, operand.bias))
    bounds = operand.range.merged(axes, len(shape), keep).summed(count)
    return analysis.result(node, base, bounds, scale / divisor, bias * (count // divisor))


def average_pool(analysis: Analysis, node: ir.Node) -> list[Form]:
    """Turn an AveragePool into a depthwise convolution of integers with ones."""
    operand, window = _summands(analysis, node, may_vary_in_bias=False), Window.of(node)
    if any(window.pads) and (unit := exact_unit(operand)) is not None:
        operand = centered(analysis, operand, unit)
    shape = shape_of(operand.base)
    ones = analysis.editor.constant(np.ones((shape[1], 1, *window.kernel)), datatype="BINARY")
    base = analysis.editor.add(
        "Conv", [operand.base, ones], shape_of(node.outputs[0]), group=shape[1], **window.attributes
    )
    # Padding and ceil_mode give each position a divisor of its own; the operator itself tells which.
    inside = window.inputs_per_output(shape[2:])
    share = kernel_of(node)([np.ones((1, 1, *shape[2:]), np.float32)])[0]
    if share.shape[2:] != inside.shape or not inside.all():
        raise Refusal("some of its windows lie wholly in the padding")
    divisor = shrink(np.rint(inside / share.astype(np.float64)))
    bounds = operand.range.merged_to((shape[1], *[1] * len(window.kernel))).summed(math.prod(window.kernel))
    return analysis.result(node, base, bounds, operand.scale / divisor, operand.bias * shrink(inside / divisor))


def quantized_average_pool(analysis: Analysis, node: ir.Node) -> list[Form]:
    """Find the range of stock conversion's QuantAvgPool2d, which rounds each window's sum and then shifts it."""
    operand = analysis.integers(input_of(node))
    sums = operand.range.hull().summed(attribute(node, "kernel") ** 2)
    if operand.bias.any() or np.abs(operand.scale - 1).max() * max(-sums.min, sums.max) > 0.25:
        raise Refusal("its input is scaled", Cause.MIXED_SCALES)
    shift = pool_shift(node)
    bounds = Range.between(sums.min >> shift, sums.max >> shift)
    return analysis.result(node, analysis.on_bases(node, operand.base)[0], bounds)


def _summands(analysis: Analysis, node: ir.Node, may_vary_in_bias: bool) -> ScaledIntegers:
    """Return the input as integers with one scale in each window."""
    operand = analysis.integers(input_of(node))
    scale_varies = _varies_in_window(node, operand.scale)
    # A bias follows the rounding of the scales, and so varies where they did.
    bias_varies = _varies_in_window(node, operand.bias) or (scale_varies and bool(operand.bias.any()))
    moves_bias = bias_varies and not may_vary_in_bias
    if not moves_bias and not scale_varies:
        return operand
    if analysis.need(node) is Need.FLOATS:
        raise NoRule("the scale or bias of its input varies within a window", Cause.MIXED_SCALES)
    return on_one_scale(analysis, operand, with_bias=moves_bias)


def _varies_in_window(node: ir.Node, parameter: np.ndarray) -> bool:
    return not varying_axes(parameter, len(shape_of(input_of(node)))).isdisjoint(pooled_axes(node))


def ranking(analysis: Analysis, node: ir.Node) -> list[Form]:
    """Let a TopK or ArgMax read the base. The indices are the same, if one rising line applies along its axis."""
    operand, values = analysis.integers(input_of(node)), node.outputs[0]
    if node.op_type == "TopK" and (values.uses() or values.is_graph_output()):
        raise NoRule("it returns float values")
    rank = len(shape_of(operand.base))
    axis = attribute(node, "axis", -1 if node.op_type == "TopK" else 0) % rank
    moves_bias = axis in varying_axes(operand.bias, rank)
    if moves_bias or axis in varying_axes(operand.scale, rank) or (operand.scale <= 0).any():
        operand = on_one_scale(analysis, operand, with_bias=moves_bias)
    if operand.base is not node.inputs[0]:
        analysis.editor.set_input(node, 0, operand.base)
    return analysis.result(node, values, operand.range.hull()) if node.op_type == "TopK" else []
