"""The boards that FINN builds for, and what their parts hold. Reading them needs no FINN."""

from __future__ import annotations

import re
from dataclasses import dataclass

from qonnx_ext.errors import ModelError
from qonnx_ext.hardware.fabric import DMA, RESOURCES, Fabric, Family, Resources

__all__ = ["BOARDS", "RESOURCES", "TYPICAL_FPGA", "TYPICAL_TOTALS", "Fpga", "fpga_of_board", "fpga_of_part"]

ZYNQ, ALVEO = "vivado_zynq", "vitis_alveo"  # FINN's names for its ways to a bitfile

BOARDS = {  # each with its part and its shell flow
    "Pynq-Z1": ("xc7z020clg400-1", ZYNQ),
    "Pynq-Z2": ("xc7z020clg400-1", ZYNQ),
    "Ultra96": ("xczu3eg-sbva484-1-e", ZYNQ),
    "Ultra96-V2": ("xczu3eg-sbva484-1-i", ZYNQ),
    "AUP-ZU3_8GB": ("xczu3eg-sfvc784-2-e", ZYNQ),
    "KV260_SOM": ("xck26-sfvc784-2LV-c", ZYNQ),
    "ZCU102": ("xczu9eg-ffvb1156-2-e", ZYNQ),
    "ZCU104": ("xczu7ev-ffvc1156-2-e", ZYNQ),
    "ZCU111": ("xczu28dr-ffvg1517-2-e", ZYNQ),
    "RFSoC2x2": ("xczu28dr-ffvg1517-2-e", ZYNQ),
    "RFSoC4x2": ("xczu48dr-ffvg1517-2-e", ZYNQ),
    "U50": ("xcu50-fsvh2104-2L-e", ALVEO),
    "U55C": ("xcu55c-fsvh2892-2L-e", ALVEO),
    "U200": ("xcu200-fsgd2104-2-e", ALVEO),
    "U250": ("xcu250-figd2104-2L-e", ALVEO),
    "U280": ("xcu280-fsvh2892-2L-e", ALVEO),
    "VCK190": ("xcvc1902-vsva2197-2MP-e-S", None),
    "VEK280": ("xcve2802-vsvh1760-2MP-e-S", None),
    "V80": ("xcv80-lsva4737-2MHP-e-s", None),
}

# The totals of each device. One block RAM tile of Vivado's reports is two BRAM_18K.
_DEVICES = {
    "xc7z020": Resources(53_200, 280, 0, 220),
    "xczu3eg": Resources(70_560, 432, 0, 360),
    "xck26": Resources(117_120, 288, 64, 1_248),
    "xczu7ev": Resources(230_400, 624, 96, 1_728),
    "xczu9eg": Resources(274_080, 1_824, 0, 2_520),
    "xczu28dr": Resources(425_280, 2_160, 80, 4_272),
    "xczu48dr": Resources(425_280, 2_160, 80, 4_272),
    "xcu50": Resources(871_680, 2_688, 640, 5_952),
    "xcu55c": Resources(1_303_680, 4_032, 960, 9_024),
    "xcu200": Resources(1_182_240, 4_320, 960, 6_840),
    "xcu250": Resources(1_728_000, 5_376, 1_280, 12_288),
    "xcu280": Resources(1_303_680, 4_032, 960, 9_024),
    "xcvc1902": Resources(899_840, 1_934, 463, 1_968),
    "xcve2802": Resources(520_704, 1_200, 264, 1_312),
    "xcv80": Resources(2_574_208, 7_482, 1_925, 10_848),
}
# What FINN's `platforms` leave to the kernels of an Alveo. The rest of the device is its shell.
_BESIDE_THE_SHELL = {
    "xcu50": Resources(742_560, 2_256, 608, 5_352),
    "xcu55c": Resources(1_131_000, 3_552, 960, 8_304),
    "xcu200": Resources(971_520, 3_696, 800, 5_856),
    "xcu250": Resources(1_500_000, 4_608, 1_280, 11_520),
    "xcu280": Resources(1_163_520, 3_504, 960, 8_496),
}
# With two DMAs, Vivado reported 6,000 to 8,100 LUTs and 2 to 6 BRAM for a Zynq's shell.
_ZYNQ_SHELL = Resources(lut=7_000, bram=3) - DMA * 2


@dataclass(frozen=True)
class Fpga:
    part: str
    board: str | None = None
    shell_flow: str | None = None  # how FINN makes a bitfile for the board, if it can

    def __str__(self) -> str:
        return f"{self.board} ({self.part})" if self.board else self.part

    @property
    def device(self) -> str:
        """The part without package and speed grade. In a number of the 7 series, no dash comes before the package."""
        series_7 = re.match(r"xc7z\d+", self.part.lower())
        return series_7.group() if series_7 else self.part.lower().partition("-")[0]

    @property
    def totals(self) -> Resources | None:
        """What the part holds, if that is known."""
        return _DEVICES.get(self.device)

    @property
    def capacity(self) -> dict[str, int] | None:
        """The totals by the names of FINN's reports."""
        return self.totals.to_dict() if self.totals else None

    @property
    def fabric(self) -> Fabric:
        is_versal = re.match(r"x(c|qr?)v([cemp]|80)", self.device)
        family = Family.VERSAL if is_versal else Family.SERIES_7 if self.device[2:3] == "7" else Family.ULTRASCALE
        return Fabric(family, has_uram=self.totals.uram > 0 if self.totals else family is Family.VERSAL)

    def shell(self, streams: int) -> Resources:
        """Price what surrounds a design with so many streams to and from the host, each of which has a DMA.

        Where FINN has no shell, the user must add one, so a Zynq's is counted.
        """
        if self.device in _BESIDE_THE_SHELL:
            return _DEVICES[self.device] - _BESIDE_THE_SHELL[self.device] + DMA * streams
        return _ZYNQ_SHELL + DMA * streams


# Where no part is given, or its totals are not known, this one weighs the resources against each other.
TYPICAL_FPGA, TYPICAL_TOTALS = Fpga("xczu3eg"), _DEVICES["xczu3eg"]


def fpga_of_board(name: str) -> Fpga:
    board = next((board for board in BOARDS if board.lower() == name.lower()), None)
    if board is None:
        raise ModelError(f"no board {name!r} is known; give --part, or one of {', '.join(BOARDS)}")
    part, shell_flow = BOARDS[board]
    return Fpga(part, board, shell_flow)


def fpga_of_part(name: str) -> Fpga:
    """FINN tells the family by the first letters, in lower case."""
    if not re.fullmatch(r"x[acq][a-z0-9_]{3,}(-[a-z0-9]+)*", name, re.IGNORECASE):
        raise ModelError(f"{name!r} is no part number such as xc7z020clg400-1; for a board, give --board")
    device, dash, rest = name.partition("-")
    return Fpga(f"{device.lower()}{dash}{rest}")
