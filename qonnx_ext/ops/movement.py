"""Operators that only select and rearrange the elements of their first input."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import (
    Shape,
    attribute,
    constant_of,
    has_constant_parameters,
    input_of,
    is_constant,
    optional_input,
    shape_of,
    static_shape,
)
from qonnx_ext.ops.arrays import shrink, varying_axes, with_rank
from qonnx_ext.ops.runtime import kernel_of
from qonnx_ext.ops.traits import Trait, operators

RESHAPES = frozenset(operators(Trait.RESHAPES))
MOVEMENTS = frozenset(operators(Trait.MOVES | Trait.MOVES_IN_SOME_MODES))


def is_movement(node: ir.Node) -> bool:
    if node.domain:
        return False
    if node.op_type in ("Resize", "Upsample"):
        extrapolates = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
        return attribute(node, "mode", "nearest") == "nearest" and not extrapolates
    if node.op_type == "Pad":
        return attribute(node, "mode", "constant") != "constant"
    return node.op_type in MOVEMENTS


def permutation(node: ir.Node, rank: int) -> list[int]:
    """A Transpose without `perm` reverses the axes."""
    return list(attribute(node, "perm", range(rank)[::-1]))


def resize_scales(node: ir.Node) -> np.ndarray:
    """Of a static Resize or Upsample: the factor for each axis."""
    if not has_constant_parameters(node):
        raise Refusal("its scales are computed at run time", Cause.NOT_STATIC)
    before, after = shape_of(input_of(node)), shape_of(node.outputs[0])
    scales = np.divide(after, np.maximum(before, 1))
    given = attribute(node, "scales", constant_of(optional_input(node, 1 if len(node.inputs) == 2 else 2)))
    if given is not None and len(given):
        scales[list(attribute(node, "axes", range(len(before))))] = given
    return scales


def move_data(node: ir.Node, data: np.ndarray) -> list[np.ndarray]:
    """The outputs for this first input. The other inputs must be constant."""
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
    """Given a shrunk parameter that broadcasts to the node's input, the one that goes with an output."""
    if parameter.size == 1:
        return parameter.reshape(())
    shape = static_shape(input_of(node))
    if shape is None or static_shape(node.outputs[output]) is None:
        raise Refusal("its shapes are not static")
    if node.op_type == "Transpose":
        return move_data(node, with_rank(parameter, len(shape)))[0]
    if node.op_type == "Gather" and (axis := attribute(node, "axis", 0) % len(shape)) not in varying_axes(
        parameter, len(shape)
    ):
        return with_rank(parameter, len(shape)).take(np.zeros((1,) * len(shape_of(input_of(node, 1))), int), axis)
    if not all(value is None or is_constant(value) for value in node.inputs[1:]):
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
