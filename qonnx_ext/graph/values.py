"""Reading values and nodes of the IR: shapes, constants, attributes and QONNX annotations."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.labels import describe

QONNX_DOMAIN = "qonnx.custom_op.general"
FORMER_QONNX_DOMAINS = ("finn", "finn.custom_op.general", "onnx.brevitas")
QONNX_DOMAINS = (QONNX_DOMAIN, *FORMER_QONNX_DOMAINS)
CHANNELS_LAST_DOMAIN = "qonnx.custom_op.channels_last"
HARDWARE_BACKEND = "fpgadataflow"
HARDWARE_DOMAIN = f"finn.custom_op.{HARDWARE_BACKEND}"
DATATYPE_KEY, LAYOUT_KEY, SPARSITY_KEY = "finn_datatype", "tensor_layout", "tensor_sparsity"

Shape = tuple[int, ...]

_ATTRIBUTE_TYPES = {
    int: ir.AttributeType.INT,
    float: ir.AttributeType.FLOAT,
    str: ir.AttributeType.STRING,
    list: ir.AttributeType.INTS,
}


def static_shape(value: ir.Value) -> Shape | None:
    """The shape, if all of it is known."""
    if value.shape is None:
        return None
    dims: Any = value.shape.dims
    return None if ir.SymbolicDim in map(type, dims) else dims


def shape_of(value: ir.Value) -> Shape:
    """The shape of a value that is known to have a static one."""
    shape = static_shape(value)
    if shape is None:
        raise ModelError(f"the shape of tensor {value.name!r} is not static")
    return shape


def is_constant(value: ir.Value) -> bool:
    return value.const_value is not None


def constant_of(value: ir.Value | None) -> np.ndarray | None:
    """The data of an initializer, or of a result that shape inference has computed. Never write into it."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def optional_input(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def input_of(node: ir.Node, position: int = 0) -> ir.Value:
    value = optional_input(node, position)
    if value is None:
        raise ModelError(f"{describe(node)} lacks input {position}")
    return value


def inputs_of(node: ir.Node) -> list[ir.Value]:
    """The inputs that are present."""
    return [value for value in node.inputs if value is not None]


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def make_attributes(settings: Mapping[str, Any]) -> list[ir.Attr]:
    """Those that are not None. A list holds integers. onnx_ir's own conversion is many times slower."""
    return [_attribute(name, setting) for name, setting in settings.items() if setting is not None]


def _attribute(name: str, setting: Any) -> ir.Attr:
    if isinstance(setting, ir.Attr):
        return setting
    return ir.Attr(name, _ATTRIBUTE_TYPES[type(setting)], tuple(setting) if type(setting) is list else setting)


def set_attributes(node: ir.Node, settings: Mapping[str, Any]) -> None:
    node.attributes.update({made.name: made for made in make_attributes(settings)})


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    """Whether this is one of the named standard or QONNX operators, and not a namesake from another domain."""
    return node is not None and node.op_type in op_types and node.domain in ("", QONNX_DOMAIN)


def opset_of(node: ir.Node, domain: str = "") -> int:
    """Return the version of this domain that the node's model imports."""
    assert node.graph is not None
    return node.graph.opset_imports[domain]


def is_finn_layer(node: ir.Node) -> bool:
    return attribute(node, "backend") == HARDWARE_BACKEND


def produced_by(value: ir.Value, *op_types: str) -> ir.Node | None:
    node = value.producer()
    return node if is_op(node, *op_types) else None


def has_one_reader(value: ir.Value) -> bool:
    return len(value.uses()) == 1 and not value.is_graph_output()


def may_have_bodies(domain: str, op_type: str) -> bool:
    """Looking through every node's attributes for subgraphs would be a good part of a pass's time."""
    return domain != QONNX_DOMAIN if domain else op_type in ("If", "Loop", "Scan", "SequenceMap")


def inner_nodes(node: ir.Node) -> list[ir.Node]:
    """The nodes in the bodies of an If, Loop or Scan, at any depth."""
    if not may_have_bodies(node.domain, node.op_type):
        return []
    bodies = [found.value for found in node.attributes.values() if found.type is ir.AttributeType.GRAPH]
    return [inner for body in bodies for inner in ir.traversal.RecursiveGraphIterator(body)]


def values_read(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and the values of its graph that its bodies capture."""
    values = inputs_of(node)
    for inner in inner_nodes(node):
        values += [value for value in inputs_of(inner) if value.graph is node.graph]
    return values


def annotations_of(value: ir.Value) -> dict[str, str]:
    """The value's entries in `quantization_annotation`: datatype, layout, sparsity and any other. Writable."""
    return value.meta.setdefault("qonnx_ext.annotations", {})


def datatype_of(value: ir.Value) -> str | None:
    return annotations_of(value).get(DATATYPE_KEY)


def set_datatype(value: ir.Value, name: str) -> None:
    annotations_of(value)[DATATYPE_KEY] = name
