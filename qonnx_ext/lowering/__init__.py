"""From a streamlined graph to the channels-last nodes that FINN infers hardware layers from. FINN is not imported."""

from __future__ import annotations

import json
from collections.abc import Callable

import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.refusal import Cause, Refusal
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
from qonnx_ext.lowering import axes, elementwise, images, movement, products
from qonnx_ext.lowering.views import Lowering, View
from qonnx_ext.ops.elementwise import OP_TYPES
from qonnx_ext.ops.layers import LAYERS
from qonnx_ext.ops.movement import MOVEMENTS, is_movement
from qonnx_ext.ops.ranges import declared_range
from qonnx_ext.ops.traits import Trait, has_trait
from qonnx_ext.ops.windows import constant_padding, pooled_axes, zero_padding

REFUSAL_KEY = "qonnx_ext.not_lowered"  # a node's metadata until it is planned: the cause and the message of a Refusal


def _gather(lowering: Lowering, node: ir.Node) -> None:
    rule = products.lookup if is_constant(input_of(node)) else movement.rearrange
    rule(lowering, node)


def _pad(lowering: Lowering, node: ir.Node) -> None:
    if is_movement(node):
        return movement.rearrange(lowering, node)
    source, amounts = input_of(node), constant_padding(node)[0]
    is_lowered = lowering.is_image(source) and not amounts[:, [0, 3]].any()
    pads_an_image = zero_padding(node) is not None and declared_range(source) and shape_of(source)[0] == 1
    rule = images.pad if is_lowered or pads_an_image or not _is_between_layers(lowering, node) else axes.pad
    rule(lowering, node)


def _resize(lowering: Lowering, node: ir.Node) -> None:
    try:
        images.upsample(lowering, node)
    except Refusal as refusal:
        if refusal.code is not Cause.INTERPOLATES or not is_movement(node) or not _is_between_layers(lowering, node):
            raise
        movement.rearrange(lowering, node)


def _max_pool(lowering: Lowering, node: ir.Node) -> None:
    rule = axes.max_pool if len(shape_of(input_of(node))) > 4 else images.max_pool
    rule(lowering, node)


def _reduction(lowering: Lowering, node: ir.Node) -> None:
    source, reduced = input_of(node), pooled_axes(node)
    shape, is_integer = shape_of(source), declared_range(source) is not None
    kept = [size for axis, size in enumerate(shape) if axis not in reduced]
    is_maximum = has_trait(node, Trait.MAXIMUM)
    if is_maximum and len(shape) in (3, 4) and shape[0] == 1 and reduced == tuple(range(2, len(shape))):
        images.max_pool(lowering, node)
    elif node.op_type == "ReduceSum" and is_integer and kept and sum(size > 1 for size in kept) <= 1:
        images.global_sum(lowering, node)
    elif reduced and _is_between_layers(lowering, node):
        axes.reduction(lowering, node)
    else:
        raise Refusal(
            "it does not reduce integers over all pixels", Cause.UNSUPPORTED if is_integer else Cause.READS_FLOATS
        )


def _convolution(lowering: Lowering, node: ir.Node) -> None:
    rule = products.volume_convolution if len(shape_of(input_of(node))) == 5 else products.convolution
    rule(lowering, node)


def _is_between_layers(lowering: Lowering, node: ir.Node) -> bool:
    """Tell whether a node reads a stream and leads to a layer. Elsewhere, the host does it more cheaply."""
    return input_of(node) in lowering.views and node in lowering.before_layers


RULES: dict[str, Callable[[Lowering, ir.Node], None]] = {
    **dict.fromkeys((*OP_TYPES, "Neg", "LeakyRelu", "PRelu", "Clip", "Quant"), elementwise.arithmetic),
    **dict.fromkeys(("Softmax", "LayerNormalization"), elementwise.normalization),
    "MultiThreshold": elementwise.multithreshold,
    **dict.fromkeys(MOVEMENTS, movement.rearrange),
    "Concat": movement.concat,
    "Gather": _gather,
    "Pad": _pad,
    "MaxPool": _max_pool,
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "QuantAvgPool2d": images.quantized_average_pool,
    **dict.fromkeys(("GlobalMaxPool", "GlobalAveragePool", "ReduceMax", "ReduceMean", "ReduceSum"), _reduction),
    "Conv": _convolution,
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
