"""How messages refer to a node: by the name that it, or the node it came from, has in the user's file."""

from __future__ import annotations

import onnx
import onnx_ir as ir

ORIGIN_KEY = "qonnx_ext.origin"


def origin_of(node: ir.Node | onnx.NodeProto) -> str:
    """Return the node's name in the user's file. An unnamed node goes by its first output."""
    if isinstance(node, ir.Node):
        return node.metadata_props.get(ORIGIN_KEY) or node.name or next((v.name for v in node.outputs if v.name), "")
    recorded = [entry.value for entry in node.metadata_props if entry.key == ORIGIN_KEY]
    return next(filter(None, (*recorded, node.name, *node.output)), "")


def describe(node: ir.Node | onnx.NodeProto) -> str:
    op_type = node.op_type if node.op_type.isidentifier() else repr(node.op_type)
    return f"{op_type} node {origin_of(node)!r}"
