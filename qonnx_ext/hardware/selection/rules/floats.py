"""Float functions and sums for which FINN has no layer, made of those that it has."""

from __future__ import annotations

import math

import onnx_ir as ir

from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import input_of, shape_of
from qonnx_ext.hardware.selection.choice import Choice, Planner, Role
from qonnx_ext.hardware.selection.rules import images
from qonnx_ext.hardware.selection.rules.arithmetic import elementwise_layer, softmax_layer
from qonnx_ext.hardware.selection.rules.images import crop_layer, padding_layer
from qonnx_ext.hardware.selection.rules.products import reshape_layer
from qonnx_ext.ops.ranges import declared_range
from qonnx_ext.ops.windows import keeps_axes, pooled_axes


def sigmoid(planner: Planner, node: ir.Node) -> Choice:
    """The sigmoid of `x` is the first half of the Softmax of `[x, 0]`, and `tanh(x)` is `2 * sigmoid(2 * x) - 1`."""
    _require_reshape(planner, "a function of floats")
    source, shape = input_of(node), shape_of(input_of(node))
    count, is_tanh = math.prod(shape), node.op_type == "Tanh"

    def with_constant(op_type: str, x: ir.Value, number: float) -> ir.Value:
        return elementwise_layer(planner, op_type, x, planner.editor.constant([number]), shape)

    column = reshape_layer(planner, with_constant("Mul", source, 2) if is_tanh else source, (1, count, 1, 1))
    pairs = reshape_layer(planner, padding_layer(planner, column, (0, 0, 0, 1)), (1, count, 1, 2))
    shares = reshape_layer(planner, softmax_layer(planner, pairs), (1, count, 2, 1))
    result = reshape_layer(planner, crop_layer(planner, shares, (0, 0), (count, 1)), shape)
    return Choice([with_constant("Add", with_constant("Mul", result, 2), -1) if is_tanh else result], Role.FLOAT)


def pixel_sum(planner: Planner, node: ir.Node) -> Choice:
    """Sum integers in a pool. That takes no floats, so those are added in pairs of neighbours until one is left."""
    image, shape = input_of(node), shape_of(input_of(node))
    if declared_range(image) or len(shape) != 4 or shape[0] != 1 or pooled_axes(node) != (1, 2) or not keeps_axes(node):
        return images.global_sum(planner, node)
    _require_reshape(planner, "a sum of floats")
    count, channels = shape[1] * shape[2], shape[3]
    image = reshape_layer(planner, image, (1, count, 1, channels))
    while count > 1:
        even = padding_layer(planner, image, (0, 0, count % 2, 0))
        count = math.ceil(count / 2)
        pairs = reshape_layer(planner, even, (1, count, 2, channels))
        first, second = (crop_layer(planner, pairs, (0, column), (count, 1)) for column in (0, 1))
        image = elementwise_layer(planner, "Add", first, second, shape_of(first))
    return Choice([image], Role.FLOAT)


def _require_reshape(planner: Planner, what: str) -> None:
    if not planner.has("Reshape"):
        raise Refusal(f"it is {what}, for which only finn-plus has the layers", Cause.READS_FLOATS)
