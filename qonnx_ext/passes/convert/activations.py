"""Activation quantizers as MultiThreshold nodes."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import input_of, inputs_of, is_constant, produced_by, shape_of, static_shape
from qonnx_ext.ops import elementwise
from qonnx_ext.ops.arrays import shrink, varying_axes
from qonnx_ext.ops.multithreshold import Channels, ThresholdTable, add_multithreshold
from qonnx_ext.ops.quantizers import Quantizer, is_integer_quantizer, read_quantizer
from qonnx_ext.ops.ranges import Range
from qonnx_ext.scales.search import first_reaching

# Raises Refusal for a quantizer with these levels that is to stay as it is.
Admission = Callable[[ir.Node, Range], None]

_CHANNELS_FIRST = ("Conv", "ConvTranspose", "BatchNormalization", "MaxPool", "AveragePool", "GlobalAveragePool")


def convert_activations(
    editor: Editor, admit: Admission, unsaturated: Mapping[str, Range | Refusal], gaps: Mapping[str, float]
) -> None:
    """Each becomes MultiThreshold, Add of the zero point and Mul by the scale, which gives the same float32 values.

    `unsaturated` has the levels of the quantizers that have no range of their own, by output name.
    `gaps` tells, by the same names, how near to 0 the input can come without being 0.
    """
    for node in filter(is_integer_quantizer, editor.nodes()):
        try:
            quantizer = read_quantizer(node)
            levels = quantizer.range or unsaturated[node.outputs[0].name or ""]
            if isinstance(levels, Refusal):
                raise levels
            admit(node, levels)
            gap = gaps.get(node.outputs[0].name or "", 0.0)
            editor.replace(node.outputs[0], _thresholded(editor, quantizer, levels.hull(), gap))
        except Refusal as refusal:
            editor.note(node, f"is not converted to thresholds: {refusal}")


def _thresholded(editor: Editor, quantizer: Quantizer, levels: Range, gap: float) -> ir.Value:
    shape = static_shape(quantizer.source)
    if shape is None or 0 in shape or quantizer.source.dtype != ir.DataType.FLOAT:
        raise Refusal("its input is not a float32 tensor of static shape", Cause.NOT_STATIC)
    parameters = [quantizer.step, quantizer.input_zero_point]
    if quantizer.range is not None:
        parameters += [quantizer.range.low, quantizer.range.high]
    channels = Channels.covering(shape, set().union(*(varying_axes(p, len(shape)) for p in parameters)))
    channels.require_room_for(levels.max - levels.min)
    first = 1 if levels.bipolar else levels.min + 1
    targets = np.arange(first, max(levels.max, first) + 1, dtype=np.float32)  # the level that each step leads to
    # Under a negative scale the levels fall as the input rises, so count them from the other end.
    falls, ends = quantizer.step < 0, np.float32(levels.min + levels.max)
    source, activation = _absorbed_activation(quantizer.source)

    def reached(x: np.ndarray) -> np.ndarray:
        level = quantizer.level(activation(x))
        rising = np.where(falls, ends - level, level) if falls.any() else level
        return rising >= targets.reshape(-1, *[1] * len(shape))

    found = first_reaching(reached, (len(targets), *channels.parameter_shape))
    if gap:  # a float sum that should be 0 comes out as noise of either sign, so a step at 0 moves into the gap
        is_at_zero = np.abs(found) < np.finfo(np.float32).tiny
        found = np.where(is_at_zero, np.where(found > 0, gap / 2, -gap / 2), found).astype(found.dtype)
    table = ThresholdTable(np.sort(found.reshape(len(targets), -1).T, axis=1), levels.min, channels, levels.bipolar)
    result = add_multithreshold(editor, source, table, None, _likely_channel_axis(source))
    zero_point = shrink(np.where(falls, ends - quantizer.zero_point, quantizer.zero_point))
    scale = shrink(np.where(falls, -quantizer.scale, quantizer.scale))
    if zero_point.any():
        result = editor.add("Add", [result, editor.constant(-zero_point)])
    return editor.add("Mul", [result, editor.constant(scale)]) if (scale != 1).any() else result


def _absorbed_activation(source: ir.Value) -> tuple[ir.Value, Callable[[np.ndarray], np.ndarray]]:
    """Stock conversion folds Relu and Selu into the thresholds, and stock streamlining relies on that."""
    node = produced_by(source, "Relu", "Selu")
    if node is not None:
        operator = elementwise.elementwise_of(node)
        if not operator.turns and operator.function(np.ones(1, np.float32)) > 0:
            return input_of(node), operator.function
    return source, np.asarray


def _likely_channel_axis(value: ir.Value) -> int:
    """Where stock streamlining will find the per-channel scales that it folds into the thresholds."""
    rank = len(shape_of(value))
    for _ in range(8):
        node = produced_by(value, *elementwise.OP_TYPES)
        if node is not None:
            value = next((operand for operand in inputs_of(node) if not is_constant(operand)), value)
    if produced_by(value, "MatMul") or (rank == 3 and not produced_by(value, *_CHANNELS_FIRST)):
        return rank - 1
    return 1
