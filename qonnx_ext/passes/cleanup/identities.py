"""Removes nodes that return an input unchanged. Constants must be exactly neutral: an epsilon of 1e-5 is not."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import NEUTRAL_OPERAND, Editor
from qonnx_ext.graph.values import attribute, constant_of, input_of, optional_input, static_shape
from qonnx_ext.ops.movement import RESHAPES, permutation


def remove_identities(editor: Editor) -> None:
    for node in editor.nodes():
        source = None if node.domain else _unchanged_input(node)
        if source is None:
            continue
        output = node.outputs[0]
        if node.op_type != "Identity" or not output.is_graph_output() or editor.can_be_output(source):
            editor.replace(output, source)


def _unchanged_input(node: ir.Node) -> ir.Value | None:
    if node.op_type not in NEUTRAL_OPERAND:
        return input_of(node) if optional_input(node, 0) and _passes_through(node) else None
    for position in (1, 0) if node.op_type in ("Add", "Mul") else (1,):
        constant, other = constant_of(input_of(node, position)), input_of(node, 1 - position)
        is_neutral = constant is not None and (constant == NEUTRAL_OPERAND[node.op_type]).all()
        if is_neutral and (static_shape(input_of(node, position)) == () or _keeps_shape(node, other)):
            return other
    return None


def _passes_through(node: ir.Node) -> bool:
    source = input_of(node)
    if node.op_type == "Identity" or (node.op_type in ("Concat", "Sum", "Max", "Min") and len(node.inputs) == 1):
        return True
    if node.op_type == "Cast":
        return source.dtype is not None and source.dtype == node.outputs[0].dtype
    if node.op_type == "Dropout":
        return optional_input(node, 2) is None or _all_equal(node, 2, False)
    if node.op_type == "Transpose":
        return source.shape is not None and permutation(node, len(source.shape)) == list(range(len(source.shape)))
    if node.op_type == "Pad":
        return not np.any(attribute(node, "pads")) if "pads" in node.attributes else _all_equal(node, 1, 0)
    if node.op_type == "Slice":
        return _keeps_shape(node, source) and (optional_input(node, 4) is None or _all_equal(node, 4, 1))
    return node.op_type in (*RESHAPES, "Expand", "Tile") and _keeps_shape(node, source)


def _all_equal(node: ir.Node, position: int, wanted: int) -> bool:
    data = constant_of(optional_input(node, position))
    return data is not None and bool((data == wanted).all())


def _keeps_shape(node: ir.Node, source: ir.Value) -> bool:
    return static_shape(source) is not None and static_shape(source) == static_shape(node.outputs[0])
