"""Turns a layer whose weights have a scale for each block of input channels into a sum of layers."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import constant_of, input_of, is_constant
from qonnx_ext.ops.builders import add_split
from qonnx_ext.ops.layers import WeightedSum
from qonnx_ext.scales.form import Form

_MAX_BLOCKS = 64
_LEAST_CHANNELS = 2  # in a block, on average. A scale for each weight is no quantization


def split_by_blocks(editor: Editor, node: ir.Node, weights: Form) -> bool:
    """Give each block a layer with integer weights, and its scale behind it. Returns whether that was possible."""
    levels, affine = constant_of(weights.base), weights.expression.affine
    if levels is None or weights.range is None or affine is None or affine[1].any() or len(node.inputs) > 2:
        return False
    if is_constant(input_of(node)) or (node.op_type == "MatMul" and levels.ndim != 2):
        return False
    layer = WeightedSum(node)
    scales = layer.grouped(np.broadcast_to(affine[0], levels.shape))
    if layer.groups > 1 or (scales != scales[..., :1]).any():
        return False
    by_input = scales[0, :, :, 0].T
    starts = [0, *(np.flatnonzero((by_input[1:] != by_input[:-1]).any(axis=1)) + 1).tolist()]
    if not 1 < len(starts) <= min(_MAX_BLOCKS, layer.channels // _LEAST_CHANNELS):
        return False
    editor.cursor = node
    parts = add_split(editor, input_of(node), layer.channel_axis, np.diff([*starts, layer.channels]).tolist())
    terms = []
    for part, block, start in zip(parts, np.split(layer.grouped(levels), starts[1:], axis=2), starts):
        own = editor.constant(layer.ungrouped(block), datatype=weights.range.datatype)
        (product,) = editor.copy(node, [part, own])
        terms.append(editor.add_arithmetic(product, ("Mul", layer.per_channel(by_input[start]))))
    while len(terms) > 1:  # as a tree, since each sum of unequal scales widens the integers
        terms = [*terms[2:], editor.add("Add", terms[:2])]
    editor.replace(node.outputs[0], terms[0])
    editor.cursor = None
    return True
