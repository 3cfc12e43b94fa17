"""Pooling, upsampling and padding on channels-last images."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import (
    QONNX_DOMAIN,
    attribute,
    input_of,
    inputs_of,
    is_constant,
    set_datatype,
    shape_of,
)
from qonnx_ext.lowering.images import image_shape, padded, planar
from qonnx_ext.lowering.streams import Stream, Streams, integer_range, numbered
from qonnx_ext.ops.movement import is_movement, move_data
from qonnx_ext.ops.ranges import Range
from qonnx_ext.ops.windows import Window, pooled_axes, zero_padding


def max_pool(streams: Streams, node: ir.Node) -> None:
    source, output = input_of(node), node.outputs[0]
    bounds, (_, *size, channels) = integer_range(source), image_shape(source)
    if node.op_type == "MaxPool":
        window, result = planar(Window.of(node)), image_shape(output)
    elif pooled_axes(node) == tuple(range(2, len(shape_of(source)))):
        window, result = Window(tuple(size), tuple(size), (1, 1), (0, 0, 0, 0)), (1, 1, 1, channels)
    else:
        raise Refusal("it does not reduce over all pixels")
    if len(node.outputs) > 1 or window.dilations != (1, 1):
        raise Refusal("FINN's pooling has no indices and no dilation")
    image = streams.channels_last(source, 1, (1, *size, channels))
    lowest = min(bounds.min, 0) if any(window.pads) else 0  # hardware pads with 0, which has to be the lowest level
    image = _shifted(streams, image, -lowest, bounds.max - lowest)
    if window.pads[:2] != window.pads[2:]:  # MaxPoolNHWC pads evenly only
        image, window = padded(streams, image, window.pads), replace(window, pads=(0, 0, 0, 0))
    options = {"kernel_shape": list(window.kernel), "strides": list(window.strides), "pads": list(window.pads)}
    pooled = streams.add("MaxPoolNHWC", [image], result, image, domain=QONNX_DOMAIN, **options)
    streams[output] = Stream.of_rows(_shifted(streams, pooled, lowest, bounds.max), shape_of(output), 1)


def _shifted(streams: Streams, image: ir.Value, offset: int, highest: int) -> ir.Value:
    if offset == 0:
        return image
    constant = streams.editor.constant([offset], datatype=Range.between(offset, offset).datatype)
    shifted = streams.add("Add", [image, constant], shape_of(image), image)
    set_datatype(shifted, Range.between(min(offset, 0), highest).datatype)
    return shifted


def global_sum(streams: Streams, node: ir.Node) -> None:
    source, output = input_of(node), node.outputs[0]
    integer_range(source)
    shape, summed = shape_of(source), pooled_axes(node)
    kept = [axis for axis in range(len(shape)) if axis not in summed]
    if not kept or sum(shape[axis] > 1 for axis in kept) > 1:
        raise Refusal("it does not sum over all axes but the channels")
    axis = max(kept, key=shape.__getitem__)
    rows = streams.rows(source, axis, in_order=False)
    own = shape_of(rows.carrier)
    image = own if len(own) == 4 and (own[0], own[3]) == (1, rows.width) else (1, len(rows.order), 1, rows.width)
    total = sum_of_pixels(streams, streams.reshape(rows.carrier, image), output)
    streams[output] = Stream(total, rows.channels.reshape(shape_of(output)))
    streams[output] = streams.plain(output)


def quantized_average_pool(streams: Streams, node: ir.Node) -> None:
    source, output = input_of(node), node.outputs[0]
    if attribute(node, "data_layout", "NCHW") != "NCHW":
        raise Refusal("it is channels-last already")
    image = streams.channels_last(source, 1, image_shape(source))
    pooled = streams.editor.copy(node, [image], [image_shape(output)], data_layout="NHWC")[0]
    set_datatype(pooled, f"{'INT' if attribute(node, 'signed') else 'UINT'}{attribute(node, 'obits')}")
    streams[output] = Stream.of_rows(pooled, shape_of(output), 1)


def repetitions(node: ir.Node) -> list[int]:
    """How often a Resize repeats each element along each axis."""
    source = shape_of(input_of(node))
    factors = [new // old for new, old in zip(shape_of(node.outputs[0]), source)]
    repeated = numbered(source)
    for axis, factor in enumerate(factors):
        repeated = repeated.repeat(factor, axis)
    is_static = is_movement(node) and all(map(is_constant, inputs_of(node)[1:]))
    if not is_static or not np.array_equal(move_data(node, numbered(source))[0], repeated):
        raise Refusal("it does not repeat each pixel a whole number of times", Cause.INTERPOLATES)
    return factors


def upsample(streams: Streams, node: ir.Node) -> None:
    editor, source, output = streams.editor, input_of(node), node.outputs[0]
    if source not in streams:
        integer_range(source)
    factors = repetitions(node)
    if factors[:2] != [1, 1] or (streams.is_image(source) and factors[3] == 1):
        raise Refusal("it does not repeat the pixels of a channels-first image")
    shape, result = image_shape(source), image_shape(output)
    inputs = [streams.channels_last(source, 1, shape), editor.constant(np.divide(result, shape))]
    if editor.opset >= 11:
        inputs.insert(1, editor.constant([]))
    if editor.opset >= 9:
        larger = streams.add("Resize" if editor.opset >= 10 else "Upsample", inputs, result, source, mode="nearest")
    else:
        larger = streams.add("Upsample", inputs[:1], result, source, mode="nearest")
        upsampler = larger.producer()
        assert upsampler is not None
        upsampler.attributes["scales"] = ir.AttrFloat32s("scales", np.divide(result, shape).tolist())
    streams[output] = Stream.of_rows(larger, shape_of(output), 1)


def pad(streams: Streams, node: ir.Node) -> None:
    source, output, pads = input_of(node), node.outputs[0], zero_padding(node)
    integer_range(source)
    shape = image_shape(source)
    if pads is None or (streams.is_image(source) and not (pads[1] or pads[3])):
        raise Refusal("it does not pad a channels-first image with zeros")
    image = padded(streams, streams.channels_last(source, 1, shape), pads)
    streams[output] = Stream.of_rows(image, shape_of(output), 1)


def cropped(streams: Streams, image: ir.Value, starts: np.ndarray, ends: np.ndarray) -> ir.Value:
    """The rectangle between these rows and columns."""
    shape = (1, *(ends - starts).tolist(), shape_of(image)[3])
    limits = {"starts": starts.tolist(), "ends": ends.tolist(), "axes": [1, 2]}
    if streams.editor.opset < 10:
        return streams.add("Slice", [image], shape, image, **limits)
    return streams.add("Slice", [image, *(streams.editor.constant(x, np.int64) for x in limits.values())], shape, image)


def sum_of_pixels(streams: Streams, image: ir.Value, like: ir.Value) -> ir.Value:
    as_input = streams.editor.opset >= 13
    inputs = [image, streams.editor.constant([1, 2], np.int64)] if as_input else [image]
    return streams.add("ReduceSum", inputs, (1, 1, 1, shape_of(image)[3]), like, axes=None if as_input else [1, 2])
