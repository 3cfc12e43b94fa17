"""Pooling, upsampling and padding on channels-last images."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.values import (
    QONNX_DOMAIN,
    attribute,
    input_of,
    inputs_of,
    is_constant,
    produced_by,
    set_datatype,
    shape_of,
)
from qonnx_ext.lowering.images import NCHW, NHWC, image_shape, planar, sliding_windows
from qonnx_ext.lowering.streams import Stream, Streams, integer_range, numbered
from qonnx_ext.ops.movement import is_movement, move_data
from qonnx_ext.ops.multithreshold import Channels, Staircase, add_staircase
from qonnx_ext.ops.refusal import Refusal
from qonnx_ext.ops.windows import Window, pooled_axes, zero_padding

_MAX_RENUMBERED_BITS = 10


def max_pool(streams: Streams, node: ir.Node) -> None:
    source, output = input_of(node), node.outputs[0]
    bounds, (_, *size, channels) = integer_range(source), image_shape(source)
    if node.op_type == "MaxPool":
        window, result = planar(Window.of(node)), image_shape(output)
    elif pooled_axes(node) == tuple(range(2, len(shape_of(source)))):
        window, result = Window(tuple(size), tuple(size), (1, 1), (0, 0, 0, 0)), (1, 1, 1, channels)
    else:
        raise Refusal("it does not reduce over all pixels")
    if len(node.outputs) > 1 or window.dilations != (1, 1) or np.less(window.kernel, window.strides).any():
        raise Refusal("FINN's pooling has no indices, no dilation, and no stride above the kernel size")
    image = streams.channels_last(source, 1, (1, *size, channels))
    must_shift = any(window.pads) and bounds.min < 0  # hardware pads with 0, which has to be the lowest level
    if must_shift:
        image = renumbered(streams, image, np.arange(bounds.min, bounds.max) + 1)
    options = {"kernel_shape": list(window.kernel), "strides": list(window.strides), "pads": list(window.pads)}
    if window.pads[:2] == window.pads[2:]:
        pooled = streams.add("MaxPoolNHWC", [image], result, image, domain=QONNX_DOMAIN, **options)
    else:  # MaxPoolNHWC pads evenly only; FINN's inference cancels these Transposes
        shape = tuple(result[axis] for axis in NCHW)
        pooled = streams.transpose(
            streams.add("MaxPool", [streams.transpose(image, NCHW)], shape, image, **options), NHWC
        )
    if must_shift:
        pooled = streams.add(
            "Add", [pooled, streams.editor.constant([bounds.min], datatype=bounds.datatype)], result, source
        )
    streams[output] = Stream.of_rows(pooled, shape_of(output), 1)


def renumbered(streams: Streams, carrier: ir.Value, thresholds: np.ndarray) -> ir.Value:
    """How many of these integers each element reaches."""
    if len(thresholds) > 2**_MAX_RENUMBERED_BITS:
        raise Refusal(f"its input has more than {_MAX_RENUMBERED_BITS} bits")
    shape = shape_of(carrier)
    stairs = Staircase(thresholds[None].astype(np.float32), 0, Channels.covering(shape, set()))
    return add_staircase(streams.editor, carrier, stairs, integer_range(carrier), len(shape) - 1)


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
    total = _sum_of_pixels(streams, streams.reshape(rows.carrier, image), output)
    streams[output] = Stream(total, rows.channels.reshape(shape_of(output)))
    streams[output] = streams.plain(output)


def can_sum_windows(source: ir.Value, window: Window) -> bool:
    """FINN's pool derives its shift from the input's width, so that must be one that FINN does not infer anew."""
    if any(window.pads) or window.dilations != (1, 1):
        return False
    is_square = len(set(window.kernel)) == len(set(window.strides)) == 1 and window.kernel[0] >= max(
        window.strides[0], 2
    )
    has_fixed_width = produced_by(source, "MultiThreshold") is not None and not integer_range(source).bipolar
    return window.kernel == image_shape(source)[1:3] or (is_square and has_fixed_width)


def window_sums(streams: Streams, source: ir.Value, window: Window, output: ir.Value) -> ir.Value:
    """A convolution with ones needs no multipliers: it is FINN's average pool without the shift."""
    bounds, image = integer_range(source), streams.channels_last(source, 1, image_shape(source))
    if shape_of(image)[1:3] == window.kernel:
        return _sum_of_pixels(streams, image, output)
    bits = ((2**bounds.bits - 1) * math.prod(window.kernel)).bit_length()
    options = {"kernel": window.kernel[0], "stride": window.strides[0], "signed": int(bounds.min < 0)}
    options |= {"ibits": bounds.bits, "obits": bits}
    sums = streams.add(
        "QuantAvgPool2d", [image], image_shape(output), image, domain=QONNX_DOMAIN, data_layout="NHWC", **options
    )
    set_datatype(sums, f"{'INT' if bounds.min < 0 else 'UINT'}{bits}")
    return sums


def quantized_average_pool(streams: Streams, node: ir.Node) -> None:
    source, output = input_of(node), node.outputs[0]
    if attribute(node, "data_layout", "NCHW") != "NCHW":
        raise Refusal("it is channels-last already")
    image = streams.channels_last(source, 1, image_shape(source))
    pooled = streams.editor.copy(node, [image], [image_shape(output)], data_layout="NHWC")[0]
    set_datatype(pooled, f"{'INT' if attribute(node, 'signed') else 'UINT'}{attribute(node, 'obits')}")
    streams[output] = Stream.of_rows(pooled, shape_of(output), 1)


def upsample(streams: Streams, node: ir.Node) -> None:
    editor, source, output = streams.editor, input_of(node), node.outputs[0]
    integer_range(source)
    shape, result = image_shape(source), image_shape(output)
    factors = [new // old for new, old in zip(shape_of(output), shape_of(source))]
    repeated = numbered(shape_of(source))
    for axis, factor in enumerate(factors[2:], start=2):
        repeated = repeated.repeat(factor, axis)
    is_static = is_movement(node) and all(map(is_constant, inputs_of(node)[1:]))
    if not is_static or not np.array_equal(move_data(node, numbered(shape_of(source)))[0], repeated):
        raise Refusal("it does not repeat each pixel a whole number of times")
    inputs = [streams.channels_last(source, 1, shape), editor.constant(np.divide(result, shape))]
    if editor.opset >= 11:
        inputs.insert(1, editor.constant([]))
    larger = streams.add("Resize" if editor.opset >= 10 else "Upsample", inputs, result, source, mode="nearest")
    streams[output] = Stream.of_rows(larger, shape_of(output), 1)


def pad(streams: Streams, node: ir.Node) -> None:
    source, output, pads = input_of(node), node.outputs[0], zero_padding(node)
    integer_range(source)
    shape = image_shape(source)
    if pads is None or any(shape[axis + 1] == 1 and pads[axis] + pads[axis + 2] for axis in (0, 1)):
        raise Refusal("it does not pad an image with zeros")
    image = streams.channels_last(source, 1, shape)
    padded = sliding_windows(streams, image, Window((1, 1), (1, 1), (1, 1), pads), image_shape(output), depthwise=False)
    streams[output] = Stream.of_rows(padded, shape_of(output), 1)


def _sum_of_pixels(streams: Streams, image: ir.Value, like: ir.Value) -> ir.Value:
    as_input = streams.editor.opset >= 13
    inputs = [image, streams.editor.constant([1, 2], np.int64)] if as_input else [image]
    return streams.add("ReduceSum", inputs, (1, 1, 1, shape_of(image)[3]), like, axes=None if as_input else [1, 2])
