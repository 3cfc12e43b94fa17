"""Imports qonnx's channels-last operators as ONNX's own, between Transposes."""

from __future__ import annotations

from typing import Any

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import CHANNELS_LAST_DOMAIN, inputs_of, shape_of, static_shape
from qonnx_ext.ops.movement import channels_first_shape, to_channels_first, to_channels_last


def import_channels_last(editor: Editor) -> None:
    for node in editor.nodes("Conv", "MaxPool", "BatchNormalization"):
        if node.domain != CHANNELS_LAST_DOMAIN:
            continue
        inputs, output = inputs_of(node), node.outputs[0]
        if len(node.outputs) > 1 or not inputs or not all(static_shape(value) for value in (*inputs, output)):
            editor.note(node, "stays channels-last: it has several outputs, or its shapes are not static")
            continue
        transposed = 2 if node.op_type == "Conv" else 1  # a convolution's weights are channels-last too
        inputs[:transposed] = [to_channels_first(editor, value) for value in inputs[:transposed]]
        settings: dict[str, Any] = dict(node.attributes)
        result = editor.add(node.op_type, inputs, channels_first_shape(shape_of(output)), **settings)
        editor.replace(output, to_channels_last(editor, result))
