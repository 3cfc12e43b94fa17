"""Imports ONNX's Attention operator as two MatMuls around a Softmax."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.refusal import Refusal
from qonnx_ext.graph.values import attribute, has_static_shapes, input_of, optional_input, shape_of
from qonnx_ext.ops.builders import add_binary

_SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)
_KNOWN_ATTRIBUTES = {
    *("is_causal", "q_num_heads", "kv_num_heads", "scale", "softcap", "softmax_precision", "qk_matmul_output_mode"),
}


def import_attention(editor: Editor) -> None:
    for node in editor.nodes("Attention"):
        if not node.domain and has_static_shapes(node):
            with editor.noting_refusal(node, "is not expanded"):
                editor.replace(node.outputs[0], _expanded(editor, node))


def _expanded(editor: Editor, node: ir.Node) -> ir.Value:
    _require_plain(node)
    query = _by_head(editor, input_of(node, 0), attribute(node, "q_num_heads"))
    key, value = (_by_head(editor, input_of(node, position), attribute(node, "kv_num_heads")) for position in (1, 2))
    batch, heads, queries, width = shape_of(query)
    _, shared_heads, keys, value_width = shape_of(value)
    if heads % shared_heads:
        raise Refusal("the heads of its keys do not divide those of its queries")
    # The queries of the heads that share a key head are more rows of one product.
    grouped = (batch, shared_heads, heads // shared_heads * queries)
    factors = [editor.reshape(query, (*grouped, width)), editor.transpose(key, (0, 1, 3, 2))]
    scores = editor.reshape(editor.add("MatMul", factors, (*grouped, keys)), (batch, heads, queries, keys))
    scores = editor.add_arithmetic(scores, ("Mul", np.array(attribute(node, "scale", 1 / math.sqrt(width)))))
    if cap := attribute(node, "softcap", 0):
        squashed = editor.add("Tanh", [editor.add_arithmetic(scores, ("Div", np.array(cap)))])
        scores = editor.add_arithmetic(squashed, ("Mul", np.array(cap)))
    if (mask := optional_input(node, 3)) is not None:
        scores = _masked(editor, scores, mask)
    past = editor.constant(np.tri(queries, keys), bool) if attribute(node, "is_causal", 0) else None
    if past is not None:
        scores = _masked(editor, scores, past)
    weights = editor.reshape(editor.add("Softmax", [scores], axis=3), (*grouped, keys))
    result = editor.add("MatMul", [weights, value], (*grouped, value_width))
    result = editor.reshape(result, (batch, heads, queries, value_width))
    if mask is not None:  # a query that may see no key gives zeros
        result = editor.add("Mul", [result, _sees_any_key(editor, mask, past)])
    if len(shape_of(node.outputs[0])) == 4:
        return result
    return editor.reshape(editor.transpose(result, _SWAP_HEADS_AND_TOKENS), shape_of(node.outputs[0]))


def _require_plain(node: ir.Node) -> None:
    if others := sorted(node.attributes.keys() - _KNOWN_ATTRIBUTES):  # newer opsets add some, such as a window
        raise Refusal(f"it has the attribute {others[0]}")
    has_more_outputs = any(value.uses() or value.is_graph_output() for value in node.outputs[1:])
    if has_more_outputs or any(value is not None for value in node.inputs[4:]):
        raise Refusal("it has a cache of keys and values, or gives its scores")
    precisions = (node.outputs[0].dtype, attribute(node, "softmax_precision", ir.DataType.FLOAT))
    if any(precision != ir.DataType.FLOAT for precision in precisions):
        raise Refusal("it does not compute in float32")
    mask = optional_input(node, 3)
    if mask is not None and shape_of(mask)[-1] != shape_of(input_of(node, 1))[-2]:
        raise Refusal("its mask is shorter than its keys")
    if mask is not None and attribute(node, "softcap", 0):
        raise Refusal("it has a mask and a soft cap, on whose order the versions of ONNX disagree")


def _by_head(editor: Editor, x: ir.Value, heads: int) -> ir.Value:
    """Return a tensor as `[batch, heads, tokens, width]`."""
    if len(shape_of(x)) == 4:
        return x
    batch, tokens, width = shape_of(x)
    return editor.transpose(editor.reshape(x, (batch, tokens, heads, width // heads)), _SWAP_HEADS_AND_TOKENS)


def _sees_any_key(editor: Editor, mask: ir.Value, past: ir.Value | None) -> ir.Value:
    if mask.dtype != ir.DataType.BOOL:
        mask = editor.add("Greater", [mask, editor.constant(-np.inf)], dtype=ir.DataType.BOOL)
    visible = editor.cast(mask if past is None else add_binary(editor, "And", mask, past), ir.DataType.FLOAT)
    return editor.add("ReduceMax", [visible, editor.constant([-1], np.int64)], (*shape_of(visible)[:-1], 1))


def _masked(editor: Editor, scores: ir.Value, mask: ir.Value) -> ir.Value:
    if mask.dtype != ir.DataType.BOOL:
        return add_binary(editor, "Add", scores, mask)
    return editor.add("Where", [mask, scores, editor.constant(-np.inf)], shape_of(scores), scores.dtype)
