"""StreamingFIFO and IODMA, which only FINN makes."""

from __future__ import annotations

import math

from qonnx_ext.hardware.fabric import DMA, Fabric, Resources, in_whole_bytes
from qonnx_ext.hardware.layers.routing import Routing
from qonnx_ext.hardware.record import Folding, record_of

_SHIFT_WORDS = 32  # that a LUT holds as a shift register
_MAX_XILINX_SHIFT_DEPTH = 256  # Xilinx FINN takes Vivado's FIFO for a deeper one


@record_of("StreamingFIFO")
class Fifo(Routing):
    input_types = ("dataType",)
    is_measured = True

    def limits(self) -> Folding:
        return {}

    def input_elements(self, port: int) -> int:
        return self.attributes["folded_shape"][-1]

    output_elements = input_elements

    def schedule(self) -> None:
        return None

    def resources(self, fabric: Fabric) -> Resources:
        """A node does not say which FINN made it, but only Xilinx's always sets `impl_style`."""
        depth, style = self.attributes["depth"], self.attributes.get("impl_style")
        is_xilinx = style == "vivado" or (style == "rtl" and depth <= _MAX_XILINX_SHIFT_DEPTH)
        return fifo_resources(fabric, depth, self.input_width(0), is_xilinx, self.attributes.get("ram_style", "auto"))


def fifo_resources(fabric: Fabric, depth: int, width: int, is_xilinx: bool, style: str = "auto") -> Resources:
    """Price a FIFO of Xilinx FINN, which is Q_srl.v or Vivado's own, or else finn-plus's fifo.sv."""
    control = fabric.logic(fifo_address_bit=depth.bit_length())
    if is_xilinx and depth <= _MAX_XILINX_SHIFT_DEPTH:  # a shift register, and a multiplexer that bypasses it
        shift_luts = math.ceil((depth - 1) / _SHIFT_WORDS) if depth > _SHIFT_WORDS // 2 + 1 else 0.5
        return control + Resources(lut=width * shift_luts) + fabric.logic(fifo_bit=width)
    if is_xilinx:
        words = 1 << (depth - 1).bit_length()
        return control + fabric.memory(words, width, "block" if style == "auto" else style, is_dual_port=True)
    bits = in_whole_bytes(width)
    if depth <= _SHIFT_WORDS + 1 or style == "srl" or (style == "auto" and depth <= 64 and bits < 12):
        return control + Resources(lut=width * math.ceil((depth - 1) / _SHIFT_WORDS))
    if style == "auto":
        style = "distributed" if depth <= 257 else "block" if depth <= 2028 else "ultra"
    # It has one memory whose size is a power of two, or two where that saves a quarter.
    words = 1 << (depth - 2).bit_length()
    rest = 1 << max(0, depth - 2 - words // 2).bit_length()
    if style != "distributed" and 2 * rest < words and words > (4096 if style == "ultra" else 512):
        words = words // 2 + rest
    output_queue = Resources(lut=width * (style == "ultra"))
    return control * 2 + output_queue + fabric.memory(words, bits, style, is_dual_port=True)


@record_of("IODMA")
class Dma(Routing):
    """Moves a stream from or to the host's memory."""

    input_types = ("dataType",)

    def limits(self) -> Folding:
        return {}

    def schedule(self) -> None:
        return None

    def resources(self, fabric: Fabric) -> Resources:
        return DMA
