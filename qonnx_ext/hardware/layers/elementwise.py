"""The layers that compute element by element, and the two that normalize a vector in floats."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.values import attribute, constant_of, input_of, inputs_of, producer_of, set_datatype
from qonnx_ext.hardware.datatypes import OutputType, Typing, datatype_for, range_of_type, type_of
from qonnx_ext.hardware.fabric import (
    FLOAT_ADD,
    FLOAT_COMPARE,
    FLOAT_CONVERT,
    FLOAT_DIVIDE,
    FLOAT_EXP,
    FLOAT_MULTIPLY,
    Fabric,
    Resources,
)
from qonnx_ext.hardware.layers.routing import range_of_types
from qonnx_ext.hardware.layers.thresholding import gives_bipolar, table_of
from qonnx_ext.hardware.nodes import FLOAT, kind_of
from qonnx_ext.hardware.record import Folding, Layer, record_of
from qonnx_ext.hardware.schedule import Schedule, Timetable, loops
from qonnx_ext.ops.ranges import FLOAT_BITS, Range, declared_range
from qonnx_ext.targets import Fault, Target

_FLOAT_OPERATORS = {"add": FLOAT_ADD, "sub": FLOAT_ADD, "mul": FLOAT_MULTIPLY, "div": FLOAT_DIVIDE}


class _Arithmetic(Layer):
    @classmethod
    def takes_any_output_type(cls, node: ir.Node) -> bool:
        return True

    @classmethod
    def datatypes(cls, typing: Typing, node: ir.Node) -> OutputType:
        first, second = (_operand_range(typing, node, value) for value in inputs_of(node))
        if first is None or second is None:
            return None, FLOAT
        match attribute(node, "Func", kind_of(node).removeprefix("Elementwise")).lower():
            case "add":
                bounds = first + second
            case "mul":
                bounds = first * second
            case "sub":
                bounds = _difference(typing, node, first, second)
            case "max":
                bounds = Range.between(np.maximum(first.low, second.low), np.maximum(first.high, second.high))
            case _:  # a comparison or a quotient, which someone else has typed
                return declared_range(node.outputs[0]), type_of(node.outputs[0])
        return bounds, typing.output_type_for(node, bounds.hull())

    def resources(self, fabric: Fabric) -> Resources:
        """Each PE has one operator, and a constant operand is a table."""
        total = super().resources(fabric) + self._operator(fabric) * self.pe
        for tensor in (tensor for tensor in self.inputs if tensor.constant is not None):
            elements, style = min(self.pe, tensor.channels), self.attributes.get("ram_style", "auto")
            total += fabric.table(tensor.size // elements, elements * tensor.live_bits, style)
        return total

    def _operator(self, fabric: Fabric) -> Resources:
        function = self.attributes.get("Func", self.kind.removeprefix("Elementwise")).lower()
        narrow, wide = sorted(tensor.element_bits for tensor in self.inputs)
        if self.outputs[0].datatype == FLOAT and any(tensor.datatype == FLOAT for tensor in self.inputs):
            integers = sum(tensor.datatype != FLOAT for tensor in self.streams)
            return _FLOAT_OPERATORS.get(function, FLOAT_COMPARE) + FLOAT_CONVERT * integers
        if function == "mul":  # Vitis gives all but small ones to DSPs
            return fabric.lut_multiplier(narrow, wide) if narrow + wide <= 10 else fabric.dsp_multiplier(narrow, wide)
        return fabric.logic(adder_bit=wide * wide if function == "div" else wide)


@record_of("ElementwiseAdd", "ElementwiseSub", "ElementwiseMul", "ElementwiseDiv", "ElementwiseMax")
class Elementwise(_Arithmetic):
    """Combines two streams, or a stream and a constant, with broadcasting."""

    input_types = ("lhs_dtype", "rhs_dtype")
    output_type = "out_dtype"

    def limits(self) -> Folding:
        return {"PE": self.outputs[0].channels}

    def violations(self, target: Target, readers: Sequence[Layer]) -> Iterator[str]:
        yield from super().violations(target, readers)
        is_broadcast = any(stream.channels == 1 for stream in self.streams)
        if is_broadcast and self.pe == self.outputs[0].channels > 1:
            yield "an operand that is broadcast over the channels is misread where PE takes all channels at once"

    def input_elements(self, port: int) -> int:
        return min(self.pe, self.inputs[port].channels)

    def schedule(self) -> Schedule:
        stages = 10 if self.outputs[0].datatype == FLOAT else 2
        needed = [self._first_uses(port) for port in range(len(self.inputs))]
        return replace(self.word_by_word(stages, rtl_latency=6), needed=needed)

    def _first_uses(self, port: int) -> Timetable:
        """An operand is read in the first round of each loop along which it is broadcast, and then kept."""
        *outer, channels = self.outputs[0].shape
        rounds = [*outer, channels // self.pe]
        *outer, channels = self.inputs[port].shape
        own_rounds = [1] * (len(rounds) - len(outer) - 1) + [*outer, channels // self.input_elements(port)]
        return loops(*((count, math.prod(rounds[axis + 1 :])) for axis, count in enumerate(own_rounds)))

    def resources(self, fabric: Fabric) -> Resources:
        """It also keeps a stream that is broadcast."""
        total, style = super().resources(fabric), self.attributes.get("ram_style", "auto")
        for tensor, shape in zip(self.inputs, (self.attributes["lhs_shape"], self.attributes["rhs_shape"])):
            if tensor.constant is None and math.prod(shape) < math.prod(self.attributes["out_shape"]):
                elements = min(self.pe, shape[-1])
                words = math.prod(shape) // elements
                total += fabric.memory(words, elements * tensor.element_bits, style, is_dual_port=True)
        return total


@record_of("ChannelwiseOp")
class ChannelwiseOp(_Arithmetic):
    """FINN main's layer that adds, or multiplies by, one constant for each channel."""

    input_types = ("inputDataType", "paramDataType")
    output_type = "outputDataType"

    def violations(self, target: Target, readers: Sequence[Layer]) -> Iterator[str]:
        yield from super().violations(target, readers)
        channels = self.outputs[0].channels
        concats = [reader for reader in readers if reader.kind == "StreamingConcat"]
        is_unlike_first_input = any(concat.inputs[0].channels != channels for concat in concats)
        if Fault.WHOLE_CONCAT_WORDS in target.faults and is_unlike_first_input and self.pe != channels:
            yield "before a Concat of unequal widths, PE must take all channels at once"


class _OfTwoStreams(Layer):
    is_measured = True

    def resources(self, fabric: Fabric) -> Resources:
        bits = self.input_width(0)
        return fabric.logic(hls_layer=1, register_bit=3 * bits, adder_bit=bits)


@record_of("AddStreams")
class AddStreams(_OfTwoStreams):
    """FINN main's sum of two streams. It takes both in one datatype, and derives the result's from that."""

    @classmethod
    def datatypes(cls, typing: Typing, node: ir.Node) -> OutputType:
        first, second, shared = _in_one_datatype(typing, node)
        return first + second, (shared + shared).datatype


@record_of("StreamingEltwise")
class StreamingEltwise(_OfTwoStreams):
    """FINN main's difference of two streams. The result has one bit more than they."""

    input_types = ("inputDataType0", "inputDataType1")

    @classmethod
    def datatypes(cls, typing: Typing, node: ir.Node) -> OutputType:
        first, second, shared = _in_one_datatype(typing, node)
        return _difference(typing, node, first, second), f"INT{shared.bits + 1}"


@record_of("LayerNorm")
class LayerNorm(Layer):
    """Normalizes each vector in floats, without gain or bias."""

    output_type = "outputDataType"
    parallelism = "SIMD"
    pause = 0  # the cycles between two vectors
    # Each element is summed, centred, squared, summed again and divided. A vector has a root, and two means.
    each_element = FLOAT_CONVERT + FLOAT_ADD * 3 + FLOAT_MULTIPLY + FLOAT_DIVIDE
    each_vector = FLOAT_ADD * 3 + FLOAT_DIVIDE * 3

    @classmethod
    def datatypes(cls, typing: Typing, node: ir.Node) -> OutputType:
        return None, FLOAT

    def schedule(self) -> Schedule:
        """It needs a whole vector before it gives a word. Of its two buffers for a vector, depths count on one."""
        vector = self.inputs[0].channels // self.simd
        step = vector + self.pause
        needed, written = loops((vector, 0), step=step), loops((vector, 1), step=step)
        taken = loops((vector, 1), step=step, start=-step)
        return Schedule(self.output_words() // vector * step, [needed], [written], [taken], latency=vector, stages=40)

    def resources(self, fabric: Fabric) -> Resources:
        """It is three loops, with a buffer for a vector between each two."""
        words = self.attributes["ifm_dim"][-1] // self.simd
        buffer = fabric.memory(words, self.simd * FLOAT_BITS, is_dual_port=True)
        return super().resources(fabric) * 3 + buffer * 2 + self.each_element * self.simd + self.each_vector


@record_of("HWSoftmax")
class HWSoftmax(LayerNorm):
    """The Softmax of each vector, in floats. Only its attributes tell it from a LayerNorm here."""

    input_types = ("input_data_type",)
    output_type = ""
    pause = 1  # in which its second loop fetches the maximum
    # Each element is compared with the largest, lowered by it, exponentiated, summed and divided.
    each_element = FLOAT_CONVERT + FLOAT_COMPARE + FLOAT_ADD * 2 + FLOAT_EXP + FLOAT_DIVIDE
    each_vector = FLOAT_COMPARE + FLOAT_ADD


def _operand_range(typing: Typing, node: ir.Node, value: ir.Value) -> Range | None:
    """Return an operand's range, or None for floats. An integer constant gets the datatype that just holds it."""
    bounds, data = typing.range_of(value), constant_of(value)
    if data is None or (bounds is None and kind_of(node) != "ChannelwiseOp"):  # that layer has no floats
        return bounds
    is_per_channel = data.size == data.shape[-1]
    bounds = Range.between(data.ravel(), data.ravel()) if is_per_channel else Range.between(data.min(), data.max())
    set_datatype(value, datatype_for(bounds))
    return bounds


def _in_one_datatype(typing: Typing, node: ir.Node) -> tuple[Range, Range, Range]:
    """Widen both streams to one datatype. Return their ranges, and the range of that datatype."""
    first, second = typing.integers(node, port=0), typing.integers(node, port=1)
    datatype = datatype_for(range_of_types(inputs_of(node)))
    typing.widen_inputs(node, datatype)
    return first, second, range_of_type(datatype)


def _difference(typing: Typing, node: ir.Node, first: Range, second: Range) -> Range:
    """Return the range of a difference. It is narrower for two tables of one input, which is how SiLU is quantized."""
    halves = [producer_of(value) for value in inputs_of(node) if kind_of(value.producer()) == "Thresholding"]
    forks = {input_of(half).producer() for half in halves}
    has_one_input = len(halves) == 2 and len(forks) == 1 and kind_of(forks.pop()) == "DuplicateStreams"
    is_fixed = not any(attribute(half, "runtime_writeable_weights") or gives_bipolar(half) for half in halves)
    if has_one_input and is_fixed and (inputs := typing.range_of(input_of(halves[0]))):
        return table_of(halves[0]).range_of_difference(table_of(halves[1]), inputs.hull()).hull()
    return first - second
