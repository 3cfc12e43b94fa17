"""Imports other ways to write a layer or a Resize: channels-last operators, Einsum, and repeated pixels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor, Fact
from qonnx_ext.graph.refusal import Refusal
from qonnx_ext.graph.values import (
    CHANNELS_LAST_DOMAIN,
    Shape,
    has_constant_parameters,
    has_static_shapes,
    input_of,
    inputs_of,
    is_constant,
    is_op,
    shape_of,
    static_shape,
)
from qonnx_ext.ops.builders import add_nearest_resize
from qonnx_ext.ops.layers import einsum_labels
from qonnx_ext.ops.movement import channels_first_shape, move_data, only_moves, to_channels_first, to_channels_last
from qonnx_ext.ops.traits import Trait, has_trait
from qonnx_ext.passes.cleanup.constants import fold_constants

_REPEATERS = ("Expand", "Tile", "Gather")
_MAX_CHAIN = 8  # each axis may take an Unsqueeze, a repeater and a Reshape


def import_channels_last(editor: Editor) -> None:
    """Turn qonnx's channels-last operators into ONNX's own, between Transposes."""
    for node in editor.nodes("Conv", "MaxPool", "BatchNormalization"):
        if node.domain != CHANNELS_LAST_DOMAIN:
            continue
        inputs, output = inputs_of(node), node.outputs[0]
        if len(node.outputs) > 1 or not inputs or not all(static_shape(value) for value in (*inputs, output)):
            editor.note(node, "stays channels-last: it has several outputs, or its shapes are not static")
            continue
        transposed = 2 if node.op_type == "Conv" else 1  # a convolution's weights are channels-last too
        inputs[:transposed] = [to_channels_first(editor, value) for value in inputs[:transposed]]
        settings: dict[str, Any] = dict(node.attributes)
        result = editor.add(node.op_type, inputs, channels_first_shape(shape_of(output)), **settings)
        editor.replace(output, to_channels_last(editor, result))


def import_einsums(editor: Editor) -> None:
    """Turn each Einsum that is a matrix product into a MatMul, between Transposes and Reshapes if need be."""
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


def import_repeated_pixels(editor: Editor) -> None:
    """Turn data movement that upsamples, such as Reshape, Expand and Reshape, into a nearest Resize.

    Each chain is tried on the positions of its input, so its form does not matter.
    """
    if not any(node.op_type in _REPEATERS for node in editor.graph):  # most models have none
        return
    for node in filter(_is_link, editor.nodes()):
        chain, output = [node], node.outputs[0]
        while len(chain) < _MAX_CHAIN and (producer := input_of(chain[0]).producer()) and _is_link(producer):
            chain.insert(0, producer)
        for start in range(len(chain)):
            source = input_of(chain[start])
            if (factors := _factors(chain[start:])) is None or _is_broadcast(source, output, factors):
                continue
            if factors[1] == 1:  # channels first
                editor.replace(output, add_nearest_resize(editor, source, factors))
                break
            if len(factors) == 4 and factors[2] > factors[3] == 1:  # channels last
                image = add_nearest_resize(editor, to_channels_first(editor, source), (1, 1, *factors[1:3]))
                editor.replace(output, to_channels_last(editor, image))
                break


def _is_link(node: ir.Node) -> bool:
    if not only_moves(node):
        return False
    source = input_of(node)
    return source.dtype == ir.DataType.FLOAT and () not in (shape_of(source), shape_of(node.outputs[0]))


def _factors(chain: list[ir.Node]) -> Shape | None:
    """Return how often the chain repeats each element along each axis of an image, if that is all it does."""
    before, after = shape_of(input_of(chain[0])), shape_of(chain[-1].outputs[0])
    if len(before) != len(after) or len(before) not in (3, 4) or before == after or before[0] != after[0]:
        return None
    if np.remainder(after, before).any() or not any(is_op(node, *_REPEATERS) for node in chain):
        return None
    factors = tuple(new // old for new, old in zip(after, before))
    moved = repeated = np.arange(math.prod(before), dtype=np.int32).reshape(before)
    for node in chain:
        moved = move_data(node, moved)[0]
    for axis, factor in enumerate(factors):
        repeated = repeated.repeat(factor, axis)
    return factors if np.array_equal(moved, repeated) else None


def _is_broadcast(source: ir.Value, output: ir.Value, factors: Shape) -> bool:
    """Tell whether the copies only feed an elementwise node, as a squeeze-and-excite gate does. That needs none."""
    copies_one_pixel = all(size == 1 for size, factor in zip(shape_of(source), factors) if factor > 1)
    return copies_one_pixel and any(has_trait(reader, Trait.ELEMENTWISE) for reader in output.consumers())
