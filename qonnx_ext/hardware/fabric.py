"""What an FPGA is made of, and how much of it a memory or a piece of logic takes."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from qonnx_ext.hardware.lut_prices import LUT_PRICES

RESOURCES = ("LUT", "BRAM_18K", "URAM", "DSP")  # as FINN's reports name them

LUT_WORDS = 64  # a LUT holds so many words of one bit
MAX_LUT_MEMORY_WORDS = 1024  # the search makes no deeper table of LUTs, since its multiplexers would be slow
URAM_WORDS, URAM_BITS = 4096, 72
_BRAM_SHAPES = ((512, 36), (1024, 18), (2048, 9), (4096, 4), (8192, 2), (16384, 1))  # words and bits of a BRAM_18K


@dataclass(frozen=True, slots=True)
class Resources:
    lut: float = 0
    bram: float = 0  # in blocks of 18 kbit
    uram: float = 0
    dsp: float = 0

    def __add__(self, other: Resources) -> Resources:
        return Resources(self.lut + other.lut, self.bram + other.bram, self.uram + other.uram, self.dsp + other.dsp)

    def __sub__(self, other: Resources) -> Resources:
        return self + other * -1

    def __mul__(self, count: float) -> Resources:
        return Resources(self.lut * count, self.bram * count, self.uram * count, self.dsp * count)

    @property
    def amounts(self) -> tuple[float, float, float, float]:
        """In the order of RESOURCES."""
        return self.lut, self.bram, self.uram, self.dsp

    def to_dict(self) -> dict[str, int]:
        return dict(zip(RESOURCES, map(round, self.amounts)))


NOTHING = Resources()

# Pipelined float32 operators. These are reasoned from the size of their datapaths, and rest on no synthesis result.
FLOAT_ADD = Resources(lut=230, dsp=2)
FLOAT_MULTIPLY = Resources(lut=130, dsp=3)
FLOAT_DIVIDE = Resources(lut=800)
FLOAT_COMPARE = Resources(lut=70)
FLOAT_EXP = Resources(lut=900, dsp=7)
FLOAT_CONVERT = Resources(lut=250)  # from or to an integer
DMA = Resources(lut=2_000, bram=1)  # with its share of the interconnect; reasoned from the size of whole shells


class Family(enum.Enum):
    SERIES_7 = enum.auto()
    ULTRASCALE = enum.auto()
    VERSAL = enum.auto()


@dataclass(frozen=True, eq=False)
class Fabric:
    family: Family
    has_uram: bool
    prices: Mapping[str, float] = field(default_factory=LUT_PRICES.copy)

    def logic(self, **pieces: float) -> Resources:
        """Price so many of each piece of logic."""
        return Resources(lut=sum(self.prices[piece] * count for piece, count in pieces.items()))

    def memory(self, words: int, bits: int, style: str = "auto", is_dual_port: bool = False) -> Resources:
        """Price a memory of this `ram_style`. One that is written while it is read is dual-port."""
        if style == "ultra" and self.has_uram:
            return Resources(uram=math.ceil(words / URAM_WORDS) * math.ceil(bits / URAM_BITS))
        if style in ("block", "ultra") or (style == "auto" and self._gets_bram(words, bits)):
            return Resources(bram=self._blocks(words, bits))
        if is_dual_port:  # one LUT of each group serves the write port
            group = 4 if self.family is Family.SERIES_7 else 8
            bits_of_luts = group * math.ceil(bits / (group - 1))
        else:
            bits_of_luts = bits
        if words <= LUT_WORDS // 2:  # a LUT has two outputs
            return Resources(lut=bits_of_luts / 2)
        banks = math.ceil(words / LUT_WORDS)
        selection = self.logic(bank_bit=(banks - 1) * bits, written_bank=(banks - 1) * is_dual_port)
        return Resources(lut=banks * bits_of_luts) + selection

    def table(self, words: int, bits: int, style: str = "auto") -> Resources:
        """Price a memory that is never written. In LUTs it becomes logic, so a short one takes next to nothing."""
        if words <= LUT_WORDS and style in ("auto", "distributed"):
            return Resources(lut=(words - 1) * bits / LUT_WORDS)
        return self.memory(words, bits, style)

    def lut_multiplier(self, narrow: int, wide: int) -> Resources:
        """Price a multiplier of operands with so many bits: an adder for each further bit of the narrow one."""
        return self.logic(product_bit=(narrow - 1) * wide)

    def dsp_multiplier(self, narrow: int, wide: int) -> Resources:
        return Resources(dsp=math.ceil(narrow / 18) * math.ceil(wide / self.dsp_bits))

    @property
    def dsp_bits(self) -> int:
        """The width of a DSP's wider operand."""
        return 25 if self.family is Family.SERIES_7 else 27

    def _gets_bram(self, words: int, bits: int) -> bool:
        """Tell whether Vivado chooses BRAM if it is left free. The limits are read from its reports."""
        if self.family is Family.SERIES_7:
            return words > 1 and words * bits > 1024
        return words >= 32 and words * bits >= 4096

    def _blocks(self, words: int, bits: int) -> int:
        shapes = _BRAM_SHAPES[:3] if self.family is Family.VERSAL else _BRAM_SHAPES
        return min(math.ceil(words / depth) * math.ceil(bits / width) for depth, width in shapes)


def in_whole_bytes(bits: int) -> int:
    """Return the width of an AXI stream for words of so many bits."""
    return 8 * math.ceil(bits / 8)
