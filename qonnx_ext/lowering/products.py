"""Conv, ConvTranspose and MatMul as matrix products on streams, and embeddings as lookups."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import (
    SPARSITY_KEY,
    Shape,
    annotations_of,
    attribute,
    constant_of,
    input_of,
    inputs_of,
    is_constant,
    produced_by,
    shape_of,
)
from qonnx_ext.lowering.axes import chosen
from qonnx_ext.lowering.images import (
    cropped,
    image_of,
    image_shape,
    planar_window,
    set_image,
    sliding_windows,
    sum_of_pixels,
)
from qonnx_ext.lowering.views import (
    Lowering,
    Vectors,
    View,
    as_stream,
    integer_range,
    is_stream_shape,
    numbered,
    stream_shape,
    typed_like,
)
from qonnx_ext.ops.layers import WeightedSum
from qonnx_ext.ops.movement import RESHAPES, to_channels_first, to_channels_last
from qonnx_ext.ops.ranges import Range, declared_range
from qonnx_ext.ops.windows import Window, zero_padding


def matmul(lowering: Lowering, node: ir.Node) -> None:
    """Multiply the vectors of a stream in whatever order they come. The order of its channels goes into the weights."""
    (source, weights), output = inputs_of(node), node.outputs[0]
    integer_range(source)
    if depthwise_kernel(node) is not None:
        raise Refusal("it is lowered already")
    if not is_constant(weights) and not is_constant(source):
        return _product_of_activations(lowering, node)
    matrix, vectors = weight_matrix(node), lowering.vectors(source, -1, in_order=False)
    shape, outputs = shape_of(vectors.stream), matrix.shape[1]
    if shape[-1] != vectors.width or not is_stream_shape(shape):
        shape = stream_shape((len(vectors.order),), vectors.width)
    stream = lowering.reshape(vectors.stream, shape)
    if not vectors.keeps_channels:
        if node.op_type == "XnorPopcountMatMul" and not vectors.has_every_channel:
            raise Refusal("it counts the bits of only some channels")
        weights = _weights_for_stream(lowering, matrix[None], vectors)
    product = lowering.editor.add(node.op_type, [stream, weights], (*shape[:-1], outputs), domain=node.domain)
    positions = vectors.order[:, None] * outputs + np.arange(outputs, dtype=np.int32)
    lowering.views[output] = View(as_stream(product, like=output), positions.reshape(shape_of(output)))
    lowering.views[output] = lowering.restorable_view(output)


def weight_matrix(node: ir.Node) -> np.ndarray:
    """Return the weights of a MatMul, or refuse unless they are one matrix of integers."""
    matrix = constant_of(input_of(node, 1))
    if matrix is not None and declared_range(input_of(node, 1)) is None:
        raise Refusal("its weights are not integers", Cause.FLOAT_WEIGHTS)
    if matrix is None or matrix.ndim != 2:
        raise Refusal("its weights differ along a batch axis, and one matrix with all of them would be too large")
    return matrix


def _product_of_activations(lowering: Lowering, node: ir.Node) -> None:
    """Stream both factors in their own order, as `[1, matrices, rows, columns]`."""
    operands, output = inputs_of(node), node.outputs[0]
    integer_range(operands[1])
    count = math.prod(shape_of(output)[:-2])
    if any(len(shape) < 2 or math.prod(shape[:-2]) != count for shape in map(shape_of, operands)):
        raise Refusal("it multiplies two activations of which one is broadcast")
    factors = [lowering.channels_last(value, -1, (1, count, *shape_of(value)[-2:])) for value in operands]
    product = lowering.editor.add("MatMul", factors, (1, count, *shape_of(output)[-2:]))
    lowering.views[output] = View.with_axis_last(as_stream(product, like=output), shape_of(output), -1)


def depthwise_kernel(node: ir.Node) -> Shape | None:
    """Return the kernel of a MatMul that stands for a depthwise convolution. Its Im2Col tells, qonnx's as ours."""
    windows = produced_by(input_of(node), "Im2Col")
    return tuple(attribute(windows, "kernel_size")) if windows and attribute(windows, "depthwise") else None


def convolution(lowering: Lowering, node: ir.Node) -> None:
    source, output, window = input_of(node), node.outputs[0], planar_window(node)
    weights = _grouped_weights(node)
    image_shape(source)
    if (pad := produced_by(source, "Pad")) and (pads := zero_padding(pad)):
        source, window = input_of(pad), replace(window, pads=tuple(np.add(window.pads, pads).tolist()))
    groups, outputs_per_group, inputs_per_group, _ = weights.shape
    is_by_channel = outputs_per_group == inputs_per_group == 1
    is_sum = is_by_channel and (weights == 1).all()
    if is_sum and window.kernel == image_shape(source)[1:3] and not any(window.pads):
        result = sum_of_pixels(lowering, image_of(lowering, source), like=output)
    elif is_sum or (is_by_channel and groups > 1):
        result = _depthwise(lowering, image_of(lowering, source), weights, window, output)
    else:
        pixels = lowering.vectors(source, 1)
        image = lowering.reshape(pixels.stream, (*image_shape(source)[:3], pixels.width))
        result = _dense(lowering, replace(pixels, stream=image), weights, window, output)
    set_image(lowering, output, result)


def volume_convolution(lowering: Lowering, node: ir.Node) -> None:
    """Convolve in three dimensions by two windows: one along the rows, and one over the planes and their rows."""
    source, output, weights, window = input_of(node), node.outputs[0], _grouped_weights(node), Window.of(node)
    (batch, _, depth, height, width), (_, outputs, *size) = shape_of(source), shape_of(output)
    if batch != 1:
        raise Refusal(f"it works on a batch of {batch}, and FINN's windows take one volume at a time", Cause.BATCH)

    def slide(stream: ir.Value, pixels: Shape, own: Window, result: Shape) -> ir.Value:
        image = lowering.reshape(stream, (1, *pixels, shape_of(stream)[-1]))
        is_needed = own.kernel != (1, 1) or own.strides != (1, 1) or any(own.pads)
        return sliding_windows(lowering, image, own, (1, *result), depthwise=False) if is_needed else image

    kernel, strides, dilations = window.kernel, window.strides, window.dilations
    (front, top, left, back, bottom, right), row = window.pads, size[2]
    voxels = lowering.vectors(source, 1)
    stream = lowering.reshape(voxels.stream, (1, depth * height, width, voxels.width))
    along_rows = Window((1, kernel[2]), (1, strides[2]), (1, dilations[2]), (0, left, 0, right))
    stream = slide(stream, (depth * height, width), along_rows, (depth * height, row))
    # A plane is now one line of pixels, in which the next row is `row` pixels on.
    reach = (dilations[0], dilations[1] * row if kernel[1] > 1 else 1)
    over_planes = Window(kernel[:2], (strides[0], 1), reach, (front, top * row, back, bottom * row))
    rows = top + height + bottom - (kernel[1] - 1) * dilations[1]
    stream = slide(stream, (depth, height * row), over_planes, (size[0], rows * row))
    if rows > size[1]:  # that window cannot skip rows
        every_row = View(stream, numbered((size[0], rows, row, shape_of(stream)[-1])))
        stream = chosen(lowering, every_row, 1, np.arange(size[1]) * strides[1]).stream
    matrix = _weights_for_stream(lowering, _block_diagonal(weights), voxels)
    stream = lowering.reshape(stream, (1, size[0], size[1] * row, shape_of(matrix)[0]))
    result = lowering.editor.add("MatMul", [stream, matrix], (1, size[0], size[1] * row, outputs))
    set_image(lowering, output, as_stream(result, like=output))


def transposed_convolution(lowering: Lowering, node: ir.Node) -> None:
    """Put zeros between the pixels, and then convolve with the mirrored kernel."""
    source, output, weights = input_of(node), node.outputs[0], _grouped_weights(node)
    if attribute(node, "auto_pad", "NOTSET") != "NOTSET" or "output_shape" in node.attributes:
        raise Refusal("its padding is not given explicitly")
    image_shape(source)
    window, pixels = planar_window(node), lowering.vectors(source, 1)
    image = lowering.reshape(pixels.stream, (*image_shape(source)[:3], pixels.width))
    image = _with_zeros_between(lowering, image, window.strides)
    if is_zero_insertion(node) and pixels.keeps_channels:
        return set_image(lowering, output, image)
    size, reach = np.array(shape_of(image)[1:3]), (np.array(window.kernel) - 1) * window.dilations
    before = reach - window.pads[:2]
    after = image_shape(output)[1:3] + reach - size - before
    if (before < 0).any() or (after < 0).any():  # its padding is wider than its kernel
        image = cropped(lowering, image, np.maximum(-before, 0), size - np.maximum(-after, 0))
    window = replace(window, strides=(1, 1), pads=tuple(np.maximum([*before, *after], 0).tolist()))
    set_image(lowering, output, _dense(lowering, replace(pixels, stream=image), weights[..., ::-1], window, output))


def _with_zeros_between(lowering: Lowering, image: ir.Value, strides: Shape) -> ir.Value:
    """Write FINN's FMPadding_Pixel in the only way that ONNX has: as a channels-first ConvTranspose."""
    editor, (_, *size, channels) = lowering.editor, shape_of(image)
    spaced_size = [(length - 1) * stride + 1 for length, stride in zip(size, strides)]
    if spaced_size == size:
        return image
    ones = editor.constant(np.ones((channels, 1, 1, 1)), datatype="BINARY")
    inputs, shape = [typed_like(to_channels_first(editor, image), image), ones], (1, channels, *spaced_size)
    spaced = editor.add("ConvTranspose", inputs, shape, group=channels, kernel_shape=[1, 1], strides=list(strides))
    return typed_like(to_channels_last(editor, typed_like(spaced, image)), image)


def is_zero_insertion(node: ir.Node) -> bool:
    """Tell whether a ConvTranspose only puts zeros between the pixels."""
    weights = constant_of(input_of(node, 1))
    if weights is None or weights.shape != (attribute(node, "group", 1), 1, 1, 1) or (weights != 1).any():
        return False
    return not any(attribute(node, "pads", ())) and not any(attribute(node, "output_padding", ()))


def lookup(lowering: Lowering, node: ir.Node) -> None:
    """Look the rows of an embedding table up for a stream of indices."""
    (table, indices), output = inputs_of(node), node.outputs[0]
    annotated = indices
    while (reshape := produced_by(annotated, *RESHAPES)) is not None:
        annotated = input_of(reshape)
    require_embedding(node, annotated)
    shape = stream_shape(shape_of(indices), shape_of(table)[1])
    if indices.dtype != ir.DataType.INT64:
        indices = lowering.editor.add("Cast", [indices], dtype=ir.DataType.INT64, to=ir.DataType.INT64.value)
    indices = lowering.reshape(typed_like(indices, annotated), shape[:-1])
    rows = as_stream(lowering.editor.add("Gather", [table, indices], shape), like=table)
    lowering.views[output] = View.with_axis_last(rows, shape_of(output), -1)


def require_embedding(node: ir.Node, indices: ir.Value) -> None:
    """Refuse a Gather unless it takes rows of an integer table, by indices that are annotated as not negative."""
    table, bounds = input_of(node), declared_range(indices)
    if not is_constant(table) or len(shape_of(table)) != 2 or attribute(node, "axis", 0) % 2:
        raise Refusal("it is neither a lookup of rows in a table nor a cut of neighbouring pixels")
    if declared_range(table) is None or table.dtype != ir.DataType.FLOAT:
        raise Refusal("its table is not quantized", Cause.FLOAT_WEIGHTS)
    if bounds is None or bounds.min < 0:
        raise Refusal("FINN's table takes no negative indices, and its own may be negative", Cause.SIGNED_INDICES)


def _grouped_weights(node: ir.Node) -> np.ndarray:
    """Return a convolution's weights as `[group, output, input, tap]`, or refuse one that FINN cannot compute."""
    integer_range(input_of(node))
    weights = constant_of(input_of(node, 1))
    if weights is None or Range.of_data(weights) is None or len(node.inputs) > 2:
        raise Refusal("its weights are not constant integers", Cause.FLOAT_WEIGHTS)
    return WeightedSum(node).grouped(weights)


def _dense(lowering: Lowering, pixels: Vectors, weights: np.ndarray, window: Window, output: ir.Value) -> ir.Value:
    image, shape = pixels.stream, image_shape(output)
    weights, window = _without_unused_taps(weights, window, shape_of(image), shape)
    if window.kernel != (1, 1) or window.strides != (1, 1) or any(window.pads):
        image = sliding_windows(lowering, image, window, shape, depthwise=False)
    matrix = _weights_for_stream(lowering, _block_diagonal(weights), pixels)
    return as_stream(lowering.editor.add("MatMul", [image, matrix], shape), like=output)


def _depthwise(lowering: Lowering, image: ir.Value, weights: np.ndarray, window: Window, output: ir.Value) -> ir.Value:
    shape = image_shape(output)
    weights, window = _without_unused_taps(weights, window, shape_of(image), shape)
    windows = sliding_windows(lowering, image, window, shape, depthwise=True)
    datatype = Range.between(weights.min(), weights.max()).with_zero().datatype
    matrix = lowering.editor.constant(_block_diagonal(weights).reshape(-1, len(weights)), datatype=datatype)
    # Only for a script that goes on with FINN's own InferVectorVectorActivation, which goes by this annotation.
    annotations_of(matrix)[SPARSITY_KEY] = str({"dw": {"kernel_shape": list(window.kernel)}})
    return as_stream(lowering.editor.add("MatMul", [windows, matrix], shape), like=output)


def _weights_for_stream(lowering: Lowering, weights: np.ndarray, vectors: Vectors) -> ir.Value:
    """Add `[tap, channel, output]` weights as a matrix. A slice or a shuffle of the channels goes into it for free."""
    taps, _, outputs = weights.shape
    matrix = np.zeros((taps, vectors.width, outputs), np.float32)
    if len(np.unique(vectors.channels)) == len(vectors.channels):
        matrix[:, vectors.channels] = weights
    else:  # a channel that is read twice gets the sum of both weights
        np.add.at(matrix.swapaxes(0, 1), vectors.channels, weights.swapaxes(0, 1))
    low, high = matrix.min(), matrix.max()
    bounds = Range.between(low, high, bipolar=bool(low == -1 and high == 1 and matrix.all()))
    return lowering.editor.constant(matrix.reshape(-1, outputs), datatype=bounds.datatype)


def _block_diagonal(weights: np.ndarray) -> np.ndarray:
    """Return `[group, output, input, tap]` weights as `[tap, channel, output]`, with zeros between the groups."""
    groups, outputs, inputs, taps = weights.shape
    dense = np.zeros((taps, groups, inputs, groups, outputs), np.float32)
    dense[:, np.arange(groups), :, np.arange(groups), :] = weights.transpose(0, 3, 2, 1)
    return dense.reshape(taps, groups * inputs, groups * outputs)


def _without_unused_taps(weights: np.ndarray, window: Window, image: Shape, result: Shape) -> tuple[np.ndarray, Window]:
    """Drop the taps that meet only padding. Along an axis with one pixel in and one out, those are all but one."""
    by_axis = weights.reshape(*weights.shape[:3], *window.kernel)
    kernel, pads = list(window.kernel), list(window.pads)
    for axis in (0, 1):
        tap_on_pixel, misses_pixel = divmod(pads[axis], window.dilations[axis])
        if image[axis + 1] == result[axis + 1] == 1 and not misses_pixel and tap_on_pixel < kernel[axis]:
            by_axis = by_axis.take([tap_on_pixel], 3 + axis)
            kernel[axis], pads[axis], pads[axis + 2] = 1, 0, 0
    return by_axis.reshape(*weights.shape[:3], -1), replace(window, kernel=tuple(kernel), pads=tuple(pads))
