"""Layers for matrix products and embedding tables."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.values import Shape, datatype_of, input_of, inputs_of, is_constant, shape_of
from qonnx_ext.hardware.layers.matrix import MAX_HLS_FOLDS
from qonnx_ext.hardware.selection.choice import Choice, Planner, Role
from qonnx_ext.hardware.selection.rules.images import padding_layer, pool_layer
from qonnx_ext.lowering.products import depthwise_kernel, require_embedding, weight_matrix
from qonnx_ext.ops.ranges import declared_bits, declared_range
from qonnx_ext.targets import MAX_INTEGER_BITS, MAX_WORD_BITS, Fault

_SIMD_HEADROOM = 8  # a padded width also has divisors up to so many times the least SIMD


def matmul(planner: Planner, node: ir.Node) -> Choice:
    (source, weights), output = inputs_of(node), node.outputs[0]
    planner.integers(source)
    if not is_constant(weights) and not is_constant(source):
        return Choice([_product_of_activations(planner, node)], Role.CORE)
    matrix = weight_matrix(node)
    if (sums := declared_range(output)) and sums.bits > MAX_INTEGER_BITS:
        raise Refusal(f"its sums have {sums.bits} bits, more than {MAX_INTEGER_BITS}", Cause.TOO_WIDE)
    if (kernel := depthwise_kernel(node)) is not None:
        return Choice([_depthwise(planner, node, kernel, matrix)], Role.CORE)
    is_xnor = node.op_type == "XnorPopcountMatMul"
    try:
        result = _mvau(planner, source, weights, shape_of(output), binaryXnorMode=int(is_xnor))
    except Refusal:  # no folding suits its width
        has_no_zero = is_xnor or planner.integers(source).bipolar
        if has_no_zero or Fault.CONVERTS_WITHIN_VECTORS in planner.target.faults:
            raise
        result = _mvau_of_padded_vectors(planner, node, matrix)
    return Choice([result], Role.CORE)


def _mvau_of_padded_vectors(planner: Planner, node: ir.Node, matrix: np.ndarray) -> ir.Value:
    """Pad a width such as 1031, which no usable SIMD divides. Each vector becomes a row of an image for FMPadding."""
    (source, weights), shape, width = inputs_of(node), shape_of(node.outputs[0]), len(matrix)
    least_simd = math.ceil(width / MAX_HLS_FOLDS)
    missing = -width % (_SIMD_HEADROOM * least_simd)
    rows = (1, math.prod(shape[:-1]), width, 1)
    if planner.has("Reshape"):
        image = reshape_layer(planner, source, rows)
    else:
        image = selecting_mvau(planner, source, np.array([0]), rows)
    # The added weights meet only zeros. Repeating the last ones keeps the datatype.
    longer = planner.editor.constant(np.pad(matrix, ((0, missing), (0, 0)), "edge"), datatype=datatype_of(weights))
    return _mvau(planner, padding_layer(planner, image, (0, 0, 0, missing)), longer, shape, binaryXnorMode=0)


def reshape_layer(planner: Planner, source: ir.Value, shape: Shape) -> ir.Value:
    if shape == shape_of(source):
        return source
    return planner.layer("Reshape", [source], shape, inp_shape=list(shape_of(source)), out_shape=list(shape))


def selecting_mvau(planner: Planner, source: ir.Value, channels: np.ndarray, shape: Shape) -> ir.Value:
    """Add an MVAU that only passes these channels on, for what the target has no layer to route."""
    planner.integers(source)
    width = math.prod(shape_of(source)) // math.prod(shape[:-1])
    weights = planner.editor.constant(np.arange(width)[:, None] == channels, datatype="UINT2")
    return _mvau(planner, source, weights, shape)


def lookup(planner: Planner, node: ir.Node) -> Choice:
    table, indices = inputs_of(node)
    require_embedding(node, indices)
    rows, width = shape_of(table)
    if width * max(declared_bits(table), 2) > MAX_WORD_BITS:
        raise Refusal(f"a row of its table has more than the {MAX_WORD_BITS} bits of an HLS word", Cause.TOO_WIDE)
    sizes = {"NumEmbeddings": rows, "EmbeddingDim": width, "InputShape": list(shape_of(indices))}
    return Choice([planner.layer("Lookup", [indices, table], shape_of(node.outputs[0]), **sizes)], Role.CORE)


def _mvau(planner: Planner, source: ir.Value, weights: ir.Value, shape: Shape, **settings: Any) -> ir.Value:
    sizes = {"MW": shape_of(weights)[-2], "MH": shape[-1], "numInputVectors": list(shape[:-1])}
    if Fault.STALLED_MVU_LOSES_INPUT in planner.target.faults and not planner.options.keeps_stock_layers:
        settings["preferred_impl_style"] = "hls"
    return planner.layer("MVAU", [source, weights], shape, SIMD=1, PE=1, ActVal=0, noActivation=1, **sizes, **settings)


def _product_of_activations(planner: Planner, node: ir.Node) -> ir.Value:
    source, weights = inputs_of(node)
    planner.integers(weights)
    if not planner.target.has_dynamic_weights:
        raise Refusal("it multiplies two activations, which only the MVAU of finn-plus can", Cause.NEWER_FINN)
    # The weight port is folded by the first two axes, so any other rank fails in InsertFIFO.
    if len(shape_of(source)) != 4 or shape_of(source)[:2] != shape_of(weights)[:-2]:
        raise Refusal("it multiplies two activations of which one is broadcast")
    return _mvau(planner, source, weights, shape_of(node.outputs[0]), mem_mode="dynamic")


def _depthwise(planner: Planner, node: ir.Node, kernel: Shape, matrix: np.ndarray) -> ir.Value:
    """Add a VVAU with the diagonals of the matrix, or a Pool if it only sums."""
    source, shape = input_of(node), shape_of(node.outputs[0])
    if not planner.is_read_once(source):
        raise Refusal("it is depthwise, but has no sliding window of its own")
    channels = shape[-1]
    taps = matrix.reshape(math.prod(kernel), channels, channels).diagonal(axis1=1, axis2=2)
    if (taps == 1).all() and not planner.integers(source).bipolar:
        return pool_layer(planner, source, kernel, shape, "QuantAvgPool")
    weights = planner.editor.constant(taps.T.reshape(channels, 1, *kernel), datatype=datatype_of(input_of(node, 1)))
    sizes = {"Dim": list(shape[1:3]), "Channels": channels, "Kernel": list(kernel)}
    return planner.layer("VVAU", [source, weights], shape, PE=channels, ActVal=0, noActivation=1, **sizes)
