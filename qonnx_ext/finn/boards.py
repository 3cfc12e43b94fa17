"""The FPGA that a build is for. Its board must be one that the installed FINN knows, which a user may have added."""

from __future__ import annotations

import importlib
from typing import Any

from qonnx_ext.errors import ModelError
from qonnx_ext.hardware.boards import ALVEO, ZYNQ, Fpga


def fpga_of_board(name: str) -> Fpga:
    known = importlib.import_module("finn.util.basic")
    board = next((board for board in known.part_map if board.lower() == name.lower()), None)
    if board is None:
        raise ModelError(f"FINN knows no board {name!r}; give --part, or one of {', '.join(known.part_map)}")
    flows = dict.fromkeys(known.pynq_part_map, ZYNQ) | dict.fromkeys(known.alveo_part_map, ALVEO)
    return Fpga(known.part_map[board], board, flows.get(board))


def fpga_of_configuration(cfg: Any) -> Fpga:
    """Give the FPGA that FINN's DataflowBuildConfig names, by its part or by its board."""
    part = cfg.fpga_part or (fpga_of_board(cfg.board).part if cfg.board else None)
    if part is None:
        raise ModelError("the configuration names neither a board nor an fpga_part")
    return Fpga(part, cfg.board, getattr(cfg.shell_flow_type, "value", None))
