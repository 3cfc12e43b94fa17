"""From a streamlined graph to the channels-last nodes that FINN infers hardware layers from. FINN is not imported."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.refusal import Refusal
from qonnx_ext.graph.values import (
    input_of,
    inputs_of,
    is_constant,
    is_finn_layer,
    is_op,
    shape_of,
    static_shape,
    values_read,
)
from qonnx_ext.lowering import elementwise, layers, pools
from qonnx_ext.lowering.streams import Stream, Streams
from qonnx_ext.ops.elementwise import OP_TYPES
from qonnx_ext.ops.movement import MOVEMENTS, is_movement


def _gather(streams: Streams, node: ir.Node) -> None:
    (layers.lookup if is_constant(input_of(node)) else elementwise.view)(streams, node)


def _pad(streams: Streams, node: ir.Node) -> None:
    (elementwise.view if is_movement(node) else pools.pad)(streams, node)


_RULES: dict[str, Callable[[Streams, ir.Node], None]] = {
    **dict.fromkeys((*OP_TYPES, "Neg", "LeakyRelu", "PRelu", "Clip", "Quant"), elementwise.arithmetic),
    **dict.fromkeys(MOVEMENTS, elementwise.view),
    **dict.fromkeys(("MaxPool", "GlobalMaxPool", "ReduceMax"), pools.max_pool),
    **dict.fromkeys(("Resize", "Upsample"), pools.upsample),
    "Concat": elementwise.concat,
    "Conv": layers.convolution,
    "ConvTranspose": layers.transposed_convolution,
    "Gather": _gather,
    **dict.fromkeys(("MatMul", "XnorPopcountMatMul"), layers.matmul),
    **dict.fromkeys(("Softmax", "LayerNormalization"), elementwise.normalization),
    "MultiThreshold": elementwise.multithreshold,
    "Pad": _pad,
    "QuantAvgPool2d": pools.quantized_average_pool,
    "ReduceSum": pools.global_sum,
}


def lower_to_streams(editor: Editor, takes_float_inputs: bool) -> dict[ir.Node, Refusal]:
    """Returns the nodes whose rule refused. Nodes that are lowered already, by us or by FINN, keep their form."""
    streams, refusals = Streams(editor, takes_float_inputs), {}
    for node in editor.nodes():
        is_static = all(
            static_shape(value) and 0 not in shape_of(value) for value in (*inputs_of(node)[:1], *node.outputs)
        )
        if node.op_type in _RULES and is_op(node, node.op_type) and is_static:
            try:
                _RULES[node.op_type](streams, node)
                continue
            except Refusal as refusal:
                refusals[node] = refusal.with_traceback(None)
        is_on_streams = any(value in streams for value in inputs_of(node)) and not is_op(node, "Conv", "ConvTranspose")
        streams.restore(values_read(node))
        if is_static and (is_on_streams or is_finn_layer(node) or is_op(node, "Im2Col", "MaxPoolNHWC")):
            for value in node.outputs:
                streams[value] = Stream.whole(value)
    streams.restore(list(editor.graph.outputs))
    return refusals
