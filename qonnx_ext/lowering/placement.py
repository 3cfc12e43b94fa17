"""Which nodes of a lowered graph go into FINN's one hardware partition, and which stand in its way."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable

import onnx_ir as ir

from qonnx_ext.graph.values import (
    LAYOUT_KEY,
    annotations_of,
    attribute,
    datatype_of,
    input_of,
    inputs_of,
    is_constant,
    is_finn_layer,
    is_op,
    static_shape,
    values_read,
)
from qonnx_ext.lowering.layers import is_zero_insertion
from qonnx_ext.ops.movement import RESHAPES
from qonnx_ext.ops.ranges import Range


class Place(enum.Enum):
    HARDWARE = "hardware"
    HOST = "host"
    BLOCKING = "blocking"  # not hardware, but between layers that are


def place(graph: ir.Graph) -> dict[ir.Node, Place]:
    """FINN's "cycle-free graph violated" means that a path leaves the hardware and comes back."""
    nodes = list(graph)
    layers = [node for node in nodes if _is_layer(node)]
    after_layer, before_layer = downstream(nodes, layers), upstream(nodes, layers)
    between = after_layer & before_layer
    unfit = [n for n in nodes if not (_is_layer(n) or _is_stream_node(n) or (n in between and _is_glue(n)))]
    host = upstream(nodes, [node for node in unfit if node not in after_layer])
    host |= downstream(nodes, [node for node in unfit if node in after_layer and node not in before_layer])
    places = {node: Place.HOST if node in host or not layers else Place.HARDWARE for node in nodes}
    return places | {node: Place.BLOCKING for node in unfit if node in between}


def between_hardware(graph: ir.Graph, is_hardware: Callable[[ir.Node], bool]) -> list[ir.Node]:
    nodes = list(graph)
    hardware = list(filter(is_hardware, nodes))
    enclosed = downstream(nodes, hardware) & upstream(nodes, hardware)
    return [node for node in nodes if node in enclosed and not is_hardware(node)]


def downstream(nodes: list[ir.Node], sources: Iterable[ir.Node]) -> set[ir.Node]:
    """The sources and all that depends on them."""
    found = set(sources)
    for node in nodes:
        if any(value.producer() in found for value in values_read(node)):
            found.add(node)
    return found


def upstream(nodes: list[ir.Node], sinks: Iterable[ir.Node]) -> set[ir.Node]:
    found = set(sinks)
    for node in reversed(nodes):
        if node in found:
            found.update(producer for value in values_read(node) if (producer := value.producer()))
    return found


def _is_integer(node: ir.Node) -> bool:
    values = [value for value in (*inputs_of(node), *node.outputs) if value.dtype == ir.DataType.FLOAT]
    if not is_op(node, "Add", "Sub", "Mul", "MatMul", "XnorPopcountMatMul", "Gather", "Concat"):
        values = [value for value in values if not is_constant(value)]
    is_static = all(static_shape(value) is not None for value in values)
    return bool(values) and is_static and all(Range.of_datatype(datatype_of(value)) for value in values)


def _is_layer(node: ir.Node) -> bool:
    if is_op(node, "MatMul", "XnorPopcountMatMul"):
        return _is_integer(node) and is_constant(input_of(node, 1)) and len(static_shape(input_of(node, 1)) or ()) == 2
    if is_op(node, "Gather") and _is_integer(node) and is_constant(input_of(node)):
        indices = Range.of_datatype(datatype_of(input_of(node, 1)))
        return indices is not None and indices.min == 0 and len(static_shape(input_of(node)) or ()) == 2
    return is_finn_layer(node)


def _is_stream_node(node: ir.Node) -> bool:
    """Whether FINN has a layer for the node as it stands."""
    if not _is_integer(node) or is_constant(input_of(node)):
        return False
    rank, layout = len(static_shape(input_of(node)) or ()), attribute(node, "data_layout")
    if is_op(node, "MultiThreshold"):
        return (rank == 2 or layout == "NHWC") and is_constant(input_of(node, 1))
    if is_op(node, "Concat", "Split"):
        is_last_axis = attribute(node, "axis", 0) % rank == rank - 1
        return is_last_axis and (node.op_type == "Split" or not any(map(is_constant, inputs_of(node))))
    if is_op(node, "TopK"):
        is_plain = attribute(node, "largest", 1) and attribute(node, "axis", -1) in (-1, rank - 1)
        return (
            is_plain and len(node.inputs) == 2 and not node.outputs[0].uses() and not node.outputs[0].is_graph_output()
        )
    if is_op(node, "ReduceSum", "Resize", "Upsample"):
        return is_lowered(node)
    return is_op(node, "Im2Col", "MaxPoolNHWC", "Add", "Sub", "Mul") or (
        is_op(node, "QuantAvgPool2d") and layout == "NHWC"
    )


def is_lowered(node: ir.Node) -> bool:
    """For operators that look the same in either layout: lowering marks its results as channels-last."""
    return annotations_of(node.outputs[0]).get(LAYOUT_KEY) == str(list("NHWC"))


def _is_glue(node: ir.Node) -> bool:
    """Nodes that are worth hardware only between layers."""
    if is_op(node, "MaxPool"):
        return _is_integer(node) and LAYOUT_KEY in annotations_of(node.outputs[0])
    return _is_integer(node) and (is_op(node, *RESHAPES, "Transpose") or is_zero_insertion(node))
