"""The cost by which the plan chooses: bits of constants, and bit operations a frame. Counts, not synthesis results."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from qonnx_ext.graph.values import Shape, attribute
from qonnx_ext.hardware.design import Design
from qonnx_ext.hardware.record import read_layer
from qonnx_ext.ops.ranges import FLOAT_BITS

_MAX_FUSED_STEPS = 15  # up to here a comparator per step is smaller than the pipeline of a layer that searches
_THRESHOLDS_WORTH_A_LAYER = 128
_BITS_WORTH_A_REQUANT = 2**15  # what the float multiplier and adder of one PE are taken to be worth in memory


@dataclass(frozen=True)
class Cost:
    memory: int = 0
    work: int = 0

    def __sub__(self, other: Cost) -> Cost:
        return Cost(self.memory - other.memory, self.work - other.work)

    def __str__(self) -> str:
        return f"{max(self.memory, 0):,} bits of memory and {max(self.work, 0):,} bit operations a frame"


def cost_of_graph(graph: ir.Graph) -> Cost:
    layers = Design.of(graph).layers
    return Cost(sum(layer.memory_bits() for layer in layers), sum(layer.bit_operations() for layer in layers))


def is_cheaper_fused(table: Shape, channels: int) -> bool:
    """Tell whether thresholds belong inside the layer before them, which stores and compares all for each channel."""
    rows, steps = table
    repeated_thresholds = (channels - rows) * steps
    return steps <= _MAX_FUSED_STEPS and repeated_thresholds < _THRESHOLDS_WORTH_A_LAYER


def saving_by_requant(thresholding: ir.Node) -> int:
    """Return the bits of memory that a scale and a bias for each channel save, against the layer's thresholds."""
    return read_layer(thresholding).memory_bits() - 2 * FLOAT_BITS * attribute(thresholding, "NumChannels")


def is_worth_a_requant(thresholding: ir.Node) -> bool:
    has_many_steps = attribute(thresholding, "numSteps") > _MAX_FUSED_STEPS
    return has_many_steps and saving_by_requant(thresholding) > _BITS_WORTH_A_REQUANT
