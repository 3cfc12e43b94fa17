"""The nodes that a build leaves on the host, and why."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from qonnx_ext.graph.values import origin_of
from qonnx_ext.hardware.selection.obstacles import why_on_host
from qonnx_ext.hardware.selection.placement import upstream
from qonnx_ext.hardware.selection.reasons import Reason


@dataclass(frozen=True)
class HostNode:
    node: str  # in the user's file
    op_type: str
    is_before: bool  # whether the hardware waits for it
    why: str


def host_nodes(hardware: ir.Node, reasons: list[Reason]) -> list[HostNode]:
    """`hardware` is the parent model's node for the partition. `reasons` name the tensors as the user's file does."""
    assert hardware.graph is not None
    nodes = list(hardware.graph)
    before = upstream(nodes, [hardware])
    causes = {reason.node: reason.cause for reason in reasons}

    def described(node: ir.Node) -> HostNode:
        cause = causes.get(origin_of(node)) if Reason.recorded_on(node) else None
        return HostNode(origin_of(node), node.op_type, node in before, cause or why_on_host(node))

    return [described(node) for node in nodes if node is not hardware]
