"""Datatype annotations of the graph inputs, which FINN needs."""

from __future__ import annotations

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import datatype_of, set_datatype
from qonnx_ext.ops.ranges import Range


def annotate_inputs(editor: Editor) -> None:
    """An input without a datatype gets that of its element type."""
    for value in editor.graph.inputs:
        element_type = value.dtype.name if value.dtype else ""
        if datatype_of(value) is None and element_type == "FLOAT":
            set_datatype(value, "FLOAT32")
        elif datatype_of(value) is None and (bounds := Range.of_datatype(element_type)) is not None:
            set_datatype(value, "BINARY" if bounds.bits == 1 else element_type)
