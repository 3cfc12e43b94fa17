"""Writing nodes on images, whose channels ONNX's operators want on the second axis."""

from __future__ import annotations

import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import Shape, shape_of


def channels_first_shape(shape: Shape) -> Shape:
    return (shape[0], shape[-1], *shape[1:-1])


def to_channels_first(editor: Editor, value: ir.Value) -> ir.Value:
    rank = len(shape_of(value))
    return value if rank < 3 else editor.transpose(value, (0, rank - 1, *range(1, rank - 1)))


def to_channels_last(editor: Editor, value: ir.Value) -> ir.Value:
    rank = len(shape_of(value))
    return value if rank < 3 else editor.transpose(value, (0, *range(2, rank), 1))
