"""Weights that were quantized and then saved as floats, as constant folding leaves a quantizer that is spelled out."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import attribute, constant_of, input_of, is_op
from qonnx_ext.ops.arrays import along, is_whole
from qonnx_ext.ops.layers import LAYERS_AND_GEMM
from qonnx_ext.ops.quantizers import add_weights

_LEVELS = np.arange(1, 256)  # that the largest weight may have; with its zero point, an 8-bit one reaches 255
_TOLERANCE = 2.0**-22  # the roundings to float32 of this weight, of the largest one and of the scale
_PROBES = 8


def import_weight_grids(editor: Editor) -> None:
    """Weights that are small whole multiples of one scale, or of one for each output channel, get a Quant."""
    for node in editor.nodes(*LAYERS_AND_GEMM):
        weights = None if node.domain else constant_of(input_of(node, 1))
        if weights is None or weights.dtype != np.float32 or weights.ndim < 2 or not np.isfinite(weights).all():
            continue
        scale = None if is_whole(weights) else _scale(weights, _output_axis(node))
        if scale is not None:
            editor.set_input(node, 1, add_weights(editor, np.rint(weights / scale), scale))


def _output_axis(node: ir.Node) -> int:
    if is_op(node, "Conv") or attribute(node, "transB"):
        return 0
    return 1 if is_op(node, "ConvTranspose") else -1


def _scale(weights: np.ndarray, axis: int) -> np.ndarray | None:
    if (step := _step(weights.reshape(-1))) is not None:
        return np.asarray(step)
    steps = []
    for channel in np.moveaxis(weights, axis, 0):
        if (step := _step(channel.reshape(-1))) is None:
            return None
        steps.append(step)
    return along(np.array(steps), axis, weights.ndim)


def _step(weights: np.ndarray) -> np.float32 | None:
    """The largest one that all are multiples of."""
    sizes = np.abs(weights[weights != 0])
    if not sizes.size:
        return np.float32(1)
    steps = (sizes.max() / _LEVELS).astype(np.float32)
    steps = steps[steps >= np.finfo(np.float32).tiny]
    likely = steps[_are_multiples(sizes[:_PROBES], steps[:, None]).all(axis=1)]
    distinct = np.unique(sizes) if likely.size else sizes
    return next((step for step in likely if _are_multiples(distinct, step).all()), None)


def _are_multiples(sizes: np.ndarray, step: np.ndarray) -> np.ndarray:
    levels = sizes.astype(np.float64) / step
    return np.abs(levels - np.rint(levels)) <= _TOLERANCE * levels
