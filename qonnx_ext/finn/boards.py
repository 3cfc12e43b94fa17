"""The FPGA that a build is for. Boards, parts and their resources are those that the installed FINN knows."""

from __future__ import annotations

import importlib
import re
from dataclasses import dataclass
from typing import Any

from qonnx_ext.errors import ModelError

RESOURCES = ("LUT", "BRAM_18K", "URAM", "DSP")  # as FINN's reports name them
# What FINN has a board for, but no totals. From the column "Available" of Vivado's utilization reports, in which one
# block RAM tile is two BRAM_18K.
_MORE_CAPACITIES = {"xck26": {"LUT": 117_120, "BRAM_18K": 2 * 144, "URAM": 64, "DSP": 1_248}}


@dataclass(frozen=True)
class Fpga:
    part: str
    board: str | None = None
    shell_flow: str | None = None  # how FINN makes a bitfile for the board, if it can
    capacity: dict[str, int] | None = None  # by resource; None if unknown

    def __str__(self) -> str:
        return f"{self.board} ({self.part})" if self.board else self.part


def fpga_of_board(name: str) -> Fpga:
    known = importlib.import_module("finn.util.basic")
    board = next((board for board in known.part_map if board.lower() == name.lower()), None)
    if board is None:
        raise ModelError(f"FINN knows no board {name!r}; give --part, or one of {', '.join(known.part_map)}")
    flows = dict.fromkeys(known.pynq_part_map, "vivado_zynq") | dict.fromkeys(known.alveo_part_map, "vitis_alveo")
    return Fpga(known.part_map[board], board, flows.get(board), _capacity(known.part_map[board]))


def fpga_of_part(name: str) -> Fpga:
    """FINN tells the family by the first letters, in lower case."""
    if not re.fullmatch(r"x[acq][a-z0-9_]{3,}(-[a-z0-9]+)*", name, re.IGNORECASE):
        raise ModelError(f"{name!r} is no part number such as xc7z020clg400-1; for a board, give --board")
    device, dash, rest = name.partition("-")
    part = f"{device.lower()}{dash}{rest}"
    return Fpga(part, capacity=_capacity(part))


def fpga_of_configuration(cfg: Any) -> Fpga:
    """Give the FPGA that FINN's DataflowBuildConfig names, by its part or by its board."""
    part = cfg.fpga_part or (fpga_of_board(cfg.board).part if cfg.board else None)
    if part is None:
        raise ModelError("the configuration names neither a board nor an fpga_part")
    return Fpga(part, cfg.board, getattr(cfg.shell_flow_type, "value", None), _capacity(part))


def _capacity(part: str) -> dict[str, int] | None:
    parts = importlib.import_module("finn.util.basic").part_map
    for board, platform in importlib.import_module("finn.util.platforms").platforms.items():
        if board in parts and _device(parts[board]) == _device(part):
            regions = platform().resource_count_dict.values()
            return {resource: sum(int(region[resource]) for region in regions) for resource in RESOURCES}
    return _MORE_CAPACITIES.get(_device(part))


def _device(part: str) -> str:
    """Without package and speed grade. In a Zynq-7000's number, no dash comes before the package."""
    zynq = re.match(r"xc7z\d+", part)
    return zynq.group() if zynq else part.partition("-")[0]
