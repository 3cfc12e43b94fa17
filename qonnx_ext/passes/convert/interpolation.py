"""Converts linear interpolation between two layers to layers with integer weights."""

from __future__ import annotations

from fractions import Fraction

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.refusal import Refusal
from qonnx_ext.graph.runner import run
from qonnx_ext.graph.values import attribute, input_of, is_op, set_attributes, shape_of, values_read
from qonnx_ext.ops.arrays import along, is_whole
from qonnx_ext.ops.builders import add_nearest_resize, resize_coordinate_mode
from qonnx_ext.ops.layers import LAYERS_AND_GEMM
from qonnx_ext.ops.movement import resize_scales, to_channels_first, to_channels_last
from qonnx_ext.ops.quantizers import add_weights
from qonnx_ext.passes.convert.weights import fold_weights
from qonnx_ext.passes.formats.qdq import convert_qdq_to_quant
from qonnx_ext.scales.sweep import analyse_activations

_CENTERED = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")  # the same for whole factors


def convert_interpolations(editor: Editor) -> None:
    """Convert each linear Resize of scaled integers that a layer follows. Any other is best left to the host."""
    if not any(map(_is_interpolation, editor.graph)):
        return
    quantized = _interpolations_of_integers(editor)
    before_layers: set[ir.Value] = set()
    for node in reversed(editor.graph):
        if is_op(node, *LAYERS_AND_GEMM) or not before_layers.isdisjoint(node.outputs):
            before_layers.update(values_read(node))
    for node in filter(_is_interpolation, editor.nodes()):
        if node.outputs[0] in before_layers and node.outputs[0].name in quantized:
            with editor.noting_refusal(node, "is not converted to layers"):
                editor.replace(node.outputs[0], _as_layers(editor, node))


def _is_interpolation(node: ir.Node) -> bool:
    return is_op(node, "Resize", "Upsample") and attribute(node, "mode") == "linear"


def _interpolations_of_integers(editor: Editor) -> set[str | None]:
    """Return the output names of the interpolations that read scaled integers.

    In the copy that is analysed, each of them repeats pixels instead, so that the integers reach the next one.
    """
    copy, _ = editor.fork()
    names = {node.outputs[0].name for node in copy.graph if _is_interpolation(node)}
    for node in filter(_is_interpolation, copy.graph):
        set_attributes(node, {"mode": "nearest"})
    run(copy, fold_weights, convert_qdq_to_quant)
    analysis = analyse_activations(copy)
    results = [node.outputs[0] for node in copy.graph if node.outputs[0].name in names]
    return {value.name for value in results if analysis.integers_if_any(value)}


def _as_layers(editor: Editor, node: ir.Node) -> ir.Value:
    scales, source = resize_scales(node), input_of(node)
    mode = resize_coordinate_mode(node)
    if mode not in (*_CENTERED, "asymmetric", "align_corners") or attribute(node, "antialias"):
        raise Refusal("it crops, filters or shifts the image")
    if not is_whole(scales) or scales.min() < 1:
        raise Refusal("its factors are not whole numbers")
    factors = tuple(map(int, scales))
    if len(factors) in (3, 4) and factors[:2] == (1, 1):
        return _upsampled(editor, source, factors[2:], mode)
    if len(factors) == 4 and factors[0] == factors[3] == 1:
        return to_channels_last(editor, _upsampled(editor, to_channels_first(editor, source), factors[1:3], mode))
    raise Refusal("it does not resize the one or two axes of an image")


def _upsampled(editor: Editor, image: ir.Value, factors: tuple[int, ...], mode: str) -> ir.Value:
    sizes = shape_of(image)
    axes = {axis: factor for axis, factor in enumerate(factors, start=2) if factor > 1}
    if mode == "align_corners":
        for axis, factor in axes.items():
            image = _by_matrix(editor, image, axis, factor)
        return image
    image = add_nearest_resize(editor, image, (1, 1, *factors))
    for axis, factor in axes.items():
        if sizes[axis] > 1:
            image = _smoothed(editor, image, axis, factor, is_centered=mode in _CENTERED)
    return image


def _smoothed(editor: Editor, repeated: ir.Value, axis: int, factor: int, is_centered: bool) -> ir.Value:
    """Turn each jump between repeated pixels into a ramp, by adding a convolution of the jumps.

    Interpolation continues the border pixels, and hardware pads only with zeros. But beyond the border the jumps are
    zero, so this form is exact there too.
    """
    jumps = _filtered(editor, repeated, axis, np.array([-1, 1]), (0, 0))
    distances = np.arange(factor, -factor, -1)  # of a result from the last pixel before a jump
    # The interpolated ramp and the jump of the repeated pixels, both in so many parts of the jump's height.
    parts = 2 * factor if is_centered else factor
    ramp = np.clip((2 * distances if is_centered else distances) - 1 + factor, 0, parts)
    corrections = ramp - np.where(distances > 0, parts, 0)
    first, last = np.flatnonzero(corrections)[[0, -1]]
    common = int(np.gcd.reduce([*corrections, parts]))
    pads = (int(distances[first]), 1 - int(distances[last]))
    ramps = _filtered(editor, jumps, axis, corrections[first : last + 1] // common, pads)
    total = editor.add("Add", [editor.add("Mul", [repeated, editor.constant(parts // common)]), ramps])
    return editor.add("Mul", [total, editor.constant(common / parts)])


def _filtered(editor: Editor, x: ir.Value, axis: int, taps: np.ndarray, pads: tuple[int, int]) -> ir.Value:
    """Add a depthwise convolution along one axis."""
    shape = list(shape_of(x))
    weights = along(taps, axis, len(shape)).repeat(shape[1], axis=0)
    amounts = np.zeros((2, len(shape) - 2), int)
    amounts[:, axis - 2] = pads
    shape[axis] += sum(pads) - len(taps) + 1
    inputs = [x, add_weights(editor, weights, 1)]
    return editor.add("Conv", inputs, tuple(shape), group=shape[1], pads=amounts.reshape(-1).tolist())


def _by_matrix(editor: Editor, x: ir.Value, axis: int, factor: int) -> ir.Value:
    """Interpolate one axis by a MatMul, since with aligned corners the weights differ from pixel to pixel."""
    shape = shape_of(x)
    size, order = shape[axis], list(range(len(shape)))
    step = Fraction(size - 1, size * factor - 1)
    distances = np.abs(np.arange(size * factor) * step.numerator - np.arange(size)[:, None] * step.denominator)
    weights = add_weights(editor, np.maximum(step.denominator - distances, 0), 1 / step.denominator)
    order[axis], order[-1] = order[-1], order[axis]
    is_last = axis == len(shape) - 1
    rows = x if is_last else editor.transpose(x, order)
    product = editor.add("MatMul", [rows, weights], (*shape_of(rows)[:-1], size * factor))
    return product if is_last else editor.transpose(product, order)
