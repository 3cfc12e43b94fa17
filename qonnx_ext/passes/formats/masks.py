"""Imports masks, such as those of attention, as finite arithmetic. FINN has layers for that, and none for Where."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.refusal import Refusal
from qonnx_ext.graph.values import (
    constant_of,
    data_of,
    has_static_shapes,
    input_of,
    inputs_of,
    is_constant,
    is_op,
    shape_of,
)
from qonnx_ext.ops.arrays import shrink
from qonnx_ext.ops.builders import add_binary
from qonnx_ext.ops.layers import LAYERS_AND_GEMM
from qonnx_ext.ops.movement import MOVEMENTS
from qonnx_ext.ops.quantizers import is_integer_quantizer

# Before a Softmax or a quantizer, this does what minus infinity does, which FINN cannot write into its code.
# Adding any score below 2^75 to it gives the same float32 again.
_MINUS_INFINITY = np.float32(-(2.0**100))
_MODERATE = 2.0**40
_MAX_CHAIN = 16


def import_masks(editor: Editor) -> None:
    """Turn `Where(mask, fill, scores)` into `scores * kept + fill * mask`, and make infinite masks finite."""
    for node in editor.nodes("Where", "Add"):
        if node.op_type == "Add":
            _make_finite(editor, node)
        elif _masks_scores(node):
            with editor.noting_refusal(node, "is not turned into arithmetic"):
                editor.replace(node.outputs[0], _as_arithmetic(editor, node))


def _masks_scores(node: ir.Node) -> bool:
    """Tell whether a Where puts constants into a layer's results, at places that no layer decides."""
    if not is_op(node, "Where") or node.outputs[0].dtype != ir.DataType.FLOAT or not has_static_shapes(node):
        return False
    condition, *choices = inputs_of(node)
    scores = [value for value in choices if not is_constant(value)]
    if len(scores) != 1 or shape_of(scores[0]) != shape_of(node.outputs[0]):
        return False
    return _is_below(scores[0], np.inf) and _is_given(condition)  # 0 times infinity would be NaN


def _as_arithmetic(editor: Editor, node: ir.Node) -> ir.Value:
    condition, if_true, if_false = inputs_of(node)
    scores, fill = (if_false, data_of(if_true)) if is_constant(if_true) else (if_true, data_of(if_false))
    if not np.isfinite(fill).all():
        if not _has_only_moderate_terms(node) or not _only_saturates(node.outputs[0]):
            raise Refusal("it puts in infinities for which no number can stand; use a finite one, such as -1e9")
        fill = np.maximum(fill, _MINUS_INFINITY)
    if (is_true := constant_of(condition)) is not None:
        is_kept = shrink(is_true if scores is if_true else ~is_true)
        drowns_scores = (fill <= _MINUS_INFINITY).all() and _is_below(scores, _MODERATE)
        masked = scores if drowns_scores else editor.add_arithmetic(scores, ("Mul", is_kept))
        return editor.add_arithmetic(masked, ("Add", shrink(np.where(is_kept, np.float32(0), fill))))
    ones = editor.cast(condition, ir.DataType.FLOAT)
    opposite = editor.cast(editor.add("Not", [condition]), ir.DataType.FLOAT)
    kept, filled = (ones, opposite) if scores is if_true else (opposite, ones)
    masked = editor.add("Mul", [scores, kept])
    if not fill.any():
        return masked
    return editor.add("Add", [masked, add_binary(editor, "Mul", filled, editor.constant(fill))])


def _make_finite(editor: Editor, node: ir.Node) -> None:
    """Replace the infinities that an Add puts into scores."""
    for position, value in enumerate(inputs_of(node)):
        data = constant_of(value)
        is_infinite = data is not None and data.dtype == np.float32 and np.isneginf(data).any()
        if is_infinite and _has_only_moderate_terms(node) and _only_saturates(node.outputs[0]):
            editor.set_input(node, position, editor.constant(np.maximum(data_of(value), _MINUS_INFINITY)))


def _has_only_moderate_terms(node: ir.Node, but: ir.Value | None = None) -> bool:
    """Tell whether what an Add or a Where combines is minus infinity, or far above what stands for that."""
    terms = [value for value in inputs_of(node) if value.dtype != ir.DataType.BOOL and value is not but]
    for value in terms:
        data = constant_of(value)
        if not (_is_below(value, _MODERATE) if data is None else (np.abs(data[data != -np.inf]) < _MODERATE).all()):
            return False
    return True


def _only_saturates(value: ir.Value) -> bool:
    """Tell whether only a Softmax or a quantizer reads the tensor, perhaps behind further masks."""
    for _ in range(_MAX_CHAIN):
        if value.is_graph_output() or len(value.consumers()) != 1:
            return False
        (reader,) = value.consumers()
        if is_op(reader, "Softmax", "Quant", "QuantizeLinear"):
            # A row that is masked throughout gives NaN, which PyTorch's attention then looks for.
            return not any(is_op(user, "IsNaN") for user in reader.outputs[0].consumers())
        is_mask = is_op(reader, "Add", "Where") and _has_only_moderate_terms(reader, but=value)
        if not is_mask and not is_op(reader, "Reshape"):
            return False
        value = reader.outputs[0]
    return False


def _is_below(value: ir.Value, limit: float) -> bool:
    """Tell whether a tensor comes of layers and quantizers by linear steps, with constants below this magnitude.

    An earlier mask of minus infinity does not count.
    """
    pending = [value]
    for _ in range(2 * _MAX_CHAIN):
        if not pending:
            return True
        value = pending.pop()
        node, data = value.producer(), constant_of(value)
        if data is not None:
            if not (np.abs(data[data != _MINUS_INFINITY]) < limit).all():
                return False
        elif node is None:
            return False
        elif is_op(node, "Add", "Sub", "Mul"):
            pending += inputs_of(node)
        elif is_op(node, *MOVEMENTS, "Relu") or (is_op(node, "Div") and _is_never_zero(input_of(node, 1))):
            pending.append(input_of(node))
        elif not _has_finite_results(node):
            return False
    return not pending


def _has_finite_results(node: ir.Node) -> bool:
    is_mask = is_op(node, "Cast") and input_of(node).dtype == ir.DataType.BOOL
    return is_mask or is_integer_quantizer(node) or is_op(node, *LAYERS_AND_GEMM, "Softmax", "Tanh", "Sigmoid")


def _is_never_zero(value: ir.Value) -> bool:
    data = constant_of(value)
    return data is not None and bool((np.abs(data) > 0).all())


def _is_given(condition: ir.Value) -> bool:
    """Tell whether the host can compute a condition before the hardware runs: from constants and inputs alone."""
    pending = [condition]
    for _ in range(4 * _MAX_CHAIN):
        if not pending:
            return True
        if (node := pending.pop().producer()) is not None:
            if is_op(node, *LAYERS_AND_GEMM):
                return False
            pending += inputs_of(node)
    return False
