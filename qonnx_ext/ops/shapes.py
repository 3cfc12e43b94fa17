"""Infers the shapes and element types of one node's outputs."""

from __future__ import annotations

import math
import warnings

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.serialization import read_type, type_proto
from qonnx_ext.graph.values import (
    Shape,
    attribute,
    constant_of,
    describe,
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
from qonnx_ext.ops.layers import einsum_labels
from qonnx_ext.ops.quantizers import aligned_parameter, is_qdq, is_qonnx_quantizer
from qonnx_ext.ops.recurrence import lstm_output_shapes
from qonnx_ext.ops.runtime import ONNXRUNTIME_DOMAINS, custom_op, outputs_by_onnxruntime, version_of
from qonnx_ext.ops.traits import Trait, has_trait

TensorInfo = tuple[ir.TypeProtocol | None, ir.Shape | None]

_UNKNOWN: TensorInfo = (None, None)
_SHAPE_DATA_ELEMENTS = 64  # no shape depends on larger tensors of floats


def is_known_operator(node: ir.Node) -> bool:
    if not node.domain:
        return onnx.defs.has(node.op_type)
    if is_qonnx_quantizer(node) or is_op(node, "MultiThreshold", "QuantLSTMCell") or node.domain in ONNXRUNTIME_DOMAINS:
        return True
    return custom_op(ir.serde.serialize_node(node), version_of(node)) is not None


class ShapeInference:
    """Infers outputs from inputs. Networks repeat their layers, so the answers are remembered."""

    def __init__(self, opsets: dict[str, int]) -> None:
        self._opsets = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
        self._answers: dict[object, list[TensorInfo]] = {}

    def __call__(self, node: ir.Node) -> list[TensorInfo]:
        """Return each output's type and shape, or None for them. Raises ModelError if the inputs do not fit."""
        if not is_known_operator(node) or any(value.type is None for value in inputs_of(node)):
            return [_UNKNOWN] * len(node.outputs)
        if node.domain:
            return self._custom(node)
        key = _cache_key(node)
        if key is not None and key in self._answers:
            return self._answers[key]
        answer = self._standard(node, ir.serde.serialize_node(node))
        shape = _einsum_shape(node) if node.op_type == "Einsum" else _windowed_shape(node, answer[0][1])
        if shape is not None:
            answer = [(kind, shape) for kind, _ in answer]
        _check_what_onnx_does_not(node, answer[0][1])
        self._answers[key] = answer
        return answer

    def _standard(self, node: ir.Node, proto: onnx.NodeProto) -> list[TensorInfo]:
        types = {value.name or "": type_proto(value) for value in values_read(node) if value.type is not None}
        data = {v.name or "": _tensor_proto(v) for v in inputs_of(node) if _may_decide_a_shape(v)}
        try:
            inferred = infer_outputs(proto, types, data, self._opsets)
            kinds = (inferred.get(value.name or "", onnx.TypeProto()) for value in node.outputs)
            return [read_type(kind.SerializeToString()) for kind in kinds]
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
        if is_op(node, "QuantLSTMCell"):
            return [(ir.TensorType(ir.DataType.FLOAT), ir.Shape(shape)) for shape in lstm_output_shapes(node)]
        if node.domain in ONNXRUNTIME_DOMAINS:
            return outputs_by_onnxruntime(node)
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


def infer_outputs(
    node: onnx.NodeProto,
    types: dict[str, onnx.TypeProto],
    data: dict[str, onnx.TensorProto],
    opsets: list[onnx.OperatorSetIdProto],
) -> dict[str, onnx.TypeProto]:
    """Run ONNX's own inference on a standard node. Returns the types by output name."""
    schema = onnx.defs.get_schema(node.op_type, next(entry.version for entry in opsets if not entry.domain))
    if all(node.input):
        return onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=opsets)
    # That function of onnx 1.16 fails on an omitted input, so the node gets a model of its own.
    inputs = [helper.make_value_info(name, kind) for name, kind in types.items()]
    model = helper.make_model(helper.make_graph([node], "node", inputs, [], list(data.values())), opset_imports=opsets)
    inferred = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    return {value.name: value.type for value in inferred.graph.value_info}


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


def _einsum_shape(node: ir.Node) -> ir.Shape | None:
    """Return the shape of a product of two operands, of which older versions of onnx infer only the rank."""
    shapes, labels = [static_shape(value) for value in inputs_of(node)], einsum_labels(node)
    if labels is None or None in shapes:
        return None
    *operands, result = labels
    sizes: dict[str, int] = {}
    for operand, shape in zip(operands, shapes):
        sizes |= {label: size for label, size in zip(operand, shape or ()) if size != 1 or label not in sizes}
    return ir.Shape([sizes[label] for label in result]) if sizes.keys() >= set(result) else None


def _windowed_shape(node: ir.Node, inferred: ir.Shape | None) -> ir.Shape | None:
    """Return the specified shape of a pool or ConvTranspose, where ONNX's inference may depart from it."""
    if "output_shape" not in node.attributes and not attribute(node, "ceil_mode"):
        return None
    source = input_of(node).shape
    if source is None or inferred is None or len(source) < 3 or len(inferred) < 2:
        return None
    if node.op_type == "ConvTranspose":  # it gives up on a result that is smaller than the input
        return ir.Shape([*inferred[:2], *attribute(node, "output_shape")[2 - len(source) :]])
    dims = list(inferred)
    strides, pads = attribute(node, "strides", [1] * len(dims)), attribute(node, "pads", [0] * len(dims))
    for axis, (size, count, stride, begin) in enumerate(zip(source[2:], dims[2:], strides, pads), start=2):
        if isinstance(size, int) and isinstance(count, int) and (count - 1) * stride >= begin + size:
            dims[axis] = count - 1  # before opset 22, it counts a last window that starts behind the image
    return ir.Shape(dims)


def _check_what_onnx_does_not(node: ir.Node, result: ir.Shape | None) -> None:
    shapes = [shape for value in inputs_of(node) if (shape := static_shape(value)) is not None]
    if result is None or not result.is_static() or len(shapes) < len(inputs_of(node)):
        return
    output = result.numpy()
    if min(output, default=0) < 0 or not _inputs_fit(node, shapes, output):
        inputs = ", ".join(str(list(shape)) for shape in shapes)
        raise ModelError(f"{describe(node)} cannot give shape {list(output)} from inputs of shape {inputs}")


def _inputs_fit(node: ir.Node, shapes: list[Shape], output: Shape) -> bool:
    if node.op_type == "Reshape":
        return math.prod(shapes[0]) == math.prod(output)
    if node.op_type == "Transpose":
        return len(shapes[0]) == len(output)
    if node.op_type in ("Conv", "ConvTranspose"):
        data, weights, *bias = shapes
        groups = attribute(node, "group", 1)
        if not len(data) == len(weights) > 2 or groups < 1 or weights[0] % groups:
            return False
        channels = weights[1] * groups if node.op_type == "Conv" else weights[0]
        kernel = tuple(attribute(node, "kernel_shape", weights[2:]))
        return data[1] == channels and kernel == weights[2:] and all(shape == output[1:2] for shape in bias)
    if node.op_type == "Gemm":
        return all(fits(bias, output) for bias in shapes[2:])
    if node.op_type == "PRelu":
        return fits(shapes[1], output)
    if node.op_type == "Clip":
        return all(math.prod(bound) == 1 for bound in shapes[1:])
    if node.op_type == "BatchNormalization":
        return len(output) > 1 and all(shape == output[1:2] for shape in shapes[1:])
    return True


def _cache_key(node: ir.Node) -> object | None:
    """Return all that the node's inference depends on, or None where that is not worth hashing."""
    attributes = []
    for name, found in node.attributes.items():
        if not isinstance(found.value, (int, float, str, tuple, list)) or found.type is ir.AttributeType.GRAPHS:
            return None
        attributes.append((name, found.type, repr(found.value)))
    # These take no shape from the data of their inputs.
    by_shape = has_trait(node, Trait.ELEMENTWISE | Trait.LAYER | Trait.CHANNELS_FIRST) or node.op_type == "Gemm"
    inputs = []
    for value in node.inputs:
        data = constant_of(value) if value and not by_shape and _may_decide_a_shape(value) else None
        inputs.append(value and (value.dtype, value.shape and value.shape.dims, data is not None and data.tobytes()))
    return node.op_type, len(node.outputs), tuple(attributes), repr(inputs)


def _may_decide_a_shape(value: ir.Value) -> bool:
    """Tell whether this is a small constant or a list of integers, such as the sizes of a Split's many parts."""
    shape = static_shape(value) or ()
    is_list = len(shape) == 1 and value.dtype == ir.DataType.INT64
    return is_constant(value) and (is_list or math.prod(shape) <= _SHAPE_DATA_ELEMENTS)


def _tensor_proto(value: ir.Value) -> onnx.TensorProto:
    assert value.const_value is not None
    proto = ir.serde.serialize_tensor(value.const_value)
    proto.name = value.name or ""
    return proto
