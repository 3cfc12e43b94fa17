"""MVAU and VVAU, the layers that multiply by weights. Either may compare its sums with thresholds too."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.values import (
    attribute,
    constant_of,
    describe,
    input_of,
    is_finn_layer,
    set_attributes,
    set_datatype,
)
from qonnx_ext.hardware.datatypes import OutputType, Typing, datatype_for, range_of_type, type_of
from qonnx_ext.hardware.fabric import MAX_LUT_MEMORY_WORDS, NOTHING, Fabric, Family, Resources, in_whole_bytes
from qonnx_ext.hardware.layers.thresholding import output_levels, table_of
from qonnx_ext.hardware.nodes import is_rtl
from qonnx_ext.hardware.record import Folding, Layer, Settings, bits_of, record_of
from qonnx_ext.hardware.schedule import EVERY_CYCLE, Schedule, Timetable, loops
from qonnx_ext.ops.ranges import Range, declared_range, weighted_sum_range
from qonnx_ext.targets import MAX_INTEGER_BITS, Fault, Target

MAX_HLS_FOLDS = 1024  # the most words that an HLS MVAU takes for one input vector
_AXI_LITE_LUTS = 400  # for the port by which the driver writes weights, and its share of the interconnect; reasoned
_INT32 = range_of_type("INT32")


class _WithWeights(Layer):
    input_types = ("inputDataType", "weightDataType")
    output_type = "outputDataType"
    takes_bipolar = is_measured = has_choice_of_style = True
    default_multipliers: ClassVar[str]  # FINN's `resType` for the HLS style. With "auto", Vitis takes DSPs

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
            datatype = typing.output_type_for(node, _as_wide_as_a_product(node, accumulator))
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
    def terms(self) -> int:
        """The number of products in one sum."""
        return self.attributes.get("MW") or math.prod(self.attributes["Kernel"])

    @property
    def channels(self) -> int:
        return self.attributes.get("MH") or self.attributes["Channels"]

    def word_widths(self) -> Iterator[int]:
        yield from super().word_widths()
        if self.attributes.get("mem_mode") != "internal_embedded":  # the weights come as a stream
            yield self.pe * self.simd * self.inputs[1].element_bits

    def _with_pipeline(self, schedule: Schedule) -> Schedule:
        """Add what the multipliers and the tree of adders take."""
        if self.style != "rtl":
            return replace(schedule, stages=5, restarts=True)
        adders = max(1, (self.simd - 1).bit_length())
        return replace(schedule, latency=schedule.latency + 6 + adders)

    def hazard(self, fabric: Fabric) -> str | None:
        """The RTL's pipeline never stops, and the queue behind it is too short for a pipeline full of results.

        On a Versal that queue may hold only four, however deep the tree of adders is.
        """
        pipeline = 4 + max(1, (self.simd - 1).bit_length())
        cycles_a_result = (pipeline + 1) // 4 + 1 if fabric.family is Family.VERSAL else 2
        if self.style != "rtl" or self.terms // self.simd >= cycles_a_result:
            return None
        safe_simd = self.terms // cycles_a_result
        fix = f"a SIMD of at most {safe_simd}, or the style 'hls'" if safe_simd else "the style 'hls'"
        return f"FINN's RTL can lose results at this SIMD while its output is held up; give it {fix}"

    def styles(self, fabric: Fabric, target: Target) -> list[str]:
        """Keep FINN's choice, unless that is RTL and its sums are too short for any SIMD to be safe."""
        return ["hls" if self.folded({"SIMD": 1}).hazard(fabric) else self.style]

    def alternatives(self, fabric: Fabric) -> list[list[Settings]]:
        is_binary = 1 in (self.inputs[0].element_bits, self.inputs[1].element_bits)
        choices: list[list[Settings]] = []
        if self.style == "hls" and not is_binary:
            choices.append([{"resType": "lut"}, {"resType": "dsp"}])
        if self.attributes.get("mem_mode", "internal_decoupled") == "internal_decoupled":
            choices.append(self._memories(fabric))
        return choices

    def _memories(self, fabric: Fabric) -> list[Settings]:
        styles = ["block"]
        if self._weight_words <= MAX_LUT_MEMORY_WORDS:
            styles.append("distributed")
        if fabric.family is Family.VERSAL:
            styles.append("ultra")
        return [{"ram_style": style} for style in styles]

    def resources(self, fabric: Fabric) -> Resources:
        arithmetic = self._rtl_arithmetic(fabric) if self.style == "rtl" else self._hls_arithmetic(fabric)
        return arithmetic + self._weights(fabric) + self._input_buffer(fabric) + self._thresholds(fabric)

    @property
    def _weight_words(self) -> int:
        return self.terms * self.channels // (self.pe * self.simd)

    @property
    def _sum_bits(self) -> int:
        return bits_of(self.attributes.get("accDataType", "INT32"))

    def _weights(self, fabric: Fabric) -> Resources:
        """One memory gives the weights of all PEs. Unless they are embedded, a streamer with a queue reads it."""
        bits, mode = self.pe * self.simd * self.inputs[1].element_bits, self.attributes.get("mem_mode", "")
        if mode == "internal_embedded":
            return fabric.table(self._weight_words, bits // self.pe) * self.pe
        queue = Resources(lut=bits)  # a shift register
        if mode.startswith("external"):
            return queue
        style, banks = self.attributes.get("ram_style", "auto"), 2 if mode == "dynamic" else 1
        memory = fabric.memory(banks * self._weight_words, in_whole_bytes(bits), style, is_dual_port=banks > 1)
        return memory + queue + Resources(lut=_AXI_LITE_LUTS + bits if self.is_writeable else 0)

    def _input_buffer(self, fabric: Fabric) -> Resources:
        return NOTHING

    def _thresholds(self, fabric: Fabric) -> Resources:
        """Each PE compares its sum with all thresholds of a channel at once, so each step has its own table."""
        if len(self.inputs) < 3:
            return NOTHING
        steps, bits = self.inputs[2].shape[-1], self.inputs[2].live_bits
        style = self.attributes.get("ram_style_thresholds", "auto")
        table = fabric.table(self.channels // self.pe, bits, style)
        return (table + fabric.logic(step_bit=self._sum_bits)) * (self.pe * steps)

    def _hls_arithmetic(self, fabric: Fabric) -> Resources:
        narrow, wide = sorted(tensor.element_bits for tensor in self.inputs[:2])
        around = fabric.logic(hls_matrix=1, adder_bit=self.pe * self._sum_bits)
        if wide == 1:
            each = fabric.logic(xnor=1)
        elif narrow == 1 or self.attributes.get("resType", self.default_multipliers) == "lut":
            each = fabric.lut_multiplier(narrow, wide) + fabric.logic(summed_bit=narrow + wide)
        else:
            each = fabric.dsp_multiplier(narrow, wide) + fabric.logic(dsp_product=1)
        return around + each * (self.pe * self.simd)

    def _rtl_arithmetic(self, fabric: Fabric) -> Resources:
        """Several PEs share a DSP, each in a lane of its wide operand. A Versal's can sum three products instead."""
        source, weights = self.inputs[:2]
        spare_bits = fabric.dsp_bits - weights.element_bits - (not weights.is_narrow)
        lanes = 1 + max(0, spare_bits) // (weights.element_bits + source.element_bits - 1)
        has_bytes = weights.element_bits <= 8 and source.element_bits <= 9
        around = fabric.logic(rtl_matrix=1, adder_bit=self.pe * self._sum_bits)
        if fabric.family is Family.VERSAL and (self.reads_depthwise_windows or (lanes <= 3 and has_bytes)):
            return around + Resources(dsp=self.pe * math.ceil(self.simd / 3))
        # LUTs add up what the DSPs of each PE have summed.
        tree_bits = self.pe * (self.simd - 1) * min(self._sum_bits, fabric.dsp_bits // lanes + 2)
        return around + Resources(dsp=math.ceil(self.pe / lanes) * self.simd) + fabric.logic(tree_bit=tree_bits)


@record_of("MVAU")
class MVAU(_WithWeights):
    """Multiplies vectors of MW elements by an MW x MH matrix: SIMD inputs for each of PE outputs in a cycle."""

    rtl_fault = Fault.STALLED_MVU_LOSES_INPUT
    default_multipliers = "lut"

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

    def _input_buffer(self, fabric: Fabric) -> Resources:
        """It keeps a vector for the passes after the first: RTL in a memory, HLS in registers with a multiplexer."""
        words, bits = self.terms // self.simd, self.input_width(0)
        if self.pe == self.channels:
            return NOTHING
        if self.style == "rtl":
            return fabric.memory(1 << (words - 1).bit_length(), bits, is_dual_port=True)
        return fabric.logic(kept_bit=words * bits, kept_word=words)

    def styles(self, fabric: Fabric, target: Target) -> list[str]:
        """RTL is offered only within what both FINNs with a sound one accept. It multiplies in DSPs."""
        source, weights = self.inputs[:2]
        if not self.style or weights.constant is None:
            return super().styles(fabric, target)
        has_rtl_types = all(tensor.element_bits in range(2, 9) for tensor in (source, weights))
        is_narrow_enough = weights.is_narrow or fabric.family is not Family.SERIES_7
        has_rtl_weights = weights.datatype.startswith("INT") and is_narrow_enough
        holds_a_product = source.element_bits + weights.element_bits <= self._sum_bits <= MAX_INTEGER_BITS
        is_plain = len(self.inputs) == 2 and self.rtl_fault not in target.faults
        suits_rtl = self.style == "rtl" or (has_rtl_types and has_rtl_weights and holds_a_product and is_plain)
        return ["rtl", "hls"] if suits_rtl else ["hls"]

    def _memories(self, fabric: Fabric) -> list[Settings]:
        """A bitfile cannot fill the URAM of an UltraScale+, and FINN's driver loads the weights of no VVAU."""
        memories = super()._memories(fabric)
        if self._weight_words > MAX_LUT_MEMORY_WORDS and fabric.has_uram and fabric.family is Family.ULTRASCALE:
            memories.append({"ram_style": "ultra", "runtime_writeable_weights": 1})
        return memories


@record_of("VVAU")
class VVAU(_WithWeights):
    """Convolves each channel with its own kernel: SIMD taps for each of PE channels in a cycle."""

    reads_depthwise_windows = True
    default_multipliers = "auto"

    def limits(self) -> Folding:
        return {"PE": self.attributes["Channels"], "SIMD": math.prod(self.attributes["Kernel"])}

    def input_elements(self, port: int) -> int:
        return self.pe * self.simd

    def schedule(self) -> Schedule:
        reads = self.input_words() // self.output_words()
        return self._with_pipeline(Schedule(self.input_words(), [EVERY_CYCLE], [loops(step=reads, start=reads - 1)]))

    @property
    def has_usual_folding(self) -> bool:
        """FINN itself raises SIMD only once PE takes all channels, so little else has been through synthesis."""
        return self.simd == 1 or self.pe == self.channels


def _as_wide_as_a_product(node: ir.Node, accumulator: Range) -> Range:
    """Widen the sums of few, small weights: FINN's RTL refuses an accumulator narrower than its operands' product."""
    inputs, weights = (range_of_type(type_of(input_of(node, port))) for port in (0, 1))
    bits = inputs.bits + weights.bits - (inputs.min < 0)
    if accumulator.bits >= bits or 1 in (inputs.bits, weights.bits):  # the RTL takes no binary operand
        return accumulator
    return Range.between(-(2 ** (bits - 1)), accumulator.max)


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
