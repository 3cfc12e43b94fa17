"""Unrolls Brevitas's QuantLSTMCell, which no executor can run, into Quant nodes and standard operators."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from qonnx_ext.errors import ModelError
from qonnx_ext.graph import limits
from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import (
    QONNX_DOMAIN,
    attribute,
    constant_of,
    describe,
    inputs_of,
    is_op,
    producer_of,
    shape_of,
)
from qonnx_ext.ops.builders import add_binary
from qonnx_ext.ops.quantizers import check_parameters
from qonnx_ext.ops.recurrence import GATES, QUANTIZERS, time_axis
from qonnx_ext.passes.cleanup.constants import require_few_copies

MAX_STEPS_IN_HARDWARE = 32


def unroll_lstm_cells(editor: Editor) -> None:
    """Replace each cell by the nodes of all its time steps."""
    for node in editor.nodes("QuantLSTMCell"):
        if is_op(node, "QuantLSTMCell"):
            _require_few_steps(node, limits.MAX_UNROLLED_STEPS, "are unrolled")
            for old, new in zip(node.outputs, _Cell(editor, node).unrolled()):
                editor.replace(old, new)
            editor.prune()
            require_few_copies(editor)


def require_short_sequences(editor: Editor) -> None:
    """Refuse to build a long sequence, since each step gets layers of its own. The shapes must be static."""
    for node in editor.graph:
        if is_op(node, "QuantLSTMCell"):
            _require_few_steps(node, MAX_STEPS_IN_HARDWARE, "become hardware")


def _require_few_steps(node: ir.Node, limit: int, outcome: str) -> None:
    if (steps := shape_of(inputs_of(node)[0])[time_axis(node)]) > limit:
        raise ModelError(
            f"{describe(node)} has {steps} time steps, and at most {limit} {outcome}. Export a single step, with the "
            "hidden state and the cell state as inputs and outputs, and run it once for each element of the sequence"
        )


class _Cell:
    """The arithmetic of Brevitas's `_QuantLSTMCell`. A state of None is the initial one of zeros."""

    def __init__(self, editor: Editor, node: ir.Node) -> None:
        self.editor, self.node = editor, node
        self.sequence, self.first_hidden, self.first_cell, *rest = inputs_of(node)
        self.input_weights, self.hidden_weights, self.biases = (dict(zip(GATES, rest[i : i + 4])) for i in (0, 4, 8))
        self.parameters = {name: rest[12 + 3 * i : 15 + 3 * i] for i, name in enumerate(QUANTIZERS)}
        self.gates = [gate for gate in GATES if gate != "forget" or not attribute(node, "cifg", 0)]

    def unrolled(self) -> list[ir.Value]:
        """Return the hidden states of all steps, the last hidden state and the last cell state."""
        editor, axis = self.editor, time_axis(self.node)
        steps, (batch, width) = shape_of(self.sequence)[axis], shape_of(self.first_hidden)
        # The inputs of all steps go through one MatMul for each gate, so that those weights are stored once.
        projected = {gate: self._product(self.sequence, self._matrix(self.input_weights[gate])) for gate in self.gates}
        matrices = {gate: self._matrix(self.hidden_weights[gate]) for gate in self.gates}
        hidden, cell = _unless_zero(self.first_hidden), _unless_zero(self.first_cell)
        results = {}
        for step in range(steps)[:: -1 if attribute(self.node, "reverse_input", 0) else 1]:
            index, gates = editor.constant(step, np.int64), {}
            for gate in self.gates:
                total = editor.add("Gather", [projected[gate], index], (batch, width), axis=axis)
                if hidden is not None:
                    total = editor.add("Add", [total, self._product(hidden, matrices[gate])])
                total = self._quantized(f"{gate}_acc", add_binary(editor, "Add", total, self.biases[gate]))
                function = "Tanh" if gate == "cell" else "Sigmoid"
                gates[gate] = self._quantized(f"{gate}_{function.lower()}", editor.add(function, [total]))
            cell = self._next_cell(cell, gates)
            squashed = self._quantized("hidden_state_tanh", editor.add("Tanh", [cell]))
            hidden = results[step] = self._quantized("output", editor.add("Mul", [gates["output"], squashed]))
        assert hidden is not None and cell is not None
        in_order = [results[step] for step in range(steps)]
        joined = editor.add("Concat", in_order, (batch, steps * width), axis=1) if steps > 1 else hidden
        stacked = editor.reshape(joined, (batch, steps, width))
        return [stacked if axis == 1 else editor.transpose(stacked, (1, 0, 2)), hidden, cell]

    def _next_cell(self, cell: ir.Value | None, gates: dict[str, ir.Value]) -> ir.Value:
        editor = self.editor
        total = self._quantized("cell_state", editor.add("Mul", [gates["input"], gates["cell"]]))
        if cell is None:
            kept = editor.constant(0)
        elif "forget" in gates:
            kept = editor.add("Mul", [gates["forget"], cell])
        else:  # coupled gates forget as much as they let in
            one = self._quantized("input_sigmoid", editor.constant(1))
            kept = editor.add("Mul", [add_binary(editor, "Sub", one, gates["input"]), cell])
        return self._quantized("cell_state", editor.add("Add", [total, self._quantized("cell_state", kept)]))

    def _matrix(self, weights: ir.Value) -> ir.Value:
        return self.editor.transpose(weights, (1, 0))

    def _product(self, x: ir.Value, matrix: ir.Value) -> ir.Value:
        return self.editor.add("MatMul", [x, matrix], (*shape_of(x)[:-1], shape_of(matrix)[1]))

    def _quantized(self, name: str, x: ir.Value) -> ir.Value:
        node, parameters = self.node, self.parameters[name]
        settings = {
            "signed": attribute(node, f"{name}_signed"),
            "narrow": attribute(node, f"{name}_narrow", attribute(node, f"{name}_narrow_range")),  # Brevitas has both
            "rounding_mode": attribute(node, f"{name}_rounding_mode"),
        }
        if None in settings.values():
            raise ModelError(f"{describe(node)} lacks an attribute of its quantizer {name!r}")
        shape = np.broadcast_shapes(*map(shape_of, (x, *parameters)))
        result = self.editor.add("Quant", [x, *parameters], shape, None, QONNX_DOMAIN, **settings)
        check_parameters(producer_of(result))
        return result


def _unless_zero(state: ir.Value) -> ir.Value | None:
    data = constant_of(state)
    return state if data is None or data.any() else None
