"""MVAU and VVAU, the layers that multiply by weights. Either may compare its sums with thresholds too."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.labels import describe
from qonnx_ext.graph.values import attribute, constant_of, input_of, is_finn_layer, set_attributes, set_datatype
from qonnx_ext.hardware.datatypes import OutputType, Typing, datatype_for, range_of_type, type_of
from qonnx_ext.hardware.layers.thresholding import output_levels, table_of
from qonnx_ext.hardware.nodes import is_rtl
from qonnx_ext.hardware.record import Folding, Layer, record_of
from qonnx_ext.hardware.schedule import EVERY_CYCLE, Schedule, Timetable, loops
from qonnx_ext.ops.ranges import Range, declared_range, weighted_sum_range
from qonnx_ext.targets import Fault, Target

MAX_HLS_FOLDS = 1024  # the most words that an HLS MVAU takes for one input vector
_INT32 = range_of_type("INT32")


class _WithWeights(Layer):
    input_types = ("inputDataType", "weightDataType")
    output_type = "outputDataType"
    takes_bipolar = True

    @classmethod
    def takes_any_output_type(cls, node: ir.Node) -> bool:
        return bool(attribute(node, "noActivation"))

    @classmethod
    def datatypes(cls, typing: Typing, node: ir.Node) -> OutputType:
        sums = _range_of_sums(typing, node)
        accumulator = reached = sums.hull().with_zero()
        if not typing.options.narrows_datatypes:
            accumulator = Range.between(min(reached.min, _INT32.min), max(reached.max, _INT32.max))
        if attribute(node, "noActivation"):
            datatype = typing.output_type_for(node, accumulator)
            if not any(map(is_finn_layer, node.outputs[0].consumers())):  # whole bytes suit the driver
                bits = 8 * math.ceil(range_of_type(datatype).bits / 8)
                datatype = f"INT{bits}" if accumulator.min < 0 else f"UINT{bits}"
            set_attributes(node, {"accDataType": datatype})
            return sums, datatype
        # The generator sums in the datatype of the thresholds, so that must hold both.
        table = table_of(node, port=2).for_integers(reached)
        low, high = min(accumulator.min, table.thresholds.min()), max(accumulator.max, table.thresholds.max())
        datatype = datatype_for(Range.between(low, high))
        typing.editor.set_input(node, 2, typing.editor.constant(table.thresholds, datatype=datatype))
        set_attributes(node, {"accDataType": datatype})
        return output_levels(typing, node, table, sums)

    @property
    def multiplications(self) -> int:
        """The number of products in one frame."""
        terms = self.attributes.get("MW") or math.prod(self.attributes["Kernel"])
        return self.outputs[0].size * terms

    def word_widths(self) -> Iterator[int]:
        yield from super().word_widths()
        if self.attributes.get("mem_mode") != "internal_embedded":  # the weights come as a stream
            yield self.pe * self.simd * self.inputs[1].element_bits

    def memory_bits(self) -> int:
        """Thresholds are stored for each channel, even if all channels have the same."""
        weights, *tables = self.inputs[1:]
        weight_bits = 0 if weights.constant is None else weights.size * weights.element_bits
        return weight_bits + sum(self.outputs[0].channels * table.shape[1] * table.element_bits for table in tables)

    def bit_operations(self) -> int:
        source, weights, *tables = self.inputs
        comparisons = sum(self.outputs[0].size * table.shape[1] * table.element_bits for table in tables)
        return self.multiplications * source.element_bits * weights.element_bits + comparisons

    def _with_pipeline(self, schedule: Schedule) -> Schedule:
        """Add what the multipliers and the tree of adders take."""
        if self.style != "rtl":
            return replace(schedule, stages=5, restarts=True)
        adders = max(1, (self.simd - 1).bit_length())
        return replace(schedule, latency=schedule.latency + 6 + adders)


@record_of("MVAU")
class MVAU(_WithWeights):
    """Multiplies vectors of MW elements by an MW x MH matrix: SIMD inputs for each of PE outputs in a cycle."""

    rtl_fault = Fault.STALLED_MVU_LOSES_INPUT

    def limits(self) -> Folding:
        return {"SIMD": self.attributes["MW"], "PE": self.attributes["MH"]}

    def violations(self, target: Target, readers: Sequence[Layer]) -> Iterator[str]:
        yield from super().violations(target, readers)
        if self.style != "rtl" and self.simd * MAX_HLS_FOLDS < self.attributes["MW"]:
            yield f"an HLS MVAU needs SIMD >= MW / {MAX_HLS_FOLDS}"
        if Fault.CONVERTS_WITHIN_VECTORS in target.faults and self.inputs[0].channels % self.simd:
            yield "behind a flattened image, SIMD must divide that image's channels"

    def input_elements(self, port: int) -> int:
        if port == 0:
            return self.simd
        return self.pe if self.attributes.get("mem_mode") == "dynamic" else self.pe * self.simd

    def weight_width(self) -> int:
        return self.simd * self.inputs[1].element_bits

    def schedule(self) -> Schedule | None:
        """It takes a vector in its first pass over the weights, and gives a word at the end of each pass."""
        has_weight_stream = self.inputs[1].constant is None
        if self.attributes.get("TH", 1) > 1 or (has_weight_stream and self.attributes.get("mem_mode") != "dynamic"):
            return None
        reads, passes = self.attributes["MW"] // self.simd, self.attributes["MH"] // self.pe
        matrices = self.inputs[1].size // (self.attributes["MW"] * self.attributes["MH"]) if has_weight_stream else 1
        vectors = self.output_words() // passes // matrices  # for each matrix
        loading = self.input_words(1) // matrices if has_weight_stream else 0
        step = max(vectors * passes * reads, loading)

        def vector_words(start: int) -> Timetable:
            return loops((vectors, passes * reads), (reads, 1), step=step, start=start)

        needed, taken = [vector_words(0)], [vector_words(0)]
        has_replay_buffer = self.style == "rtl" and passes > 1
        if has_replay_buffer:  # a word has room there once an earlier one has had its last pass
            size, freed = max(2, 1 << (reads - 1).bit_length()), vector_words((passes - 1) * reads + 1)
            taken = [lambda words: freed(words - size)]
        if has_weight_stream:  # it loads a matrix into one bank while it uses the other
            needed.append(loops((loading, 0), step=step))
            taken.append(loops((loading, 1), step=step, start=-step))
        written = loops((vectors * passes, reads), step=step, start=reads - 1)
        return self._with_pipeline(Schedule(matrices * step, needed, [written], taken, latency=2 * has_replay_buffer))


@record_of("VVAU")
class VVAU(_WithWeights):
    """Convolves each channel with its own kernel: SIMD taps for each of PE channels in a cycle."""

    reads_depthwise_windows = True

    def limits(self) -> Folding:
        return {"PE": self.attributes["Channels"], "SIMD": math.prod(self.attributes["Kernel"])}

    def input_elements(self, port: int) -> int:
        return self.pe * self.simd

    def schedule(self) -> Schedule:
        reads = self.input_words() // self.output_words()
        return self._with_pipeline(Schedule(self.input_words(), [EVERY_CYCLE], [loops(step=reads, start=reads - 1)]))


def _range_of_sums(typing: Typing, node: ir.Node) -> Range:
    """Return the range of each channel's sums, and give constant weights their datatype."""
    weights, is_depthwise = input_of(node, 1), "Kernel" in node.attributes
    terms = math.prod(attribute(node, "Kernel")) if is_depthwise else attribute(node, "MW")
    inputs = typing.integers(node, channels=attribute(node, "Channels") if is_depthwise else terms)
    is_bipolar = attribute(node, "inputDataType") == attribute(node, "weightDataType") == "BIPOLAR"
    if attribute(node, "binaryXnorMode") or is_bipolar:  # it counts the equal bits
        return Range.between(0, terms)
    data = constant_of(weights)
    if data is None or attribute(node, "runtime_writeable_weights") or attribute(node, "mem_mode") == "external":
        any_weights = (typing.range_of(weights) or _INT32).hull()
        products = (inputs.hull() * any_weights).with_zero()
        return Range.between(products.low * terms, products.high * terms)
    set_datatype(weights, _weight_type(typing, node, data))
    grouped = data.reshape(len(data), 1, 1, terms) if is_depthwise else data.T[None, :, :, None]
    sums = weighted_sum_range(grouped, inputs)
    return Range.between(sums.low, sums.high)


def _weight_type(typing: Typing, node: ir.Node, data: np.ndarray) -> str:
    bounds, declared = Range.of_data(data), declared_range(input_of(node, 1))
    if bounds is None:
        raise ModelError(f"{describe(node)} has weights that are not integers")
    # FINN chose the RTL style for the datatype that the weights have now.
    keeps_type = is_rtl(node) or not typing.options.narrows_datatypes
    if keeps_type and declared is not None and declared.bits > 1:
        return type_of(input_of(node, 1))
    # With bipolar inputs too, FINN would count equal bits and not sum products.
    is_one_bit = bool((np.abs(data) == 1).all()) and type_of(input_of(node)) != "BIPOLAR"
    return "BIPOLAR" if is_one_bit else datatype_for(bounds.hull().with_zero())
