"""The layers that compute nothing: they copy, pad, cut, reorder, split or join streams."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.values import input_of, inputs_of, set_attributes, shape_of
from qonnx_ext.hardware.datatypes import OutputType, Typing, range_of_type, type_of
from qonnx_ext.hardware.record import Folding, Layer, record_of
from qonnx_ext.ops.ranges import Range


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


@record_of("Reshape")
class Reshape(Routing):
    input_types = ("dtype",)
    parallelism = "PE"


@record_of("Crop")
class Crop(Routing):
    input_types = ("DataType",)


@record_of("UpsampleNearestNeighbour")
class UpsampleNearestNeighbour(_WholePixelsOnMain, Routing):
    """Repeats each pixel of an image."""


@record_of("FMPadding", "FMPadding_Pixel")
class FMPadding(Routing):
    """Puts zeros around an image or, as FMPadding_Pixel, between its pixels."""

    @classmethod
    def output_range(cls, inputs: Range) -> Range:
        return inputs.with_zero()


@record_of("StreamingSplit")
class StreamingSplit(Routing):
    """Shares the channels of each vector out among its outputs."""

    @classmethod
    def output_range(cls, inputs: Range) -> Range:
        return inputs.hull()


@record_of("Shuffle")
class Shuffle(Routing):
    """Reshapes, transposes and reshapes again. FINN later makes a chain of InnerShuffle and OuterShuffle of it."""

    input_types = ("data_type",)
    is_decomposed_by_finn = True

    @classmethod
    def output_range(cls, inputs: Range) -> Range:
        return inputs.hull()

    def limits(self) -> Folding:
        transposed = [self.attributes[name][-1] for name in ("transpose_in_shape", "transpose_out_shape")]
        return {"SIMD": math.gcd(super().limits()["SIMD"], *transposed)}

    def cycles(self) -> None:
        return None  # they depend on that chain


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


def range_of_types(values: list[ir.Value]) -> Range:
    """Return the smallest range that holds the datatypes of all these tensors."""
    ranges = [range_of_type(type_of(value)) for value in values]
    return Range.between(min(bounds.min for bounds in ranges), max(bounds.max for bounds in ranges))
