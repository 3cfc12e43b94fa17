"""Structure checks. They run on the proto, because onnx_ir and qonnx's executor pass over these faults."""

from __future__ import annotations

import math

import onnx

from qonnx_ext.errors import ModelError
from qonnx_ext.graph import limits
from qonnx_ext.graph.dead_nodes import live_nodes, topological_order
from qonnx_ext.graph.structure import all_messages, defined_names, reads, subgraphs
from qonnx_ext.graph.values import QONNX_DOMAINS, describe


def validate(model: onnx.ModelProto) -> list[int]:
    """Raise ModelError unless the live part of the graph is sound; return its node indices in execution order."""
    if not model.graph.output:
        raise ModelError("the model has no graph outputs")
    _check_text(model)
    _check_definitions(model.graph, depth=0)
    _check_inlined_size(model)
    return _check_connections(model.graph, outer=set())


def _check_text(model: onnx.ModelProto) -> None:
    """Refuse text that is not UTF-8, for which protobuf hands out bytes."""
    for message in all_messages(model):
        for field, content in message.ListFields():
            texts = [content] if isinstance(content, (str, bytes)) else content
            for text in texts if field.type == field.TYPE_STRING else ():
                if isinstance(text, bytes):
                    raise ModelError(f"the model is damaged: the {field.name} {text[:60]!r} is not UTF-8 text")


def _check_inlined_size(model: onnx.ModelProto) -> None:
    """Refuse local functions that stand for too many nodes. Nested calls can make that number exponential."""
    if not model.functions:
        return
    bodies = {(function.domain, function.name, function.overload): function.node for function in model.functions}
    sizes: dict[tuple[str, str, str], int] = {}

    def size(node: onnx.NodeProto, depth: int) -> int:
        callee = (node.domain, node.op_type, node.overload)
        if depth > limits.MAX_CALL_DEPTH:
            raise ModelError(f"{describe(node)} nests local functions more than {limits.MAX_CALL_DEPTH} deep")
        if callee in bodies and callee not in sizes and node.domain not in QONNX_DOMAINS:
            sizes[callee] = sum(size(inner, depth + 1) for inner in bodies[callee])
        return 1 + sizes.get(callee, 0) + sum(size(inner, depth) for body in subgraphs(node) for inner in body.node)

    added = 0
    for node in model.graph.node:
        added += size(node, 0) - 1
        if added > limits.MAX_INLINED_NODES:
            raise ModelError(f"{describe(node)} expands local functions past {limits.MAX_INLINED_NODES} nodes")


def _check_definitions(graph: onnx.GraphProto, depth: int) -> None:
    """Refuse tensors that have no name, two producers or too many elements, and subgraphs that nest too deeply."""
    if graph.sparse_initializer:
        raise ModelError(f"sparse initializer {graph.sparse_initializer[0].values.name!r} is not supported")
    sources: dict[str, str | onnx.NodeProto] = {}

    def define(name: str, source: str | onnx.NodeProto) -> None:
        if name in sources:
            first, second = (s if isinstance(s, str) else describe(s) for s in (sources[name], source))
            raise ModelError(f"tensor {name!r} has two producers: {first} and {second}")
        sources[name] = source

    for tensor in graph.initializer:
        define(tensor.name, "an initializer")
        if math.prod(tensor.dims) > limits.MAX_TENSOR_ELEMENTS:
            raise ModelError(f"initializer {tensor.name!r} has more than {limits.MAX_TENSOR_ELEMENTS} elements")
    for name in [value.name for value in graph.input if value.name not in sources]:
        define(name, "a graph input")
    if "" in sources:
        raise ModelError(f"{sources['']} has no name")
    for node in graph.node:
        for name in filter(None, node.output[:]):
            define(name, node)
        for attribute in node.attribute[:]:
            if attribute.type == onnx.AttributeProto.UNDEFINED:
                raise ModelError(f"attribute {attribute.name!r} of {describe(node)} has no type")
        for body in subgraphs(node):
            if depth == limits.MAX_SUBGRAPH_DEPTH:
                raise ModelError(f"{describe(node)} nests subgraphs more than {limits.MAX_SUBGRAPH_DEPTH} deep")
            _check_definitions(body, depth + 1)


def _check_connections(graph: onnx.GraphProto, outer: set[str]) -> list[int]:
    """Refuse tensors without a producer, and cycles. Returns the indices of the live nodes in execution order."""
    local = defined_names(graph)
    for value in graph.output:
        if value.name not in local:
            raise ModelError(f"nothing in graph {graph.name!r} produces its output {value.name!r}")
    live = live_nodes(graph)
    nodes = [graph.node[index] for index in live]
    for node in nodes:
        for body in subgraphs(node):
            _check_connections(body, {name for name in reads(node) if name in local or name in outer})
        for name in reads(node):
            if name not in local and name not in outer:
                raise ModelError(f"{describe(node)} reads {name!r}, which nothing produces")
    return [live[index] for index in topological_order(nodes)]
