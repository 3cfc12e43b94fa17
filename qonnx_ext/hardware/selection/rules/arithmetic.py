"""Layers for elementwise arithmetic, for the two normalizations that newer FINNs compute in floats, and for TopK."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import (
    Shape,
    attribute,
    constant_of,
    input_of,
    inputs_of,
    is_constant,
    optional_input,
    shape_of,
)
from qonnx_ext.hardware.nodes import kind_of, vector_attributes
from qonnx_ext.hardware.record import record_for
from qonnx_ext.hardware.selection.choice import Choice, Planner, Role
from qonnx_ext.ops.arrays import shrink, varying_axes
from qonnx_ext.ops.builders import normalized_axes
from qonnx_ext.ops.ranges import Range, declared_range

_EPSILON = 1e-5  # the HLS LayerNorm ignores its attribute, and adds this to the variance of N times its input


def binary(planner: Planner, node: ir.Node) -> Choice:
    operands, output = inputs_of(node), node.outputs[0]
    if len(operands) != 2 or output.dtype != ir.DataType.FLOAT or all(map(is_constant, operands)):
        raise Refusal("it is not arithmetic on two float32 tensors")
    # Whole numbers beside integers are integers, unless the result was left to floats, as the last scaling is.
    is_integer = node.op_type != "Div" and declared_range(output) is not None
    first, second = (_operand(planner, value, is_integer) for value in operands)
    role = planner.role_for(first, second)
    if node.op_type == "Div" and role is Role.STREAM:
        raise Refusal("it divides two integer tensors, which HLS would round")
    return Choice([elementwise_layer(planner, node.op_type, first, second, shape_of(output))], role)


def relu(planner: Planner, node: ir.Node) -> Choice:
    source = input_of(node)
    zero = planner.editor.constant([0], datatype="UINT2" if declared_range(source) else None)
    return Choice([elementwise_layer(planner, "Max", source, zero, shape_of(source))], planner.role_for(source))


def elementwise_layer(planner: Planner, op_type: str, first: ir.Value, second: ir.Value, shape: Shape) -> ir.Value:
    """Add the layer that the target has for an ONNX operator on two operands, or refuse."""
    if not planner.has("ElementwiseAdd") and op_type in ("Add", "Sub", "Mul"):
        return _layer_of_finn_main(planner, op_type, first, second, shape)
    operands = {
        "lhs_shape": list(shape_of(first)) or [1],
        "rhs_shape": list(shape_of(second)) or [1],
        "lhs_style": "const" if is_constant(first) else "input",
        "rhs_style": "const" if is_constant(second) else "input",
    }
    return planner.layer(f"Elementwise{op_type}", [first, second], shape, out_shape=list(shape), **operands)


def _operand(planner: Planner, value: ir.Value, is_integer: bool) -> ir.Value:
    """Return a stream as it is, and a constant with at least one axis and the datatype that just holds it."""
    data = constant_of(value)
    if data is None:
        return value
    if not np.isfinite(data).all():
        raise Refusal("its constant is not finite, which FINN cannot write into its code", Cause.NOT_FINITE)
    bounds = Range.of_data(data) if is_integer else None
    return planner.editor.constant(np.atleast_1d(data), datatype=bounds.datatype if bounds else None)


def _layer_of_finn_main(planner: Planner, op_type: str, first: ir.Value, second: ir.Value, shape: Shape) -> ir.Value:
    sizes = {"PE": 1, **vector_attributes(shape)}
    if shape_of(first) == shape_of(second) and not is_constant(first) and not is_constant(second):
        if op_type == "Add":
            return planner.layer("AddStreams", [first, second], shape, **sizes)
        if op_type == "Sub":
            return planner.layer("StreamingEltwise", [first, second], shape, eltwiseOp="Sub", **sizes)
    data = constant_of(second)
    if data is not None and shape_of(first) == shape and len(shape) in (2, 4):
        data = shrink(-data if op_type == "Sub" else data)
        if varying_axes(data, len(shape)) <= {len(shape) - 1}:
            per_channel = planner.editor.constant(np.broadcast_to(data.reshape(-1), shape[-1]))
            function = "mul" if op_type == "Mul" else "add"
            return planner.layer("ChannelwiseOp", [first, per_channel], shape, Func=function, **sizes)
    cause = "this FINN only adds and subtracts streams of one shape, or applies a constant per channel"
    raise Refusal(cause, Cause.NEWER_FINN)


def softmax(planner: Planner, node: ir.Node) -> Choice:
    source, shape = input_of(node), shape_of(input_of(node))
    if normalized_axes(node) != (len(shape) - 1,):
        raise Refusal("FINN's Softmax is over the last axis only")
    return Choice([softmax_layer(planner, source)], Role.FLOAT)


def softmax_layer(planner: Planner, source: ir.Value) -> ir.Value:
    shape = shape_of(source)
    return planner.layer("HWSoftmax", [source], shape, ifm_dim=list(shape), NumChannels=shape[-1])


def layer_normalization(planner: Planner, node: ir.Node) -> Choice:
    source, shape = input_of(node), shape_of(input_of(node))
    gain, *bias = inputs_of(node)[1:]
    if normalized_axes(node) != (len(shape) - 1,) or len(node.outputs) > 1:
        raise Refusal("FINN's LayerNorm is over the last axis only, and gives no statistics")
    epsilon = attribute(node, "epsilon", 1e-5)
    if epsilon <= 0:
        raise Refusal("it has no epsilon, and FINN's LayerNorm always adds one")
    own_epsilon = _EPSILON / shape[-1] ** 2
    scaled = _scaled(planner, source, (own_epsilon / epsilon) ** 0.5)  # that is the same as scaling the epsilon
    settings: dict[str, Any] = {"ifm_dim": list(shape), "epsilon": own_epsilon, "preferred_impl_style": "hls"}
    result = planner.layer("LayerNorm", [scaled], shape, SIMD=1, **settings)
    for op_type, operand, neutral in zip(("Mul", "Add"), (gain, *bias), (1, 0)):
        data = constant_of(operand)
        if data is None or (data != neutral).any():
            result = elementwise_layer(planner, op_type, result, _operand(planner, operand, is_integer=False), shape)
    return Choice([result], Role.FLOAT)


def _scaled(planner: Planner, source: ir.Value, factor: float) -> ir.Value:
    """Multiply a stream by a float. A layer before it that multiplies by a float constant takes the factor on."""
    before = planner.layer_before(source)
    if before is not None and kind_of(before) == "ElementwiseMul":
        data = constant_of(input_of(before, 1))
        if data is not None and declared_range(input_of(before, 1)) is None:
            return planner.editor.copy(before, [input_of(before), planner.editor.constant(data * factor)])[0]
    return elementwise_layer(planner, "Mul", source, planner.editor.constant([factor]), shape_of(source))


def label_selection(planner: Planner, node: ir.Node) -> Choice:
    """Make a LabelSelect of a TopK."""
    source, (values, indices) = input_of(node), node.outputs
    bounds, shape = planner.comparable_integers(source), shape_of(source)
    k = attribute(node, "k", constant_of(optional_input(node, 1)))
    is_plain = attribute(node, "largest", 1) and attribute(node, "axis", -1) in (-1, len(shape) - 1)
    if k is None or not is_plain or values.uses() or values.is_graph_output() or bounds.bipolar:
        raise Refusal("FINN gives only the indices of the largest values along the last axis")
    count, before = int(np.ravel(k)[0]), planner.layer_before(source)
    # For several labels, the input's datatype may need one more bit. A layer that adds 0 can give it that.
    if count != 1 and not (before and record_for(before.op_type).takes_any_output_type(before)):
        source = elementwise_layer(planner, "Add", source, planner.editor.constant([0], datatype="UINT2"), shape)
    sizes = {"Labels": shape[-1], "K": count, "numInputVectors": list(shape[:-1])}
    labels = planner.layer("LabelSelect", [source], shape_of(indices), PE=1, **sizes)
    labels.type = indices.type
    return Choice([None, labels])
