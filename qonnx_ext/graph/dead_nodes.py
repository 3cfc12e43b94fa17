"""Cycle-aware removal of dead nodes.

A node is live if a graph output depends on it. The search starts at the outputs, so nodes that only feed each other
in a cycle are dead like any others. A cycle among live nodes is an error, whose message names its nodes.
"""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import onnx
import onnx_ir as ir

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.structure import reads
from qonnx_ext.graph.values import describe, inner_nodes, values_read

_Tensor = TypeVar("_Tensor")
_Node = TypeVar("_Node")


def remove_dead_nodes(graph: ir.Graph) -> None:
    """Drop the nodes and initializers that no graph output depends on."""
    live = _live(graph.outputs, ir.Value.producer, values_read)
    dead = [node for node in graph if node not in live]
    for node in dead:
        for reader in (node, *inner_nodes(node)):
            for position in range(len(reader.inputs)):
                reader.replace_input_with(position, None)
    graph.remove(dead)
    for name, value in list(graph.initializers.items()):
        if not value.uses() and not value.is_graph_output():
            del graph.initializers[name]


def live_nodes(graph: onnx.GraphProto) -> list[int]:
    """Return the indices of the nodes that a graph output depends on, in file order."""
    nodes, outputs = graph.node[:], [value.name for value in graph.output]
    return sorted(_live(outputs, _producers(nodes).get, lambda index: reads(nodes[index])))


def topological_order(nodes: Sequence[onnx.NodeProto]) -> list[int]:
    """Return the nodes' indices by depth, then by position. That is qonnx's order, from which its node names follow."""
    producers = _producers(nodes)
    sources = {i: [producers[name] for name in reads(node) if name in producers] for i, node in enumerate(nodes)}
    sorter = graphlib.TopologicalSorter(sources)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = " -> ".join(describe(nodes[index]) for index in error.args[1])
        raise ModelError(f"the graph has a cycle: {cycle}") from None
    order: list[int] = []
    while ready := sorted(sorter.get_ready()):
        order += ready
        sorter.done(*ready)
    return order


def _live(
    outputs: Iterable[_Tensor],
    producer_of: Callable[[_Tensor], _Node | None],
    reads_of: Callable[[_Node], list[_Tensor]],
) -> set[_Node]:
    """Walk back from the outputs, and return the nodes that are met."""
    live: set[_Node] = set()
    pending = list(outputs)
    while pending:
        node = producer_of(pending.pop())
        if node is not None and node not in live:
            live.add(node)
            pending += reads_of(node)
    return live


def _producers(nodes: Sequence[onnx.NodeProto]) -> dict[str, int]:
    return {name: index for index, node in enumerate(nodes) for name in node.output[:] if name}
