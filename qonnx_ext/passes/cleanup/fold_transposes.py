"""Transpose folding: a Transpose of quantized weights goes into the constant, so that the quantizer feeds the layer."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import constant_of, datatype_of, input_of, inputs_of, is_constant, is_op, static_shape
from qonnx_ext.ops.movement import move_data, move_parameter
from qonnx_ext.ops.quantizers import aligned_parameter, is_qonnx_quantizer


def fold_transposes(editor: Editor) -> None:
    """Turn Transpose(Quant(constant)) into Quant(transposed constant). Each parameter moves with its axes."""
    _fold_into_quantizers(editor, "Transpose")


def fold_reshapes(editor: Editor) -> None:
    """Turn Reshape(Quant(constant)) into Quant(reshaped constant), as for a bias that was taken out of a Conv."""
    _fold_into_quantizers(editor, "Reshape")


def _fold_into_quantizers(editor: Editor, op_type: str) -> None:
    """Give each such node a copy of the quantizer, so that other readers of it or of its constants see no change."""
    for node in editor.nodes(op_type):
        quantizer, shape = input_of(node).producer(), static_shape(input_of(node))
        if not is_op(node, op_type) or quantizer is None or not is_qonnx_quantizer(quantizer) or shape is None:
            continue
        weights, *parameters = inputs_of(quantizer)
        data = constant_of(weights)
        if data is None or not all(is_constant(value) or static_shape(value) == () for value in parameters):
            continue
        editor.cursor = quantizer
        moved = move_data(node, np.broadcast_to(data, shape))[0]
        inputs: list[ir.Value] = [editor.constant(moved, None, datatype_of(weights))]
        for position, value in enumerate(parameters, start=1):
            if static_shape(value) != ():
                value = editor.constant(move_parameter(node, aligned_parameter(quantizer, position)), None)
            inputs.append(value)
        editor.replace(node.outputs[0], editor.copy(quantizer, inputs, [moved.shape])[0])
