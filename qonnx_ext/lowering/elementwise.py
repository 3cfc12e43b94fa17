"""Nodes that do not care in which order a stream arrives, and those that join, split or reread streams."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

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
from qonnx_ext.lowering.pools import renumbered
from qonnx_ext.lowering.streams import Stream, Streams, carrier_shape, integer_range, numbered, typed_like
from qonnx_ext.ops.arrays import along, shrink, varying_axes, with_rank
from qonnx_ext.ops.movement import move_data
from qonnx_ext.ops.multithreshold import channel_axis
from qonnx_ext.ops.ranges import Range
from qonnx_ext.ops.refusal import Refusal


def view(streams: Streams, node: ir.Node) -> None:
    """Data movement costs nothing here: it only changes where in the carrier the tensor's elements are found."""
    if input_of(node) not in streams or not all(map(is_constant, inputs_of(node)[1:])):
        raise Refusal("it does not rearrange a stream in a fixed way")
    stream = streams[input_of(node)]
    for output, positions in zip(node.outputs, move_data(node, stream.positions)):
        streams[output] = Stream(stream.carrier, positions)
    if node.op_type in ("Split", "Slice"):
        _split_if_channels_are_shared_out(streams, node)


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
    leading = [value for value in operands if value in streams and shape_of(value) == shape_of(output)]
    if not leading or len(node.outputs) > 1:
        raise Refusal("it does not read a stream of its own shape")
    stream = streams.plain(leading[0])
    if node.op_type == "Relu" and (bounds := Range.of_datatype(datatype_of(operands[0]))) and 0 < bounds.max < 256:
        streams[output] = Stream(renumbered(streams, stream.carrier, np.arange(bounds.max) + 1), stream.positions)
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
    if thresholds is None or (source not in streams and not Range.of_datatype(datatype_of(source))):
        raise Refusal("it reads floats")
    stream = streams.plain(source)
    rows = shrink(stream.spread(along(np.arange(len(thresholds)), axis, len(shape))))
    own = shape_of(stream.carrier)
    axes = varying_axes(rows, len(own))
    if source not in streams or (axes and min(axes) < len(own) - 1 and math.prod(shape) > len(thresholds)):
        stream, rows = Stream.of_rows(streams.channels_last(source, axis), shape, axis), np.arange(len(thresholds))
    elif len(own) not in (2, 4) or axes - {len(own) - 1}:
        width = stream.size if axes - {len(own) - 1} else own[-1]
        rows = np.broadcast_to(rows, own).reshape(-1, width)[0] if axes else rows
        lead = (stream.size // width,)
        stream = Stream(streams.reshape(stream.carrier, carrier_shape(lead, width)), stream.positions)
    own = shape_of(stream.carrier)
    table = streams.editor.constant(thresholds[rows.reshape(-1)], datatype=datatype_of(input_of(node, 1)))
    carrier = streams.editor.copy(node, [stream.carrier, table], [own], data_layout="NHWC" if len(own) == 4 else None)[
        0
    ]
    streams[output] = Stream(typed_like(carrier, output), stream.positions)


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
