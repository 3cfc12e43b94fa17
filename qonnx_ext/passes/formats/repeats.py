"""Imports upsampling that is written as data movement, such as Reshape, Expand and Reshape, as a nearest Resize."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import Shape, input_of, is_op, shape_of
from qonnx_ext.ops.builders import add_nearest_resize
from qonnx_ext.ops.movement import move_data, only_moves, to_channels_first, to_channels_last
from qonnx_ext.ops.traits import Trait, has_trait

_REPEATERS = ("Expand", "Tile", "Gather")
_MAX_CHAIN = 8  # each axis may take an Unsqueeze, a repeater and a Reshape


def import_repeated_pixels(editor: Editor) -> None:
    """Replace each chain that repeats pixels. It is tried on its input's positions, so its form does not matter."""
    if not any(node.op_type in _REPEATERS for node in editor.graph):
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
