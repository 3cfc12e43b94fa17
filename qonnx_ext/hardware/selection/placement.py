"""Which nodes go into FINN's one hardware partition, and which stand in its way."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping

import onnx_ir as ir

from qonnx_ext.graph.values import values_read
from qonnx_ext.hardware.selection.choice import Role


class Place(enum.Enum):
    HARDWARE = "hardware"
    HOST = "host"
    BLOCKING = "blocking"  # not hardware, but between layers that are


def place(nodes: list[ir.Node], roles: Mapping[ir.Node, Role]) -> dict[ir.Node, Place]:
    """`roles` has the nodes that could be hardware. No path may leave the hardware and come back."""
    cores = [node for node in nodes if roles.get(node) is Role.CORE]
    after_core, before_core = downstream(nodes, cores), upstream(nodes, cores)
    between = after_core & before_core
    fit = {node for node, role in roles.items() if role >= Role.STREAM or node in between}
    fit |= {node for node, role in roles.items() if role is Role.LINK and node in after_core}
    unfit = [node for node in nodes if node not in fit]
    host = upstream(nodes, [node for node in unfit if node not in after_core])
    host |= downstream(nodes, [node for node in unfit if node in after_core and node not in before_core])
    worthwhile = upstream(nodes, [node for node in fit - host if roles[node] >= Role.STREAM])
    hardware = _joined(cores, worthwhile - host)
    places = {node: Place.HARDWARE if node in hardware else Place.HOST for node in nodes}
    return places | {node: Place.BLOCKING for node in unfit if node in between}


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


def _joined(starts: Iterable[ir.Node], among: set[ir.Node]) -> set[ir.Node]:
    """What can be reached from these nodes, along or against the streams, without leaving `among`."""
    found = set(starts)
    pending = list(found)
    while pending:
        node = pending.pop()
        readers = (reader for value in node.outputs for reader, _ in value.uses())
        for neighbour in (*readers, *(value.producer() for value in values_read(node))):
            if neighbour in among and neighbour not in found:
                found.add(neighbour)
                pending.append(neighbour)
    return found
