"""Making and reading the ONNX nodes of FINN's hardware layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import (
    HARDWARE_BACKEND,
    HARDWARE_DOMAIN,
    Shape,
    inputs_of,
    is_constant,
    is_finn_layer,
    producer_of,
    set_attributes,
    shape_of,
)

FLOAT = "FLOAT32"
DEFAULT_FIFO_DEPTH = 2
PASS_THROUGH = "ChannelwiseOp"  # the layer of which `add_pass_through` makes one


def kind_of(node: ir.Node | None) -> str:
    """Return the layer's type without its style, as `MVAU` for `MVAU_hls`, and "" for a node that is no layer."""
    return without_style(node.op_type) if node is not None and is_finn_layer(node) else ""


def without_style(op_type: str) -> str:
    return op_type.removesuffix("_hls").removesuffix("_rtl")


def is_rtl(node: ir.Node) -> bool:
    return node.op_type.endswith("_rtl")


def streams_of(node: ir.Node) -> list[ir.Value]:
    """Return the inputs that are not constants."""
    return [value for value in inputs_of(node) if not is_constant(value)]


def vector_attributes(shape: Shape) -> dict[str, Any]:
    """Return the two attributes by which most layers are told the shape of their stream."""
    return {"NumChannels": shape[-1], "numInputVectors": list(shape[:-1])}


def add_layer(
    editor: Editor, kind: str, inputs: Sequence[ir.Value], shapes: Sequence[Shape], **attributes: Any
) -> list[ir.Value]:
    """Add a layer and return its outputs. Its datatypes come later, from `set_datatypes`."""
    outputs = editor.add_with_outputs(kind, inputs, shapes, backend=HARDWARE_BACKEND, **attributes)
    node = producer_of(outputs[0])
    node.domain = HARDWARE_DOMAIN
    editor.graph.opset_imports.setdefault(HARDWARE_DOMAIN, 1)
    for value in outputs:
        value.type = ir.TensorType(ir.DataType.FLOAT)
    # InsertFIFO looks for a depth at the position of each port.
    if any(not is_constant(value) for value in inputs[1:]):
        set_attributes(node, {"inFIFODepths": [DEFAULT_FIFO_DEPTH] * len(inputs)})
    if len(outputs) > 1:
        set_attributes(node, {"outFIFODepths": [DEFAULT_FIFO_DEPTH] * len(outputs)})
    return outputs


def add_pass_through(editor: Editor, stream: ir.Value) -> ir.Value:
    """Add a layer of FINN main that adds 0, so that a stream can take another datatype or another PE."""
    shape = shape_of(stream)
    inputs = [stream, editor.constant([0] * shape[-1])]
    return add_layer(editor, PASS_THROUGH, inputs, [shape], Func="add", PE=1, **vector_attributes(shape))[0]
