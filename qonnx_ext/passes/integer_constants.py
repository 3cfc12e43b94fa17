"""Integer Mul and Add nodes that the node before them can do for free."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import (
    attribute,
    constant_of,
    has_one_reader,
    input_of,
    is_op,
    optional_input,
    produced_by,
    static_shape,
)
from qonnx_ext.ops.arrays import is_whole, shrink, varying_axes
from qonnx_ext.ops.layers import LAYERS, Layer
from qonnx_ext.ops.multithreshold import add_staircase, channel_axis, read_staircase
from qonnx_ext.ops.ranges import Range
from qonnx_ext.ops.refusal import Refusal


def fold_signs_into_weights(editor: Editor) -> None:
    """A sign per output channel, as a negative gamma leaves behind, goes into the layer's weights."""
    for node in editor.nodes("Mul"):
        source, signs = _sole_reader_with_constant(node)
        producer = produced_by(source, *LAYERS)
        if producer is None or signs is None or (np.abs(signs) != 1).any() or len(producer.inputs) > 2:
            continue
        weights = constant_of(input_of(producer, 1))
        if weights is None or (producer.op_type == "MatMul" and weights.ndim != 2):
            continue
        layer = Layer(producer)
        if varying_axes(signs, layer.rank) <= {layer.channel_axis}:
            view = layer.grouped(weights)
            per_output = np.broadcast_to(signs.reshape(-1), view.shape[0] * view.shape[1])
            flipped = layer.ungrouped(view * per_output.reshape(*view.shape[:2], 1, 1)) + np.float32(0)
            bounds = Range.of_data(flipped)
            constant = editor.constant(flipped, datatype=bounds.datatype if bounds else None)
            editor.cursor = producer
            editor.replace(node.outputs[0], editor.copy(producer, [input_of(producer), constant])[0])


def fold_offsets_into_thresholds(editor: Editor, ranges: Mapping[ir.Value, Range], extra_bits: int) -> None:
    """A whole number added to a MultiThreshold's levels goes into its `out_bias`, if that costs few bits.

    `ranges` has what is known of the integer tensors.
    """
    for node in editor.nodes("Add"):
        source, offset = _sole_reader_with_constant(node)
        producer = produced_by(source, "MultiThreshold")
        if producer is None or offset is None or offset.ndim or not is_whole(offset) or abs(offset) > 2**16:
            continue
        if constant_of(input_of(producer, 1)) is None or attribute(producer, "out_scale", 1.0) != 1:
            continue
        stairs, _, bias = read_staircase(producer)
        inputs = ranges.get(input_of(producer))
        shifted = replace(stairs, lowest=stairs.lowest + int(offset))
        if bias == 0 and shifted.levels(inputs).bits <= stairs.levels(inputs).bits + extra_bits:
            editor.cursor = producer
            with contextlib.suppress(Refusal):  # too many thresholds
                output = add_staircase(editor, input_of(producer), shifted, inputs, channel_axis(producer))
                editor.replace(node.outputs[0], output)


def _sole_reader_with_constant(node: ir.Node) -> tuple[ir.Value, np.ndarray | None]:
    source, constant = input_of(node), constant_of(optional_input(node, 1))
    is_plain = is_op(node, node.op_type) and source.dtype == ir.DataType.FLOAT and has_one_reader(source)
    if constant is None or not is_plain or static_shape(source) is None or source.shape != node.outputs[0].shape:
        return source, None
    return source, shrink(constant)
