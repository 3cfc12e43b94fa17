"""One spelling for the parameters of QONNX quantizers."""

from __future__ import annotations

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import input_of, inputs_of, is_constant, static_shape
from qonnx_ext.ops.arrays import with_rank
from qonnx_ext.ops.quantizers import aligned_parameter, is_qonnx_quantizer


def normalize_quant_parameters(editor: Editor) -> None:
    """A parameter that does not vary becomes a scalar; any other gets the rank of the tensor it applies to."""
    for node in filter(is_qonnx_quantizer, editor.nodes()):
        shape = input_of(node).shape
        if shape is None or shape != node.outputs[0].shape:  # the parameters' own shapes decide the result's
            continue
        for position, value in enumerate(inputs_of(node)[1:], start=1):
            if is_constant(value) and static_shape(value) != ():
                data = aligned_parameter(node, position)
                data = with_rank(data, len(shape)) if data.ndim else data
                if data.shape != static_shape(value):
                    editor.set_input(node, position, editor.constant(data, None))
