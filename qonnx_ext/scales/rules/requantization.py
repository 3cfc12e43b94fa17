"""A Quant that stays in the graph becomes a Mul, an Add and a Quant of scale 1 and zero point 0.

Behind integers, that is what FINN's Requant layer computes.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.ops.arrays import is_whole
from qonnx_ext.ops.elementwise import MAX, MIN, RELU
from qonnx_ext.ops.quantizers import Quantizer, read_quantizer
from qonnx_ext.ops.ranges import Range
from qonnx_ext.scales.analysis import Analysis
from qonnx_ext.scales.expression import BASE, Expression, scaled
from qonnx_ext.scales.form import FloatInput, Form, Integers
from qonnx_ext.scales.piecewise import at_least, at_most
from qonnx_ext.scales.ratios import FLOAT64_NOISE, denominators, whole_quotient

_MAX_VALUES_TRIED = 2**22
_MAX_TIE_DISTANCE = 2**12  # ties that are rarer among the inputs are no more than float32's noise


def quant(analysis: Analysis, node: ir.Node) -> list[Form]:
    """Relu and Clip commute with a Quant. Behind it they mostly change nothing, and otherwise compute on integers."""
    record = read_quantizer(node)
    if not is_whole(record.zero_point):
        raise Refusal("its zero point is not a whole number", Cause.FRACTIONAL_OFFSET)
    form = analysis.form(record.source)
    function, clips = _without_clips(form.expression)
    if form.range is not None and function.affine is not None:
        source = Integers(form.base, form.range, *function.affine)
        steps = _steps_of_integers(analysis, node, source, function, is_clipped=bool(clips))
    elif function is BASE:
        steps = _divided(analysis, record, form.base)
    else:
        steps, clips = _steps_of_activation(analysis, node), []
    levels = steps if isinstance(steps, Integers) else _rounded(analysis, node, steps, clips)
    output = levels.plus(-record.zero_point).times(record.scale)
    for clip in clips:
        limit = (record.level(_limit_of(clip)) - record.zero_point).astype(np.float64) * record.scale
        output = (at_most if clip.operator is MIN else at_least)(analysis, output, np.asarray(limit))
    return analysis.result_of(node, output)


def _without_clips(function: Expression) -> tuple[Expression, list[Expression]]:
    """The function before its last Relu, Max and Min steps, and those in their order."""
    clips: list[Expression] = []
    while function.operator in (RELU, MAX, MIN) and len(function.inner) == 1:
        clips.insert(0, function)
        function = function.inner[0]
    return function, clips


def _limit_of(clip: Expression) -> np.ndarray:
    return next((x for x in clip.operands if isinstance(x, np.ndarray)), np.zeros((), np.float32))


def _steps_of_activation(analysis: Analysis, node: ir.Node) -> ir.Value | Integers:
    record = read_quantizer(node)
    try:
        source = analysis.integers(record.source)
    except FloatInput:
        return _divided(analysis, record, record.source)
    return _steps_of_integers(analysis, node, source, scaled(source.scale, source.bias), is_clipped=True)


def _steps_of_integers(
    analysis: Analysis, node: ir.Node, source: Integers, function: Expression, is_clipped: bool
) -> ir.Value | Integers:
    """What the quantizer rounds: `source / scale + zero_point`. Or its levels, if there is nothing to round."""
    record = read_quantizer(node)
    line = source.times(1 / record.scale.astype(np.float64)).plus(record.zero_point)
    keeps_ties = _keeps_ties(analysis, node, function, line)
    if keeps_ties and (levels := _whole_levels(line, _range_of(record))) is not None:
        return levels
    if _is_unit(record) and not is_clipped:
        return record.source
    if keeps_ties:
        return analysis.spelled(line)
    return _divided(analysis, record, record.source if function.divides else analysis.spelled(source))


def _divided(analysis: Analysis, record: Quantizer, value: ir.Value) -> ir.Value:
    """`value / scale + zero_point`, in the quantizer's own steps."""
    if (record.scale != 1).any():
        value = analysis.emit("Div", [value, analysis.editor.constant(record.scale)])
    if record.zero_point.any():
        value = analysis.emit("Add", [value, analysis.editor.constant(record.zero_point)])
    return value


def _rounded(analysis: Analysis, node: ir.Node, steps: ir.Value, clips: list[Expression]) -> Integers:
    record = read_quantizer(node)
    bounds = _range_of(record)
    is_rectified = bool(clips) and clips[0].operator is not MIN and not _limit_of(clips[0]).any()
    is_centered = (record.scale > 0).all() and not record.zero_point.any()
    if is_rectified and is_centered and bounds.min < 0 and not bounds.bipolar and not bounds.high.ndim:
        upper_half = bounds.rectified()  # is an unsigned quantizer of one bit less
        bits = analysis.editor.constant(upper_half.bits)
        return analysis.integer_result(_unit_quant(analysis, node, steps, bits, signed=0, narrow=0), upper_half)
    if steps is record.source and _is_unit(record):
        return analysis.integer_result(node.outputs[0], bounds)
    return analysis.integer_result(_unit_quant(analysis, node, steps, node.inputs[3]), bounds)


def _unit_quant(analysis: Analysis, node: ir.Node, steps: ir.Value, bits: ir.Value | None, **flags: int) -> ir.Value:
    editor = analysis.editor
    return editor.copy(node, [steps, editor.constant(1), editor.constant(0), bits], None, None, **flags)[0]


def _keeps_ties(analysis: Analysis, node: ir.Node, function: Expression, line: Integers) -> bool:
    """Whether one Mul and one Add give the quantizer's levels, but for noise.

    A scale such as 1/3 puts many inputs right on a step, where the last digit decides. Then all inputs are tried.
    """
    sizes = np.abs(line.scale[line.scale != 0])
    if (denominators(sizes, FLOAT64_NOISE * sizes) > _MAX_TIE_DISTANCE).all():
        return True
    record = read_quantizer(node)
    scale, bias = line.scale.astype(np.float32), line.bias.astype(np.float32)
    parameters = (scale, bias, record.scale, record.zero_point, _range_of(record).high, *function.constants())
    shape = np.broadcast_shapes(*(parameter.shape for parameter in parameters))
    if math.prod(shape) * (line.range.max - line.range.min + 1) > _MAX_VALUES_TRIED:
        return bool((np.abs(scale - line.scale) <= FLOAT64_NOISE * np.abs(line.scale)).all())
    unit = _unit_quant(analysis, node, record.source, node.inputs[3]).producer()
    assert unit is not None
    inputs = np.arange(line.range.min, line.range.max + 1).astype(np.float32).reshape(-1, *[1] * len(shape))
    return bool((record.level(function(inputs)) == read_quantizer(unit).level(inputs * scale + bias)).all())


def _whole_levels(line: Integers, levels: Range) -> Integers | None:
    """A quantizer that neither rounds nor saturates only renumbers the levels."""
    scale, bias = (whole_quotient(parameter, np.ones(())) for parameter in (line.scale, line.bias))
    if scale is None or bias is None or levels.bipolar:
        return None
    reached = line.range * Range.of_each(scale) + Range.of_each(bias)
    is_inside = (reached.low >= levels.low).all() and (reached.high <= levels.high).all()
    return Integers(line.base, line.range, scale, bias) if is_inside else None


def _is_unit(record: Quantizer) -> bool:
    return bool((record.scale == 1).all()) and not record.zero_point.any()


def _range_of(record: Quantizer) -> Range:
    assert record.range is not None
    return record.range
