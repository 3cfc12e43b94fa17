"""Nodes that keep the order of their stream: arithmetic, thresholds and normalizations."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import constant_of, datatype_of, input_of, inputs_of, is_constant, shape_of
from qonnx_ext.lowering.views import Lowering, View, is_stream_shape, stream_shape, typed_like
from qonnx_ext.ops.arrays import along, shrink, varying_axes, with_rank
from qonnx_ext.ops.builders import normalized_axes
from qonnx_ext.ops.multithreshold import Channels, ThresholdTable, add_multithreshold, channel_axis
from qonnx_ext.ops.ranges import declared_range

_MAX_RELU_STEPS = 255


def arithmetic(lowering: Lowering, node: ir.Node) -> None:
    """Compute on the stream of the first operand that has the result's shape. The others are brought into its order."""
    output, shape = node.outputs[0], shape_of(node.outputs[0])
    whole_operands = [value for value in inputs_of(node) if not is_constant(value) and shape_of(value) == shape]
    if declared_range(output) and shape[0] != 1:  # the hardware may begin here, and then needs a first axis of 1
        for value in (value for value in whole_operands if value not in lowering.views):
            lowering.views[value] = View.with_axis_last(lowering.channels_last(value, -1), shape, -1)
    leader = next((value for value in whole_operands if value in lowering.views), None)
    if leader is None or len(node.outputs) > 1:
        raise Refusal("it does not read a stream of its own shape")
    view, bounds = lowering.restorable_view(leader), declared_range(leader)
    own_shape = shape_of(view.stream)
    if node.op_type == "Relu" and bounds and 0 < bounds.max <= _MAX_RELU_STEPS:  # as thresholds, which every FINN has
        steps = np.arange(1, bounds.max + 1, dtype=np.float32)
        table = ThresholdTable(steps[None], 0, Channels.covering(own_shape, set()))
        result = add_multithreshold(lowering.editor, view.stream, table, bounds, len(own_shape) - 1)
    else:
        inputs = [value and _in_order_of(lowering, view, value, leader) for value in node.inputs]
        result = typed_like(lowering.editor.copy(node, inputs, [own_shape])[0], output)
    lowering.views[output] = View(result, view.positions)


def _in_order_of(lowering: Lowering, view: View, operand: ir.Value, leader: ir.Value) -> ir.Value:
    """Return an operand that broadcasts to the stream of the leader's view as it did to the leader."""
    if operand is leader:
        return view.stream
    rank, data = len(shape_of(view.stream)), constant_of(operand)
    if data is None:
        own = lowering.copies.get(operand) or lowering.view_of(operand)
        positions = with_rank(shrink(view.laid_out(own.positions)), rank)
        return lowering.stream_for(View(own.stream, positions))
    data = data if data.ndim == 0 else shrink(view.laid_out(data))
    is_per_channel = data.ndim > 0 and varying_axes(data, data.ndim) == {data.ndim - 1}
    return lowering.editor.constant(data.reshape(-1) if is_per_channel else data, None, datatype_of(operand))


def multithreshold(lowering: Lowering, node: ir.Node) -> None:
    """Compare a stream whose last axis has the channels of the thresholds."""
    source, output, thresholds = input_of(node), node.outputs[0], constant_of(input_of(node, 1))
    if thresholds is None or not (source in lowering.views or declared_range(source) or lowering.takes_float_inputs):
        raise Refusal("it reads floats", Cause.READS_FLOATS)
    view, rows = _with_one_row_per_channel(lowering, source, channel_axis(node), len(thresholds))
    shape = shape_of(view.stream)
    inputs = [view.stream, lowering.editor.constant(thresholds[rows], datatype=datatype_of(input_of(node, 1)))]
    (result,) = lowering.editor.copy(node, inputs, [shape], data_layout="NHWC" if len(shape) == 4 else None)
    lowering.views[output] = View(typed_like(result, output), view.positions)


def _with_one_row_per_channel(lowering: Lowering, source: ir.Value, axis: int, count: int) -> tuple[View, np.ndarray]:
    """Return a view whose vectors all need the same of `count` rows of thresholds, and the row for each channel."""
    view, shape, every_row = lowering.restorable_view(source), shape_of(source), np.arange(count)
    own_shape, size = shape_of(view.stream), view.stream_size
    rows = shrink(view.laid_out(along(every_row, axis, len(shape))))
    differs_between_vectors = bool(varying_axes(rows, len(own_shape)) - {len(own_shape) - 1})
    if source not in lowering.views or (differs_between_vectors and math.prod(shape) > count):
        return View.with_axis_last(lowering.channels_last(source, axis), shape, axis), every_row
    if differs_between_vectors:  # each element has a row of its own, so the stream becomes one vector
        own_shape, rows = (1, size), np.broadcast_to(rows, own_shape)
    elif not is_stream_shape(own_shape):
        own_shape = stream_shape((size // own_shape[-1],), own_shape[-1])
    elif rows.size > count and np.array_equal(rows.ravel(), np.resize(every_row, rows.size)):
        # Each vector holds several pixels. Taking them one by one stores the table once.
        own_shape, rows = stream_shape((1, size // count), count), every_row
    return View(lowering.reshape(view.stream, own_shape), view.positions), rows.reshape(-1)


def normalization(lowering: Lowering, node: ir.Node) -> None:
    """Compute a Softmax or a LayerNormalization over the vectors of a stream."""
    source, (axis, *further_axes) = input_of(node), normalized_axes(node)
    if source not in lowering.views or len(node.outputs) > 1 or further_axes:
        raise Refusal("it does not work along one axis of a stream")
    if any(len(shape_of(value)) > 1 for value in inputs_of(node)[1:]):
        raise Refusal("its gain or bias varies between positions")
    stream = lowering.channels_last(source, axis)
    shape = shape_of(stream)
    (result,) = lowering.editor.copy(node, [stream, *node.inputs[1:]], [shape], axis=len(shape) - 1)
    lowering.views[node.outputs[0]] = View.with_axis_last(result, shape_of(source), axis)
