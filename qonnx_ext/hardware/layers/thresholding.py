"""Thresholding, the layer that quantizes by a binary search in a table of thresholds."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.values import attribute, constant_of, input_of, set_attributes
from qonnx_ext.hardware.datatypes import OutputType, Typing, datatype_for, range_of_type, type_of
from qonnx_ext.hardware.fabric import LUT_WORDS, MAX_LUT_MEMORY_WORDS, NOTHING, Fabric, Resources
from qonnx_ext.hardware.nodes import FLOAT, is_rtl
from qonnx_ext.hardware.record import Layer, Settings, record_of
from qonnx_ext.hardware.schedule import Schedule
from qonnx_ext.ops.multithreshold import ThresholdTable
from qonnx_ext.ops.ranges import LARGEST_FLOAT, Range
from qonnx_ext.targets import Fault

_NEVER = 2**30  # a depth that no table has
_ANY_FLOAT = Range.between(-LARGEST_FLOAT, LARGEST_FLOAT / 2)  # the largest stands for a threshold never reached


@record_of("Thresholding")
class Thresholding(Layer):
    input_types = ("inputDataType", "weightDataType")
    output_type = "outputDataType"
    is_measured = True

    @classmethod
    def datatypes(cls, typing: Typing, node: ir.Node) -> OutputType:
        table, inputs = table_of(node), typing.range_of(input_of(node))
        levels, datatype = output_levels(typing, node, table, inputs)
        if datatype != "BIPOLAR":
            if attribute(node, "runtime_writeable_weights"):
                levels = _every_level(table)
            # The RTL style derives its output width and its stages from the number of steps.
            outputs = range_of_type(datatype)
            missing_steps = outputs.max - outputs.min - table.steps
            if missing_steps > (0 if Fault.FULL_TABLES in typing.options.target.faults else 1):
                table = table.filled(outputs)
        table = table.for_floats() if inputs is None else table.for_integers(inputs)
        threshold_type = FLOAT if inputs is None else _threshold_type(typing, node, table)
        typing.editor.set_input(node, 1, typing.editor.constant(table.thresholds, datatype=threshold_type))
        set_attributes(node, {"numSteps": table.steps, "ActVal": table.lowest})
        return levels, datatype

    def schedule(self) -> Schedule:
        """The RTL makes a binary search, and has a queue for all the words that are in its pipeline."""
        search = self.inputs[1].shape[-1].bit_length() * (1 + self.attributes.get("deep_pipeline", 1))
        return replace(self.word_by_word(rtl_latency=search + 2), holds=search + 2 if self.style == "rtl" else 0)

    def alternatives(self, fabric: Fabric) -> list[list[Settings]]:
        """The depth from which a table is in BRAM. FINN's own report counts URAM unless that has a depth too."""
        rows, steps = self.inputs[1].shape[0], self.inputs[1].shape[-1]
        deepest = max(1, rows // self.pe) << (steps.bit_length() - 1)
        if self.style != "rtl" or deepest <= LUT_WORDS:
            return []
        depths = [depth for depth in (LUT_WORDS + 1, 256, MAX_LUT_MEMORY_WORDS + 1) if depth <= 4 * deepest + 1]
        return [[{"depth_trigger_bram": depth, "depth_trigger_uram": _NEVER} for depth in depths]]

    def resources(self, fabric: Fabric) -> Resources:
        """Each PE of the RTL has a comparator and a table for each stage of its search. HLS has them for each step."""
        source, thresholds = self.inputs[:2]
        rows, steps = thresholds.shape[0], thresholds.shape[-1]
        folds = max(1, rows // self.pe)
        store = fabric.memory if self.is_writeable else fabric.table
        bits = thresholds.element_bits if self.is_writeable else thresholds.live_bits
        if self.style != "rtl":
            table = store(folds, bits, self.attributes.get("ram_style", "distributed"))
            # Comparisons with constants melt into one function of the input.
            comparisons = steps if rows > 1 else min(steps, 2 ** max(0, source.element_bits - 4))
            each = table * steps + fabric.logic(step_bit=comparisons * source.element_bits)
            return fabric.logic(hls_layer=1) + each * self.pe
        depths = [folds << stage for stage in range(steps.bit_length())]
        tables = sum((store(depth, bits, self._memory_style(depth)) for depth in depths), NOTHING)
        bits = len(depths) * source.element_bits
        search = fabric.logic(search_bit=bits) if folds > 1 else fabric.logic(fixed_search_bit=bits)
        return fabric.logic(rtl_layer=1) + (tables + search) * self.pe

    def _memory_style(self, depth: int) -> str:
        """Return the `ram_style` that the RTL gives to a table of this depth."""
        from_uram, from_bram = (self.attributes.get(f"depth_trigger_{kind}", 0) for kind in ("uram", "bram"))
        if 0 < from_uram <= depth:
            return "ultra"
        return "auto" if not from_bram else "block" if depth >= from_bram else "distributed"


def table_of(node: ir.Node, port: int = 1) -> ThresholdTable:
    """Read the thresholds at this input of a layer. A bipolar layer counts from 0, like a binary one."""
    thresholds = constant_of(input_of(node, port))
    assert thresholds is not None
    return ThresholdTable.of_vectors(
        np.sort(thresholds, axis=1), 0 if gives_bipolar(node) else attribute(node, "ActVal", 0)
    )


def gives_bipolar(node: ir.Node) -> bool:
    return attribute(node, "outputDataType") == "BIPOLAR"


def output_levels(typing: Typing, node: ir.Node, table: ThresholdTable, inputs: Range | None) -> OutputType:
    """Return the levels that these inputs reach in a table, and the datatype that holds all of its levels."""
    if gives_bipolar(node):
        return range_of_type("BIPOLAR"), "BIPOLAR"
    return table.levels_of_each(inputs or _ANY_FLOAT), typing.output_type_for(node, _every_level(table))


def _every_level(table: ThresholdTable) -> Range:
    return Range.between(table.lowest, table.lowest + table.steps)


def _threshold_type(typing: Typing, node: ir.Node, table: ThresholdTable) -> str:
    """Return a datatype with the input's sign. RTL saturates its input to this type, whereas HLS would wrap it."""
    inputs, options = range_of_type(type_of(input_of(node))), typing.options
    lowest, highest = int(table.thresholds.min()), int(table.thresholds.max())
    is_signed = inputs.min < 0
    saturates = is_rtl(node) and not (is_signed and Fault.SATURATES_SIGNED_LATE in options.target.faults)
    if saturates and options.narrows_datatypes and not attribute(node, "runtime_writeable_weights"):
        return datatype_for(Range.between(max(lowest - 1, inputs.min), highest), signed=is_signed)
    return datatype_for(Range.between(inputs.min, max(highest, inputs.max)))
