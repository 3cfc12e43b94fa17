"""Runs Brevitas's QuantLSTMCell, by writing it out step by step as its source does.

One kernel for the whole cell would hide its quantizers. A level that float noise has tipped could then not be told
from a fault, and it changes all later steps.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_ext.errors import ModelError
from qonnx_ext.graph import limits
from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import QONNX_DOMAIN, Shape, attribute, describe, inputs_of, is_op, shape_of, values_read
from qonnx_ext.verification.kernels import kernel_for
from qonnx_ext.verification.kernels.quantizer_nodes import unpacked
from qonnx_ext.verification.roles import outputs_of

# In the order of their scales among the inputs, which begin at position 15.
_QUANTIZERS = ["output", "cell_state", "input_acc", "forget_acc", "cell_acc", "output_acc"]
_QUANTIZERS += ["input_sigmoid", "forget_sigmoid", "cell_tanh", "output_sigmoid", "hidden_state_tanh"]


def write_out_lstm_cells(editor: Editor) -> None:
    """Put standard nodes in place of each cell. The lengths of the sequences are found by a run on zeros."""
    cells = {node for node in editor.graph if is_op(node, "QuantLSTMCell")}
    if not cells:
        return
    tensors = {value: np.zeros(shape_of(value), value.dtype.numpy()) for value in editor.graph.inputs if value.dtype}
    tensors |= {value: unpacked(value.const_value) for value in editor.graph.initializers.values() if value.const_value}
    for node in editor.nodes():
        if not cells:
            continue
        operands = [tensors[value] for value in values_read(node)]
        if node not in cells:
            with np.errstate(all="ignore"):
                tensors.update(zip(outputs_of(node), kernel_for(node)(operands)))
            continue
        cells.remove(node)
        if len(operands) != 15 + 3 * len(_QUANTIZERS) or (operands[0].ndim, operands[1].ndim) != (3, 2):
            raise ModelError(f"{describe(node)} does not have the inputs that Brevitas gives it")
        sequence, state = operands[0].shape, operands[1].shape
        shapes = [(*sequence[:2], state[1]), state, state]
        for old, new, shape in zip(node.outputs, _written_out(editor, node, sequence, state), shapes):
            editor.replace(old, new)
            tensors[new] = np.zeros(shape, np.float32)
    editor.prune()


def _written_out(editor: Editor, node: ir.Node, sequence: Shape, state: Shape) -> list[ir.Value]:
    inputs, axis = inputs_of(node), int(bool(attribute(node, "batch_first")))
    if sequence[axis] > limits.MAX_UNROLLED_STEPS:
        raise ModelError(f"{describe(node)} has more than {limits.MAX_UNROLLED_STEPS} time steps")

    def apply(op_type: str, *operands: ir.Value, **settings: Any) -> ir.Value:
        return editor.add(op_type, operands, state, **settings)  # the verifier goes by no declared shape

    def quantize(name: str, x: ir.Value) -> ir.Value:
        start = 15 + 3 * _QUANTIZERS.index(name)
        narrow = attribute(node, f"{name}_narrow_range" if name == "output_sigmoid" else f"{name}_narrow")
        signed, mode = attribute(node, f"{name}_signed"), attribute(node, f"{name}_rounding_mode")
        parameters = inputs[start : start + 3]
        return apply("Quant", x, *parameters, domain=QONNX_DOMAIN, signed=signed, narrow=narrow, rounding_mode=mode)

    def gate(position: int, name: str, function: str) -> ir.Value:
        """Compute a gate of the present step. `position` is that of its weights among those of the four gates."""
        from_input, from_hidden = (
            apply("MatMul", x, matrices[position]),
            apply("MatMul", hidden, matrices[4 + position]),
        )
        total = quantize(f"{name}_acc", apply("Add", apply("Add", from_input, from_hidden), inputs[11 + position]))
        return quantize(f"{name}_{function.lower()}", apply(function, total))

    hidden, cell = inputs[1:3]
    matrices, outputs = [apply("Transpose", weights) for weights in inputs[3:11]], []
    order = slice(None, None, -1 if attribute(node, "reverse_input") else 1)
    for step in range(sequence[axis])[order]:
        x = apply("Gather", inputs[0], editor.constant(step, np.int64), axis=axis)
        admit = gate(0, "input", "Sigmoid")
        if attribute(node, "cifg"):
            keep = apply("Sub", quantize("input_sigmoid", editor.constant(1)), admit)
        else:
            keep = gate(1, "forget", "Sigmoid")
        candidate, emit = gate(2, "cell", "Tanh"), gate(3, "output", "Sigmoid")
        kept = quantize("cell_state", apply("Mul", keep, cell))
        admitted = quantize("cell_state", apply("Mul", admit, candidate))
        cell = quantize("cell_state", apply("Add", kept, admitted))
        hidden = quantize("output", apply("Mul", emit, quantize("hidden_state_tanh", apply("Tanh", cell))))
        outputs.append(editor.reshape(hidden, (*state[:axis], 1, *state[axis:])))
    return [editor.add("Concat", outputs[order], (*sequence[:2], state[1]), axis=axis), hidden, cell]
