"""Requant, the layer that quantizes by a float multiplication and addition in place of thresholds."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import attribute, constant_of, input_of, shape_of
from qonnx_ext.hardware.datatypes import OutputType, Typing, range_of_type
from qonnx_ext.hardware.fabric import FLOAT_ADD, FLOAT_CONVERT, FLOAT_MULTIPLY, NOTHING, Fabric, Resources
from qonnx_ext.hardware.nodes import add_layer, is_rtl, vector_attributes
from qonnx_ext.hardware.record import Layer, record_of
from qonnx_ext.hardware.schedule import Schedule
from qonnx_ext.ops.multithreshold import ThresholdTable
from qonnx_ext.ops.ranges import FLOAT_BITS, Range
from qonnx_ext.targets import Fault


@record_of("Requant")
class Requant(Layer):
    output_type = "outputDataType"
    rtl_fault = Fault.REQUANT_ROUNDS_SCALE

    @classmethod
    def datatypes(cls, typing: Typing, node: ir.Node) -> OutputType:
        inputs, datatype = typing.range_of(input_of(node)), attribute(node, "outputDataType")
        scale, bias = (np.asarray(constant_of(input_of(node, port))).reshape(-1, 1) for port in (1, 2))
        if inputs is None or is_rtl(node) or (scale <= 0).any():
            return range_of_type(datatype), datatype
        function = RequantFunction(scale, bias, clipping_range(datatype, bool(attribute(node, "narrow"))))
        lowest, highest = (function.levels(end.reshape(-1, 1))[:, 0] for end in (inputs.low, inputs.high))
        return Range.between(lowest, highest), datatype

    def schedule(self) -> Schedule:
        return self.word_by_word(stages=12, rtl_latency=6)

    def resources(self, fabric: Fabric) -> Resources:
        """Each PE scales, shifts, rounds and clips: HLS in floats, and RTL in fixed point with one DSP."""
        in_floats = FLOAT_CONVERT * 2 + FLOAT_MULTIPLY + FLOAT_ADD
        arithmetic = Resources(dsp=1) if self.style == "rtl" else in_floats
        tables = sum((fabric.table(max(1, each.size // self.pe), FLOAT_BITS) for each in self.inputs[1:]), NOTHING)
        return super().resources(fabric) + (arithmetic + tables + fabric.logic(adder_bit=FLOAT_BITS)) * self.pe


@dataclass(frozen=True, eq=False)
class RequantFunction:
    """What the HLS layer computes: `round(scale * x + bias)`, clipped to `outputs`.

    Scale and bias are float32 columns, with one row for each channel or one for all.
    """

    scale: np.ndarray
    bias: np.ndarray
    outputs: Range

    def levels(self, x: np.ndarray) -> np.ndarray:
        return self._clipped(np.rint(x.astype(np.float32) * self.scale + self.bias))

    def largest_error(self, table: ThresholdTable, inputs: Range) -> float:
        """Return by how many levels it differs from a table at most, over all inputs and all ways to compute it."""
        rows = max(len(self.scale), len(table.thresholds))
        thresholds = np.broadcast_to(table.thresholds, (rows, table.steps)).astype(np.float64)
        low, high = (np.broadcast_to(end.reshape(-1, 1), (rows, 1)) for end in (inputs.low, inputs.high))
        # Both functions rise, so it is enough to look at the ends, at each threshold and just below it.
        x = np.hstack([low, high, thresholds, thresholds - 1]).clip(low, high)
        wanted = table.lowest + np.stack([np.searchsorted(row, own, "right") for row, own in zip(thresholds, x)])
        x_float32 = x.astype(np.float32)
        unrounded = x_float32.astype(np.float64) * self.scale + self.bias
        results = [
            self.levels(x),
            self._clipped(np.floor(x_float32 * self.scale + self.bias + np.float32(0.5))),  # FINN's Python model
            self._clipped(np.rint(unrounded.astype(np.float32))),  # where the tools fuse the product and the sum
        ]
        errors = np.stack(results) - wanted
        # The layers that follow have datatypes for the table's levels only.
        leaves_range = (errors[..., 0] < 0).any() or (errors[..., 1] > 0).any()
        if leaves_range or np.abs(unrounded).max() >= 2**31 or self._is_misread():
            return np.inf
        return float(np.abs(errors).max())

    def _is_misread(self) -> bool:
        """The generator leaves out a scale that is near 1, and a bias that is near 0."""
        parameters = ((self.scale, 1), (self.bias, 0))
        return any(np.allclose(values, neutral) and (values != neutral).any() for values, neutral in parameters)

    def _clipped(self, levels: np.ndarray) -> np.ndarray:
        return levels.clip(self.outputs.min, self.outputs.max)


def add_requant(editor: Editor, source: ir.Value, function: RequantFunction) -> ir.Value:
    """Add a Requant layer in the HLS style. The RTL prints its scale with six decimals, and uses 17 bits of it."""
    shape, outputs = shape_of(source), function.outputs
    return add_layer(
        editor,
        "Requant",
        [source, editor.constant(function.scale.ravel()), editor.constant(function.bias.ravel())],
        [shape],
        PE=1,
        outputDataType=outputs.datatype,
        narrow=int(outputs.max - outputs.min < 2**outputs.bits - 1),
        preferred_impl_style="hls",
        **vector_attributes(shape),
    )[0]


def clipping_range(datatype: str, is_narrow: bool) -> Range:
    """Return the levels of a Requant layer. Narrow, it lacks a signed type's lowest or an unsigned type's highest."""
    bounds = range_of_type(datatype)
    if not is_narrow:
        return bounds
    return Range.between(bounds.min + 1, bounds.max) if bounds.min < 0 else Range.between(0, bounds.max - 1)
