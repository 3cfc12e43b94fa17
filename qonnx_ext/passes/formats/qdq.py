"""QuantizeLinear and DequantizeLinear as QONNX's Quant."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.refusal import Refusal
from qonnx_ext.graph.values import constant_of, input_of, is_constant, is_op
from qonnx_ext.ops.movement import is_movement
from qonnx_ext.ops.qdq import integer_type_range, is_qdq, passes_levels_on, qdq_parameters, trace_levels
from qonnx_ext.ops.quant_nodes import add_quant, add_rounding_first
from qonnx_ext.ops.quantizers import Quantizer, read_quantizer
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
        cast = editor.add("Cast", [floats], dtype=levels.dtype, to=levels.dtype.value)
        editor.replace(levels, cast)
        as_floats[cast] = floats

    for node in editor.nodes():
        output = node.outputs[0]
        try:
            if is_qdq(node, "DequantizeLinear"):
                record = read_quantizer(node)
                if input_of(node) in as_floats or not (is_constant(record.source) or _is_float(record.source)):
                    floats = as_floats.get(input_of(node)) or _cast_to_float(editor, input_of(node))
                    editor.replace(output, _rescaled(editor, floats, -record.zero_point, record.scale))
            elif is_qdq(node):
                if output.dtype is not None and integer_type_range(output) and _is_read_as_integers(output):
                    qdq_parameters(node)
                    inputs = [editor.copy(node, node.inputs)[0], editor.constant(1)]
                    floats = editor.add("DequantizeLinear", inputs, dtype=ir.DataType.FLOAT, domain=node.domain)
                    replace_by_floats(output, floats)
            elif not as_floats.keys().isdisjoint(node.inputs) or _is_quantized_lookup(node):
                for levels, floats in zip(node.outputs, _on_floats(editor, node, as_floats)):
                    replace_by_floats(levels, floats)
        except Refusal as refusal:
            editor.note(node, f"is not converted: {refusal}")


def _is_float(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.FLOAT


def _cast_to_float(editor: Editor, levels: ir.Value) -> ir.Value:
    return editor.add("Cast", [levels], dtype=ir.DataType.FLOAT, to=ir.DataType.FLOAT.value)


def _is_quantized_lookup(node: ir.Node) -> bool:
    if not is_op(node, "Gather") or not is_constant(input_of(node)):
        return False
    return any(is_qdq(reader, "DequantizeLinear") for reader in node.outputs[0].consumers())


def _on_floats(editor: Editor, node: ir.Node, as_floats: dict[ir.Value, ir.Value]) -> list[ir.Value]:
    """The results of a node that only picks among the levels it reads. Any other node gives none."""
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
            inputs[position] = _cast_to_float(editor, value) if data is None else editor.constant(data)
    return editor.copy(node, inputs, dtype=ir.DataType.FLOAT)


def convert_qdq_to_quant(editor: Editor) -> None:
    for node in editor.nodes("DequantizeLinear"):
        if not is_qdq(node):
            continue
        try:
            editor.replace(node.outputs[0], _as_quant(editor, read_quantizer(node)))
        except Refusal as refusal:
            editor.note(node, f"is not converted: {refusal}")


def _is_read_as_integers(levels: ir.Value) -> bool:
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


def _as_quant(editor: Editor, record: Quantizer) -> ir.Value:
    assert record.range is not None
    if (data := constant_of(record.source)) is not None:
        return add_quant(editor, editor.constant(record(data)), record.scale, record.zero_point, record.range)
    if np.array_equal(record.step, record.scale) and np.array_equal(record.input_zero_point, record.zero_point):
        return add_rounding_first(editor, record.source, record.scale, record.zero_point, record.range)
    steps = editor.add("Div", [record.source, editor.constant(record.step)])
    centered = add_rounding_first(editor, steps, np.ones(()), record.input_zero_point, record.range)
    return _rescaled(editor, centered, record.input_zero_point - record.zero_point, record.scale)


def _rescaled(editor: Editor, x: ir.Value, offset: np.ndarray, scale: np.ndarray) -> ir.Value:
    if offset.any():
        x = editor.add("Add", [x, editor.constant(offset)])
    return editor.add("Mul", [x, editor.constant(scale)]) if (scale != 1).any() else x
