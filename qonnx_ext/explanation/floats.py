"""The nodes of a streamlined graph that compute on floats, each with its reason."""

from __future__ import annotations

import onnx_ir as ir

from qonnx_ext.affine.form import FloatInput
from qonnx_ext.affine.sweep import analyse_activations
from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.exchange import close_model, open_model
from qonnx_ext.graph.labels import describe, origin_of
from qonnx_ext.graph.values import datatype_of, inputs_of, is_constant, is_op
from qonnx_ext.lowering.placement import downstream, upstream
from qonnx_ext.ops.inference import infer
from qonnx_ext.ops.layers import LAYERS_AND_GEMM
from qonnx_ext.ops.movement import is_movement
from qonnx_ext.ops.quantizers import is_qonnx_quantizer
from qonnx_ext.ops.ranges import Range

BEFORE_QUANTIZER = "it comes before the first quantizer"
AFTER_LAYERS = "it scales the result of the last layer"
_FOR_ANOTHER, _OF_FLOATS = "it gives floats to", "it quantizes a float result"
BYSTANDERS = (_FOR_ANOTHER, _OF_FLOATS)  # how the reasons begin of nodes that are float through no fault of their own


def is_layer(node: ir.Node) -> bool:
    return is_op(node, *LAYERS_AND_GEMM, "XnorPopcountMatMul")


def reads_floats(node: ir.Node) -> bool:
    """The constants of most operators are settings, and only those of arithmetic are operands."""
    has_operands = is_layer(node) or is_op(node, "Add", "Sub", "Mul", "Div", "BatchNormalization", "Concat", "Gather")
    operands = [
        v for v in inputs_of(node) if (has_operands or not is_constant(v)) and v.dtype and v.dtype.is_floating_point()
    ]
    return not all(Range.of_datatype(datatype_of(value)) for value in operands)


def float_reasons(editor: Editor) -> dict[ir.Node, str]:
    """For each node that reads floats, data movement and Identity aside."""
    copy = open_model(close_model(editor))  # the analysis adds nodes
    infer(copy)
    twins = {node.outputs[0].name: node for node in copy.graph}
    refusals = analyse_activations(copy).refusals
    nodes = list(editor.graph)
    before_layer = upstream(nodes, filter(is_layer, nodes))
    quantized = downstream(nodes, [n for n in nodes if is_layer(n) or not reads_floats(n) or _is_quantizer(n)])
    reasons: dict[ir.Node, str] = {}
    served: dict[ir.Node, ir.Node] = {}  # the node for whose sake a node's result is kept in floats
    for node in reversed(nodes):
        refusal = refusals.get(twins[node.outputs[0].name])
        readers = [reader for value in node.outputs for reader, _ in value.uses() if reader in served]
        is_own_fault = refusal is not None and (is_layer(node) or not isinstance(refusal, FloatInput))
        served[node] = node if is_own_fault or _is_quantizer(node) or not readers else served[readers[0]]
        if not reads_floats(node) or is_movement(node):
            continue
        remark = editor.remarks.get(origin_of(node))
        if remark and (_is_quantizer(node) or is_layer(node) or is_own_fault):
            reasons[node] = f"it {remark}"
        elif is_op(node, "FloatQuant"):
            reasons[node] = "it quantizes to a minifloat format, and FINN's layers take integers"
        elif isinstance(refusal, FloatInput):
            reasons[node] = f"it reads floats, since {refusal}" if node in quantized else BEFORE_QUANTIZER
        elif _is_quantizer(node):
            sources = [value.producer() for value in inputs_of(node)[:1]]
            reasons[node] = _OF_FLOATS if quantized.intersection(sources) else "it quantizes the input"
        elif refusal is not None:
            reasons[node] = str(refusal)
        elif node not in quantized:
            reasons[node] = BEFORE_QUANTIZER
        elif node not in before_layer and reasons.get(served[node], AFTER_LAYERS) == AFTER_LAYERS:
            reasons[node] = AFTER_LAYERS
        else:
            reasons[node] = f"{_FOR_ANOTHER} {describe(served[node])}"
    return dict(reversed(reasons.items()))


def _is_quantizer(node: ir.Node) -> bool:
    return is_qonnx_quantizer(node) or is_op(node, "MultiThreshold")
