"""Operators that only select and rearrange the elements of their first input, and chains of them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import (
    Shape,
    attribute,
    constant_of,
    has_constant_parameters,
    has_one_reader,
    input_of,
    is_op,
    optional_input,
    shape_of,
    static_shape,
)
from qonnx_ext.ops.arrays import shrink, varying_axes, with_rank
from qonnx_ext.ops.runtime import kernel_of
from qonnx_ext.ops.traits import Trait, operators

RESHAPES = frozenset(operators(Trait.RESHAPES))
MOVEMENTS = frozenset(operators(Trait.MOVES | Trait.MOVES_IN_SOME_MODES))
_MAX_CHAIN = 16


def is_movement(node: ir.Node) -> bool:
    """Tell whether each element of the result is an element of the first input."""
    if node.domain:
        return False
    if node.op_type in ("Resize", "Upsample"):
        extrapolates = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
        return attribute(node, "mode", "nearest") == "nearest" and not extrapolates
    if node.op_type == "Pad":
        return attribute(node, "mode", "constant") != "constant"
    return node.op_type in MOVEMENTS


def permutation(node: ir.Node, rank: int) -> list[int]:
    """Return a Transpose's order of axes. Without `perm`, it reverses them."""
    return list(attribute(node, "perm", range(rank)[::-1]))


def resize_scales(node: ir.Node) -> np.ndarray:
    """Return the factor for each axis of a static Resize or Upsample."""
    if not has_constant_parameters(node):
        raise Refusal("its scales are computed at run time", Cause.NOT_STATIC)
    before, after = shape_of(input_of(node)), shape_of(node.outputs[0])
    scales = np.divide(after, np.maximum(before, 1))
    given = attribute(node, "scales", constant_of(optional_input(node, 1 if len(node.inputs) == 2 else 2)))
    if given is not None and len(given):
        scales[list(attribute(node, "axes", range(len(before))))] = given
    return scales


def move_data(node: ir.Node, data: np.ndarray) -> list[np.ndarray]:
    """Return the node's outputs for this first input. The other inputs must be constant."""
    if node.op_type == "Transpose":
        return [data.transpose(permutation(node, data.ndim))]
    if node.op_type in RESHAPES:
        return [data.reshape(shape_of(node.outputs[0]))]
    settings = [constant_of(value) for value in node.inputs[1:]]
    if node.op_type == "Pad" and len(settings) > 1:
        settings[1] = None  # the pad value is not used, but would have to be of the data's type
    if data.dtype == np.int32 and node.op_type not in ("Resize", "Upsample"):  # for which onnxruntime has few kernels
        return [moved.astype(np.int32) for moved in kernel_of(node)([data.astype(np.float64), *settings])]
    return kernel_of(node)([data, *settings])


def move_parameter(node: ir.Node, parameter: np.ndarray, output: int = 0) -> np.ndarray:
    """Move a shrunk parameter of the node's input, such as a scale, so that it goes with this output."""
    if parameter.size == 1:
        return parameter.reshape(())
    shape = static_shape(input_of(node))
    if shape is None or static_shape(node.outputs[output]) is None:
        raise Refusal("its shapes are not static")
    if node.op_type == "Transpose":
        return move_data(node, with_rank(parameter, len(shape)))[0]
    axis = attribute(node, "axis", 0) % len(shape)
    if node.op_type == "Gather" and axis not in varying_axes(parameter, len(shape)):
        first_index = np.zeros((1,) * len(shape_of(input_of(node, 1))), int)
        return with_rank(parameter, len(shape)).take(first_index, axis)
    if not has_constant_parameters(node):
        raise Refusal("the scale varies along an axis that it indexes at run time")
    if node.op_type in RESHAPES:
        return shrink(move_data(node, np.broadcast_to(parameter, shape))[0])
    # onnxruntime has no float64 kernel for Resize, so move positions instead of values.
    positions = np.arange(parameter.size, dtype=np.int32).reshape(parameter.shape)
    moved = move_data(node, np.broadcast_to(positions, shape))[output]
    return shrink(parameter.reshape(-1)[shrink(moved)])


def channels_first_shape(shape: Shape) -> Shape:
    return (shape[0], shape[-1], *shape[1:-1])


def to_channels_first(editor: Editor, value: ir.Value) -> ir.Value:
    rank = len(shape_of(value))
    return value if rank < 3 else editor.transpose(value, (0, rank - 1, *range(1, rank - 1)))


def to_channels_last(editor: Editor, value: ir.Value) -> ir.Value:
    rank = len(shape_of(value))
    return value if rank < 3 else editor.transpose(value, (0, *range(2, rank), 1))


def only_moves(node: ir.Node) -> bool:
    """Tell whether the node moves one tensor into one other, in the same way for every input."""
    if not is_movement(node) or len(node.outputs) > 1 or not has_constant_parameters(node):
        return False
    shapes = [static_shape(value) for value in (input_of(node), node.outputs[0])]
    return all(shape is not None and 0 not in shape for shape in shapes)


def chain_before(value: ir.Value, with_max_pools: bool = False) -> tuple[ir.Value, list[ir.Node]]:
    """Return the tensor from which this one is moved, and the nodes between, whose results nothing else reads."""
    chain: list[ir.Node] = []
    while (node := value.producer()) is not None and has_one_reader(value) and len(chain) < _MAX_CHAIN:
        is_pool = is_op(node, "MaxPool", "GlobalMaxPool") and len(node.outputs) == 1
        if not (only_moves(node) or (with_max_pools and is_pool and static_shape(input_of(node)))):
            break
        chain.insert(0, node)
        value = input_of(node)
    return value, chain


def parameter_before(chain: Sequence[ir.Node], parameter: np.ndarray) -> np.ndarray | None:
    """Move a shrunk parameter of the chain's result back to its input. Returns None if that is not possible."""
    for node in reversed(chain):
        shape = shape_of(input_of(node))
        if not is_movement(node):
            if not varying_axes(parameter, len(shape)) <= {0, 1}:  # within a pool's window
                return None
        elif parameter.ndim:
            (sources,) = move_data(node, np.arange(math.prod(shape), dtype=np.int32).reshape(shape))
            found = np.full(math.prod(shape), np.nan)
            found[sources] = parameter
            if (found[sources] != parameter).any():  # copies of one element differ
                return None
            parameter = _shrunk_with_gaps(found.reshape(shape))
    return parameter


def replayed(editor: Editor, chain: Sequence[ir.Node], value: ir.Value) -> ir.Value:
    """Apply copies of the chain's nodes, each beside its original, to another tensor."""
    for node in chain:
        editor.cursor = node
        (value,) = editor.copy(node, [value, *node.inputs[1:]])
    return value


def _shrunk_with_gaps(array: np.ndarray) -> np.ndarray:
    """Shrink a parameter in which NaN marks the elements that are dropped. Those may take any value."""
    for axis in range(array.ndim):
        least, most = (reduce.reduce(array, axis, keepdims=True) for reduce in (np.fmin, np.fmax))
        if np.array_equal(least, most, equal_nan=True):
            array = least
    return shrink(np.where(np.isnan(array), np.nanmax(array), array))
