"""Tidies quantizer nodes: one form for their parameters, and none whose input is on their grid already."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.refusal import Refusal
from qonnx_ext.graph.values import constant_of, input_of, inputs_of, is_constant, static_shape
from qonnx_ext.ops.arrays import varying_axes, with_rank
from qonnx_ext.ops.movement import is_movement, move_parameter
from qonnx_ext.ops.quantizers import (
    Quantizer,
    aligned_parameter,
    is_integer_quantizer,
    is_qonnx_quantizer,
    read_quantizer,
)
from qonnx_ext.ops.traits import Trait, has_trait

_MAX_VALUES_TRIED = 2**22


def normalize_quant_parameters(editor: Editor) -> None:
    """Make each parameter that does not vary a scalar, and give any other the rank of the tensor that it applies to."""
    broadcast_quantizer_inputs(editor)
    for node in filter(is_qonnx_quantizer, editor.nodes()):
        shape = input_of(node).shape
        if shape is None or shape != node.outputs[0].shape:
            continue
        for position, value in enumerate(inputs_of(node)[1:], start=1):
            if is_constant(value) and static_shape(value) != ():
                data = aligned_parameter(node, position)
                data = with_rank(data, len(shape)) if data.ndim else data
                if data.shape != static_shape(value):
                    editor.set_input(node, position, editor.constant(data, None))


def broadcast_quantizer_inputs(editor: Editor) -> None:
    """Give a quantizer's input the shape of its result. A `[1, C]` scale on a bias, for one, makes them differ."""
    for node in filter(is_qonnx_quantizer, editor.nodes()):
        source, shape = input_of(node), static_shape(node.outputs[0])
        if shape is None or static_shape(source) in (None, shape):
            continue
        if (data := constant_of(source)) is not None:
            editor.set_input(node, 0, editor.constant(np.broadcast_to(data, shape), None))
        else:
            editor.set_input(node, 0, editor.add("Expand", [source, editor.constant(shape, np.int64)], shape))


def remove_redundant_quantizers(editor: Editor) -> None:
    """Follow each quantizer's grid through data movement and MaxPool. Drop a later one if it keeps every value."""
    grids: dict[ir.Value, Quantizer] = {}
    for node in editor.nodes():
        with editor.noting_refusal(node, "ends the search for redundant quantizers"):
            if is_integer_quantizer(node):
                quantizer = read_quantizer(node)
                grids[node.outputs[0]] = quantizer
                if quantizer.source in grids and _keeps_every_value(quantizer, grids[quantizer.source]):
                    editor.replace(node.outputs[0], quantizer.source)
            elif node.inputs and node.inputs[0] in grids:
                _follow(node, grids)


def _follow(node: ir.Node, grids: dict[ir.Value, Quantizer]) -> None:
    """Record the grid of a node's results, if they hold only values of its first input."""
    grid, shape = grids[input_of(node)], input_of(node).shape
    if is_movement(node):
        for index, output in enumerate(node.outputs):
            scale, zero_point = (move_parameter(node, p, index) for p in (grid.scale, grid.zero_point))
            grids[output] = replace(grid, scale=scale, zero_point=zero_point)
    elif has_trait(node, Trait.MAXIMUM) and has_trait(node, Trait.CHANNELS_FIRST) and shape is not None:
        axes = varying_axes(grid.scale, len(shape)) | varying_axes(grid.zero_point, len(shape))
        if axes <= {0, 1}:
            grids[node.outputs[0]] = grid


def _keeps_every_value(quantizer: Quantizer, grid: Quantizer) -> bool:
    """Try the quantizer on each level of the grid.

    Equal scales are not enough: with FLOOR, `(k * s) / s` may fall just short of `k`.
    """
    if grid.range is None or quantizer.range is None:
        return False
    parameters = (grid.scale, grid.zero_point, quantizer.step, quantizer.scale, quantizer.zero_point)
    others = (quantizer.input_zero_point, quantizer.range.low, quantizer.range.high)
    shape = np.broadcast_shapes(*(parameter.shape for parameter in (*parameters, *others)))
    if math.prod(shape) * (grid.range.max - grid.range.min + 1) > _MAX_VALUES_TRIED:
        raise Refusal(f"more than {_MAX_VALUES_TRIED} values would have to be tried")
    levels = np.arange(grid.range.min, grid.range.max + 1, 2 if grid.range.bipolar else 1, dtype=np.float32)
    values = grid.dequantize(levels.reshape(-1, *[1] * len(shape)))
    return bool((quantizer(values) == values).all())
