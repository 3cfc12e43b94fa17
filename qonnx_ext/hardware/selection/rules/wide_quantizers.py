"""Quantizers with too many levels for a table of thresholds, as Requant layers."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import attribute, constant_of, input_of, produced_by, shape_of
from qonnx_ext.hardware.layers.requant import RequantFunction, add_requant
from qonnx_ext.hardware.requantization import fit_requant
from qonnx_ext.hardware.selection.choice import Choice, Planner, Role
from qonnx_ext.hardware.selection.rules.arithmetic import elementwise
from qonnx_ext.ops.elementwise import elementwise_of
from qonnx_ext.ops.multithreshold import ThresholdTable
from qonnx_ext.ops.quantizers import Quantizer, read_quantizer
from qonnx_ext.ops.ranges import Range, declared_range
from qonnx_ext.scales.search import first_reaching

_WHOLE = 1.5 * 2**23  # a float32 this large has no fraction, so adding it rounds half to even
_MAX_ROUNDED_BITS = 22
_MAX_STEPS_SEARCHED = 2**18


def quant(planner: Planner, node: ir.Node) -> Choice:
    quantizer, shape = read_quantizer(node), shape_of(node.outputs[0])
    levels = quantizer.range
    assert levels is not None
    is_plain = (quantizer.scale == 1).all() and quantizer.zero_point.ndim == levels.low.ndim == 0
    result = None
    if planner.has("Requant") and is_plain and 1 < levels.bits <= _MAX_ROUNDED_BITS:
        result = _from_integers(planner, quantizer, levels) or _from_floats(planner, node, quantizer, levels)
    if result is None:
        raise Refusal(f"its {levels.bits} bits exceed the limit for a table of thresholds", Cause.TOO_MANY_BITS)
    if zero_point := float(quantizer.zero_point):
        offset = planner.editor.constant([-zero_point], datatype=Range.between(-zero_point, -zero_point).datatype)
        result = elementwise(planner, "Add", result, offset, shape)
    return Choice([result], Role.FLOAT)


def _from_integers(planner: Planner, quantizer: Quantizer, levels: Range) -> ir.Value | None:
    """One layer for the quantizer and the scaling before it, if a line gives the same level for every input."""
    source = quantizer.source
    steps: list[tuple[Callable[..., np.ndarray], np.ndarray]] = []
    while declared_range(source) is None and (node := produced_by(source, "Mul", "Add", "Div")) is not None:
        constant = constant_of(input_of(node, 1))
        if constant is None or constant.ndim > 1 or (node.op_type != "Add" and (constant <= 0).any()):
            return None
        source, steps = input_of(node), [(elementwise_of(node).function, constant.reshape(-1, 1)), *steps]
    inputs, rows = _range_of(source), max((len(constant) for _, constant in steps), default=1)
    targets = np.arange(levels.min + 1, levels.max + 1)
    if inputs is None or rows * len(targets) > _MAX_STEPS_SEARCHED or shape_of(source) != shape_of(quantizer.source):
        return None

    def reached(x: np.ndarray) -> np.ndarray:
        for function, constant in steps:
            x = function(x, constant)
        return quantizer.level(x) >= targets

    table = ThresholdTable.of_vectors(first_reaching(reached, (rows, len(targets))), levels.min).for_integers(inputs)
    line = fit_requant(table, inputs, levels)
    return add_requant(planner.editor, source, line) if line.largest_error(table, inputs) == 0 else None


def _range_of(value: ir.Value) -> Range | None:
    """Stock streamlining declares every product INT32, so its weights tell more."""
    declared, layer = declared_range(value), produced_by(value, "MatMul")
    weights = constant_of(input_of(layer, 1)) if layer else None
    if declared is None or layer is None or weights is None or (inputs := declared_range(input_of(layer))) is None:
        return declared
    reach = float(np.abs(weights).sum(axis=0, dtype=np.float64).max()) * max(-inputs.min, inputs.max)
    return Range.between(max(declared.min, -reach), min(declared.max, reach))


def _from_floats(planner: Planner, node: ir.Node, quantizer: Quantizer, levels: Range) -> ir.Value | None:
    """Requant only clips here, since its HLS, its RTL and its Python model each break ties in their own way."""
    if str(attribute(node, "rounding_mode", "ROUND")).upper() not in ("ROUND", "HALF_EVEN"):
        return None
    result = quantizer.source
    for addend in filter(None, (float(quantizer.zero_point), _WHOLE)):
        result = elementwise(planner, "Add", result, planner.editor.constant([addend]), shape_of(result))
    return add_requant(planner.editor, result, RequantFunction(np.ones((1, 1)), np.full((1, 1), -_WHOLE), levels))
