"""Constants in places where FINN has only streams: in a Concat, and as the first or a batched operand of a MatMul."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import (
    attribute,
    data_of,
    has_static_shapes,
    inputs_of,
    is_constant,
    is_op,
    set_datatype,
    shape_of,
)
from qonnx_ext.lowering.views import before_layers, integer_constant, numbered, typed_like
from qonnx_ext.ops.arrays import shrink
from qonnx_ext.ops.builders import add_zero_pad
from qonnx_ext.ops.ranges import Range, declared_range

MAX_DIAGONAL_WEIGHTS = 2**24  # zeros included


def move_constant_operands(editor: Editor) -> None:
    """Turn such a Concat into padding and an Add, and such a MatMul into one by a matrix on the right."""
    nodes = [node for node in editor.nodes("Concat", "MatMul") if _has_misplaced_constant(node)]
    in_the_way = before_layers(editor.graph) if nodes else set()
    for node in nodes:
        editor.cursor = node
        if node.op_type == "MatMul":
            _as_product_by_matrix(editor, node)
        elif node in in_the_way:  # behind the last layer, the host joins it at no cost
            editor.replace(node.outputs[0], _as_padding(editor, node))
    editor.cursor = None


def _has_misplaced_constant(node: ir.Node) -> bool:
    inputs = inputs_of(node)
    constants = list(filter(is_constant, inputs))
    if not 0 < len(constants) < len(inputs) or not is_op(node, node.op_type) or not has_static_shapes(node):
        return False
    if node.outputs[0].dtype != ir.DataType.FLOAT or 0 in shape_of(node.outputs[0]):
        return False
    if node.op_type == "Concat":
        return True
    return all(map(declared_range, inputs)) and (is_constant(inputs[0]) or len(shape_of(inputs[1])) != 2)


def _as_padding(editor: Editor, node: ir.Node) -> ir.Value:
    """Pad each stream with zeros in place of the constants before it, and the last also of those behind. Add them."""
    inputs, output = inputs_of(node), node.outputs[0]
    axis, rank = attribute(node, "axis") % len(shape_of(output)), len(shape_of(output))
    streams, gaps = [], [0]
    for value in inputs:
        if is_constant(value):
            gaps[-1] += shape_of(value)[axis]
        else:
            streams.append(value)
            gaps.append(0)
    on_axis, parts = np.eye(rank, dtype=int)[axis], []
    for stream, before, after in zip(streams, gaps, [0] * (len(streams) - 1) + gaps[-1:]):
        if before or after:
            wider = add_zero_pad(editor, stream, (before * on_axis).tolist(), (after * on_axis).tolist())
            if (bounds := declared_range(stream)) is not None:
                set_datatype(wider, bounds.with_zero().datatype)
            stream = wider
        parts.append(stream)
    joined = parts[0] if len(parts) == 1 else editor.add("Concat", parts, shape_of(output), axis=axis)
    if len(parts) > 1 and (bounds := declared_range(output)) is not None:
        set_datatype(joined, bounds.with_zero().datatype)
    filled = [data_of(value) if is_constant(value) else np.zeros(shape_of(value), np.float32) for value in inputs]
    offsets = shrink(np.concatenate(filled, axis))
    if not offsets.any():
        return joined
    addend = integer_constant(editor, offsets) if declared_range(output) else editor.constant(offsets)
    return editor.add("Add", [joined, addend])


def _as_product_by_matrix(editor: Editor, node: ir.Node) -> None:
    """`W @ x` is the transposed `x.T @ W.T`. Batch axes along which `W` varies become blocks on a diagonal."""
    (first, second), output = inputs_of(node), node.outputs[0]
    is_left = is_constant(first)
    weights, source = (data_of(first), second) if is_left else (data_of(second), first)
    # A vector is a matrix of one row if it comes first, and else of one column.
    left = shape_of(first) if len(shape_of(first)) > 1 else (1, *shape_of(first))
    right = shape_of(second) if len(shape_of(second)) > 1 else (*shape_of(second), 1)
    rank = max(len(left), len(right))
    left, right = ((1,) * (rank - len(shape)) + shape for shape in (left, right))
    weights = weights.reshape(left).swapaxes(-1, -2) if is_left else weights.reshape(right)
    source_shape = right if is_left else left
    summed, free = (rank - 2, rank - 1) if is_left else (rank - 1, rank - 2)
    batch_axes = [axis for axis in range(rank - 2) if weights.shape[axis] > 1]
    vector_axes = [axis for axis in range(rank - 2) if axis not in batch_axes] + [free]
    inputs_by_block = numbered(tuple(source_shape[axis] for axis in batch_axes))
    blocks = tuple(weights.shape[axis] for axis in batch_axes)
    if inputs_by_block.size * weights.size > max(MAX_DIAGONAL_WEIGHTS, weights.size):
        return
    matrix = _on_diagonal(weights.reshape(-1, *weights.shape[-2:]), np.broadcast_to(inputs_by_block, blocks).ravel())
    order, vectors = [*vector_axes, *batch_axes, summed], tuple(source_shape[axis] for axis in vector_axes)
    moved = typed_like(editor.reshape(source, source_shape), source)
    if order != sorted(order):
        moved = typed_like(editor.transpose(moved, order), source)
    rows = typed_like(editor.reshape(moved, (*vectors, len(matrix))), source)
    constant = editor.constant(matrix, datatype=Range.of_each(matrix).datatype)
    product = typed_like(editor.add("MatMul", [rows, constant], (*vectors, matrix.shape[1])), output)
    product = typed_like(editor.reshape(product, (*vectors, *blocks, weights.shape[-1])), output)
    if order != sorted(order):
        product = typed_like(editor.transpose(product, np.argsort(order).tolist()), output)
    editor.replace(output, editor.reshape(product, shape_of(output)))


def _on_diagonal(blocks: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Return the matrix in which each block gives its own outputs, from the group of inputs that `sources` names."""
    count, rows, columns = blocks.shape
    matrix = np.zeros((sources.max() + 1, rows, count, columns), np.float32)
    matrix[sources, :, np.arange(count), :] = blocks
    return matrix.reshape(-1, count * columns)
