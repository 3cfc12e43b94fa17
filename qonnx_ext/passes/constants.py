"""Constant folding."""

from __future__ import annotations

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import input_of, is_op


def fold_constants(editor: Editor) -> None:
    """Replace each result that shape inference has computed by an initializer."""
    for node in editor.nodes():
        if is_op(node, "Identity") and node.outputs[0].is_graph_output() and input_of(node).is_initializer():
            continue
        for value in node.outputs:
            if value.const_value is not None:
                editor.replace(value, editor.initializer(value.const_value))
