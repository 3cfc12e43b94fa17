"""Quantizers whose input is on their grid already."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.refusal import Refusal
from qonnx_ext.graph.values import input_of
from qonnx_ext.ops.arrays import varying_axes
from qonnx_ext.ops.movement import is_movement, move_parameter
from qonnx_ext.ops.quantizers import Quantizer, is_integer_quantizer, read_quantizer
from qonnx_ext.ops.traits import Trait, has_trait

_MAX_VALUES_TRIED = 2**22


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
    """Equal scales are not enough: with FLOOR, `(k * s) / s` may fall just short of `k`. So try each level."""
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
