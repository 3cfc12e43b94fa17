"""Convolutions whose direct form would store or multiply zeros, rewritten as ones that do not."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import (
    attribute,
    data_of,
    datatype_of,
    has_one_reader,
    input_of,
    inputs_of,
    is_constant,
    is_op,
    shape_of,
    static_shape,
)
from qonnx_ext.lowering.views import integer_constant, typed_like
from qonnx_ext.ops.builders import add_slice, add_split
from qonnx_ext.ops.ranges import declared_range
from qonnx_ext.ops.windows import Window
from qonnx_ext.targets import Target


def decompose_convolutions(editor: Editor, target: Target) -> None:
    """Give each group of a Conv a layer of its own, and a strided ConvTranspose its sub-pixel form."""
    for node in filter(_convolves_one_integer_image, editor.nodes("Conv", "ConvTranspose")):
        if node.op_type == "Conv" and _has_groups_to_part(node, target):
            editor.replace(node.outputs[0], _by_groups(editor, node))
        elif node.op_type == "ConvTranspose" and _has_subpixel_form(node, target):
            _by_subpixels(editor, node)


def _convolves_one_integer_image(node: ir.Node) -> bool:
    shape = static_shape(input_of(node))
    is_image = shape is not None and len(shape) in (3, 4) and shape[0] == 1
    is_plain = is_op(node, node.op_type) and len(node.inputs) == 2 and is_constant(input_of(node, 1))
    return is_image and is_plain and all(map(declared_range, inputs_of(node)))


def _has_groups_to_part(node: ir.Node, target: Target) -> bool:
    """Tell whether a Conv is neither dense nor depthwise, and the target can give each group its channels."""
    groups, (outputs, inputs_per_group, *_) = attribute(node, "group", 1), shape_of(input_of(node, 1))
    is_depthwise = (inputs_per_group, outputs) == (1, groups)
    return groups > 1 and not is_depthwise and (inputs_per_group == 1 or "StreamingSplit" in target.layers)


def _has_subpixel_form(node: ir.Node, target: Target) -> bool:
    has_explicit_pads = attribute(node, "auto_pad", "NOTSET") == "NOTSET" and "output_shape" not in node.attributes
    is_plain = attribute(node, "group", 1) == 1 and set(attribute(node, "dilations", [1])) == {1}
    is_strided = max(attribute(node, "strides", [1])) > 1
    return has_explicit_pads and is_plain and is_strided and {"Reshape", "Crop"} <= target.layers


def _by_groups(editor: Editor, node: ir.Node) -> ir.Value:
    source, output, weights = input_of(node), node.outputs[0], data_of(input_of(node, 1))
    groups, (batch, channels, *image) = attribute(node, "group"), shape_of(output)

    def convolved(part: ir.Value, kernels: np.ndarray, group: int) -> ir.Value:
        inputs = [part, editor.constant(kernels, datatype=datatype_of(input_of(node, 1)))]
        return typed_like(editor.copy(node, inputs, [(batch, len(kernels), *image)], group=group)[0], output)

    def joined(results: list[ir.Value]) -> ir.Value:
        return typed_like(editor.add("Concat", results, shape_of(output), axis=1), output)

    if weights.shape[1] == 1:  # several filters for each channel: one depthwise layer for each, then interleaved
        filters = channels // groups
        by_filter = joined([convolved(source, weights[index::filters], groups) for index in range(filters)])
        by_filter = editor.reshape(by_filter, (batch, filters, groups, math.prod(image)))
        return editor.reshape(editor.transpose(by_filter, (0, 2, 1, 3)), shape_of(output))
    parts = [typed_like(part, source) for part in add_split(editor, source, axis=1, parts=groups)]
    return joined([convolved(part, kernels, 1) for part, kernels in zip(parts, np.split(weights, groups))])


def _by_subpixels(editor: Editor, node: ir.Node) -> None:
    """Compute output pixel `stride * i + phase` by an ordinary convolution around input pixel `i`.

    Each phase has its own output channels, with its own taps of the kernel. A Transpose then interleaves the phases.
    """
    source, output, strides = input_of(node), node.outputs[0], np.array(Window.of(node).strides)
    rank, channels = len(strides), shape_of(output)[1]
    kernels = _kernels_by_phase(data_of(input_of(node, 1)), strides)
    taps = np.array(kernels.shape[2:])
    # Padding crops the output of a ConvTranspose. These are the first `i` that is needed, and how many are.
    cropped = np.array(attribute(node, "pads", [0] * rank)[:rank])
    first = cropped // strides
    count = np.ceil((cropped + shape_of(output)[2:]) / strides).astype(int) - first
    pads = np.append(taps - 1 - first, first + count - shape_of(source)[2:])
    if (pads < 0).any():
        return
    inputs, size = [source, integer_constant(editor, kernels)], count.tolist()
    phases = editor.add("Conv", inputs, (1, len(kernels), *size), kernel_shape=taps.tolist(), pads=pads.tolist())
    phases = editor.reshape(typed_like(phases, output), (1, *strides.tolist(), channels, *size))
    pixel_then_phase = [axis for index in range(rank) for axis in (rank + 2 + index, 1 + index)]
    interleaved = editor.transpose(phases, [0, rank + 1, *pixel_then_phase])
    result = typed_like(editor.reshape(interleaved, (1, channels, *(count * strides).tolist())), output)
    # Quantizing before the crop keeps the pixels narrow while they are buffered for reordering.
    reader = output.consumers()[0] if has_one_reader(output) else None
    if reader is not None and is_op(reader, "MultiThreshold") and attribute(reader, "data_layout") in ("NCHW", "NCW"):
        output, editor.cursor = reader.outputs[0], reader
        result = typed_like(editor.copy(reader, [result, reader.inputs[1]], [shape_of(result)])[0], output)
    if shape_of(result) != shape_of(output):
        result = add_slice(editor, result, range(2, 2 + rank), (cropped % strides).tolist(), shape_of(output))
    editor.replace(output, result)


def _kernels_by_phase(weights: np.ndarray, strides: np.ndarray) -> np.ndarray:
    """Turn a ConvTranspose's `[input, output, *kernel]` weights into a Conv's `[phase * output, input, *taps]`."""
    (inputs, outputs, *kernel), rank = weights.shape, len(strides)
    taps = np.ceil(kernel / strides).astype(int)
    filled_up = np.pad(weights, [(0, 0), (0, 0), *((0, missing) for missing in taps * strides - kernel)])
    by_tap_and_phase = filled_up.reshape(inputs, outputs, *np.stack([taps, strides], axis=1).ravel())
    tap_axes, phase_axes = range(2, 2 + 2 * rank, 2), range(3, 3 + 2 * rank, 2)
    mirrored = np.flip(by_tap_and_phase, tuple(tap_axes))
    return mirrored.transpose(*phase_axes, 1, 0, *tap_axes).reshape(-1, inputs, *taps)
