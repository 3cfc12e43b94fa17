"""Reads values and nodes of the IR: names for messages, shapes, constants, attributes and QONNX annotations."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from qonnx_ext.errors import ModelError

QONNX_DOMAIN = "qonnx.custom_op.general"
FORMER_QONNX_DOMAINS = ("finn", "finn.custom_op.general", "onnx.brevitas")
QONNX_DOMAINS = (QONNX_DOMAIN, *FORMER_QONNX_DOMAINS)
CHANNELS_LAST_DOMAIN = "qonnx.custom_op.channels_last"
HARDWARE_BACKEND = "fpgadataflow"
HARDWARE_DOMAIN = f"finn.custom_op.{HARDWARE_BACKEND}"
DATATYPE_KEY, LAYOUT_KEY, SPARSITY_KEY = "finn_datatype", "tensor_layout", "tensor_sparsity"
PARTITION_NODE = "StreamingDataflowPartition"  # the operator that stands for the hardware in a parent model
ORIGIN_KEY = "qonnx_ext.origin"  # in a node's metadata
ANNOTATIONS_KEY = "qonnx_ext.annotations"  # in a value's `meta`

Shape = tuple[int, ...]

_ATTRIBUTE_TYPES = {
    int: ir.AttributeType.INT,
    float: ir.AttributeType.FLOAT,
    str: ir.AttributeType.STRING,
    list: ir.AttributeType.INTS,
}


def origin_of(node: ir.Node | onnx.NodeProto) -> str:
    """Return the node's name in the user's file. An unnamed node goes by its first output."""
    if isinstance(node, ir.Node):
        return node.metadata_props.get(ORIGIN_KEY) or node.name or next((v.name for v in node.outputs if v.name), "")
    recorded = [entry.value for entry in node.metadata_props if entry.key == ORIGIN_KEY]
    return next(filter(None, (*recorded, node.name, *node.output)), "")


def describe(node: ir.Node | onnx.NodeProto) -> str:
    """Name a node for a message, as it is named in the user's file."""
    op_type = node.op_type if node.op_type.isidentifier() else repr(node.op_type)
    return f"{op_type} node {origin_of(node)!r}"


def static_shape(value: ir.Value) -> Shape | None:
    """Return the shape, or None unless all of it is known."""
    if value.shape is None:
        return None
    dims: Any = value.shape.dims
    return None if ir.SymbolicDim in map(type, dims) else dims


def has_static_shapes(node: ir.Node) -> bool:
    """Tell whether the shapes of all inputs and outputs are known."""
    return all(static_shape(value) is not None for value in (*inputs_of(node), *node.outputs))


@functools.lru_cache(maxsize=4096)
def shared_shape(dims: Shape) -> ir.Shape:
    """Return these dimensions as a shape that many values may share, since onnx_ir is slow to make one."""
    return ir.Shape(dims, frozen=True)


def shape_of(value: ir.Value) -> Shape:
    """Return the shape of a value that is known to have a static one."""
    shape = static_shape(value)
    if shape is None:
        raise ModelError(f"the shape of tensor {value.name!r} is not static")
    return shape


def is_constant(value: ir.Value) -> bool:
    return value.const_value is not None


def constant_of(value: ir.Value | None) -> np.ndarray | None:
    """Return the data of an initializer or of a computed constant, and otherwise None. Never write into it."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def data_of(value: ir.Value) -> np.ndarray:
    """Return the data of a value that is known to be constant. Never write into it."""
    assert value.const_value is not None
    return value.const_value.numpy()


def has_constant_parameters(node: ir.Node) -> bool:
    """Tell whether all inputs after the first are constant."""
    return all(map(is_constant, inputs_of(node)[1:]))


def producer_of(value: ir.Value) -> ir.Node:
    """Return the node of a value that is known to be computed by one."""
    node = value.producer()
    assert node is not None
    return node


def optional_input(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def input_of(node: ir.Node, position: int = 0) -> ir.Value:
    value = optional_input(node, position)
    if value is None:
        raise ModelError(f"{describe(node)} lacks input {position}")
    return value


def inputs_of(node: ir.Node) -> list[ir.Value]:
    """Return the inputs that are not omitted."""
    return [value for value in node.inputs if value is not None]


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.data.get(name)  # the plain dict is several times faster
    return default if found is None else found.value


def make_attributes(settings: Mapping[str, Any]) -> list[ir.Attr]:
    """Convert the settings that are not None. A list holds integers. onnx_ir's own conversion is far slower."""
    return [_attribute(name, setting) for name, setting in settings.items() if setting is not None]


def _attribute(name: str, setting: Any) -> ir.Attr:
    if isinstance(setting, ir.Attr):
        return setting
    return ir.Attr(name, _ATTRIBUTE_TYPES[type(setting)], tuple(setting) if type(setting) is list else setting)


def set_attributes(node: ir.Node, settings: Mapping[str, Any]) -> None:
    node.attributes.update({made.name: made for made in make_attributes(settings)})


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    """Tell whether this is one of the named standard or QONNX operators, and no namesake from another domain."""
    return node is not None and node.op_type in op_types and node.domain in ("", QONNX_DOMAIN)


def opset_of(node: ir.Node, domain: str = "") -> int:
    """Return the version of this domain that the node's model imports."""
    assert node.graph is not None
    return node.graph.opset_imports[domain]


def is_finn_layer(node: ir.Node) -> bool:
    return attribute(node, "backend") == HARDWARE_BACKEND


def produced_by(value: ir.Value, *op_types: str) -> ir.Node | None:
    """Return the value's producer if it is one of these operators, and otherwise None."""
    node = value.producer()
    return node if is_op(node, *op_types) else None


def has_one_reader(value: ir.Value) -> bool:
    return len(value.uses()) == 1 and not value.is_graph_output()


def may_have_bodies(domain: str, op_type: str) -> bool:
    """Tell whether an operator can have subgraphs. Searching every node for them would take much of a pass's time."""
    return domain != QONNX_DOMAIN if domain else op_type in ("If", "Loop", "Scan", "SequenceMap")


def inner_nodes(node: ir.Node) -> list[ir.Node]:
    """Return the nodes in the bodies of an If, Loop or Scan, at any depth."""
    if not may_have_bodies(node.domain, node.op_type):
        return []
    bodies = [found.value for found in node.attributes.data.values() if type(found.value) is ir.Graph]
    return [inner for body in bodies for inner in ir.traversal.RecursiveGraphIterator(body)]


def values_read(node: ir.Node) -> list[ir.Value]:
    """Return the node's inputs, and the values of its graph that its bodies capture."""
    values = inputs_of(node)
    for inner in inner_nodes(node):
        values += [value for value in inputs_of(inner) if value.graph is node.graph]
    return values


def all_values(graph: ir.Graph) -> list[ir.Value]:
    return [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]


def annotations_of(value: ir.Value) -> dict[str, str]:
    """Return the value's entries in `quantization_annotation`, such as datatype and layout. They may be written to."""
    return value.meta.setdefault(ANNOTATIONS_KEY, {})


def datatype_of(value: ir.Value) -> str | None:
    return annotations_of(value).get(DATATYPE_KEY)


def set_datatype(value: ir.Value, name: str) -> None:
    annotations_of(value)[DATATYPE_KEY] = name
