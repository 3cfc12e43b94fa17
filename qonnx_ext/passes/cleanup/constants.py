"""Constant folding."""

from __future__ import annotations

import math

from qonnx_ext.errors import ModelError
from qonnx_ext.graph import limits
from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.labels import describe
from qonnx_ext.graph.values import input_of, inputs_of, is_constant, is_op, static_shape, values_read


def require_few_copies(editor: Editor) -> None:
    """qonnx and FINN need a copy of a shared constant, quantized or not, for each reader."""
    varying, seen, copied = set(editor.graph.inputs), set(), 0
    for node in editor.graph:
        if not varying.isdisjoint(values_read(node)):
            varying.update(node.outputs)
        elif all(map(is_constant, node.outputs)):
            continue
        for value in inputs_of(node):
            if value in seen:
                copied += math.prod(static_shape(value) or ())
            elif value not in varying:
                seen.add(value)
        if copied > limits.MAX_COPIED_ELEMENTS:
            limit = f"{limits.MAX_COPIED_ELEMENTS} elements"
            raise ModelError(f"{describe(node)} takes the copies of shared constants past {limit}")


def fold_constants(editor: Editor) -> None:
    """Replace each result that shape inference has computed by an initializer."""
    for node in editor.nodes():
        if is_op(node, "Identity") and node.outputs[0].is_graph_output() and input_of(node).is_initializer():
            continue
        for value in node.outputs:
            if value.const_value is not None:
                editor.replace(value, editor.initializer(value.const_value))
