"""The nodes that a build leaves on the host, and why."""

from __future__ import annotations

import json
from dataclasses import dataclass

import onnx_ir as ir

from qonnx_ext.graph.labels import origin_of
from qonnx_ext.graph.values import is_op
from qonnx_ext.hardware.nodes import streams_of
from qonnx_ext.hardware.selection.obstacles import REASON_KEY
from qonnx_ext.hardware.selection.placement import upstream
from qonnx_ext.hardware.selection.reasons import Reason
from qonnx_ext.hardware.selection.rules import RULES
from qonnx_ext.ops.movement import RESHAPES
from qonnx_ext.ops.ranges import declared_range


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
        cause = causes.get(origin_of(node)) if REASON_KEY in node.metadata_props else None
        return HostNode(origin_of(node), node.op_type, node in before, cause or _why(node, node in before))

    return [described(node) for node in nodes if node is not hardware]


def _why(node: ir.Node, is_before: bool) -> str:
    if REASON_KEY in node.metadata_props:
        return Reason.from_dict(json.loads(node.metadata_props[REASON_KEY])).cause
    if is_op(node, "Transpose", *RESHAPES):
        return "it only reorders, between your layout and the stream's"
    if is_op(node, "Add", "Sub", "Mul", "Div") and len(streams_of(node)) == 1:
        return "it scales floats" if is_before else "it turns the hardware's integers into floats"
    reads_floats = any(declared_range(value) is None for value in streams_of(node))
    if is_op(node, "MultiThreshold", "Quant") and reads_floats and is_before:
        return "it quantizes floats, so that the hardware takes integers"
    if node.op_type not in RULES:
        return "FINN has no layer for it"
    return "it works on floats" if reads_floats else "FINN's layer cannot take it, or would not join the others"
