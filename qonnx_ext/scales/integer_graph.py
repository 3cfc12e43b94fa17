"""Builds the nodes of the integer graph, and keeps the range of each."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import input_of, produced_by, shape_of
from qonnx_ext.ops.arrays import shrink
from qonnx_ext.ops.multithreshold import difference_of_multithresholds
from qonnx_ext.ops.ranges import MAX_INTEGER, Range
from qonnx_ext.scales.form import Form, ScaledIntegers

_NEUTRAL = {"Add": 0, "Mul": 1}


class IntegerGraph:
    """Builds nodes on the bases of scaled integers. The results are plain integers, and equal nodes are built once."""

    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        self.forms: dict[ir.Value, Form] = {}
        self._built: dict[object, ScaledIntegers] = {}

    def integer_result(self, value: ir.Value, bounds: Range) -> ScaledIntegers:
        """Record that a value of the integer graph lies in this range, also where float32 rounds it."""
        require_width(bounds)
        bounds = bounds.rounded_outward()
        self.forms[value] = Form(value, bounds, distance=0)
        return ScaledIntegers.plain(value, bounds)

    def on_bases(self, node: ir.Node, *bases: ir.Value) -> Sequence[ir.Value]:
        """Return the node's outputs with these as its first inputs. It is copied, unless it has them already."""
        inputs = [*bases, *node.inputs[len(bases) :]]
        if inputs == list(node.inputs):
            return node.outputs
        return self.editor.copy(node, inputs, dtype=bases[0].dtype)

    def with_constant(self, op_type: str, operand: ScaledIntegers, whole: np.ndarray) -> ScaledIntegers:
        """Add whole numbers to the base, or multiply it by them."""
        whole = shrink(whole)
        if whole.ndim == 0 and whole == _NEUTRAL[op_type]:
            return ScaledIntegers.plain(operand.base, operand.range)
        key = (op_type, operand.base, whole.shape, whole.tobytes())
        if key not in self._built:
            factor = Range.of_each(whole)
            require_width(factor)
            bounds = operand.range * factor if op_type == "Mul" else operand.range + factor
            constant = self.editor.constant(whole, datatype=factor.datatype)
            shape = np.broadcast_shapes(shape_of(operand.base), whole.shape)
            self._built[key] = self.integer_result(self.editor.add(op_type, [operand.base, constant], shape), bounds)
        return self._built[key]

    def relu(self, operand: ScaledIntegers) -> ScaledIntegers:
        if operand.range.min >= 0:
            return ScaledIntegers.plain(operand.base, operand.range)
        key = ("Relu", operand.base)
        if key not in self._built:
            self._built[key] = self.integer_result(self.editor.add("Relu", [operand.base]), operand.range.rectified())
        return self._built[key]

    def combine(self, op_type: str, a: ScaledIntegers, b: ScaledIntegers) -> ScaledIntegers:
        """Apply an Add, Sub or Mul to two bases. The node being visited is kept if it does just that."""
        key = (op_type, a.base, b.base)
        if key not in self._built:
            node = self.editor.cursor
            if node is not None and (node.op_type, *node.inputs) == key:
                output = node.outputs[0]
            else:
                shape = np.broadcast_shapes(shape_of(a.base), shape_of(b.base))
                output = self.editor.add(op_type, [a.base, b.base], shape)
            self._built[key] = self.integer_result(output, self._combined_range(op_type, a, b))
        return self._built[key]

    def _combined_range(self, op_type: str, a: ScaledIntegers, b: ScaledIntegers) -> Range:
        if op_type == "Add":
            return a.range + b.range
        if op_type == "Mul":
            return a.range * b.range
        bounds = a.range - b.range
        rising, falling = (produced_by(operand.base, "MultiThreshold") for operand in (a, b))
        if rising is None or falling is None or input_of(rising) is not input_of(falling):
            return bounds
        source = self.forms.get(input_of(rising))
        if source is None or source.range is None or source.base is not input_of(rising):
            return bounds
        exact = difference_of_multithresholds(rising, falling, source.range) or bounds
        return Range.between(np.maximum(exact.low, bounds.low), np.minimum(exact.high, bounds.high))


def require_width(bounds: Range) -> None:
    if not (bounds.magnitude <= MAX_INTEGER).all():
        limit = MAX_INTEGER.bit_length() - 1
        raise Refusal(f"its integer form could reach {bounds.magnitude.max():.3g}, past 2^{limit}", Cause.TOO_WIDE)
