"""Imports an Einsum that is a matrix product as a MatMul, between Transposes and Reshapes where it needs them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from qonnx_ext.graph.editor import Editor, Fact
from qonnx_ext.graph.refusal import Refusal
from qonnx_ext.graph.values import (
    Shape,
    has_constant_parameters,
    has_static_shapes,
    input_of,
    inputs_of,
    is_constant,
    is_op,
    shape_of,
)
from qonnx_ext.ops.layers import einsum_labels
from qonnx_ext.passes.cleanup.constants import fold_constants


def import_einsums(editor: Editor) -> None:
    for node in editor.nodes("Einsum"):
        if is_op(node, "Einsum") and has_static_shapes(node) and (labels := einsum_labels(node)) is not None:
            with editor.noting_refusal(node, "is not converted to a MatMul"):
                editor.replace(node.outputs[0], _as_matmul(editor, node, *labels))
    if Fact.FOLDED_CONSTANTS not in editor.facts:
        fold_constants(editor)  # the Transposes of float weights


def _as_matmul(editor: Editor, node: ir.Node, left: str, right: str, result: str) -> ir.Value:
    a, b = inputs_of(node)
    if _is_weights(a):  # hardware wants them on the right
        a, b, left, right = b, a, right, left
    sizes = dict(zip(left + right, shape_of(a) + shape_of(b)))
    batch = [label for label in result if label in left and label in right]
    rows, columns = ([label for label in result if label not in other] for other in (right, left))
    summed = [label for label in left if label in right and label not in result]
    is_product = sorted(left) == sorted(batch + rows + summed) and sorted(right) == sorted(batch + summed + columns)
    has_diagonal = len(set(left)) < len(left) or len(set(right)) < len(right)
    if not is_product or has_diagonal or tuple(map(sizes.get, left)) != shape_of(a) or 0 in sizes.values():
        raise Refusal("it also takes a diagonal, broadcasts, or sums over an axis of one operand")

    def shape(*groups: Sequence[str]) -> Shape:
        return tuple(math.prod(sizes[label] for label in group) for group in groups)

    def arranged(value: ir.Value, have: Sequence[str], groups: list[Sequence[str]]) -> ir.Value:
        """Give the tensor one axis for each group of labels."""
        order = [have.index(label) for group in groups for label in group]
        return editor.reshape(value if order == sorted(order) else editor.transpose(value, order), shape(*groups))

    # Without a batch, MatMul takes any number of axes of rows.
    leading: list[Sequence[str]] = [*batch, rows] if batch or not rows else [*rows]
    operands = [arranged(a, left, [*leading, summed]), arranged(b, right, [*batch, summed, columns])]
    product = editor.add("MatMul", operands, shape(*leading, columns))
    labels = batch + rows + columns
    return arranged(editor.reshape(product, shape(*labels)), labels, [*result])


def _is_weights(value: ir.Value) -> bool:
    """Tell whether the value is a constant, which may have been quantized and moved."""
    while (node := value.producer()) is not None and node.inputs and has_constant_parameters(node):
        value = input_of(node)
    return is_constant(value)
