"""The state of the propagation, and the moves that its rules share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor, effective_steps
from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import constant_of, describe, inputs_of, is_constant, is_op, producer_of, static_shape
from qonnx_ext.ops.elementwise import RELU
from qonnx_ext.ops.quantizers import is_qdq
from qonnx_ext.ops.ranges import MAX_INTEGER, Range, declared_range
from qonnx_ext.scales.form import Expression, FloatInput, Form, Need, NoRule, ScaledIntegers, scaled
from qonnx_ext.scales.integer_graph import IntegerGraph
from qonnx_ext.scales.multipliers import exact_unit
from qonnx_ext.scales.piecewise import on_integers

Rule = Callable[["Analysis", ir.Node], Sequence[Form]]


class Analysis(IntegerGraph):
    """Gives each tensor a form. Rules build the integer graph beside the original, which stays valid throughout."""

    def __init__(self, editor: Editor, rules: Mapping[str, Rule], needs: Mapping[ir.Value, Need] | None = None) -> None:
        super().__init__(editor)
        self.refusals: dict[ir.Node, Refusal] = {}
        self.needs = dict(needs or {})
        self.terms: dict[ir.Value, Sequence[ScaledIntegers]] = {}  # of the sums whose multipliers are not exact
        self._rules = rules

    def visit(self, node: ir.Node) -> None:
        """Apply the node's rule. Where there is none, or it refuses, the outputs start afresh as floats."""
        try:
            shapes = [static_shape(value) for value in (*inputs_of(node), *node.outputs) if not is_constant(value)]
            if any(shape is None or 0 in shape for shape in shapes) and node.op_type != "ZipMap":  # which has none
                raise Refusal("its shapes are empty or not static", Cause.NOT_STATIC)
            if is_op(node, "FloatQuant"):
                raise NoRule("it quantizes to a minifloat", Cause.MINIFLOAT)
            rule = self._rules.get(node.op_type)
            if rule is None or not (is_op(node, node.op_type) or is_qdq(node)):
                raise NoRule("it is float by nature")
            self.forms.update(zip(node.outputs, rule(self, node)))
        except Refusal as refusal:
            cause = self.record(node, refusal)
            for value in node.outputs:
                # Only a custom operator's own annotation is trusted: stock qonnx infers false ones for the others.
                self.forms[value] = (
                    self._start(value, cause) if node.domain else Form(value, None, distance=0, cause=cause)
                )

    def record(self, node: ir.Node, refusal: Refusal) -> Refusal:
        """Keep a node's refusal. Returns the cause that the readers of its outputs are told."""
        self.refusals[node] = refusal.with_traceback(None)
        if isinstance(refusal, FloatInput):
            return refusal
        refusal.node = refusal.node or node
        return Refusal(f"{describe(node)} gives floats: {refusal}", refusal.code, refusal.node, refusal.tensor)

    def need(self, node: ir.Node) -> Need:
        """Return what the readers of the node's result need of it."""
        return self.needs.get(node.outputs[0], Need.FLOATS)

    def emit(self, op_type: str, inputs: Sequence[ir.Value], **options: Any) -> ir.Value:
        """Add a node of the ordinary graph, and visit it."""
        return self.visited(self.editor.add(op_type, inputs, **options))

    def visited(self, value: ir.Value, need: Need = Need.FLOATS) -> ir.Value:
        """Visit the new node that computes this value, whose readers have this need, and return the value."""
        self.needs[value] = need
        # Its integer nodes go before it, like those of any node, since `commit` may rebuild the value in its place.
        cursor, self.editor.cursor = self.editor.cursor, producer_of(value)
        self.visit(producer_of(value))
        self.editor.cursor = cursor
        return value

    def as_tensor(self, operand: ScaledIntegers) -> ir.Value:
        """Compute scaled integers as a tensor of the ordinary graph. Its form keeps the unrounded scale and bias."""
        steps = effective_steps(("Mul", operand.scale), ("Add", operand.bias))
        value = self.editor.add_arithmetic(operand.base, *steps)
        self.forms[value] = Form(operand.base, operand.range, scaled(operand.scale, operand.bias), len(steps))
        return value

    def substitute(self, node: ir.Node, value: ir.Value) -> list[Form]:
        """End a rule that has computed its node's result by other nodes."""
        self.editor.replace(node.outputs[0], value)
        return [self.form(value)]

    def form(self, value: ir.Value) -> Form:
        """Return a tensor's form. A constant or a graph input gets one when it is first asked for."""
        if value not in self.forms:
            if (data := constant_of(value)) is not None:
                bounds = Range.of_data(data) if value.dtype == ir.DataType.FLOAT else None
                cause = Refusal(f"constant {value.name!r} is not quantized", Cause.FLOAT_WEIGHTS, tensor=value)
                self.forms[value] = Form(value, bounds, distance=0, cause=cause)
            else:
                cause = Refusal(f"{value.name!r} is not quantized", Cause.UNQUANTIZED_INPUT, tensor=value)
                self.forms[value] = self._start(value, cause)
        return self.forms[value]

    def constant(self, value: ir.Value) -> np.ndarray | None:
        """Return the data of a constant or of a quantized constant, and otherwise None."""
        form = self.forms.get(value)
        if is_constant(value) or form is None:
            return constant_of(value)
        data = constant_of(form.base)
        return None if data is None else form.expression(data)

    def integers(self, value: ir.Value, is_needed: bool = False) -> ScaledIntegers:
        """Return the tensor as scaled integers, or raise FloatInput.

        An activation function that is still pending is computed on integers if that is needed, or if it is a
        plain Relu.
        """
        form = self.form(value)
        if form.range is not None and value.dtype == ir.DataType.FLOAT:
            if (affine := form.expression.affine) is not None:
                return ScaledIntegers(form.base, form.range, *affine)
            base = ScaledIntegers.plain(form.base, form.range)
            if is_needed or self.needs.get(value) is Need.INTEGERS or _is_plain_relu(form.expression, base):
                with contextlib.suppress(Refusal):  # curved or too wide: the cause is the missing quantizer
                    return on_integers(self, form.expression, base)
        raise form.float_input()

    def integers_if_any(self, value: ir.Value) -> ScaledIntegers | None:
        """Return the tensor as scaled integers, or None if it holds floats."""
        with contextlib.suppress(Refusal):
            return self.integers(value)
        return None

    def result(self, node: ir.Node, base: ir.Value, bounds: Range, scale: Any = 1.0, bias: Any = 0.0) -> list[Form]:
        """End a rule: the node's output is `scale * base + bias`."""
        known = self.forms.get(base)
        if known is None or known.base is not base or known.range is not bounds:
            bounds = self.integer_result(base, bounds).range
        return [Form(base, bounds, scaled(scale, bias), distance=0 if base is node.outputs[0] else None)]

    def result_of(self, node: ir.Node, output: ScaledIntegers) -> list[Form]:
        return self.result(node, output.base, output.range, output.scale, output.bias)

    def _start(self, value: ir.Value, cause: Refusal) -> Form:
        """Return the form of a tensor that is its own base. It holds integers if its annotation says so."""
        bounds = declared_range(value) if value.dtype == ir.DataType.FLOAT else None
        return Form(value, bounds if bounds and bounds.magnitude <= MAX_INTEGER else None, distance=0, cause=cause)


def _is_plain_relu(function: Expression, base: ScaledIntegers) -> bool:
    """Tell whether the function is a Relu that commutes with the scale before it."""
    inner = function.operands[0] if function.operator is RELU else None
    affine = inner.affine if isinstance(inner, Expression) else None
    if affine is None or (affine[0] < 0).any():
        return False
    return exact_unit(ScaledIntegers(base.base, base.range, *affine)) is not None
