"""From a streamlined graph to the channels-last nodes that FINN infers hardware layers from. FINN is not imported."""

from __future__ import annotations

import json
from collections.abc import Callable

import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import input_of, inputs_of, is_constant, is_finn_layer, is_op, static_shape, values_read
from qonnx_ext.lowering import elementwise, images, movement, products
from qonnx_ext.lowering.views import Lowering, View
from qonnx_ext.ops.elementwise import OP_TYPES
from qonnx_ext.ops.layers import LAYERS
from qonnx_ext.ops.movement import MOVEMENTS, is_movement

REFUSAL_KEY = "qonnx_ext.not_lowered"  # a node's metadata until it is planned: the cause and the message of a Refusal


def _gather(lowering: Lowering, node: ir.Node) -> None:
    rule = products.lookup if is_constant(input_of(node)) else movement.rearrange
    rule(lowering, node)


def _pad(lowering: Lowering, node: ir.Node) -> None:
    rule = movement.rearrange if is_movement(node) else images.pad
    rule(lowering, node)


RULES: dict[str, Callable[[Lowering, ir.Node], None]] = {
    **dict.fromkeys((*OP_TYPES, "Neg", "LeakyRelu", "PRelu", "Clip", "Quant"), elementwise.arithmetic),
    **dict.fromkeys(("Softmax", "LayerNormalization"), elementwise.normalization),
    "MultiThreshold": elementwise.multithreshold,
    **dict.fromkeys(MOVEMENTS, movement.rearrange),
    "Concat": movement.concat,
    "Gather": _gather,
    "Pad": _pad,
    **dict.fromkeys(("MaxPool", "GlobalMaxPool", "ReduceMax"), images.max_pool),
    **dict.fromkeys(("Resize", "Upsample"), images.upsample),
    "QuantAvgPool2d": images.quantized_average_pool,
    "ReduceSum": images.global_sum,
    "Conv": products.convolution,
    "ConvTranspose": products.transposed_convolution,
    **dict.fromkeys(("MatMul", "XnorPopcountMatMul"), products.matmul),
}


def lower_to_streams(editor: Editor, quantizes_input: bool) -> None:
    """Apply each node's rule. A node that is lowered already, by us or by FINN, keeps its form."""
    lowering = Lowering(editor, takes_float_inputs=quantizes_input or not has_weights(editor.graph))
    for node in editor.nodes():
        node.metadata_props.pop(REFUSAL_KEY, None)
        shapes = [static_shape(value) for value in (*inputs_of(node)[:1], *node.outputs)]
        is_static = all(shape and all(shape) for shape in shapes)
        if is_static and node.op_type in RULES and is_op(node, node.op_type):
            try:
                RULES[node.op_type](lowering, node)
                continue
            except Refusal as refusal:
                node.metadata_props[REFUSAL_KEY] = json.dumps([refusal.code.value, str(refusal)])
        # The node stays. Its results count as streams if it reads some, unless they are channels-first images.
        reads_streams = any(value in lowering.views for value in inputs_of(node))
        gives_streams = reads_streams and not is_op(node, "Conv", "ConvTranspose")
        lowering.restore(values_read(node))
        if is_static and (gives_streams or is_finn_layer(node) or is_op(node, "Im2Col", "MaxPoolNHWC")):
            lowering.views.update({value: View.whole(value) for value in node.outputs})
    lowering.restore(list(editor.graph.outputs))


def refusal_to_lower(node: ir.Node) -> Refusal | None:
    """Return why the node's rule left it as it was. That is kept on the node, since a later build step plans it."""
    if REFUSAL_KEY not in node.metadata_props:
        return None
    cause, message = json.loads(node.metadata_props[REFUSAL_KEY])
    return Refusal(message, Cause(cause))


def has_weights(graph: ir.Graph) -> bool:
    """Tell whether there is a convolution or a matrix product. Without any, the quantizers are the hardware."""
    return any(is_op(node, *LAYERS, "XnorPopcountMatMul") for node in graph)
