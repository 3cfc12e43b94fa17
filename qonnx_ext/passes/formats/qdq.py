"""Imports QuantizeLinear and DequantizeLinear as QONNX's Quant."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import constant_of, input_of, is_constant, is_op
from qonnx_ext.ops.movement import is_movement
from qonnx_ext.ops.quantizers import (
    Quantizer,
    add_quant,
    add_rounding_first,
    integer_type_range,
    is_qdq,
    passes_levels_on,
    qdq_parameters,
    read_quantizer,
    trace_levels,
)
from qonnx_ext.ops.traits import Trait, has_trait

_PICK_AMONG_OPERANDS = ("Concat", "Pad", "Clip", "Relu", "Max", "Min")
_NARROW_TYPES = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16, ir.DataType.UINT16)


def pair_up_qdq(editor: Editor) -> None:
    """Leave only Q/DQ pairs and dequantized constants, so that each DequantizeLinear is a whole quantizer.

    Levels that pass through other nodes on their way, as through a MaxPool of uint8, do so as floats.
    """
    as_floats: dict[ir.Value, ir.Value] = {}

    def replace_by_floats(levels: ir.Value, floats: ir.Value) -> None:
        assert levels.dtype is not None
        cast = editor.cast(floats, levels.dtype)
        editor.replace(levels, cast)
        as_floats[cast] = floats

    for node in editor.nodes():
        output = node.outputs[0]
        if not (is_qdq(node) or _is_quantized_lookup(node) or as_floats.keys() & node.inputs):
            continue
        with editor.noting_refusal(node, "is not converted"):
            if is_qdq(node, "DequantizeLinear"):
                quantizer = read_quantizer(node)
                is_whole_quantizer = is_constant(quantizer.source) or quantizer.source.dtype == ir.DataType.FLOAT
                if input_of(node) in as_floats or not is_whole_quantizer:
                    floats = as_floats.get(input_of(node)) or editor.cast(input_of(node), ir.DataType.FLOAT)
                    steps = ("Add", -quantizer.zero_point), ("Mul", quantizer.scale)
                    editor.replace(output, editor.add_arithmetic(floats, *steps))
            elif not is_qdq(node):
                for levels, floats in zip(node.outputs, _on_floats(editor, node, as_floats)):
                    replace_by_floats(levels, floats)
            elif output.dtype is not None and integer_type_range(output) and _is_read_as_integers(output):
                qdq_parameters(node)  # refuses those that cannot be read
                inputs = [editor.copy(node, node.inputs)[0], editor.constant(1)]
                floats = editor.add("DequantizeLinear", inputs, dtype=ir.DataType.FLOAT, domain=node.domain)
                replace_by_floats(output, floats)


def _is_quantized_lookup(node: ir.Node) -> bool:
    if not is_op(node, "Gather") or not is_constant(input_of(node)):
        return False
    return any(is_qdq(reader, "DequantizeLinear") for reader in node.outputs[0].consumers())


def _on_floats(editor: Editor, node: ir.Node, as_floats: dict[ir.Value, ir.Value]) -> list[ir.Value]:
    """Repeat on floats a node that only picks among the levels that it reads. Any other node gives no results."""
    dtype = node.outputs[0].dtype
    if is_op(node, "ArgMax", "ArgMin"):
        editor.set_input(node, 0, as_floats[input_of(node)])
        return []
    pair = as_floats[input_of(node)].producer() if input_of(node) in as_floats else None
    if pair is not None and is_qdq(pair) and is_op(node, "Clip") and passes_levels_on(node):  # a narrower quantizer
        return editor.copy(pair, [editor.copy(node, [input_of(pair), *node.inputs[1:]])[0], input_of(pair, 1)])
    picks = is_movement(node) or has_trait(node, Trait.MAXIMUM) or is_op(node, *_PICK_AMONG_OPERANDS)
    if not picks or dtype not in _NARROW_TYPES or any(value.dtype != dtype for value in node.outputs):
        return []
    inputs = list(node.inputs)
    for position, value in enumerate(inputs):
        if value in as_floats:
            inputs[position] = as_floats[value]
        elif value is not None and value.dtype == dtype:  # indices and sizes have wider types
            data = constant_of(value)
            inputs[position] = editor.cast(value, ir.DataType.FLOAT) if data is None else editor.constant(data)
    return editor.copy(node, inputs, dtype=ir.DataType.FLOAT)


def convert_qdq_to_quant(editor: Editor) -> None:
    """Replace each Q/DQ pair, and each dequantized constant, by a Quant that gives the same values."""
    for node in filter(is_qdq, editor.nodes("DequantizeLinear")):
        with editor.noting_refusal(node, "is not converted"):
            editor.replace(node.outputs[0], _as_quant(editor, read_quantizer(node)))


def _is_read_as_integers(levels: ir.Value) -> bool:
    """Tell whether anything but a DequantizeLinear reads these levels."""
    pending = [levels]
    while pending:
        value = pending.pop()
        if value.is_graph_output():
            return True
        for reader, position in value.uses():
            if position or reader.graph is not levels.graph:
                return True
            if passes_levels_on(reader):
                pending.append(reader.outputs[0])
            elif not is_qdq(reader, "DequantizeLinear") or trace_levels(value)[0] is not levels:
                return True
    return False


def _as_quant(editor: Editor, pair: Quantizer) -> ir.Value:
    if (data := constant_of(pair.source)) is not None:
        return add_quant(editor, editor.constant(pair(data)), pair.scale, pair.zero_point, pair.bounds)
    if np.array_equal(pair.step, pair.scale) and np.array_equal(pair.input_zero_point, pair.zero_point):
        return add_rounding_first(editor, pair.source, pair.scale, pair.zero_point, pair.bounds)
    # The two nodes differ in their parameters: quantize with the first's, then rescale to the second's.
    steps = editor.add("Div", [pair.source, editor.constant(pair.step)])
    centered = add_rounding_first(editor, steps, np.ones(()), pair.input_zero_point, pair.bounds)
    return editor.add_arithmetic(centered, ("Add", pair.input_zero_point - pair.zero_point), ("Mul", pair.scale))
