"""ModelProto to IR and back.

onnx_ir converts the nodes. Types, constants and annotations are done here: its own handling aliases the source's
tensors, keeps annotations under a private key, and spends most of its time on types that repeat all over a network.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.values import all_values, annotations_of, shared_shape

_LARGE_TENSOR_ELEMENTS = 4096
_MAP_TYPES_KEY = "qonnx_ext.map_types"  # onnx_ir has no maps, so the type of a ZipMap's output is kept beside the graph


def read_proto(proto: onnx.ModelProto, order: Sequence[int]) -> ir.Model:
    """Convert the model, with the nodes at these indices.

    Nothing in the result can write to the proto, and its initializers are no graph inputs.
    """
    source = proto.graph
    constants = {tensor.name: tensor for tensor in source.initializer}
    inputs = [value for value in source.input if value.name not in constants]
    # onnx_ir gets only the nodes, and takes the initializers for graph inputs without a type.
    skeleton = _copy_without(proto, "graph")
    skeleton.graph.CopyFrom(
        _copy_without(source, "node", "input", "output", "initializer", "value_info", "quantization_annotation")
    )
    skeleton.graph.node.extend(source.node[index] for index in order)
    skeleton.graph.input.extend([*inputs, *(onnx.ValueInfoProto(name=name) for name in constants)])
    map_types = {value.name: value.type for value in source.output if _holds_maps(value.type)}
    skeleton.graph.output.extend(onnx.ValueInfoProto(name=v.name) if v.name in map_types else v for v in source.output)
    try:
        model = ir.serde.deserialize_model(skeleton)
    except ir.serde.SerdeError as error:
        raise ModelError(f"the model is malformed: {root_cause(error)}") from error
    graph, model.meta[_MAP_TYPES_KEY] = model.graph, map_types
    declared = list(graph.inputs)
    graph.inputs.clear()
    graph.inputs.extend(declared[: len(inputs)])
    for value, tensor in zip(declared[len(inputs) :], constants.values()):
        value.const_value = read_tensor(tensor)
        value.type, value.shape = ir.TensorType(value.const_value.dtype), shared_shape(tuple(tensor.dims[:]))
        graph.initializers.add(value)
    values = {value.name: value for value in all_values(graph)}
    for info in source.value_info:
        described = values.get(info.name)
        if described is not None and described.type is None:
            described.type, described.shape = read_type(info.type.SerializeToString())
    for annotation in source.quantization_annotation:
        if annotation.tensor_name in values:
            entries = {entry.key: entry.value for entry in annotation.quant_parameter_tensor_names[:] if entry.key}
            annotations_of(values[annotation.tensor_name]).update(entries)
    return model


def write_proto(model: ir.Model) -> onnx.ModelProto:
    graph = model.graph
    # onnx_ir writes the model around an empty graph, which is then filled here.
    frame = ir.Graph(
        (),
        (),
        nodes=(),
        name=graph.name,
        doc_string=graph.doc_string,
        opset_imports=graph.opset_imports,
        metadata_props=graph.metadata_props,
    )
    model.graph = frame
    proto = ir.serde.serialize_model(model)
    model.graph, target = graph, proto.graph
    target.input.extend(map(ir.serde.serialize_value, graph.inputs))
    target.output.extend(map(ir.serde.serialize_value, graph.outputs))
    for output in target.output:
        if output.name in model.meta.get(_MAP_TYPES_KEY, {}):
            output.type.CopyFrom(model.meta[_MAP_TYPES_KEY][output.name])
    for node in graph:
        ir.serde.serialize_node_into(target.node.add(), node)
    for name, value in graph.initializers.items():
        assert value.const_value is not None
        ir.serde.serialize_tensor_into(target.initializer.add(), value.const_value)
        target.initializer[-1].name = name
    for value in all_values(graph):
        if value.name and value.type is not None and not value.is_graph_input() and not value.is_graph_output():
            target.value_info.add(name=value.name, type=type_proto(value))
        if entries := annotations_of(value):
            annotation = target.quantization_annotation.add(tensor_name=value.name)
            for key, entry in entries.items():
                annotation.quant_parameter_tensor_names.add(key=key, value=entry)
    return proto


def read_tensor(proto: onnx.TensorProto) -> ir.TensorProtocol:
    """Check and convert a tensor. Large data stays in the proto, and is decoded whenever it is needed."""
    if proto.data_location == onnx.TensorProto.EXTERNAL:
        raise ModelError(f"the external data of tensor {proto.name!r} was not loaded")
    try:
        tensor = ir.serde.deserialize_tensor(proto)
        data = tensor.numpy()
        if data.shape != tuple(proto.dims):
            raise ValueError("a dimension is negative")
    except (ValueError, TypeError, AssertionError, ir.serde.SerdeError) as error:
        raise ModelError(f"the data of tensor {proto.name!r} does not fit its shape and type") from error
    if isinstance(tensor, ir.StringTensor):
        return tensor
    if math.prod(data.shape) < _LARGE_TENSOR_ELEMENTS:
        return ir.Tensor(data, tensor.dtype)
    return ir.LazyTensor(lambda: tensor, tensor.dtype, ir.Shape(data.shape))


def type_proto(value: ir.Value) -> onnx.TypeProto:
    """Return a value's type. The result is shared between values: copy it, and do not write into it."""
    if type(value.type) is ir.TensorType and value.shape is not None and value.shape.is_static():
        return _static_type(value.type.dtype, value.shape.numpy())
    return ir.serde.serialize_value(value).type


def root_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else root_cause(error.__cause__)


def _holds_maps(kind: onnx.TypeProto) -> bool:
    return kind.HasField("map_type") or kind.sequence_type.elem_type.HasField("map_type")


def _copy_without(message: Any, *names: str) -> Any:
    return type(message)(**{field.name: content for field, content in message.ListFields() if field.name not in names})


@functools.lru_cache(maxsize=1024)
def read_type(serialized: bytes) -> tuple[ir.TypeProtocol | None, ir.Shape | None]:
    """Decode a type and shape. One that cannot be read counts as missing, since shape inference replaces it anyway."""
    proto = onnx.TypeProto.FromString(serialized)
    try:
        return ir.serde.deserialize_type_proto_for_type(proto), ir.serde.deserialize_type_proto_for_shape(proto)
    except ir.serde.SerdeError:
        return None, None


@functools.lru_cache(maxsize=1024)
def _static_type(dtype: ir.DataType, shape: tuple[int, ...]) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(dtype.value, shape)
