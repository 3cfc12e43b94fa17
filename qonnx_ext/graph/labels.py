"""How messages refer to a node: by the name that it, or the node it came from, has in the user's file."""

from __future__ import annotations

import onnx
import onnx_ir as ir

ORIGIN_KEY = "qonnx_ext.origin"


def origin_of(node: ir.Node | onnx.NodeProto) -> str:
    """The node's name in the user's file; for an unnamed node, that of its first output."""
    if isinstance(node, ir.Node):
        recorded, outputs = node.metadata_props.get(ORIGIN_KEY), [value.name for value in node.outputs]
    else:
        recorded = next((entry.value for entry in node.metadata_props if entry.key == ORIGIN_KEY), None)
        outputs = list(node.output)
    return recorded or node.name or next(filter(None, outputs), "")


def describe(node: ir.Node | onnx.NodeProto) -> str:
    op_type = node.op_type if node.op_type.isidentifier() else repr(node.op_type)
    return f"{op_type} node {origin_of(node)!r}"
