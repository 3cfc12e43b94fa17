"""Conv, ConvTranspose, MatMul and embeddings, as matrix products on streams."""

from __future__ import annotations

import math
import re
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
from qonnx_ext.lowering import pools
from qonnx_ext.lowering.images import NCHW, NHWC, image_shape, planar, sliding_windows
from qonnx_ext.lowering.streams import Rows, Stream, Streams, carrier_shape, integer_range, is_stream_shape, typed_like
from qonnx_ext.ops.layers import Layer
from qonnx_ext.ops.movement import RESHAPES
from qonnx_ext.ops.ranges import Range, declared_range
from qonnx_ext.ops.windows import Window, zero_padding


def matmul(streams: Streams, node: ir.Node) -> None:
    source, output, weights = input_of(node), node.outputs[0], constant_of(input_of(node, 1))
    integer_range(source)
    if depthwise_kernel(node) is not None:
        raise Refusal("it is lowered already")
    if not is_constant(input_of(node, 1)) and not is_constant(source):
        return _product_of_activations(streams, node)
    if weights is None or weights.ndim != 2:
        raise Refusal("its second operand is not a constant matrix")
    if declared_range(input_of(node, 1)) is None:
        raise Refusal("its weights are not integers", Cause.FLOAT_WEIGHTS)
    rows = streams.rows(source, -1, in_order=False)
    own = shape_of(rows.carrier)
    is_in_shape = own[-1] == rows.width and is_stream_shape(own)
    shape = own if is_in_shape else carrier_shape((len(rows.order),), rows.width)
    inputs = [streams.reshape(rows.carrier, shape), input_of(node, 1)]
    if not np.array_equal(rows.channels, np.arange(rows.width)):
        if node.op_type == "XnorPopcountMatMul" and len(np.unique(rows.channels)) < rows.width:
            raise Refusal("it counts the bits of only some channels")
        inputs[1] = _weights(streams, _for_carrier(weights[None], rows))
    product = streams.add(node.op_type, inputs, (*shape[:-1], weights.shape[1]), output, domain=node.domain)
    positions = rows.order[:, None] * weights.shape[1] + np.arange(weights.shape[1], dtype=np.int32)
    streams[output] = Stream(product, positions.reshape(shape_of(output)))
    streams[output] = streams.plain(output)


def _product_of_activations(streams: Streams, node: ir.Node) -> None:
    """Both factors in their own order, as `[1, matrices, rows, columns]`."""
    operands, output = inputs_of(node), node.outputs[0]
    integer_range(operands[1])
    lead = shape_of(output)[:-2]
    if any(len(shape_of(value)) < 2 or math.prod(shape_of(value)[:-2]) != math.prod(lead) for value in operands):
        raise Refusal("it multiplies two activations of which one is broadcast")
    factors = [streams.channels_last(v, -1, (1, math.prod(lead), *shape_of(v)[-2:])) for v in operands]
    product = streams.add("MatMul", factors, (1, math.prod(lead), *shape_of(output)[-2:]), output)
    streams[output] = Stream.of_rows(product, shape_of(output), -1)


def depthwise_kernel(node: ir.Node) -> Shape | None:
    """For a MatMul that stands for a depthwise convolution, as qonnx's annotation of its weights tells."""
    sparsity = annotations_of(input_of(node, 1)).get(SPARSITY_KEY, "")
    found = re.search(r"'dw': \{'kernel_shape': [\[(](\d+), (\d+)", sparsity)
    return (int(found[1]), int(found[2])) if found else None


def convolution(streams: Streams, node: ir.Node) -> None:
    source, output, window = input_of(node), node.outputs[0], planar(Window.of(node))
    view = _integer_weights(node)
    if (pad := produced_by(source, "Pad")) and (pads := zero_padding(pad)):
        source, window = input_of(pad), replace(window, pads=tuple(np.add(window.pads, pads).tolist()))
    is_sum = view.shape[1:3] == (1, 1) and (view == 1).all()
    if is_sum and window.kernel == image_shape(source)[1:3] and not any(window.pads):
        carrier = pools.sum_of_pixels(streams, streams.channels_last(source, 1, image_shape(source)), output)
    elif is_sum or (view.shape[1:3] == (1, 1) and len(view) > 1):
        carrier = _depthwise(streams, streams.channels_last(source, 1, image_shape(source)), view, window, output)
    else:
        rows = streams.rows(source, 1)
        image = streams.reshape(rows.carrier, (*image_shape(source)[:3], rows.width))
        carrier = _dense(streams, image, rows, view, window, output)
    streams[output] = Stream.of_rows(carrier, shape_of(output), 1)


def transposed_convolution(streams: Streams, node: ir.Node) -> None:
    """Zeros go between the pixels; then an ordinary convolution with the mirrored kernel follows."""
    source, output, view = input_of(node), node.outputs[0], _integer_weights(node)
    if attribute(node, "auto_pad", "NOTSET") != "NOTSET" or "output_shape" in node.attributes:
        raise Refusal("its padding is not given explicitly")
    window = planar(Window.of(node))
    rows = streams.rows(source, 1)
    _, *size, _ = image_shape(source)
    image = streams.reshape(rows.carrier, (1, *size, rows.width))
    spaced = (np.array(size) - 1) * window.strides + 1
    if spaced.tolist() != size:
        ones = streams.editor.constant(np.ones((rows.width, 1, 1, 1)), datatype="BINARY")
        options = {"group": rows.width, "kernel_shape": [1, 1], "strides": list(window.strides)}
        shape = (1, rows.width, *spaced.tolist())
        image = streams.transpose(
            streams.add("ConvTranspose", [streams.transpose(image, NCHW), ones], shape, image, **options), NHWC
        )
    if is_zero_insertion(node) and np.array_equal(rows.channels, np.arange(rows.width)):
        streams[output] = Stream.of_rows(image, shape_of(output), 1)
        return
    reach = (np.array(window.kernel) - 1) * window.dilations
    begins = reach - window.pads[:2]
    pads = np.append(begins, image_shape(output)[1:3] + reach - spaced - begins)
    if (pads < 0).any():  # its padding is wider than its kernel
        cut = np.maximum(-pads, 0)
        image, pads = pools.cropped(streams, image, cut[:2], spaced - cut[2:]), np.maximum(pads, 0)
    window = replace(window, strides=(1, 1), pads=tuple(pads.tolist()))
    streams[output] = Stream.of_rows(_dense(streams, image, rows, view[..., ::-1], window, output), shape_of(output), 1)


def is_zero_insertion(node: ir.Node) -> bool:
    """The form in which `transposed_convolution` leaves FINN's pixel padding."""
    weights = constant_of(input_of(node, 1)) if node.op_type == "ConvTranspose" else None
    if weights is None or weights.shape != (attribute(node, "group", 1), 1, 1, 1) or (weights != 1).any():
        return False
    return not any(attribute(node, "pads", ())) and not any(attribute(node, "output_padding", ()))


def lookup(streams: Streams, node: ir.Node) -> None:
    table, indices, output = input_of(node), input_of(node, 1), node.outputs[0]
    integer_range(table)
    source = indices
    while (producer := produced_by(source, *RESHAPES)) is not None:
        source = input_of(producer)
    if len(shape_of(table)) != 2 or attribute(node, "axis", 0) % 2:
        raise Refusal("it is not a lookup of rows")
    bounds = declared_range(source)
    if bounds is None or bounds.min < 0:
        wanted = Range.between(0, shape_of(table)[0] - 1).datatype
        raise Refusal(
            f"FINN's table takes no negative indices, and its own are not annotated as {wanted}", Cause.SIGNED_INDICES
        )
    shape = carrier_shape(shape_of(indices), shape_of(table)[1])
    if indices.dtype != ir.DataType.INT64:
        indices = streams.editor.add("Cast", [indices], dtype=ir.DataType.INT64, to=ir.DataType.INT64.value)
    indices = streams.reshape(typed_like(indices, source), shape[:-1])
    streams[output] = Stream.of_rows(streams.add("Gather", [table, indices], shape, table), shape_of(output), -1)


def _integer_weights(node: ir.Node) -> np.ndarray:
    integer_range(input_of(node))
    weights = constant_of(input_of(node, 1))
    if weights is None or Range.of_data(weights) is None or len(node.inputs) > 2:
        raise Refusal("its weights are not constant integers", Cause.FLOAT_WEIGHTS)
    image_shape(input_of(node))
    return Layer(node).grouped(weights)


def _weights(streams: Streams, matrix: np.ndarray) -> ir.Value:
    bounds = Range.of_data(matrix)
    assert bounds is not None
    return streams.editor.constant(matrix, datatype=bounds.datatype)


def _for_carrier(taps: np.ndarray, rows: Rows) -> np.ndarray:
    """`[tap, channel, output]` weights as a matrix. A slice or shuffle of the channels goes into it for free."""
    matrix = np.zeros((len(taps), rows.width, taps.shape[2]), np.float32)
    if len(np.unique(rows.channels)) == len(rows.channels):
        matrix[:, rows.channels] = taps
    else:
        np.add.at(matrix.swapaxes(0, 1), rows.channels, taps.swapaxes(0, 1))
    return matrix.reshape(-1, taps.shape[2])


def _block_diagonal(view: np.ndarray) -> np.ndarray:
    """`[group, output, input, tap]` weights as `[tap, channel, output]`, with zeros between the groups."""
    groups, outputs, inputs, taps = view.shape
    dense = np.zeros((taps, groups, inputs, groups, outputs), np.float32)
    dense[:, np.arange(groups), :, np.arange(groups), :] = view.transpose(0, 3, 2, 1)
    return dense.reshape(taps, groups * inputs, groups * outputs)


def _dense(
    streams: Streams, image: ir.Value, rows: Rows, view: np.ndarray, window: Window, output: ir.Value
) -> ir.Value:
    view, window = _without_unused_taps(view, window, shape_of(image), image_shape(output))
    if window.kernel != (1, 1) or window.strides != (1, 1) or any(window.pads):
        image = sliding_windows(streams, image, window, image_shape(output), depthwise=False)
    matrix = _weights(streams, _for_carrier(_block_diagonal(view), rows))
    return streams.add("MatMul", [image, matrix], image_shape(output), output)


def _depthwise(streams: Streams, image: ir.Value, view: np.ndarray, window: Window, output: ir.Value) -> ir.Value:
    view, window = _without_unused_taps(view, window, shape_of(image), image_shape(output))
    patches = sliding_windows(streams, image, window, image_shape(output), depthwise=True)
    bounds = Range.of_data(view)
    assert bounds is not None
    matrix = streams.editor.constant(_block_diagonal(view).reshape(-1, len(view)), datatype=bounds.with_zero().datatype)
    annotations_of(matrix)[SPARSITY_KEY] = str({"dw": {"kernel_shape": list(window.kernel)}})
    return streams.add("MatMul", [patches, matrix], image_shape(output), output)


def _without_unused_taps(view: np.ndarray, window: Window, image: Shape, result: Shape) -> tuple[np.ndarray, Window]:
    """Along an axis of length 1, all taps but one meet only padding."""
    taps, kernel, pads = view.reshape(*view.shape[:3], *window.kernel), list(window.kernel), list(window.pads)
    for axis in (0, 1):
        if image[axis + 1] == 1 and (kernel[axis] > 1 or pads[axis] or pads[axis + 2]):
            tap, remainder = divmod(pads[axis], window.dilations[axis])
            if result[axis + 1] > 1 or remainder or tap >= kernel[axis]:
                continue
            taps, kernel[axis], pads[axis], pads[axis + 2] = taps.take([tap], 3 + axis), 1, 0, 0
    return taps.reshape(*view.shape[:3], -1), replace(window, kernel=tuple(kernel), pads=tuple(pads))
