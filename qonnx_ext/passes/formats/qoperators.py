"""Imports onnxruntime's QOperator format as float operators between DequantizeLinear and QuantizeLinear."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import attribute, constant_of, has_static_shapes, input_of, is_op, optional_input, shape_of
from qonnx_ext.ops.arrays import along, fits, shrink
from qonnx_ext.ops.movement import channels_first_shape, to_channels_first, to_channels_last
from qonnx_ext.ops.qoperators import DYNAMIC_QUANTIZERS, QOPERATORS, Grid, QOperator, dynamic_quantizer_of
from qonnx_ext.ops.quantizers import QDQ_DOMAINS, add_quant, integer_type_range

_ADVICE = "quantize the model statically, for example with onnxruntime.quantization.quantize_static"


class _Parameters(NamedTuple):
    scale: np.ndarray
    zero_point: np.ndarray


def import_qoperators(editor: Editor) -> None:
    for node in editor.nodes(*QOPERATORS, "QLinearConcat", *DYNAMIC_QUANTIZERS):
        if node.domain not in QDQ_DOMAINS:
            continue
        if node.op_type in DYNAMIC_QUANTIZERS:
            editor.note(node, f"finds its scale at run time, which fixed-point hardware cannot do: {_ADVICE}")
            continue
        try:
            if not has_static_shapes(node):
                raise Refusal("its shapes are not static", Cause.NOT_STATIC)
            if node.op_type == "QLinearConcat":
                editor.replace(node.outputs[0], _concat(editor, node))
            else:
                _import(editor, node, QOPERATORS[node.op_type])
        except Refusal as refusal:
            if dynamic_quantizer_of(node) is None:  # which has its own note
                editor.note(node, f"is not converted: {refusal}")


def _import(editor: Editor, node: ir.Node, operator: QOperator) -> None:
    output = node.outputs[0]
    result = _on_floats(editor, node, operator)
    if output.dtype == ir.DataType.FLOAT:
        editor.replace(output, result)
    elif operator.result is not None:
        parameters = _parameters(node, operator.result)
        editor.replace(output, _quantized(editor, result, parameters, output, operator.rounds_last))
    else:
        readers = output.consumers()
        are_casts = (
            is_op(r, "Cast") and r.outputs[0].dtype == ir.DataType.FLOAT and r.graph is editor.graph for r in readers
        )
        if output.is_graph_output() or not all(are_casts):
            raise Refusal("its sums are read as int32, and float32 may not hold them", Cause.NOT_FLOAT32)
        for reader in readers:
            editor.replace(reader.outputs[0], result)


def _on_floats(editor: Editor, node: ir.Node, operator: QOperator) -> ir.Value:
    """Add the float operator, on the node's dequantized operands."""
    settings: dict[str, Any] = {name: found for name, found in node.attributes.items() if name != "channels_last"}
    shape = shape_of(node.outputs[0])
    parameters = [_parameters(node, grid) for grid in operator.operands.values()]
    inputs = [
        _dequantized(editor, input_of(node, position), found, _channel_axis(node, operator, index))
        for index, (position, found) in enumerate(zip(operator.operands, parameters))
    ]
    if operator.op_type == "Where":
        inputs.insert(0, input_of(node))
    if operator.bias is not None and (bias := optional_input(node, operator.bias)) is not None:
        if (data := constant_of(bias)) is None:
            raise Refusal("its bias is computed at run time", Cause.NOT_STATIC)
        if parameters[0].scale.ndim:
            raise Refusal("its input has several scales", Cause.MIXED_SCALES)
        step = parameters[0].scale.astype(np.float64) * parameters[1].scale
        if data.dtype != np.int32 or (step.ndim and data.shape[-1:] not in ((), (1,), step.shape)):
            raise Refusal("its bias is not one int32 for each scale of its weights")
        inputs.append(editor.constant(data * step * attribute(node, "alpha", 1)))
    if not attribute(node, "channels_last"):
        return editor.add(operator.op_type, inputs, shape, ir.DataType.FLOAT, **settings)
    inputs[0] = to_channels_first(editor, inputs[0])
    return to_channels_last(editor, editor.add(operator.op_type, inputs, channels_first_shape(shape), **settings))


def _concat(editor: Editor, node: ir.Node) -> ir.Value:
    """Import a QLinearConcat. The levels are joined as they are if all share the result's scale and zero point."""
    output, target = node.outputs[0], _parameters(node, Grid(0, 1))
    parts = [(input_of(node, i), _parameters(node, Grid(i + 1, i + 2))) for i in range(2, len(node.inputs), 3)]
    if all(np.array_equal(mine, wanted) for _, own in parts for mine, wanted in zip(own, target)):
        return editor.add("Concat", [levels for levels, _ in parts], shape_of(output), axis=attribute(node, "axis"))
    floats = [_dequantized(editor, levels, own, None) for levels, own in parts]
    joined = editor.add("Concat", floats, shape_of(output), axis=attribute(node, "axis"))
    return _quantized(editor, joined, target, output, rounds_last=False)


def _channel_axis(node: ir.Node, operator: QOperator, operand: int) -> int | None:
    """Return the axis along which an operand's scales or zero points lie. Only weights may have several."""
    if operand == 0 or operator.op_type not in ("Conv", "MatMul", "Gemm"):
        return None
    return 0 if operator.op_type == "Conv" or attribute(node, "transB") else -1


def _parameters(node: ir.Node, grid: Grid) -> _Parameters:
    found = []
    for position, default in ((grid.scale, np.float32(1)), (grid.zero_point, np.int32(0))):
        value = None if position is None else optional_input(node, position)
        data = np.asarray(default) if value is None else constant_of(value)
        if data is None:
            raise Refusal(f"its scale or zero point is computed at run time: {_ADVICE}", Cause.DYNAMIC_QUANTIZATION)
        found.append(shrink(data))
    if found[0].dtype != np.float32:
        raise Refusal("it does not compute in float32", Cause.NOT_FLOAT32)
    if not (np.isfinite(found[0]).all() and found[0].all()):
        raise Refusal("it has a scale that is zero or not finite")
    return _Parameters(*found)


def _dequantized(editor: Editor, levels: ir.Value, parameters: _Parameters, axis: int | None) -> ir.Value:
    bounds, data = integer_type_range(levels), constant_of(levels)
    scale, zero_point = parameters.scale, parameters.zero_point
    if data is not None and data.ndim and axis is not None:
        scale, zero_point = (along(p, axis, data.ndim) if p.ndim == 1 else p for p in (scale, zero_point))
    if data is not None and fits(scale.shape, data.shape) and fits(zero_point.shape, data.shape):
        values = (data.astype(np.float32) - zero_point.astype(np.float32)) * scale
        return add_quant(editor, editor.constant(values), scale, zero_point, bounds)
    inputs = _with_parameters(editor, levels, parameters, levels)
    return editor.add("DequantizeLinear", inputs, dtype=ir.DataType.FLOAT)


def _quantized(editor: Editor, x: ir.Value, parameters: _Parameters, like: ir.Value, rounds_last: bool) -> ir.Value:
    integer_type_range(like)
    if rounds_last and (parameters.zero_point % 2).any():  # under an even zero point, ties go the same way
        x = editor.add("Add", [x, editor.constant(parameters.scale)])
        parameters = _Parameters(parameters.scale, parameters.zero_point - 1)
    return editor.add("QuantizeLinear", _with_parameters(editor, x, parameters, like), dtype=like.dtype)


def _with_parameters(editor: Editor, x: ir.Value, parameters: _Parameters, levels: ir.Value) -> list[ir.Value]:
    if parameters.scale.ndim or parameters.zero_point.ndim:
        raise Refusal("one of its activations has several scales or zero points", Cause.MIXED_SCALES)
    if levels.dtype is None or levels.dtype not in (ir.DataType.INT8, ir.DataType.UINT8):
        raise Refusal(f"its activations are of type {levels.dtype}, not of 8 bits")
    return [x, editor.constant(parameters.scale), editor.constant(parameters.zero_point, levels.dtype.numpy())]
