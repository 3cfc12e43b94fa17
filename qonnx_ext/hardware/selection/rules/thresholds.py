"""Quantizers of activations, and the choice of the largest labels."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.refusal import Refusal
from qonnx_ext.graph.values import Shape, attribute, constant_of, datatype_of, input_of, optional_input, shape_of
from qonnx_ext.hardware.cost import is_cheaper_fused
from qonnx_ext.hardware.nodes import kind_of
from qonnx_ext.hardware.record import record_for
from qonnx_ext.hardware.selection.choice import Choice, Planner, Role
from qonnx_ext.hardware.selection.rules.arithmetic import elementwise
from qonnx_ext.ops.multithreshold import channel_axis, read_table
from qonnx_ext.ops.ranges import Range


def multithreshold(planner: Planner, node: ir.Node) -> Choice:
    source, shape = input_of(node), shape_of(node.outputs[0])
    role = planner.role_for(source)
    if planner.options.quantizes_input and not planner.has_core:
        role = Role.STREAM
    stairs, scale, bias = read_table(node)
    if (scale, bias) != (1, 0):
        raise Refusal("its levels are scaled")
    if len(shape) not in (2, 4) or (len(stairs.thresholds) > 1 and channel_axis(node) != len(shape) - 1):
        raise Refusal("its channels are not on the last axis")
    steps = stairs.thresholds.shape[1]
    levels: dict[str, Any] = {
        "ActVal": 0 if stairs.bipolar else stairs.lowest,
        "outputDataType": "BIPOLAR" if stairs.bipolar else Range.between(stairs.lowest, stairs.lowest + steps).datatype,
    }
    table = planner.editor.constant(stairs.thresholds, datatype=datatype_of(input_of(node, 1)))
    layer = planner.layer_before(source)
    if layer is not None and _fuses(planner, layer, stairs.thresholds.shape):
        return Choice(planner.altered(layer, [*layer.inputs, table], noActivation=0, **levels))
    sizes = {"NumChannels": shape[-1], "numSteps": steps, "numInputVectors": list(shape[:-1])}
    return Choice([planner.layer("Thresholding", [source, table], shape, PE=1, **sizes, **levels)], role)


def _fuses(planner: Planner, layer: ir.Node, table: Shape) -> bool:
    if kind_of(layer) not in ("MVAU", "VVAU") or not attribute(layer, "noActivation"):
        return False
    if shape_of(input_of(layer))[0] != 1:  # an MVAU that only reshapes, and that the host may yet take over
        return False
    if planner.options.standalone_thresholds or attribute(layer, "mem_mode") == "dynamic":
        return False
    return planner.options.keeps_stock_layers or is_cheaper_fused(table, shape_of(layer.outputs[0])[-1])


def label_selection(planner: Planner, node: ir.Node) -> Choice:
    source, (values, indices) = input_of(node), node.outputs
    bounds, shape = planner.comparable(source), shape_of(source)
    count = attribute(node, "k", constant_of(optional_input(node, 1)))
    is_plain = attribute(node, "largest", 1) and attribute(node, "axis", -1) in (-1, len(shape) - 1)
    if count is None or not is_plain or values.uses() or values.is_graph_output() or bounds.bipolar:
        raise Refusal("FINN gives only the indices of the largest values along the last axis")
    sizes = {"Labels": shape[-1], "K": int(np.ravel(count)[0]), "numInputVectors": list(shape[:-1])}
    before = planner.layer_before(source)
    if sizes["K"] != 1 and not (before and record_for(before.op_type).takes_any_output_type(before)):
        source = elementwise(planner, "Add", source, planner.editor.constant([0], datatype="UINT2"), shape)
    labels = planner.layer("LabelSelect", [source], shape_of(indices), PE=1, **sizes)
    labels.type = indices.type
    return Choice([None, labels])
