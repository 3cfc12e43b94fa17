"""A quantizer that stays in the graph is given a scale of 1, so that its own scale can move on.

A Quant becomes a Mul, an Add and a Quant without a zero point. Behind integers, that is FINN's Requant layer.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import effective_steps
from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import data_of, input_of, producer_of
from qonnx_ext.ops.arrays import is_whole
from qonnx_ext.ops.elementwise import MAX, MIN, RELU
from qonnx_ext.ops.quantizers import Quantizer, read_quantizer
from qonnx_ext.ops.ranges import Range
from qonnx_ext.scales.analysis import Analysis
from qonnx_ext.scales.form import BASE, Expression, Form, ScaledIntegers, scaled
from qonnx_ext.scales.piecewise import at_least, at_most
from qonnx_ext.scales.ratios import FLOAT64_NOISE, denominators, whole_quotient

_MAX_VALUES_TRIED = 2**22
_MAX_TIE_DISTANCE = 2**12  # ties that are rarer among the inputs are no more than float32's noise


def requantization(analysis: Analysis, node: ir.Node) -> list[Form]:
    """Turn a Quant into one of scale 1 and zero point 0.

    A Relu or Clip before it commutes with it. Behind it they mostly change nothing, and otherwise compute on
    integers.
    """
    quantizer = _with_whole_zero_point(node)
    form = analysis.form(quantizer.source)
    function, clips = _without_clips(form.expression)
    if form.range is not None and function.affine is not None:
        source = ScaledIntegers(form.base, form.range, *function.affine)
        steps = _steps_of_integers(analysis, node, source, function, is_clipped=bool(clips))
    elif function is BASE:
        steps = _divided(analysis, quantizer, form.base)
    elif (activation := analysis.integers_if_any(quantizer.source)) is not None:
        line, clips = scaled(activation.scale, activation.bias), []
        steps = _steps_of_integers(analysis, node, activation, line, is_clipped=True)
    else:
        steps, clips = _divided(analysis, quantizer, quantizer.source), []
    levels = steps if isinstance(steps, ScaledIntegers) else _rounded(analysis, node, steps, clips)
    output = levels.plus(-quantizer.zero_point).times(quantizer.scale)
    for clip in clips:
        limit = (quantizer.level(_limit_of(clip)) - quantizer.zero_point).astype(np.float64) * quantizer.scale
        output = (at_most if clip.operator is MIN else at_least)(analysis, output, np.asarray(limit))
    return analysis.result_of(node, output)


def _with_whole_zero_point(node: ir.Node) -> Quantizer:
    quantizer = read_quantizer(node)
    if not is_whole(quantizer.zero_point):
        raise Refusal("its zero point is not a whole number", Cause.FRACTIONAL_OFFSET)
    return quantizer


def _without_clips(function: Expression) -> tuple[Expression, list[Expression]]:
    """Return the function before its last Relu, Max and Min steps, and those steps in their order."""
    clips: list[Expression] = []
    while function.operator in (RELU, MAX, MIN) and len(function.inner) == 1:
        clips.insert(0, function)
        function = function.inner[0]
    return function, clips


def _limit_of(clip: Expression) -> np.ndarray:
    return next((x for x in clip.operands if isinstance(x, np.ndarray)), np.zeros((), np.float32))


def _steps_of_integers(
    analysis: Analysis, node: ir.Node, source: ScaledIntegers, function: Expression, is_clipped: bool
) -> ir.Value | ScaledIntegers:
    """Compute what the Quant rounds, `source / scale + zero_point`, or its levels if there is nothing to round."""
    quantizer = read_quantizer(node)
    line = source.times(1 / quantizer.scale.astype(np.float64)).plus(quantizer.zero_point)
    keeps_ties = _keeps_ties(analysis, node, function, line)
    if keeps_ties and (levels := _whole_levels(line, quantizer.bounds)) is not None:
        return levels
    if _is_unit(quantizer) and not is_clipped:
        return quantizer.source
    if keeps_ties:
        return analysis.as_tensor(line)
    return _divided(analysis, quantizer, quantizer.source if function.divides else analysis.as_tensor(source))


def _divided(analysis: Analysis, quantizer: Quantizer, value: ir.Value) -> ir.Value:
    """Compute `value / scale + zero_point` by the quantizer's own operations."""
    for op_type, constant in effective_steps(("Div", quantizer.scale), ("Add", quantizer.zero_point)):
        value = analysis.emit(op_type, [value, analysis.editor.constant(constant)])
    return value


def _rounded(analysis: Analysis, node: ir.Node, steps: ir.Value, clips: list[Expression]) -> ScaledIntegers:
    quantizer = read_quantizer(node)
    bounds = quantizer.bounds
    is_rectified = bool(clips) and clips[0].operator is not MIN and not _limit_of(clips[0]).any()
    is_centered = (quantizer.scale > 0).all() and not quantizer.zero_point.any()
    if is_rectified and is_centered and bounds.min < 0 and not bounds.bipolar and not bounds.high.ndim:
        upper_half = bounds.rectified()  # is an unsigned quantizer of one bit less
        bits = analysis.editor.constant(upper_half.bits)
        return analysis.integer_result(_unit_quant(analysis, node, steps, bits, signed=0, narrow=0), upper_half)
    if steps is quantizer.source and _is_unit(quantizer):
        return analysis.integer_result(node.outputs[0], bounds)
    return analysis.integer_result(_unit_quant(analysis, node, steps, node.inputs[3]), bounds)


def _unit_quant(analysis: Analysis, node: ir.Node, steps: ir.Value, bits: ir.Value | None, **flags: int) -> ir.Value:
    editor = analysis.editor
    return editor.copy(node, [steps, editor.constant(1), editor.constant(0), bits], None, None, **flags)[0]


def _keeps_ties(analysis: Analysis, node: ir.Node, function: Expression, line: ScaledIntegers) -> bool:
    """Tell whether one Mul and one Add give the quantizer's levels, but for noise.

    A scale such as 1/3 puts many inputs right on a step, where the last digit decides. Then all inputs are
    tried.
    """
    sizes = np.abs(line.scale[line.scale != 0])
    if (denominators(sizes, FLOAT64_NOISE * sizes) > _MAX_TIE_DISTANCE).all():
        return True
    quantizer = read_quantizer(node)
    scale, bias = line.scale.astype(np.float32), line.bias.astype(np.float32)
    parameters = (scale, bias, quantizer.scale, quantizer.zero_point, quantizer.bounds.high, *function.constants())
    shape = np.broadcast_shapes(*(parameter.shape for parameter in parameters))
    if math.prod(shape) * (line.range.max - line.range.min + 1) > _MAX_VALUES_TRIED:
        return bool((np.abs(scale - line.scale) <= FLOAT64_NOISE * np.abs(line.scale)).all())
    unit = producer_of(_unit_quant(analysis, node, quantizer.source, node.inputs[3]))
    inputs = np.arange(line.range.min, line.range.max + 1).astype(np.float32).reshape(-1, *[1] * len(shape))
    return bool((quantizer.level(function(inputs)) == read_quantizer(unit).level(inputs * scale + bias)).all())


def _whole_levels(line: ScaledIntegers, levels: Range) -> ScaledIntegers | None:
    """Return the levels of a quantizer that neither rounds nor saturates, and so only renumbers its input."""
    scale, bias = (whole_quotient(parameter, np.ones(())) for parameter in (line.scale, line.bias))
    if scale is None or bias is None or levels.bipolar:
        return None
    reached = line.range * Range.of_each(scale) + Range.of_each(bias)
    is_inside = (reached.low >= levels.low).all() and (reached.high <= levels.high).all()
    return ScaledIntegers(line.base, line.range, scale, bias) if is_inside else None


def _is_unit(quantizer: Quantizer) -> bool:
    return bool((quantizer.scale == 1).all()) and not quantizer.zero_point.any()


def unit_quantizer(analysis: Analysis, node: ir.Node) -> list[Form]:
    """Divide a quantizer's input by its scale, and leave that scale pending behind it."""
    editor, quantizer = analysis.editor, _with_whole_zero_point(node)
    levels = quantizer.range or reachable_levels(analysis, quantizer)
    bounds = levels - Range.of_each(quantizer.zero_point) if quantizer.zero_point.any() else levels
    if (quantizer.scale == 1).all():
        return analysis.result(node, node.outputs[0], bounds)
    inputs = [quantizer.source, editor.constant(1), *node.inputs[2:]]
    if node.op_type != "BipolarQuant":
        divisor = quantizer.scale
        if len(inputs) == 6:  # Trunc: dividing by a power of two more, and back, is exact
            divisor, inputs[4] = quantizer.step, editor.constant(1)
            inputs[1] = editor.constant(data_of(input_of(node, 1)) / quantizer.step)
        inputs[0] = analysis.emit("Div", [quantizer.source, editor.constant(divisor)])
    return analysis.result(node, editor.copy(node, inputs)[0], bounds, quantizer.scale)


def reachable_levels(analysis: Analysis, quantizer: Quantizer) -> Range:
    """Return the levels that the input of a quantizer that does not saturate can reach."""
    form = analysis.form(quantizer.source)
    if form.range is None:
        first = form.float_input()
        message = f"it does not saturate, and its input has no known bounds: {first}"
        raise Refusal(message, first.code, first.node, first.tensor)
    with np.errstate(all="ignore"):
        ends = form.expression.bounds(form.range.low.astype(np.float32), form.range.high.astype(np.float32))
        levels = np.concatenate([quantizer.level(end).reshape(-1) for end in ends])
    if not np.isfinite(levels).all():
        raise Refusal("it does not saturate, and its input has no finite bounds", Cause.TOO_WIDE)
    return Range.between(levels.min(), levels.max())
