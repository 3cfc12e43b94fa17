"""The tensors and subgraphs that a GraphProto defines and reads.

Loops over a node's short lists take a slice, `node.input[:]`: protobuf ends its own iteration with a costly
exception.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx
from google.protobuf.message import Message

from qonnx_ext.graph.values import may_have_bodies


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute if may_have_bodies(node.domain, node.op_type) else ():
        if attribute.type == onnx.AttributeProto.GRAPH:
            yield attribute.g
        elif attribute.type == onnx.AttributeProto.GRAPHS:
            yield from attribute.graphs


def all_messages(model: onnx.ModelProto) -> Iterator[Message]:
    """Yield the model, and every protobuf message inside it."""
    pending: list[Message] = [model]
    while pending:
        yield (message := pending.pop())
        for field, content in message.ListFields():
            if field.type == field.TYPE_MESSAGE:
                pending += [content] if isinstance(content, Message) else content


def defined_names(graph: onnx.GraphProto) -> set[str]:
    names = {name for node in graph.node for name in node.output[:] if name}
    return names | {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}


def all_names(graph: onnx.GraphProto) -> set[str]:
    """Return the tensor names of a graph and of the graphs nested in it."""
    return defined_names(graph).union(*(all_names(body) for node in graph.node for body in subgraphs(node)))


def reads(node: onnx.NodeProto) -> list[str]:
    """Return the tensors that a node needs: its inputs, and those that its bodies take from outside."""
    names = [name for name in node.input[:] if name]
    for body in subgraphs(node):
        local = defined_names(body)
        names += [name for inner in body.node for name in reads(inner) if name not in local]
    return names
