"""Which nodes go into FINN's one hardware partition, and which stand in its way."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping

import onnx_ir as ir

from qonnx_ext.graph.values import is_finn_layer, values_read
from qonnx_ext.hardware.selection.choice import Role


class Place(enum.Enum):
    HARDWARE = "hardware"
    HOST = "host"
    BLOCKING = "blocking"  # not hardware, but between layers that are


def place(nodes: list[ir.Node], roles: Mapping[ir.Node, Role]) -> dict[ir.Node, Place]:
    """Place the nodes so that no path leaves the hardware and comes back. `roles` has those that could be hardware."""
    cores = [node for node in nodes if roles.get(node) is Role.CORE]
    after_core, before_core = downstream(nodes, cores), upstream(nodes, cores)
    between_cores = after_core & before_core
    eligible = {node for node, role in roles.items() if role >= Role.STREAM or node in between_cores}
    eligible |= {node for node, role in roles.items() if role is Role.LINK and node in after_core}
    others = [node for node in nodes if node not in eligible]
    # A host node before the hardware takes all that leads to it along, and one behind the hardware all that follows.
    eligible -= upstream(nodes, [node for node in others if node not in after_core])
    eligible -= downstream(nodes, [node for node in others if node in after_core and node not in before_core])
    worthwhile = upstream(nodes, [node for node in eligible if roles[node] >= Role.STREAM])
    hardware = _joined(cores, among=worthwhile & (eligible | between_cores))
    places = {node: Place.HARDWARE if node in hardware else Place.HOST for node in nodes}
    return places | {node: Place.BLOCKING for node in others if node in between_cores}


def places_as_built(nodes: list[ir.Node]) -> dict[ir.Node, Place]:
    """Place the nodes of a graph whose hardware layers are made, by us or by anyone."""
    return place(nodes, {node: Role.CORE for node in nodes if is_finn_layer(node)})


def downstream(nodes: list[ir.Node], sources: Iterable[ir.Node]) -> set[ir.Node]:
    """Return the sources and all nodes that depend on them."""
    found = set(sources)
    for node in nodes:
        if node not in found and any(value.producer() in found for value in values_read(node)):
            found.add(node)
    return found


def upstream(nodes: list[ir.Node], sinks: Iterable[ir.Node]) -> set[ir.Node]:
    """Return the sinks and all nodes that they depend on."""
    found = set(sinks)
    for node in filter(found.__contains__, reversed(nodes)):
        found.update(producer for value in values_read(node) if (producer := value.producer()))
    return found


def _joined(starts: Iterable[ir.Node], among: set[ir.Node]) -> set[ir.Node]:
    """Return what can be reached from these nodes, along or against the streams, without leaving `among`."""
    found = set(starts)
    pending = list(found)
    while pending:
        node = pending.pop()
        readers = [reader for value in node.outputs for reader, _ in value.uses()]
        producers = [value.producer() for value in values_read(node)]
        neighbours = among.intersection(readers + producers) - found
        found |= neighbours
        pending += neighbours
    return found
