"""The plan's choices between layers, priced by the resource model.

They go by a typical part and a slow folding, and not by the build's. So the layers are the same at every frame rate and
on every board: `explain` can foretell them, and a folding file stays valid.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qonnx_ext.hardware.boards import TYPICAL_FPGA, TYPICAL_TOTALS
from qonnx_ext.hardware.candidates import Scope, implemented
from qonnx_ext.hardware.fabric import Resources
from qonnx_ext.hardware.layers.converter import converter_resources
from qonnx_ext.hardware.layers.requant import Requant
from qonnx_ext.hardware.layers.thresholding import Thresholding
from qonnx_ext.hardware.nodes import FLOAT
from qonnx_ext.hardware.record import Layer, Tensor, read_layer
from qonnx_ext.hardware.resources import shares_of
from qonnx_ext.ops.ranges import FLOAT_BITS
from qonnx_ext.targets import MAX_WORD_BITS, Options

_LANES = 2  # the PE and the SIMD of a layer with weights, while it is priced
_MATRIX_DSP_WEIGHT = 0.5  # the search spends DSPs on such a layer only while LUTs are scarcer

# The rules by which version 0.2 chose. The folding files that it wrote know the layers that come of them.
_MAX_FUSED_STEPS, _THRESHOLDS_WORTH_A_LAYER, _BITS_WORTH_A_REQUANT = 15, 128, 2**15


def is_cheaper_fused(node: ir.Node, thresholds: np.ndarray, sum_type: str, options: Options) -> bool:
    """Tell whether thresholds belong inside the MVAU or VVAU before them, which then must be in HLS."""
    layer, (rows, steps) = read_layer(node), thresholds.shape
    if options.chooses_by_bits:
        return steps <= _MAX_FUSED_STEPS and (layer.outputs[0].channels - rows) * steps < _THRESHOLDS_WORTH_A_LAYER
    scope = Scope(TYPICAL_FPGA, options.target, MAX_WORD_BITS)
    sums = replace(layer.outputs[0], datatype=sum_type)
    table = Tensor("", (rows, steps), sum_type, ir.tensor(thresholds))
    folding = {name: min(_LANES, limit) for name, limit in layer.limits().items()}
    plain = replace(layer.folded({**folding, "accDataType": sum_type}), style="hls", outputs=(sums,))
    fused = replace(plain, inputs=(*plain.inputs, table))
    thresholding = Thresholding("", "", "Thresholding", "rtl", {}, (sums, table), (sums,))
    wide, narrow = plain.output_width(0), sums.element_bits
    between = scope.shallow_fifo(wide) + converter_resources(scope.fabric, wide, narrow) + scope.shallow_fifo(narrow)
    standalone = _least_price(plain, scope, _MATRIX_DSP_WEIGHT) + _least_price(thresholding, scope) + _price(between)
    return _least_price(fused, scope, _MATRIX_DSP_WEIGHT) <= standalone


def is_worth_a_requant(node: ir.Node, options: Options) -> bool:
    """Tell whether a Thresholding layer costs more than a scale and a bias for each channel, with their arithmetic."""
    layer = read_layer(node)
    if options.chooses_by_bits:
        return layer.attributes["numSteps"] > _MAX_FUSED_STEPS and saving_by_requant(node) > _BITS_WORTH_A_REQUANT
    scope, parameter = Scope(TYPICAL_FPGA, options.target, MAX_WORD_BITS), Tensor("", layer.inputs[1].shape[:1], FLOAT)
    requant = Requant("", "", "Requant", "hls", {}, (layer.inputs[0], parameter, parameter), layer.outputs)
    return _least_price(requant, scope) < _least_price(replace(layer, style="rtl"), scope)


def saving_by_requant(thresholding: ir.Node) -> int:
    """Return the bits of memory that a scale and a bias for each channel save, against the layer's thresholds."""
    layer = read_layer(thresholding)
    return layer.inputs[1].bits - 2 * FLOAT_BITS * layer.attributes["NumChannels"]


def _least_price(layer: Layer, scope: Scope, dsp_weight: float = 1) -> float:
    """Price a layer in the cheapest of the ways in which the search can build it."""
    styled = (replace(layer, style=style) for style in layer.styles(scope.fabric, scope.target))
    return min(_price(way.resources(scope.fabric), dsp_weight) for each in styled for way in implemented(each, scope))


def _price(resources: Resources, dsp_weight: float = 1) -> float:
    """Sum up the shares of a typical part."""
    return sum(shares_of(replace(resources, dsp=resources.dsp * dsp_weight), TYPICAL_TOTALS).values())
