"""Windows, pools, upsampling and padding. FINN's layers for them take one channels-last image."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import (
    QONNX_DOMAIN,
    Shape,
    attribute,
    has_constant_parameters,
    input_of,
    set_datatype,
    shape_of,
)
from qonnx_ext.lowering.views import Lowering, View, as_stream, integer_constant, integer_range, numbered
from qonnx_ext.ops.builders import add_nearest_resize, add_reduce_sum, add_slice, add_zero_pad
from qonnx_ext.ops.movement import is_movement, move_data
from qonnx_ext.ops.ranges import Range
from qonnx_ext.ops.windows import Window, pooled_axes, zero_padding

NO_PADS = (0, 0, 0, 0)


def max_pool(lowering: Lowering, node: ir.Node) -> None:
    source, output = input_of(node), node.outputs[0]
    bounds, (_, height, width, channels) = integer_range(source), image_shape(source)
    if node.op_type == "MaxPool":
        window, shape = planar_window(node), image_shape(output)
    else:
        window, shape = Window((height, width), (height, width), (1, 1), NO_PADS), (1, 1, 1, channels)
    if len(node.outputs) > 1 or window.dilations != (1, 1):
        raise Refusal("FINN's pooling has no indices and no dilation")
    set_image(lowering, output, max_pooled(lowering, image_of(lowering, source), window, shape, bounds))


def max_pooled(lowering: Lowering, image: ir.Value, window: Window, shape: Shape, bounds: Range) -> ir.Value:
    # Hardware pads with 0, which has to be the lowest level. So signed levels are shifted up, and back afterwards.
    lowest = min(bounds.min, 0) if any(window.pads) else 0
    image = _shifted(lowering, image, -lowest, highest=bounds.max - lowest)
    if window.pads[:2] != window.pads[2:]:  # MaxPoolNHWC pads evenly only
        image, window = padded(lowering, image, window.pads), replace(window, pads=NO_PADS)
    settings = {"kernel_shape": list(window.kernel), "strides": list(window.strides), "pads": list(window.pads)}
    pooled = as_stream(lowering.editor.add("MaxPoolNHWC", [image], shape, None, QONNX_DOMAIN, **settings), like=image)
    return _shifted(lowering, pooled, lowest, highest=bounds.max)


def global_sum(lowering: Lowering, node: ir.Node) -> None:
    """Sum the vectors of a stream, whatever their order. They run along the one long axis that is kept."""
    source, output = input_of(node), node.outputs[0]
    shape = shape_of(source)
    kept_axes = [axis for axis in range(len(shape)) if axis not in pooled_axes(node)]
    vectors = lowering.vectors(source, axis=max(kept_axes, key=shape.__getitem__), in_order=False)
    own_shape = shape_of(vectors.stream)
    is_image = len(own_shape) == 4 and (own_shape[0], own_shape[3]) == (1, vectors.width)
    image = lowering.reshape(vectors.stream, own_shape if is_image else (1, len(vectors.order), 1, vectors.width))
    lowering.views[output] = View(sum_of_pixels(lowering, image, output), vectors.channels.reshape(shape_of(output)))
    lowering.views[output] = lowering.restorable_view(output)


def quantized_average_pool(lowering: Lowering, node: ir.Node) -> None:
    if attribute(node, "data_layout", "NCHW") != "NCHW":
        raise Refusal("it is channels-last already")
    image, output = image_of(lowering, input_of(node)), node.outputs[0]
    (pooled,) = lowering.editor.copy(node, [image], [image_shape(output)], data_layout="NHWC")
    set_datatype(pooled, f"{'INT' if attribute(node, 'signed') else 'UINT'}{attribute(node, 'obits')}")
    set_image(lowering, output, pooled)


def upsample(lowering: Lowering, node: ir.Node) -> None:
    source, output = input_of(node), node.outputs[0]
    if source not in lowering.views:
        integer_range(source)
    factors = repetitions(node)
    if factors[:2] != [1, 1] or (lowering.is_image(source) and factors[3] == 1):
        raise Refusal("it does not repeat the pixels of a channels-first image")
    factors = [new // old for new, old in zip(image_shape(output), image_shape(source))]
    larger = add_nearest_resize(lowering.editor, image_of(lowering, source), factors, for_finn=True)
    set_image(lowering, output, as_stream(larger, like=source))


def pad(lowering: Lowering, node: ir.Node) -> None:
    source, pads = input_of(node), zero_padding(node)
    integer_range(source)
    image_shape(source)
    # What pads only axis 2 of a channels-last image is a Pad that was lowered before.
    if pads is None or (lowering.is_image(source) and not (pads[1] or pads[3])):
        raise Refusal("it does not pad a channels-first image with zeros")
    set_image(lowering, node.outputs[0], padded(lowering, image_of(lowering, source), pads))


def image_shape(value: ir.Value) -> Shape:
    """Return the shape of a channels-first tensor as a channels-last image. A signal becomes an image of width 1."""
    if len(shape_of(value)) not in (3, 4):
        raise Refusal("FINN has windows of one and two dimensions only")
    batch, channels, height, *width = shape_of(value)
    if batch != 1:
        raise Refusal(f"it works on a batch of {batch}, and FINN's windows take one image at a time", Cause.BATCH)
    return (1, height, math.prod(width), channels)


def image_of(lowering: Lowering, value: ir.Value) -> ir.Value:
    """Return a channels-first tensor as a channels-last image."""
    return lowering.channels_last(value, 1, image_shape(value))


def set_image(lowering: Lowering, value: ir.Value, image: ir.Value) -> None:
    """Make a channels-first tensor a view of this channels-last image."""
    lowering.views[value] = View.with_axis_last(image, shape_of(value), 1)


def planar_window(node: ir.Node) -> Window:
    """Return the window of a convolution or a pool. That of a signal gets a second axis of length 1."""
    window = Window.of(node)
    if len(window.kernel) != 1:
        return window
    before, after = window.pads
    return Window((*window.kernel, 1), (*window.strides, 1), (*window.dilations, 1), (before, 0, after, 0))


def repetitions(node: ir.Node) -> list[int]:
    """Return how often a Resize repeats each element along each axis, or refuse if it does something else."""
    shape = shape_of(input_of(node))
    factors = [new // old for new, old in zip(shape_of(node.outputs[0]), shape)]
    repeated = numbered(shape)
    for axis, factor in enumerate(factors):
        repeated = repeated.repeat(factor, axis)
    is_fixed_movement = is_movement(node) and has_constant_parameters(node)
    if not is_fixed_movement or not np.array_equal(move_data(node, numbered(shape))[0], repeated):
        raise Refusal("it does not repeat each pixel a whole number of times", Cause.INTERPOLATES)
    return factors


def sliding_windows(lowering: Lowering, image: ir.Value, window: Window, result: Shape, depthwise: bool) -> ir.Value:
    """Add an Im2Col, which gives one vector for each pixel of the result, tap by tap."""
    sizes = shape_of(image)[1:3]
    if any(size == 1 and (window.pads[axis] or window.pads[axis + 2]) for axis, size in enumerate(sizes)):
        # Im2Col takes an axis of length 1 for a dummy, and allows it neither a kernel nor padding.
        image, window = padded(lowering, image, window.pads), replace(window, pads=NO_PADS)
    windows = lowering.editor.add(
        "Im2Col",
        [image],
        (*result[:3], math.prod(window.kernel) * shape_of(image)[3]),
        domain=QONNX_DOMAIN,
        kernel_size=list(window.kernel),
        stride=list(window.strides),
        dilations=list(window.dilations),
        pad_amount=list(window.pads),
        input_shape=f"({','.join(map(str, shape_of(image)))})",
        depthwise=int(depthwise),
    )
    return as_stream(windows, like=image)


def padded(lowering: Lowering, image: ir.Value, pads: Shape) -> ir.Value:
    top, left, bottom, right = pads
    return as_stream(add_zero_pad(lowering.editor, image, (0, top, left, 0), (0, bottom, right, 0)), like=image)


def cropped(lowering: Lowering, image: ir.Value, starts: np.ndarray, ends: np.ndarray) -> ir.Value:
    """Return the rectangle between these rows and columns."""
    shape = (1, *(ends - starts).tolist(), shape_of(image)[3])
    return as_stream(add_slice(lowering.editor, image, (1, 2), starts.tolist(), shape), like=image)


def sum_of_pixels(lowering: Lowering, image: ir.Value, like: ir.Value) -> ir.Value:
    return as_stream(add_reduce_sum(lowering.editor, image, (1, 2), (1, 1, 1, shape_of(image)[3])), like)


def _shifted(lowering: Lowering, image: ir.Value, offset: int, highest: int) -> ir.Value:
    if offset == 0:
        return image
    addend = integer_constant(lowering.editor, np.array([offset]))
    shifted = as_stream(lowering.editor.add("Add", [image, addend]), like=image)
    set_datatype(shifted, Range.between(min(offset, 0), highest).datatype)
    return shifted
