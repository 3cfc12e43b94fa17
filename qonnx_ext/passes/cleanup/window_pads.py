"""Rewrites the windows whose result ONNX's own shape inference gets wrong, since qonnx and FINN rely on that."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import attribute, has_static_shapes, inputs_of, set_attributes, shape_of
from qonnx_ext.ops.windows import Window, transposed_conv_size


def make_pads_explicit(editor: Editor) -> None:
    """Say the same by `pads`, where `ceil_mode` or `output_shape` misleads the inference."""
    for node in editor.nodes("MaxPool", "AveragePool", "LpPool", "ConvTranspose"):
        if node.domain or not has_static_shapes(node):
            continue
        if "output_shape" in node.attributes:
            _crop_by_pads(node)
        elif attribute(node, "ceil_mode") and attribute(node, "auto_pad", "NOTSET") in ("NOTSET", "VALID"):
            _drop_empty_windows(node)


def _crop_by_pads(node: ir.Node) -> None:
    cropped = transposed_conv_size(node) - shape_of(node.outputs[0])[2:]
    if (cropped >= 0).all():
        begins = cropped // 2 if attribute(node, "auto_pad") == "SAME_UPPER" else cropped - cropped // 2
        for name in ("output_shape", "auto_pad"):
            node.attributes.pop(name, None)
        set_attributes(node, {"pads": np.append(begins, cropped - begins).tolist()})


def _drop_empty_windows(node: ir.Node) -> None:
    """Keep `ceil_mode` from counting a last window that starts behind the image, which the operator ignores."""
    window, image, result = Window.of(node), shape_of(inputs_of(node)[0])[2:], np.array(shape_of(node.outputs[0])[2:])
    begins, ends = np.reshape(attribute(node, "pads", [0] * 2 * len(image)), (2, -1))
    extents = (np.array(window.kernel) - 1) * window.dilations + 1
    counts = (image + begins + ends - extents) / window.strides + 1
    has_empty_window = np.ceil(counts) > result
    if not has_empty_window.any():
        return
    if (np.floor(counts) == result).all():
        set_attributes(node, {"ceil_mode": 0})
    elif "pads" in node.attributes:
        needed = np.maximum((result - 1) * window.strides + extents - image - begins, 0)
        set_attributes(node, {"pads": np.append(begins, np.where(has_empty_window, needed, ends)).tolist()})
