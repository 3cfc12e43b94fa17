"""Nodes that do not care in which order a stream arrives, and those that join, split or reread streams."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import (
    attribute,
    constant_of,
    datatype_of,
    input_of,
    inputs_of,
    is_constant,
    is_op,
    shape_of,
)
from qonnx_ext.lowering.images import sliding_windows
from qonnx_ext.lowering.pools import cropped
from qonnx_ext.lowering.streams import (
    Stream,
    Streams,
    carrier_shape,
    integer_range,
    is_stream_shape,
    numbered,
    typed_like,
)
from qonnx_ext.ops.arrays import along, shrink, varying_axes, with_rank
from qonnx_ext.ops.movement import move_data
from qonnx_ext.ops.multithreshold import Channels, Staircase, add_staircase, channel_axis
from qonnx_ext.ops.ranges import declared_range
from qonnx_ext.ops.windows import Window


def view(streams: Streams, node: ir.Node) -> None:
    """Data movement costs nothing here: it only changes where in the carrier the tensor's elements are found."""
    if input_of(node) not in streams or not all(map(is_constant, inputs_of(node)[1:])):
        raise Refusal("it does not rearrange a stream in a fixed way")
    stream = streams[input_of(node)]
    for output, positions in zip(node.outputs, move_data(node, stream.positions)):
        streams[output] = Stream(stream.carrier, positions)
    if node.op_type in ("Split", "Slice"):
        _split_if_channels_are_shared_out(streams, node)
    if node.op_type in ("Split", "Slice", "Gather"):
        for output in node.outputs:
            _crop_if_pixels_are_cut(streams, node, output)


def _crop_if_pixels_are_cut(streams: Streams, node: ir.Node, output: ir.Value) -> None:
    """Evenly spaced pixels are a rectangle of an image, taken with a stride. A cut of the channels stays pending."""
    source, shape = input_of(node), shape_of(input_of(node))
    if streams[output].carrier is not streams[source].carrier or math.prod(shape_of(output)) >= math.prod(shape):
        return
    taken = move_data(node, numbered(shape))[node.outputs.index(output)].ravel()
    kept = [np.unique(indices) for indices in np.unravel_index(taken, shape)]
    axis = _vector_axis(streams[source], [len(indices) for indices in kept])
    pixel_axes = [other for other, size in enumerate(shape) if other != axis and size > 1]
    is_grid = np.array_equal(numbered(shape)[np.ix_(*kept)].ravel(), taken)
    if axis is None or len(pixel_axes) > 2 or not is_grid or any(np.diff(indices, 2).any() for indices in kept):
        return
    rows, columns = [*(kept[other] for other in pixel_axes), np.zeros(1, int)][:2]
    image = streams.channels_last(source, axis, (1, *[*(shape[other] for other in pixel_axes), 1][:2], shape[axis]))
    strides = tuple(int(indices[1] - indices[0]) if len(indices) > 1 else 1 for indices in (rows, columns))
    starts, ends = np.array([rows[0], columns[0]]), np.array([rows[-1], columns[-1]]) + 1
    if starts.any() or (np.array(shape_of(image)[1:3]) - ends >= strides).any():
        image = cropped(streams, image, starts, ends)
    if strides != (1, 1):
        window = Window((1, 1), strides, (1, 1), (0, 0, 0, 0))
        image = sliding_windows(streams, image, window, (1, len(rows), len(columns)), depthwise=False)
    positions = Stream.of_rows(image, tuple(map(len, kept)), axis).positions
    streams[output] = Stream(image, positions.reshape(shape_of(output)))


def _vector_axis(stream: Stream, kept: list[int]) -> int | None:
    """The axis along which the stream's vectors run, if a cut that keeps these many indices leaves them whole."""
    shape, width = stream.positions.shape, shape_of(stream.carrier)[-1]
    neighbours = {axis: stream.positions.take(1, axis).flat[0] for axis, size in enumerate(shape) if size > 1}
    innermost = min(neighbours, key=lambda axis: abs(neighbours[axis] - stream.positions.flat[0]))
    if width > 1 and kept[innermost] == shape[innermost]:
        return innermost
    is_cut_of_channels = width > 1 and shape[innermost] <= width
    return None if is_cut_of_channels else next((a for a in reversed(range(len(shape))) if shape[a] == 1), None)


def _split_if_channels_are_shared_out(streams: Streams, node: ir.Node) -> None:
    """A Split, or the last of the Slices that exporters write for one, becomes FINN's channel split."""
    source = input_of(node)
    siblings = [node] if node.op_type == "Split" else [reader for reader, _ in source.uses() if is_op(reader, "Slice")]
    parts = [output for sibling in siblings for output in sibling.outputs]
    if len(parts) < 2 or not all(part in streams and (part.uses() or part.is_graph_output()) for part in parts):
        return
    carrier = streams[source].carrier
    *rows, width = shape_of(carrier)
    channels = {part: np.unique(streams[part].positions % width) for part in parts}
    parts.sort(key=lambda part: channels[part][0])
    is_whole = all(
        streams[p].carrier is carrier and streams[p].positions.size == math.prod(rows) * len(channels[p]) for p in parts
    )
    if not is_whole or not np.array_equal(np.concatenate([channels[part] for part in parts]), np.arange(width)):
        return
    editor, sizes = streams.editor, [len(channels[part]) for part in parts]
    inputs = [carrier, editor.constant(sizes, np.int64)] if editor.opset >= 13 else [carrier]
    pieces = editor.add_with_outputs(
        "Split", inputs, [(*rows, size) for size in sizes], axis=len(rows), split=None if editor.opset >= 13 else sizes
    )
    for part, piece, size in zip(parts, pieces, sizes):
        row, channel = np.divmod(streams[part].positions, width)
        streams[part] = Stream(typed_like(piece, carrier), row * size + channel - channels[part][0])


def arithmetic(streams: Streams, node: ir.Node) -> None:
    output, operands = node.outputs[0], inputs_of(node)
    shape = shape_of(output)
    if declared_range(output) and shape[0] != 1:  # it may begin the hardware
        for value in operands:
            if value not in streams and not is_constant(value) and shape_of(value) == shape:
                streams[value] = Stream.of_rows(streams.channels_last(value, -1), shape, -1)
    leading = [value for value in operands if value in streams and shape_of(value) == shape]
    if not leading or len(node.outputs) > 1:
        raise Refusal("it does not read a stream of its own shape")
    stream = streams.plain(leading[0])
    if node.op_type == "Relu" and (bounds := declared_range(operands[0])) and 0 < bounds.max < 256:
        shape = shape_of(stream.carrier)  # as thresholds, which every FINN has
        stairs = Staircase(np.arange(1, bounds.max + 1, dtype=np.float32)[None], 0, Channels.covering(shape, set()))
        counted = add_staircase(streams.editor, stream.carrier, stairs, bounds, len(shape) - 1)
        streams[output] = Stream(counted, stream.positions)
        return
    inputs: list[ir.Value | None] = []
    for value in node.inputs:
        data = constant_of(value)
        if value is None or value is leading[0]:
            inputs.append(value and stream.carrier)
        elif data is not None:
            laid_out = data if data.ndim == 0 else shrink(stream.spread(data))
            is_per_channel = laid_out.ndim and varying_axes(laid_out, laid_out.ndim) == {laid_out.ndim - 1}
            inputs.append(
                streams.editor.constant(laid_out.reshape(-1) if is_per_channel else laid_out, None, datatype_of(value))
            )
        else:
            wanted = with_rank(shrink(stream.spread(streams[value].positions)), len(shape_of(stream.carrier)))
            inputs.append(streams.arranged(value, wanted))
    carrier = streams.editor.copy(node, inputs, [shape_of(stream.carrier)])[0]
    streams[output] = Stream(typed_like(carrier, output), stream.positions)


def multithreshold(streams: Streams, node: ir.Node) -> None:
    source, output, thresholds = input_of(node), node.outputs[0], constant_of(input_of(node, 1))
    shape, axis = shape_of(source), channel_axis(node)
    is_readable = source in streams or declared_range(source) or streams.takes_float_inputs
    if thresholds is None or not is_readable:
        raise Refusal("it reads floats", Cause.READS_FLOATS)
    stream = streams.plain(source)
    rows = shrink(stream.spread(along(np.arange(len(thresholds)), axis, len(shape))))
    own = shape_of(stream.carrier)
    axes = varying_axes(rows, len(own))
    if source not in streams or (axes and min(axes) < len(own) - 1 and math.prod(shape) > len(thresholds)):
        stream, rows = Stream.of_rows(streams.channels_last(source, axis), shape, axis), np.arange(len(thresholds))
    elif not is_stream_shape(own) or axes - {len(own) - 1}:
        width = stream.size if axes - {len(own) - 1} else own[-1]
        rows = np.broadcast_to(rows, own).reshape(-1, width)[0] if axes else rows
        lead = (stream.size // width,)
        stream = Stream(streams.reshape(stream.carrier, carrier_shape(lead, width)), stream.positions)
    elif rows.size > len(thresholds) and np.array_equal(rows.ravel(), np.resize(np.arange(len(thresholds)), rows.size)):
        # Each vector holds several pixels. Taking them one by one stores the table once.
        rows, pixels = np.arange(len(thresholds)), carrier_shape((1, stream.size // len(thresholds)), len(thresholds))
        stream = Stream(streams.reshape(stream.carrier, pixels), stream.positions)
    own = shape_of(stream.carrier)
    table = streams.editor.constant(thresholds[rows.reshape(-1)], datatype=datatype_of(input_of(node, 1)))
    carrier = streams.editor.copy(node, [stream.carrier, table], [own], data_layout="NHWC" if len(own) == 4 else None)[
        0
    ]
    streams[output] = Stream(typed_like(carrier, output), stream.positions)


def normalization(streams: Streams, node: ir.Node) -> None:
    """Softmax and LayerNormalization, over the vectors of a stream."""
    source, output, shape = input_of(node), node.outputs[0], shape_of(input_of(node))
    is_old_softmax = node.op_type == "Softmax" and streams.editor.opset < 13
    axis = attribute(node, "axis", 1 if is_old_softmax else -1) % len(shape)
    takes_later_axes = is_old_softmax or node.op_type == "LayerNormalization"
    if source not in streams or len(node.outputs) > 1 or (takes_later_axes and axis < len(shape) - 1):
        raise Refusal("it does not work along one axis of a stream")
    if any(len(shape_of(value)) > 1 for value in inputs_of(node)[1:]):
        raise Refusal("its gain or bias varies between positions")
    vectors = streams.channels_last(source, axis)
    carrier = streams.editor.copy(
        node, [vectors, *node.inputs[1:]], [shape_of(vectors)], axis=len(shape_of(vectors)) - 1
    )
    streams[output] = Stream.of_rows(carrier[0], shape, axis)


def concat(streams: Streams, node: ir.Node) -> None:
    output, axis = node.outputs[0], attribute(node, "axis") % len(shape_of(node.outputs[0]))
    for value in inputs_of(node):
        integer_range(value)
    if any(map(is_constant, inputs_of(node))) or not any(value in streams for value in inputs_of(node)):
        raise Refusal("it does not join streams only")
    lead = tuple(size for index, size in enumerate(shape_of(output)) if index != axis)
    carriers: list[ir.Value] = []
    channels, width = [], 0
    for value in inputs_of(node):
        rows = streams.rows(value, axis)
        if len(np.unique(rows.channels)) == rows.width:  # their order can stay pending
            carrier, own = streams.reshape(rows.carrier, carrier_shape(lead, rows.width)), rows.channels
        else:
            carrier, own = streams.channels_last(value, axis), np.arange(len(rows.channels))
        channels.append(own + width)
        width += shape_of(carrier)[-1]
        carriers.append(carrier)
    shape = carrier_shape(lead, width)
    joined = streams.add("Concat", carriers, shape, output, axis=len(shape) - 1)
    positions = numbered((*lead, shape[-1]))[..., np.concatenate(channels)]
    streams[output] = Stream(joined, np.moveaxis(positions, -1, axis))
