"""The shapes and element types of one node's outputs."""

from __future__ import annotations

import math
import warnings

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.labels import describe
from qonnx_ext.graph.serialization import type_proto
from qonnx_ext.graph.values import (
    attribute,
    constant_of,
    inner_nodes,
    input_of,
    inputs_of,
    is_constant,
    is_op,
    optional_input,
    static_shape,
    values_read,
)
from qonnx_ext.graph.wrapper import LinearModelWrapper
from qonnx_ext.ops.arrays import fits
from qonnx_ext.ops.qdq import is_qdq
from qonnx_ext.ops.quantizers import aligned_parameter, is_qonnx_quantizer
from qonnx_ext.ops.runtime import custom_op, version_of

TensorInfo = tuple[ir.TypeProtocol | None, ir.Shape | None]

_UNKNOWN: TensorInfo = (None, None)
_SHAPE_DATA_ELEMENTS = 64  # larger constants are weights, which no shape depends on


def is_known_operator(node: ir.Node) -> bool:
    if not node.domain:
        return onnx.defs.has(node.op_type)
    if is_qonnx_quantizer(node) or is_qdq(node) or is_op(node, "MultiThreshold"):
        return True
    return custom_op(ir.serde.serialize_node(node), version_of(node)) is not None


class ShapeInference:
    """Infers outputs from inputs. Networks repeat their layers, so the answers are remembered."""

    def __init__(self, opsets: dict[str, int]) -> None:
        self._opsets = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
        self._opset = opsets[""]
        self._answers: dict[object, list[TensorInfo]] = {}

    def __call__(self, node: ir.Node) -> list[TensorInfo]:
        """One entry per output, with None for what cannot be told. Raises ModelError if the inputs do not fit."""
        if not is_known_operator(node) or any(value.type is None for value in inputs_of(node)):
            return [_UNKNOWN] * len(node.outputs)
        if node.domain:
            return self._custom(node)
        question = _question(node)
        answer = self._answers.get(question)
        if answer is None:
            answer = self._standard(node, ir.serde.serialize_node(node))
            _check_what_onnx_does_not(node, answer[0][1])
            if question is not None:
                self._answers[question] = answer
        return answer

    def _standard(self, node: ir.Node, proto: onnx.NodeProto) -> list[TensorInfo]:
        types = {value.name or "": type_proto(value) for value in values_read(node) if value.type is not None}
        data = {v.name or "": _tensor_proto(v) for v in inputs_of(node) if _may_decide_a_shape(v)}
        try:
            schema = onnx.defs.get_schema(proto.op_type, self._opset)
            inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=self._opsets)
            return [_info(inferred.get(value.name or "")) for value in node.outputs]
        except Exception as error:  # onnx's C++ raises several unrelated types
            if any(inner.domain for inner in inner_nodes(node)):
                return [_UNKNOWN] * len(node.outputs)  # onnx cannot see through the body's custom operators
            shapes = ", ".join(str(value.shape) for value in inputs_of(node))
            raise ModelError(f"{describe(node)} is not valid for inputs of shape {shapes}: {error}") from error

    def _custom(self, node: ir.Node) -> list[TensorInfo]:
        if is_qonnx_quantizer(node) or is_qdq(node) or is_op(node, "MultiThreshold"):
            if len(node.outputs) != 1:
                raise ModelError(f"{describe(node)} has {len(node.outputs)} outputs, not one")
            return [_quantizer_output(node)]
        proto = ir.serde.serialize_node(node)
        inputs = dict.fromkeys(inputs_of(node))
        graph = helper.make_graph(
            [proto],
            "node",
            [ir.serde.serialize_value(value) for value in inputs],
            [ir.serde.serialize_value(value) for value in node.outputs if value.type is not None],
            [_tensor_proto(value) for value in inputs if is_constant(value)],
        )
        model = LinearModelWrapper.around(helper.make_model(graph, opset_imports=self._opsets))
        operator = custom_op(proto, version_of(node))
        assert operator is not None
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                stand_in = self._standard(node, operator.make_shape_compatible_op(model))
        except Exception:  # some operators have no stand-in; the shapes in the file then serve
            return [_UNKNOWN] * len(node.outputs)
        return [(value.type or kind, shape) for value, (kind, shape) in zip(node.outputs, stand_in)]


def _quantizer_output(node: ir.Node) -> TensorInfo:
    source = input_of(node)
    if is_qdq(node, "QuantizeLinear"):
        return (optional_input(node, 2) or ir.val("", ir.DataType.UINT8)).type, source.shape
    if is_qdq(node):
        return input_of(node, 1).type, source.shape
    shape = static_shape(source)
    if shape is not None and is_qonnx_quantizer(node):
        for position, value in enumerate(inputs_of(node)[1:], start=1):
            parameter = static_shape(value) or ()
            if parameter and is_constant(value):
                aligned = aligned_parameter(node, position).shape
                parameter = (1,) * (len(parameter) - len(aligned)) + aligned
            try:
                shape = np.broadcast_shapes(shape, parameter) if parameter else shape
            except ValueError as error:
                raise ModelError(f"{describe(node)} has a parameter that does not broadcast to its input") from error
    kind = ir.TensorType(ir.DataType.FLOAT) if node.op_type == "Quant" else source.type
    return kind, source.shape if shape is None else ir.Shape(shape)


def _check_what_onnx_does_not(node: ir.Node, result: ir.Shape | None) -> None:
    shapes = [shape for value in inputs_of(node) if (shape := static_shape(value)) is not None]
    if result is None or not result.is_static() or len(shapes) < len(inputs_of(node)):
        return
    output = result.numpy()
    valid = min(output, default=0) >= 0
    if node.op_type in ("Reshape", "Transpose"):
        valid = math.prod(shapes[0]) == math.prod(output) and (
            node.op_type == "Reshape" or len(output) == len(shapes[0])
        )
    elif node.op_type in ("Conv", "ConvTranspose"):
        data, weights, groups = shapes[0], shapes[1], attribute(node, "group", 1)
        valid &= len(data) == len(weights) > 2 and groups > 0 and weights[0] % groups == 0
        valid = valid and data[1] == (weights[1] * groups if node.op_type == "Conv" else weights[0])
        valid &= tuple(attribute(node, "kernel_shape", weights[2:])) == weights[2:] and shapes[2:] in (
            [],
            [output[1:2]],
        )
    elif node.op_type == "Gemm":
        valid = all(fits(bias, output) for bias in shapes[2:])
    elif node.op_type == "BatchNormalization":
        valid = len(output) > 1 and all(shape == output[1:2] for shape in shapes[1:])
    if not valid:
        inputs = ", ".join(str(list(shape)) for shape in shapes)
        raise ModelError(f"{describe(node)} cannot give shape {list(output)} from inputs of shape {inputs}")


def _question(node: ir.Node) -> object | None:
    """All that the answer depends on, or None where that is not worth hashing."""
    attributes = []
    for name, found in node.attributes.items():
        if not isinstance(found.value, (int, float, str, tuple, list)) or found.type is ir.AttributeType.GRAPHS:
            return None
        attributes.append((name, found.type, repr(found.value)))
    # These take no shape from the data of their inputs.
    by_shape = node.op_type in ("Add", "Sub", "Mul", "Div", "Conv", "Gemm", "MatMul", "BatchNormalization")
    inputs = []
    for value in node.inputs:
        data = constant_of(value) if value and not by_shape and _may_decide_a_shape(value) else None
        inputs.append(value and (value.dtype, value.shape and value.shape.dims, data is not None and data.tobytes()))
    return node.op_type, len(node.outputs), tuple(attributes), repr(inputs)


def _may_decide_a_shape(value: ir.Value) -> bool:
    return is_constant(value) and math.prod(static_shape(value) or ()) <= _SHAPE_DATA_ELEMENTS


def _tensor_proto(value: ir.Value) -> onnx.TensorProto:
    assert value.const_value is not None
    proto = ir.serde.serialize_tensor(value.const_value)
    proto.name = value.name or ""
    return proto


def _info(proto: onnx.TypeProto | None) -> TensorInfo:
    if proto is None:
        return _UNKNOWN
    return ir.serde.deserialize_type_proto_for_type(proto), ir.serde.deserialize_type_proto_for_shape(proto)
