"""Matrix products and embedding tables."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import (
    attribute,
    constant_of,
    datatype_of,
    input_of,
    is_constant,
    produced_by,
    shape_of,
)
from qonnx_ext.hardware.selection.choice import Choice, Planner, Role
from qonnx_ext.hardware.selection.rules.images import window_pool
from qonnx_ext.lowering.layers import depthwise_kernel
from qonnx_ext.ops.ranges import Range, declared_range
from qonnx_ext.targets import MAX_INTEGER_BITS, MAX_WORD_BITS, Fault


def matmul(planner: Planner, node: ir.Node) -> Choice:
    source, weights, output = input_of(node), input_of(node, 1), node.outputs[0]
    inputs = planner.integers(source)
    if is_constant(source):
        raise Refusal("its weights are its first operand, and FINN takes them as the second")
    if not is_constant(weights):
        return Choice([_product_of_activations(planner, node)], Role.CORE)
    if declared_range(weights) is None:
        raise Refusal("its weights are not integers", Cause.FLOAT_WEIGHTS)
    if len(shape_of(weights)) != 2:
        raise Refusal("its weights are not one matrix")
    if (sums := declared_range(output)) and sums.bits > MAX_INTEGER_BITS:
        raise Refusal(f"its sums have {sums.bits} bits, more than {MAX_INTEGER_BITS}", Cause.TOO_WIDE)
    if (kernel := depthwise_kernel(node)) is not None:
        return Choice([_depthwise(planner, node, kernel, inputs)], Role.CORE)
    is_xnor = node.op_type == "XnorPopcountMatMul"
    return Choice([mvau(planner, source, weights, shape_of(output), binaryXnorMode=int(is_xnor))], Role.CORE)


def mvau(planner: Planner, source: ir.Value, weights: ir.Value, shape: tuple[int, ...], **more: object) -> ir.Value:
    sizes = {"MW": shape_of(weights)[-2], "MH": shape[-1], "numInputVectors": list(shape[:-1])}
    if Fault.STALLED_MVU_LOSES_INPUT in planner.target.faults and not planner.options.keeps_stock_layers:
        more["preferred_impl_style"] = "hls"
    return planner.layer("MVAU", [source, weights], shape, SIMD=1, PE=1, ActVal=0, noActivation=1, **sizes, **more)


def _product_of_activations(planner: Planner, node: ir.Node) -> ir.Value:
    source, weights = input_of(node), input_of(node, 1)
    planner.integers(weights)
    if not planner.target.has_dynamic_weights:
        raise Refusal("it multiplies two activations, which only the MVAU of finn-plus can", Cause.NEWER_FINN)
    # The weight port is folded by the first two axes, so any other rank fails in InsertFIFO.
    if len(shape_of(source)) != 4 or shape_of(source)[:2] != shape_of(weights)[:-2]:
        raise Refusal("it multiplies two activations of which one is broadcast")
    return mvau(planner, source, weights, shape_of(node.outputs[0]), mem_mode="dynamic")


def _depthwise(planner: Planner, node: ir.Node, kernel: tuple[int, ...], inputs: Range) -> ir.Value:
    source, shape, matrix = input_of(node), shape_of(node.outputs[0]), constant_of(input_of(node, 1))
    assert matrix is not None
    if produced_by(source, "Im2Col") is None or not planner.is_read_once(source):
        raise Refusal("it is depthwise, but has no sliding window of its own")
    channels = shape[-1]
    taps = matrix.reshape(math.prod(kernel), channels, channels).diagonal(axis1=1, axis2=2)
    if (taps == 1).all() and not inputs.bipolar:
        return window_pool(planner, source, kernel, shape, "QuantAvgPool")
    weights = planner.editor.constant(taps.T.reshape(channels, 1, *kernel), datatype=datatype_of(input_of(node, 1)))
    sizes = {"Dim": list(shape[1:3]), "Channels": channels, "Kernel": list(kernel)}
    return planner.layer("VVAU", [source, weights], shape, PE=channels, ActVal=0, noActivation=1, **sizes)


def selection(planner: Planner, source: ir.Value, channels: np.ndarray, shape: tuple[int, ...]) -> ir.Value:
    """An MVAU that passes these channels on, for what the target has no layer to route."""
    planner.integers(source)
    width = math.prod(shape_of(source)) // math.prod(shape[:-1])
    weights = planner.editor.constant(np.arange(width)[:, None] == channels, datatype="UINT2")
    return mvau(planner, source, weights, shape)


def lookup(planner: Planner, node: ir.Node) -> Choice:
    table, indices = input_of(node), input_of(node, 1)
    if not is_constant(table) or len(shape_of(table)) != 2 or attribute(node, "axis", 0) % 2:
        raise Refusal("it is neither a lookup of rows in a table nor a cut of neighbouring pixels")
    entries, bounds = declared_range(table), declared_range(indices)
    rows, width = shape_of(table)
    if entries is None:
        raise Refusal("its table is not quantized", Cause.FLOAT_WEIGHTS)
    if bounds is None or bounds.min < 0:
        wanted = Range.between(0, rows - 1).datatype
        cause = f"FINN's table takes no negative indices, and its own are not annotated as {wanted}"
        raise Refusal(cause, Cause.SIGNED_INDICES)
    if width * max(entries.bits, 2) > MAX_WORD_BITS:
        raise Refusal(f"a row of its table has more than the {MAX_WORD_BITS} bits of an HLS word", Cause.TOO_WIDE)
    sizes = {"NumEmbeddings": rows, "EmbeddingDim": width, "InputShape": list(shape_of(indices))}
    return Choice([planner.layer("Lookup", [indices, table], shape_of(node.outputs[0]), **sizes)], Role.CORE)
