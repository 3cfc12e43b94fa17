"""A folder's dataflow_build_config.json: making one, reading one, and turning it into FINN's configuration."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from qonnx_ext.building.request import DEFAULT_BOARD, DEFAULT_CLOCK_NS, DEFAULT_FPS, Request
from qonnx_ext.errors import ModelError
from qonnx_ext.finn import upstream
from qonnx_ext.finn.boards import fpga_of_board
from qonnx_ext.finn.configuration import check_values
from qonnx_ext.finn.fifos import fifo_settings
from qonnx_ext.finn.step_lists import ESTIMATE_STEP, put_steps_into, step_names
from qonnx_ext.graph import build_folder
from qonnx_ext.hardware.boards import fpga_of_part
from qonnx_ext.spellings import FASTEST
from qonnx_ext.targets import DEFAULT_MAX_BITS

Settings = dict[str, Any]  # as in the file

_STEP_THAT_MAKES = {"ip": "step_create_stitched_ip", "bitfile": "step_synthesize_bitfile"}
_NO_LIMIT = 2**30
_BITFILE_OUTPUTS = ["bitfile", "pynq_driver", "deployment_package"]


def settings_for(request: Request) -> Settings:
    """Give the settings of a whole build, which `stop_step` ends before the first step that needs Vivado."""
    fpga = fpga_of_part(request.part) if request.part else fpga_of_board(request.board or DEFAULT_BOARD)
    settings = {
        "stop_step": ESTIMATE_STEP,
        "output_dir": ".",
        "board": fpga.board,
        "fpga_part": fpga.part,
        "shell_flow_type": fpga.shell_flow,
        "target_fps": request.fps or DEFAULT_FPS,
        "synth_clk_period_ns": request.clock_ns or DEFAULT_CLOCK_NS,
        "max_multithreshold_bit_width": request.max_bits or DEFAULT_MAX_BITS,
        **fifo_settings(),
        "generate_outputs": ["estimate_reports", *(_BITFILE_OUTPUTS if fpga.shell_flow else ["stitched_ip"])],
        "enable_build_pdb_debug": False,
    }
    return {name: setting for name, setting in settings.items() if setting is not None}


def read_settings(folder: Path) -> Settings:
    path = folder / build_folder.CONFIGURATION
    try:
        return dict(json.loads(path.read_bytes()))
    except OSError as error:
        raise ModelError(f"cannot read {str(path)!r}: {error.strerror}") from error
    except (ValueError, TypeError) as error:
        raise ModelError(f"{str(path)!r} is not a valid build configuration: {error}") from error


def files_named(settings: Settings, folder: Path) -> set[Path]:
    """Give all that the settings may mean as a file."""
    return {(folder / text).resolve() for text in settings.values() if isinstance(text, str)}


def finns_configuration(settings: Settings, folder: Path, request: Request) -> Any:
    """Make FINN's DataflowBuildConfig, with our steps in their places."""
    is_fastest = settings.get("target_fps") == FASTEST
    try:
        wanted = _going_to(request.to, settings) | ({"target_fps": None} if is_fastest else {})
        cfg = upstream.builder_module("build_dataflow_config").DataflowBuildConfig.from_json(json.dumps(wanted))
        cfg.output_dir = str((folder / cfg.output_dir).resolve())  # the parent model finds its partition by this path
    except ModelError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        path = str(folder / build_folder.CONFIGURATION)
        raise ModelError(f"{path!r} is not a valid build configuration: {error}") from error
    if isinstance(settings.get("target_fps"), float):  # FINN's reader would cut 29.97 down to 29
        cfg.target_fps = settings["target_fps"]
    if "mvau_wwidth_max" not in settings:  # FINN's default would cap the frame rate, unseen
        cfg.mvau_wwidth_max = _NO_LIMIT
    check_values(cfg)
    cfg.save_intermediate_models = True  # the report and the verification read them
    cfg.enable_build_pdb_debug = False
    put_steps_into(cfg, approximate=request.approximate, samples=request.samples, fastest=is_fastest)
    if request.to in _STEP_THAT_MAKES and _STEP_THAT_MAKES[request.to] not in step_names(cfg)[1]:
        raise ModelError(f"the configuration's steps make no {request.to}; delete them to get FINN's whole list")
    return cfg


def _going_to(product: str | None, settings: Settings) -> Settings:
    """Change the last step and the outputs as `--to` asks. Every build makes the estimates, for its report."""
    outputs, stop_step = ["estimate_reports", *settings.get("generate_outputs", [])], None
    if product is None:
        stop_step = settings.get("stop_step")
    elif product == "estimates":
        stop_step = ESTIMATE_STEP
    elif product == "ip":
        outputs = ["estimate_reports", "stitched_ip"]
    elif settings.get("shell_flow_type"):
        outputs += _BITFILE_OUTPUTS
    else:
        raise ModelError("a bitfile needs a board for which FINN has a shell; give another --board, or --to ip")
    return settings | {"generate_outputs": list(dict.fromkeys(outputs)), "stop_step": stop_step}
