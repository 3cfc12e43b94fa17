"""Holds a Softmax's probabilities in fixed point where attention multiplies them without a quantizer."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import has_static_shapes, input_of, is_constant, is_op, produced_by
from qonnx_ext.ops.movement import chain_before
from qonnx_ext.ops.quantizers import add_quant
from qonnx_ext.ops.ranges import Range
from qonnx_ext.scales.sweep import analyse_activations

_BITS = 22  # the most that FINN's Requant gives. A step is then two of float32's own at 1


def round_probabilities(editor: Editor) -> None:
    """Put a Quant before each MatMul of probabilities and quantized values, since FINN multiplies no floats."""
    products = [node for node in editor.nodes("MatMul") if _reads_probabilities(node)]
    if not products:
        return
    copy, twins = editor.fork()
    for node in products:  # first all of them, since one product may lead to the values of the next
        _round(copy, twins[node])
    values = {node: input_of(twins[node], 1) for node in products}
    analysis = analyse_activations(copy)
    for node in products:
        if analysis.integers_if_any(values[node]) is not None:
            _round(editor, node)
            editor.note(node, f"reads probabilities in {_BITS} bits; a quantizer after the Softmax would save hardware")


def _reads_probabilities(node: ir.Node) -> bool:
    source = input_of(node)
    if not is_op(node, "MatMul") or is_constant(input_of(node, 1)) or source.dtype != ir.DataType.FLOAT:
        return False
    return has_static_shapes(node) and produced_by(chain_before(source)[0], "Softmax") is not None


def _round(editor: Editor, node: ir.Node) -> None:
    editor.cursor = node
    steps = editor.add_arithmetic(input_of(node), ("Mul", np.array(2.0**_BITS)))  # a scale would take a divider
    levels = add_quant(editor, steps, 1, 0, Range.between(0, 2**_BITS - 1))
    editor.set_input(node, 0, editor.add_arithmetic(levels, ("Mul", np.array(2.0**-_BITS))))
    editor.cursor = None
