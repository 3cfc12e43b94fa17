"""One spelling for the parameters of QONNX quantizers."""

from __future__ import annotations

import numpy as np

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import constant_of, input_of, inputs_of, is_constant, static_shape
from qonnx_ext.ops.arrays import with_rank
from qonnx_ext.ops.quantizers import aligned_parameter, is_qonnx_quantizer


def normalize_quant_parameters(editor: Editor) -> None:
    """A parameter that does not vary becomes a scalar; any other gets the rank of the tensor it applies to."""
    broadcast_quantizer_inputs(editor)
    for node in filter(is_qonnx_quantizer, editor.nodes()):
        shape = input_of(node).shape
        if shape is None or shape != node.outputs[0].shape:
            continue
        for position, value in enumerate(inputs_of(node)[1:], start=1):
            if is_constant(value) and static_shape(value) != ():
                data = aligned_parameter(node, position)
                data = with_rank(data, len(shape)) if data.ndim else data
                if data.shape != static_shape(value):
                    editor.set_input(node, position, editor.constant(data, None))


def broadcast_quantizer_inputs(editor: Editor) -> None:
    """Parameters with more axes than the input, such as a `[1, C]` scale on a bias, enlarge the result."""
    for node in filter(is_qonnx_quantizer, editor.nodes()):
        source, shape = input_of(node), static_shape(node.outputs[0])
        if shape is None or static_shape(source) in (None, shape):
            continue
        if (data := constant_of(source)) is not None:
            editor.set_input(node, 0, editor.constant(np.broadcast_to(data, shape), None))
        else:
            editor.set_input(node, 0, editor.add("Expand", [source, editor.constant(shape, np.int64)], shape))
