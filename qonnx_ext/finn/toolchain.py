"""What FINN's steps after the estimates need: AMD's programs, FINN's fetched dependencies and the board files."""

from __future__ import annotations

import importlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qonnx_ext.errors import ModelError
from qonnx_ext.finn import upstream
from qonnx_ext.finn.placeholders import NO_VIVADO
from qonnx_ext.finn.step_lists import step_names

_STEPS_WITH_VIVADO = {"step_hw_ipgen", "step_generate_hardware", "step_set_fifo_depths"}
_PRODUCTS_OF_VIVADO = {"step_create_stitched_ip": "stitched_ip", "step_synthesize_bitfile": "bitfile"}
_LAST_WITH_VITIS_HLS = (2024, 2)  # later versions have vitis-run in its place
_PLATFORMS = "/opt/xilinx/platforms"


def needs_vivado(cfg: Any) -> bool:
    """Tell whether any step of this build runs Vivado or Vitis HLS."""
    _, steps = step_names(cfg)
    return bool(_STEPS_WITH_VIVADO.intersection(steps) or _products(cfg))


def require_toolchain(cfg: Any) -> None:
    """Set what finn-plus's launcher sets, and raise ModelError with all that is missing. Nothing is downloaded."""
    homes = [os.environ[name] for name in ("XILINX_VIVADO", "XILINX_VITIS", "XILINX_HLS") if name in os.environ]
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), *(f"{home}/bin" for home in homes)])
    os.environ.setdefault("XILINX_LOCAL_USER_DATA", "no")
    os.environ.setdefault("PYTHONPATH", "")
    if Path(_PLATFORMS).exists():
        os.environ.setdefault("PLATFORM_REPO_PATHS", _PLATFORMS)
    shell = getattr(cfg.shell_flow_type, "value", None) if "bitfile" in _products(cfg) else None
    if missing := [*_missing_programs(shell), *_missing_dependencies(shell)]:
        raise ModelError(f"FINN's steps after the estimates need {'; and '.join(missing)}")
    if upstream.is_finn_plus():
        importlib.import_module("finn.util.settings").get_settings().update_environment()
        xsi = importlib.import_module("finn.xsi")
        if not xsi.is_available():  # which compiles it, once, before parallel workers would
            raise ModelError("finn-plus cannot compile its simulator; `python -m finn.xsi.setup` tells why")


def _products(cfg: Any) -> set[str]:
    _, steps = step_names(cfg)
    wanted = {output.value for output in cfg.generate_outputs or ()}
    return {product for step, product in _PRODUCTS_OF_VIVADO.items() if step in steps and product in wanted}


def _missing_programs(shell: str | None) -> Iterator[str]:
    """Name each, with the way to get it."""
    vivado = os.environ["XILINX_VIVADO"]
    if vivado == NO_VIVADO or not Path(vivado).is_dir():
        fault = "is not set" if vivado == NO_VIVADO else f"is {vivado!r}, which is no folder"
        yield f"Vivado and Vitis HLS, but XILINX_VIVADO {fault} (install both from AMD, and source their settings64.sh)"
        return
    version = re.search(r"\b(20\d\d)\.([12])\b", vivado)
    if version is None:
        yield f"a version such as 2024.2 in XILINX_VIVADO, which is {vivado!r} (source Vivado's settings64.sh)"
        return
    hls = "vitis_hls" if (int(version[1]), int(version[2])) <= _LAST_WITH_VITIS_HLS else "vitis-run"
    programs = {"vivado": "Vivado", hls: "Vitis HLS"} | ({"v++": "Vitis"} if shell == "vitis_alveo" else {})
    for program, product in programs.items():
        if shutil.which(program, path=os.environ.get("FINN_TOOL_DIR_OVERRIDE")) is None:
            yield f"`{program}` on the PATH (install {product} from AMD, and source its settings64.sh)"
    if shell == "vitis_alveo" and not Path(os.environ.get("PLATFORM_REPO_PATHS", _PLATFORMS)).is_dir():
        yield "the card's platform files (install them from AMD, and set PLATFORM_REPO_PATHS)"


def _missing_dependencies(shell: str | None) -> Iterator[str]:
    wanted = ["finn-hlslib", *(["board_files"] if shell == "vivado_zynq" else [])]
    if upstream.is_finn_plus():
        folder = importlib.import_module("finn.util.settings").get_settings().finn_deps
        wanted += ["attention-hlslib", "nlohmann_json"]
        advice = "run `finn deps update`, which downloads them, or set FINN_DEPS"
    elif "FINN_ROOT" in os.environ:
        folder, advice = Path(os.environ["FINN_ROOT"], "deps"), "run FINN's fetch-repos.sh, which downloads them"
    else:
        yield "FINN_ROOT (set it to FINN's checkout, as its run-docker.sh does)"
        return
    if missing := [name for name in wanted if not (folder / name).is_dir()]:
        yield f"FINN's dependencies {', '.join(missing)} in {str(folder)!r} ({advice})"
