"""StreamingDataWidthConverter, which only FINN makes."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from qonnx_ext.hardware.fabric import Fabric, Resources
from qonnx_ext.hardware.layers.routing import Routing
from qonnx_ext.hardware.record import Folding, Tensor, record_of
from qonnx_ext.hardware.schedule import Schedule, loops, repeated


@record_of("StreamingDataWidthConverter")
class WidthConverter(Routing):
    """What FINN inserts between two layers whose words differ in width."""

    input_types = ("dataType",)
    is_measured = True

    @classmethod
    def between(cls, tensor: Tensor, words_in: int, words_out: int) -> WidthConverter:
        """Make the converter for a tensor that is written in so many words and read in so many."""
        bits = tensor.size * tensor.element_bits
        widths = {"inWidth": bits // words_in, "outWidth": bits // words_out}
        return cls("", "", "StreamingDataWidthConverter", "rtl", widths, (tensor,), (tensor,))

    def limits(self) -> Folding:
        return {}

    def input_elements(self, port: int) -> int:
        return self.attributes["inWidth"] // self.inputs[0].element_bits

    def output_elements(self, port: int) -> int:
        return self.attributes["outWidth"] // self.inputs[0].element_bits

    def schedule(self) -> Schedule:
        """It takes `reads` words for each `writes` that it gives, and only once in such a group both in one cycle."""
        groups = math.gcd(self.input_words(), self.output_words())
        reads, writes = self.input_words() // groups, self.output_words() // groups
        step, read, write = reads + writes - 1, np.arange(reads), np.arange(writes)
        taken = repeated(read + read * writes // reads, step)
        written = repeated(write + ((write + 1) * reads - 1) // writes, step)
        # Where neither width divides the other, Xilinx FINN's gathers a whole group before it gives a word.
        needed = loops((reads, 0), step=step) if min(reads, writes) > 1 else taken
        return replace(self.word_by_word(), iterations=groups * step, needed=[needed], written=[written], taken=[taken])

    def resources(self, fabric: Fabric) -> Resources:
        return converter_resources(fabric, self.attributes["inWidth"], self.attributes["outWidth"])


def converter_resources(fabric: Fabric, width_in: int, width_out: int) -> Resources:
    """Gathering words takes only registers. Handing a word out in parts takes a multiplexer before each of them."""
    gathered = math.lcm(width_in, width_out)
    loops = 2 * (gathered > max(width_in, width_out))  # Xilinx FINN then gathers and hands out in HLS
    return fabric.logic(rtl_layer=1, hls_layer=loops, register_bit=gathered if gathered > width_out else 0)


def converter_cycles(words_in: int, words_out: int) -> int:
    """Return the cycles a frame of the schedule above, without making it."""
    return words_in + words_out - math.gcd(words_in, words_out)
