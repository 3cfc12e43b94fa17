"""The inputs and the shapes of Brevitas's QuantLSTMCell.

It reads the sequence and two states, then by gate the input weights, the hidden weights and the biases, and then by
quantizer a scale, a zero point and a bit width. It gives the hidden states of all steps, and the two last states.
"""

from __future__ import annotations

import onnx_ir as ir

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.values import Shape, attribute, describe, inputs_of, shape_of
from qonnx_ext.ops.arrays import fits

GATES = ("input", "forget", "cell", "output")
QUANTIZERS = (
    *("output", "cell_state", "input_acc", "forget_acc", "cell_acc", "output_acc"),
    *("input_sigmoid", "forget_sigmoid", "cell_tanh", "output_sigmoid", "hidden_state_tanh"),
)
_INPUTS = 3 + 3 * len(GATES) + 3 * len(QUANTIZERS)


def time_axis(node: ir.Node) -> int:
    return 1 if attribute(node, "batch_first", 0) else 0


def lstm_output_shapes(node: ir.Node) -> list[Shape]:
    """Return the shapes of a cell's outputs. Raises ModelError if its inputs do not fit each other."""
    if len(inputs_of(node)) != _INPUTS or len(node.outputs) != 3:
        raise ModelError(f"{describe(node)} needs {_INPUTS} inputs and 3 outputs")
    sequence, state, *others = map(shape_of, inputs_of(node))
    if len(sequence) == 3 and len(state) == 2 and 0 not in sequence:
        batch, width = sequence[1 - time_axis(node)], state[1]
        wanted = [(batch, width)] * 2 + [(width, sequence[2])] * 4 + [(width, width)] * 4
        if [state, *others[:9]] == wanted and all(fits(shape, state) for shape in others[9:]):
            return [(*sequence[:2], width), state, state]
    raise ModelError(f"{describe(node)} has states or weights that do not fit a sequence of shape {list(sequence)}")
