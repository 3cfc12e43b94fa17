"""Converts activation quantizers to MultiThreshold nodes, and gives the graph inputs their datatypes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx
import onnx_ir as ir
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.exchange import close_model
from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.runner import run
from qonnx_ext.graph.values import (
    attribute,
    datatype_of,
    describe,
    input_of,
    inputs_of,
    is_constant,
    is_op,
    produced_by,
    set_datatype,
    shape_of,
    static_shape,
)
from qonnx_ext.ops import elementwise
from qonnx_ext.ops.arrays import shrink, varying_axes
from qonnx_ext.ops.multithreshold import Channels, ThresholdTable, add_multithreshold
from qonnx_ext.ops.quantizers import Quantizer, is_integer_quantizer, read_quantizer
from qonnx_ext.ops.ranges import Range, element_range
from qonnx_ext.passes.formats.qdq import convert_qdq_to_quant, pair_up_qdq
from qonnx_ext.scales.crossings import first_reaching
from qonnx_ext.scales.rules.quantizers import reachable_levels
from qonnx_ext.scales.sweep import analyse_activations

QuantFilter = Callable[[ModelWrapper, onnx.NodeProto], bool]

_MAX_TRUNC_BITS = 16  # as in stock FINN, the user's limit on bits is for Quant nodes only
_CHANNELS_FIRST = ("Conv", "ConvTranspose", "BatchNormalization", "MaxPool", "AveragePool", "GlobalAveragePool")


def convert_activations(editor: Editor, max_bits: int, quant_filter: QuantFilter | None) -> None:
    """Turn each quantizer into a MultiThreshold, an Add of its zero point and a Mul by its scale.

    That gives the same float32 values. With a filter, it picks the Quant nodes to convert, and `max_bits` does not.
    """
    rejected = set() if quant_filter is None else _rejected_by(quant_filter, editor)
    preview = _Preview(editor)
    for node in filter(is_integer_quantizer, editor.nodes()):
        with editor.noting_refusal(node, "is not converted to thresholds"):
            quantizer = read_quantizer(node)
            levels = quantizer.range or preview.levels(node)
            limit = _MAX_TRUNC_BITS if node.op_type == "Trunc" else max_bits
            if levels.bits > limit and (quant_filter is None or node.op_type == "Trunc"):
                raise Refusal(f"its {levels.bits} bits exceed the limit of {limit}", Cause.TOO_MANY_BITS)
            if node.outputs[0].name in rejected:
                raise Refusal("the filter function returned False")
            editor.replace(
                node.outputs[0], _thresholded(editor, quantizer, levels.hull(), preview.gap_around_zero(node))
            )


def _rejected_by(quant_filter: QuantFilter, editor: Editor) -> set[str]:
    """Return the output names of the quantizers that the filter rejects. It is shown Q/DQ pairs as Quant nodes."""
    run(editor, pair_up_qdq, convert_qdq_to_quant)
    model, rejected = close_model(editor), set()
    for node in model.graph.node:
        try:
            if node.op_type in ("Quant", "BipolarQuant") and not quant_filter(model, node):
                rejected.add(node.output[0])
        except Exception as error:  # the user's code may fail in any way
            raise ModelError(f"the filter function failed on {describe(node)}: {error!r}") from error
    return rejected


def _steps_at_zero(node: ir.Node) -> bool:
    return is_op(node, "Quant") and attribute(node, "rounding_mode", "ROUND").upper() in ("CEIL", "FLOOR", "UP")


class _Preview:
    """What scale propagation will find out about the quantizers' inputs.

    It analyses a copy, and only for the few quantizers whose thresholds depend on that.
    """

    def __init__(self, editor: Editor) -> None:
        if any(_steps_at_zero(node) or (is_op(node, "Trunc") and len(node.inputs) == 5) for node in editor.graph):
            copy, self._twins = editor.fork()
            run(copy, convert_qdq_to_quant)
            self._analysis = analyse_activations(copy)

    def levels(self, node: ir.Node) -> Range:
        """Return the levels that a Trunc of the first version, which does not saturate, can reach."""
        return reachable_levels(self._analysis, read_quantizer(self._twins[node]))

    def gap_around_zero(self, node: ir.Node) -> float:
        """Return how near to 0 a quantizer's input can come without being 0. 0 stands for unknown or irrelevant."""
        if not _steps_at_zero(node):
            return 0.0
        twin = self._twins[node]
        source = self._analysis.integers_if_any(input_of(produced_by(input_of(twin), "Relu") or twin))
        if source is None or not source.scale.any() or source.bias.any():
            return 0.0
        return float(np.abs(source.scale[source.scale != 0]).min())


def _thresholded(editor: Editor, quantizer: Quantizer, levels: Range, gap: float) -> ir.Value:
    """Search the quantizer's thresholds and add its nodes. `gap` is how near to 0 a nonzero input can come."""
    shape = static_shape(quantizer.source)
    if shape is None or 0 in shape or quantizer.source.dtype != ir.DataType.FLOAT:
        raise Refusal("its input is not a float32 tensor of static shape", Cause.NOT_STATIC)
    parameters = [quantizer.step, quantizer.input_zero_point]
    if quantizer.range is not None:
        parameters += [quantizer.range.low, quantizer.range.high]
    channels = Channels.covering(shape, set().union(*(varying_axes(p, len(shape)) for p in parameters)))
    channels.require_room_for(levels.max - levels.min)
    first = 1 if levels.bipolar else levels.min + 1
    targets = np.arange(first, max(levels.max, first) + 1, dtype=np.float32)  # the level that each step leads to
    # Under a negative scale the levels fall as the input rises, so count them from the other end.
    falls, ends = quantizer.step < 0, np.float32(levels.min + levels.max)
    source, activation = _absorbed_activation(quantizer.source)

    def reached(x: np.ndarray) -> np.ndarray:
        level = quantizer.level(activation(x))
        rising = np.where(falls, ends - level, level) if falls.any() else level
        return rising >= targets.reshape(-1, *[1] * len(shape))

    found = first_reaching(reached, (len(targets), *channels.parameter_shape))
    if gap:  # a float sum that should be 0 comes out as noise of either sign, so a step at 0 moves into the gap
        is_at_zero = np.abs(found) < np.finfo(np.float32).tiny
        found = np.where(is_at_zero, np.where(found > 0, gap / 2, -gap / 2), found).astype(found.dtype)
    table = ThresholdTable(np.sort(found.reshape(len(targets), -1).T, axis=1), levels.min, channels, levels.bipolar)
    result = add_multithreshold(editor, source, table, None, _likely_channel_axis(source))
    zero_point = shrink(np.where(falls, ends - quantizer.zero_point, quantizer.zero_point))
    scale = shrink(np.where(falls, -quantizer.scale, quantizer.scale))
    return editor.add_arithmetic(result, ("Add", -zero_point), ("Mul", scale))


def _absorbed_activation(source: ir.Value) -> tuple[ir.Value, Callable[[np.ndarray], np.ndarray]]:
    """Return the tensor before a Relu or Selu, and that function. Stock streamlining needs these in the thresholds."""
    node = produced_by(source, "Relu", "Selu")
    if node is not None:
        operator = elementwise.elementwise_of(node)
        if not operator.turns and operator.function(np.ones(1, np.float32)) > 0:
            return input_of(node), operator.function
    return source, np.asarray


def _likely_channel_axis(value: ir.Value) -> int:
    """Guess the axis on which stock streamlining will find the scales that it folds into the thresholds."""
    rank = len(shape_of(value))
    for _ in range(8):
        node = produced_by(value, *elementwise.OP_TYPES)
        if node is not None:
            value = next((operand for operand in inputs_of(node) if not is_constant(operand)), value)
    if produced_by(value, "MatMul") or (rank == 3 and not produced_by(value, *_CHANNELS_FIRST)):
        return rank - 1
    return 1


def annotate_inputs(editor: Editor) -> None:
    """Give each graph input that has no QONNX datatype that of its element type, since FINN needs one."""
    for value in editor.graph.inputs:
        if datatype_of(value) is None and value.dtype == ir.DataType.FLOAT:
            set_datatype(value, "FLOAT32")
        elif datatype_of(value) is None and element_range(value) and value.dtype != ir.DataType.BOOL:
            set_datatype(value, str(value.dtype))  # qonnx would turn annotated truth values into floats
