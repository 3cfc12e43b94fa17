"""Quantizers of constants, while they are still to be kept as nodes or dropped altogether."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.refusal import Refusal
from qonnx_ext.graph.values import constant_of, datatype_of, input_of, inputs_of, is_constant, is_op, static_shape
from qonnx_ext.ops.inference import compute_constants
from qonnx_ext.ops.movement import move_data, move_parameter
from qonnx_ext.ops.qdq import is_qdq, passes_levels_on
from qonnx_ext.ops.quantizers import aligned_parameter, is_integer_quantizer, is_qonnx_quantizer, read_quantizer
from qonnx_ext.ops.runtime import run_custom_op


def fold_into_constant_quantizers(editor: Editor, op_type: str = "Transpose") -> None:
    """Transpose(Quant(constant)) becomes Quant(transposed constant), and each parameter moves with its axes.

    The quantizer is copied, so other readers of it or of its constants see no change.
    """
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


def compute_constant_quantizers(editor: Editor) -> None:
    """Compute each quantizer of a constant, and the constants that follow from it, for constant folding to replace."""

    def compute(node: ir.Node) -> None:
        try:
            if (data := _quantized_constant(node)) is not None:
                node.outputs[0].const_value = ir.Tensor(data)
        except Refusal as refusal:
            editor.note(node, f"is not folded: {refusal}")

    compute_constants(editor, compute)


def _quantized_constant(node: ir.Node) -> np.ndarray | None:
    if is_op(node, "FloatQuant") and all(map(is_constant, inputs_of(node))):
        return run_custom_op(node)
    if not is_integer_quantizer(node) or not _has_constant_source(node):
        return None
    quantizer = read_quantizer(node)
    data = constant_of(quantizer.source)
    return None if data is None else quantizer(data)


def _has_constant_source(node: ir.Node) -> bool:
    source = input_of(node)
    while (producer := source.producer()) and (passes_levels_on(producer) or is_qdq(producer, "QuantizeLinear")):
        source = input_of(producer)
    return is_constant(source)
