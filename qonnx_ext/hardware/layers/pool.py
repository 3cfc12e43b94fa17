"""The layers that take the maximum or the sum over pixels."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.values import attribute, describe, input_of, producer_of, set_attributes
from qonnx_ext.hardware.datatypes import OutputType, Typing, range_of_type, type_of
from qonnx_ext.hardware.fabric import Fabric, Resources
from qonnx_ext.hardware.layers.routing import Routing
from qonnx_ext.hardware.record import Layer, record_of
from qonnx_ext.hardware.schedule import EVERY_CYCLE, Schedule, gather_then_give, loops
from qonnx_ext.ops.ranges import Range, declared_range
from qonnx_ext.ops.windows import pool_sum_bits


@record_of("Pool")
class Pool(Layer):
    """Reduces depthwise windows: to their maximum, or as QuantAvgPool to their sum shifted right by `Size`."""

    input_types = ("InputDataType",)
    output_type = "OutputDataType"
    passes_bits_on = is_measured = True
    reads_depthwise_windows = True

    @classmethod
    def datatypes(cls, typing: Typing, node: ir.Node) -> OutputType:
        bounds = typing.range_of(input_of(node))
        if bounds is not None and max(bounds.low.size, bounds.high.size) > 1:
            low, high = (end.reshape(-1, attribute(node, "Channels")) for end in (bounds.low, bounds.high))
            bounds = Range.between(low.min(axis=0), high.max(axis=0))  # of each channel, over all taps
        if attribute(node, "Function") == "MaxPool":
            return bounds, type_of(input_of(node))
        if attribute(node, "Function") == "QuantAvgPool" and bounds is not None:
            return _shifted_sums(typing, node, bounds)
        return declared_range(node.outputs[0]), type_of(node.outputs[0])

    def schedule(self) -> Schedule:
        taps = self.input_words() // self.output_words()
        return Schedule(self.input_words(), [EVERY_CYCLE], [loops(step=taps, start=taps - 1)], stages=2)

    def resources(self, fabric: Fabric) -> Resources:
        """Two nested loops, in which each PE has an adder or a comparator, and a register that starts anew."""
        bits = self.pe * max(self.inputs[0].element_bits, self.attributes.get("AccumBits", 0))
        return fabric.logic(hls_layer=2, adder_bit=bits, register_bit=3 * bits)


@record_of("GlobalAccPool")
class GlobalAccPool(Layer):
    """Sums each channel over all pixels of a square image."""

    @classmethod
    def datatypes(cls, typing: Typing, node: ir.Node) -> OutputType:
        _, height, width = attribute(node, "numInputVectors")
        if height != width:
            raise ModelError(f"{describe(node)} would sum {height} x {height} of its {height} x {width} pixels")
        pixels = Range.between(height * width, height * width)
        return typing.integers(node) * pixels, (range_of_type(type_of(input_of(node))) * pixels).datatype

    def schedule(self) -> Schedule:
        images = self.inputs[0].shape[0]
        return gather_then_give(images, self.input_words() // images, self.output_words() // images)

    def resources(self, fabric: Fabric) -> Resources:
        pixels, folds = math.prod(self.attributes["numInputVectors"]), self.attributes["NumChannels"] // self.pe
        bits = self.pe * (self.inputs[0].element_bits + pixels.bit_length())
        sums = fabric.memory(folds, bits, "distributed", is_dual_port=True)
        return sums + fabric.logic(hls_layer=2, adder_bit=bits, register_bit=3 * bits)


@record_of("StreamingMaxPool")
class StreamingMaxPool(Routing):
    """FINN main's maximum over windows that tile an image. PE counts only for a signal: an image moves by pixels."""

    input_types = ("dataType",)
    parallelism = "PE"

    def input_elements(self, port: int) -> int:
        return self.pe if 1 in self.attributes["ImgDim"] else self.inputs[0].channels

    output_elements = input_elements

    def schedule(self) -> Schedule:
        """It reads the pixels under a row of windows, or under one window of a signal, before it writes."""
        sizes, kernel = self.attributes["ImgDim"], self.attributes["PoolDim"]
        folds = self.inputs[0].channels // self.input_elements(0)
        if 1 in sizes:
            reads, writes = math.prod(kernel) * folds, folds
        else:
            reads, writes = kernel[0] * sizes[1], sizes[1] // kernel[1]
        # A signal's last window may be short, or be followed by pixels that no window reaches.
        rounds = max(self.output_words() // writes, math.ceil(self.input_words() / reads))
        return gather_then_give(rounds, reads, writes)

    def resources(self, fabric: Fabric) -> Resources:
        """It keeps the largest values of a row of windows, in one memory for each channel that it takes at once."""
        sizes, channels = self.attributes["ImgDim"], self.attributes["NumChannels"]
        elements, bits = self.pe if 1 in sizes else channels, self.inputs[0].element_bits
        words = channels // elements if 1 in sizes else sizes[1] // self.attributes["PoolDim"][1]
        each = fabric.memory(words, bits) + fabric.logic(adder_bit=bits, register_bit=3 * bits)
        return fabric.logic(hls_layer=4) + each * elements


def _shifted_sums(typing: Typing, node: ir.Node, bounds: Range) -> OutputType:
    """The hardware shifts by `Size`, and FINN's Python model by what the two datatypes imply. These must agree."""
    declared = range_of_type(type_of(input_of(node)))
    taps, shift = math.prod(attribute(node, "KernelSize")), attribute(node, "Size")
    implied_bits = pool_sum_bits(declared.bits, taps)
    overflows = bounds.min * taps < -(2 ** (implied_bits - 1))  # that width is one bit short of some signed sums
    sum_bits = max(implied_bits + overflows, shift + 2)
    if shift == 0:  # then they agree on any width, also on one that the branch below has asked for
        sum_bits = max(sum_bits, attribute(node, "AccumBits", 0))
    elif sum_bits != implied_bits:  # one Pool takes the sums, and this one only shifts them
        (sums,) = typing.editor.copy(node, node.inputs, Size=0, AccumBits=sum_bits)
        typing.visit(producer_of(sums))
        typing.editor.set_input(node, 0, sums)
        set_attributes(node, {"KernelSize": [1, 1]})
        return Pool.datatypes(typing, node)
    set_attributes(node, {"AccumBits": sum_bits})
    low, high = (np.floor(end * taps / 2**shift) for end in (bounds.low, bounds.high))
    return Range.between(low, high), f"{'INT' if declared.min < 0 else 'UINT'}{sum_bits - shift}"
