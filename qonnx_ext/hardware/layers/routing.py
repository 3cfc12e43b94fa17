"""The layers that compute nothing: they copy, pad, cut, split or join streams."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.values import input_of, inputs_of, set_attributes, shape_of
from qonnx_ext.hardware.datatypes import OutputType, Typing, range_of_type, type_of
from qonnx_ext.hardware.fabric import Fabric, Resources
from qonnx_ext.hardware.record import Folding, Layer, record_of
from qonnx_ext.hardware.schedule import EVERY_CYCLE, Schedule, Timetable, loops, repeated
from qonnx_ext.ops.ranges import Range
from qonnx_ext.targets import Fault


class Routing(Layer):
    """A layer whose outputs have the datatype of its input. Most take and give SIMD channels in a cycle."""

    parallelism = "SIMD"
    passes_bits_on = takes_bipolar = True

    @classmethod
    def datatypes(cls, typing: Typing, node: ir.Node) -> OutputType:
        bounds = typing.range_of(input_of(node), channels=shape_of(node.outputs[0])[-1])
        return bounds and cls.output_range(bounds), type_of(input_of(node))

    @classmethod
    def output_range(cls, inputs: Range) -> Range:
        return inputs


class _WholePixelsOnMain(Layer):
    """A layer that has no SIMD on FINN main, and there moves all channels of a pixel in one word."""

    parallelism = "SIMD"

    def limits(self) -> Folding:
        return super().limits() if "SIMD" in self.attributes else {}

    def input_elements(self, port: int) -> int:
        return self.attributes.get("SIMD", self.inputs[port].channels)

    def output_elements(self, port: int) -> int:
        return self.attributes.get("SIMD", self.outputs[port].channels)


@record_of("DuplicateStreams")
class DuplicateStreams(Routing):
    parallelism = "PE"
    is_measured = True

    def schedule(self) -> Schedule:
        return replace(self.word_by_word(), restarts=False)

    def resources(self, fabric: Fabric) -> Resources:
        """Vitis puts a register slice on each port."""
        return fabric.logic(hls_layer=1, register_bit=self.input_width(0) * (1 + len(self.outputs)))


@record_of("Reshape")
class Reshape(Routing):
    input_types = ("dtype",)
    parallelism = "PE"

    def schedule(self) -> Schedule:
        return self.word_by_word(rtl_latency=0)  # it is only wires


@record_of("Crop")
class Crop(Routing):
    input_types = ("DataType",)
    rtl_fault = Fault.STALLED_CROP_LOSES_WORD

    def schedule(self) -> Schedule:
        height, width = self.attributes["ImgDim"]
        north, south, west, east = (self.attributes[f"Crop{side}"] for side in ("North", "South", "West", "East"))
        kept = _inner_pixels(self, (max(height, 1), width), (north, west, south, east))
        schedule = replace(self.word_by_word(stages=4), restarts=False)
        return replace(schedule, iterations=self.input_words(), written=[kept])


@record_of("UpsampleNearestNeighbour")
class UpsampleNearestNeighbour(_WholePixelsOnMain, Routing):
    """Repeats each pixel of an image."""

    def schedule(self) -> Schedule:
        """It takes a pixel when it first gives it. No depth counts on the row that newer libraries fetch ahead."""
        (*_, height, width, _), (*_, new_height, new_width, _) = self.inputs[0].shape, self.outputs[0].shape
        folds = self.inputs[0].channels // self.input_elements(0)
        is_from_main = "SIMD" not in self.attributes
        rows = -(-np.arange(height) * new_height // height)
        columns = -(-np.arange(width) * new_width // width)
        if is_from_main and height > 1 and width > 1:  # it reads a row of an image without a pause
            columns = np.arange(width)
        pixels = repeated((rows[:, None] * new_width + columns).ravel(), step=new_height * new_width)

        def needed(words: np.ndarray) -> np.ndarray:
            return pixels(words // folds) * folds + words % folds

        return Schedule(self.output_words(), [needed], [EVERY_CYCLE], stages=6, restarts=is_from_main)

    def resources(self, fabric: Fabric) -> Resources:
        """It keeps a row of the image. FINN main's has no SIMD, and names the row's length differently."""
        channels, pixels = self.attributes["NumChannels"], self.attributes.get("WI") or self.attributes["IFMDim"]
        elements = self.attributes.get("SIMD", channels)
        bits = elements * self.inputs[0].element_bits
        row = fabric.memory(pixels * channels // elements, bits, is_dual_port=True)
        return row + fabric.logic(hls_layer=3, register_bit=3 * bits)


@record_of("FMPadding", "FMPadding_Pixel")
class FMPadding(Routing):
    """Puts zeros around an image or, as FMPadding_Pixel, between its pixels."""

    is_measured = True

    @classmethod
    def output_range(cls, inputs: Range) -> Range:
        return inputs.with_zero()

    def schedule(self) -> Schedule:
        height, width = self.attributes["ImgDim"]
        new_height, new_width = self.outputs[0].shape[-3:-1]
        if "Padding" in self.attributes:
            needed = _inner_pixels(self, (new_height, new_width), self.attributes["Padding"])
        else:
            (down, across), folds = self.attributes["Stride"], self.inputs[0].channels // self.simd
            row = new_width * folds
            needed = loops((height, down * row), (width, across * folds), (folds, 1), step=new_height * row)
        return replace(self.word_by_word(), needed=[needed])

    def resources(self, fabric: Fabric) -> Resources:
        """Counters for the row, the column and the fold, and a multiplexer for the zeros."""
        return fabric.logic(hls_layer=1, register_bit=self.input_width(0))


@record_of("StreamingSplit")
class StreamingSplit(Routing):
    """Shares the channels of each vector out among its outputs."""

    @classmethod
    def output_range(cls, inputs: Range) -> Range:
        return inputs.hull()

    def schedule(self) -> Schedule:
        turns = _in_turn([tensor.channels // self.simd for tensor in self.outputs])
        return Schedule(self.input_words(), [EVERY_CYCLE], turns, stages=2)


@record_of("StreamingConcat")
class StreamingConcat(_WholePixelsOnMain):
    """Joins the vectors of several streams."""

    input_types = ()

    @classmethod
    def datatypes(cls, typing: Typing, node: ir.Node) -> OutputType:
        inputs = inputs_of(node)
        covering = range_of_types(inputs)
        parts = [(typing.range_of(value) or covering, shape_of(value)[-1]) for value in inputs]
        low = np.concatenate([np.broadcast_to(bounds.low, channels) for bounds, channels in parts])
        high = np.concatenate([np.broadcast_to(bounds.high, channels) for bounds, channels in parts])
        if typing.options.target.mixes_concat_types:
            node.attributes["inputDataTypes"] = ir.AttrStrings("inputDataTypes", list(map(type_of, inputs)))
        else:
            typing.widen_inputs(node, covering.datatype)
            set_attributes(node, {"inputDataType": covering.datatype})
        return Range.between(low, high), covering.datatype

    def schedule(self) -> Schedule:
        if "SIMD" not in self.attributes:  # FINN main's joins one word of each input
            return self.word_by_word()
        turns = _in_turn([tensor.channels // self.simd for tensor in self.inputs])
        return Schedule(self.output_words(), turns, [EVERY_CYCLE], stages=2)

    def resources(self, fabric: Fabric) -> Resources:
        """It chooses among its inputs or, on FINN main, passes a pixel of each on."""
        elements = self.attributes.get("ElemsPerStream") or [self.simd] * len(self.inputs)
        return fabric.logic(hls_layer=1, register_bit=sum(elements) * self.outputs[0].element_bits)


def _inner_pixels(layer: Layer, image: Sequence[int], margins: Sequence[int]) -> Timetable:
    """Make the timetable of the pixels inside margins at the top, left, bottom and right of an image."""
    (height, width), (top, left, bottom, right) = image, margins
    folds = layer.inputs[0].channels // layer.simd
    row, start = width * folds, (top * width + left) * folds
    return loops((height - top - bottom, row), ((width - left - right) * folds, 1), step=height * row, start=start)


def _in_turn(counts: list[int]) -> list[Timetable]:
    """Make the timetables of ports that move so many words each, one port after the other."""
    starts = itertools.accumulate(counts, initial=0)
    return [loops((count, 1), step=sum(counts), start=start) for count, start in zip(counts, starts)]


def range_of_types(values: list[ir.Value]) -> Range:
    """Return the smallest range that holds the datatypes of all these tensors."""
    ranges = [range_of_type(type_of(value)) for value in values]
    return Range.between(min(bounds.min for bounds in ranges), max(bounds.max for bounds in ranges))
