"""Layers for the quantizers of activations: thresholds, and Requant where there are too many levels for a table."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import attribute, constant_of, datatype_of, input_of, produced_by, shape_of
from qonnx_ext.hardware.cost import is_cheaper_fused
from qonnx_ext.hardware.layers.requant import RequantFunction, add_requant
from qonnx_ext.hardware.nodes import kind_of, vector_attributes
from qonnx_ext.hardware.requantization import fit_requant
from qonnx_ext.hardware.selection.choice import Choice, Planner, Role
from qonnx_ext.hardware.selection.rules.arithmetic import elementwise_layer
from qonnx_ext.lowering.views import integer_constant
from qonnx_ext.ops.elementwise import elementwise_of
from qonnx_ext.ops.multithreshold import ThresholdTable, channel_axis, read_table
from qonnx_ext.ops.quantizers import Quantizer, read_quantizer
from qonnx_ext.ops.ranges import Range, declared_range, weighted_sum_range
from qonnx_ext.scales.crossings import first_reaching

_ROUNDING_ADDEND = 1.5 * 2**23  # a float32 this large has no fraction, so adding it rounds half to even
_MAX_REQUANT_BITS = 22  # up to here, that addend leaves every level whole
_MAX_STEPS_SEARCHED = 2**18


def multithreshold(planner: Planner, node: ir.Node) -> Choice:
    """Put the thresholds into the MVAU or VVAU before them, or make a Thresholding layer."""
    source, shape = input_of(node), shape_of(node.outputs[0])
    role = planner.role_for(source)
    if planner.options.quantizes_input and not planner.has_core:
        role = Role.STREAM
    table, scale, bias = read_table(node)
    if (scale, bias) != (1, 0):
        raise Refusal("its levels are scaled")
    if len(shape) not in (2, 4) or (len(table.thresholds) > 1 and channel_axis(node) != len(shape) - 1):
        raise Refusal("its channels are not on the last axis")
    datatype = "BIPOLAR" if table.bipolar else Range.between(table.lowest, table.lowest + table.steps).datatype
    levels: dict[str, Any] = {"ActVal": 0 if table.bipolar else table.lowest, "outputDataType": datatype}
    thresholds = planner.editor.constant(table.thresholds, datatype=datatype_of(input_of(node, 1)))
    before = planner.layer_before(source)
    if before is not None and _takes_thresholds(planner, before, source, table.thresholds):
        return Choice(planner.altered(before, [*before.inputs, thresholds], noActivation=0, **levels))
    sizes = {"numSteps": table.steps, "PE": 1, **vector_attributes(shape)}
    return Choice([planner.layer("Thresholding", [source, thresholds], shape, **sizes, **levels)], role)


def _takes_thresholds(planner: Planner, layer: ir.Node, sums: ir.Value, thresholds: np.ndarray) -> bool:
    if kind_of(layer) not in ("MVAU", "VVAU") or not attribute(layer, "noActivation"):
        return False
    if shape_of(input_of(layer))[0] != 1:  # an MVAU that only reshapes, and that the host may yet take over
        return False
    if planner.options.standalone_thresholds or attribute(layer, "mem_mode") == "dynamic":
        return False
    sum_type = datatype_of(sums) or "INT32"
    return planner.options.keeps_stock_layers or is_cheaper_fused(layer, thresholds, sum_type, planner.options)


def wide_quantizer(planner: Planner, node: ir.Node) -> Choice:
    """Make a Requant layer of a Quant that has too many levels for thresholds."""
    quantizer, shape = read_quantizer(node), shape_of(node.outputs[0])
    levels = quantizer.range
    assert levels is not None
    is_plain = (quantizer.scale == 1).all() and quantizer.zero_point.ndim == levels.low.ndim == 0
    result = None
    if planner.has("Requant") and is_plain and 1 < levels.bits <= _MAX_REQUANT_BITS:
        result = _from_integers(planner, quantizer, levels) or _from_floats(planner, node, quantizer, levels)
    if result is None:
        raise Refusal(f"its {levels.bits} bits exceed the limit for a table of thresholds", Cause.TOO_MANY_BITS)
    if zero_point := float(quantizer.zero_point):
        offset = integer_constant(planner.editor, np.array([-zero_point]))
        result = elementwise_layer(planner, "Add", result, offset, shape)
    return Choice([result], Role.FLOAT)


def _from_integers(planner: Planner, quantizer: Quantizer, levels: Range) -> ir.Value | None:
    """Make one layer of the quantizer and the scaling before it, if that gives the same level for every input."""
    source = quantizer.source
    scaling: list[tuple[Callable[..., np.ndarray], np.ndarray]] = []  # functions and their constants, in order
    while declared_range(source) is None and (node := produced_by(source, "Mul", "Add", "Div")) is not None:
        constant = constant_of(input_of(node, 1))
        if constant is None or constant.ndim > 1 or (node.op_type != "Add" and (constant <= 0).any()):
            return None
        scaling.insert(0, (elementwise_of(node).function, constant.reshape(-1, 1)))
        source = input_of(node)
    inputs, rows = _range_of(source), max((len(constant) for _, constant in scaling), default=1)
    steps = np.arange(levels.min + 1, levels.max + 1)
    if inputs is None or rows * len(steps) > _MAX_STEPS_SEARCHED or shape_of(source) != shape_of(quantizer.source):
        return None

    def reaches_step(x: np.ndarray) -> np.ndarray:
        for function, constant in scaling:
            x = function(x, constant)
        return quantizer.level(x) >= steps

    thresholds = first_reaching(reaches_step, (rows, len(steps)))
    table = ThresholdTable.of_vectors(thresholds, levels.min).for_integers(inputs)
    requant = fit_requant(table, inputs, levels)
    return add_requant(planner.editor, source, requant) if requant.largest_error(table, inputs) == 0 else None


def _range_of(value: ir.Value) -> Range | None:
    """Return a tensor's declared range, narrowed by the weights before it. Stock FINN declares every product INT32."""
    declared, layer = declared_range(value), produced_by(value, "MatMul")
    weights = constant_of(input_of(layer, 1)) if layer else None
    inputs = declared_range(input_of(layer)) if layer else None
    if declared is None or inputs is None or weights is None or weights.ndim != 2:
        return declared
    sums = weighted_sum_range(weights.T[None, :, :, None], inputs)
    return Range.between(max(declared.min, sums.min), min(declared.max, sums.max))


def _from_floats(planner: Planner, node: ir.Node, quantizer: Quantizer, levels: Range) -> ir.Value | None:
    """Round by a float addition, and let Requant only clip. Its HLS, RTL and Python each break ties differently."""
    if str(attribute(node, "rounding_mode", "ROUND")).upper() not in ("ROUND", "HALF_EVEN"):
        return None
    result = quantizer.source
    for addend in filter(None, (float(quantizer.zero_point), _ROUNDING_ADDEND)):
        result = elementwise_layer(planner, "Add", result, planner.editor.constant([addend]), shape_of(result))
    clipping = RequantFunction(np.ones((1, 1)), np.full((1, 1), -_ROUNDING_ADDEND), levels)
    return add_requant(planner.editor, result, clipping)
