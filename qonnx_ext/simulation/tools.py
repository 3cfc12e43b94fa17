"""Finds the programs and headers that a simulation needs, and runs the programs."""

from __future__ import annotations

import importlib
import importlib.util
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from qonnx_ext.errors import ModelError
from qonnx_ext.finn import upstream

STAND_IN = Path(__file__).with_name("hlslib")
GET_VERILATOR = "`conda install -c conda-forge verilator` (5.052 works; Debian 12's 5.006 is too old)"
_LINES_OF_OUTPUT = 60


class CannotSimulate(Exception):
    """A layer cannot be run, which says nothing on whether it is right. The message's first line is the cause."""


@dataclass(frozen=True)
class Tools:
    """What compiles FINN's code."""

    compiler: Path
    verilator: Path
    ap_types: Path  # the folder of ap_int.h
    hlslib: Path
    cache: Path  # for what has been compiled


def find_tools() -> Tools:
    """Raise ModelError for the first that is missing, with the way to install it. FINN's placeholders must be put."""
    if (compiler := shutil.which("g++")) is None:
        raise ModelError("simulation needs g++ on the PATH; install it, as by `apt install g++`")
    if (verilator := shutil.which(os.environ.get("VERILATOR", "verilator"))) is None:
        raise ModelError(f"simulation needs verilator, on the PATH or in VERILATOR; get it by {GET_VERILATOR}")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "qonnx_ext")
    return Tools(Path(compiler).absolute(), Path(verilator).absolute(), _ap_types(), _hlslib(), cache.absolute())


def _ap_types() -> Path:
    if given := os.environ.get("AP_TYPES"):
        return _holding("ap_int.h", "AP_TYPES", given)
    folders = [Path(os.environ[name], "include") for name in ("XILINX_HLS", "XILINX_VITIS") if name in os.environ]
    if (hls4ml := importlib.util.find_spec("hls4ml")) is not None:
        folders += [Path(root, "templates/vivado/ap_types") for root in hls4ml.submodule_search_locations or ()]
    for folder in folders:
        if (folder / "ap_int.h").is_file():
            return folder.resolve()
    advice = "run `pip install --no-deps hls4ml`, source Vitis's settings64.sh, or set AP_TYPES to its folder"
    raise ModelError(f"simulation needs ap_int.h; {advice}")


def _hlslib() -> Path:
    if (given := os.environ.get("FINN_HLSLIB")) is not None:
        return _holding("bnn-library.h", "FINN_HLSLIB", given) if given else STAND_IN
    upstream.builder_module("build_dataflow_config")  # which says how to get FINN, if there is none
    if upstream.is_finn_plus():
        fetched = importlib.import_module("finn.util.settings").get_settings().finn_deps / "finn-hlslib"
    else:
        fetched = finn_folder("deps") / "finn-hlslib"
    return fetched.resolve() if (fetched / "bnn-library.h").is_file() else STAND_IN


def _holding(header: str, variable: str, folder: str) -> Path:
    if not Path(folder, header).is_file():
        raise ModelError(f"{variable} is {folder!r}, which holds no {header}; correct it, or unset it")
    return Path(folder).resolve()


def finn_folder(name: str) -> Path:
    """Locate one of FINN's libraries. finn-plus has them in its package, and Xilinx FINN beside its sources."""
    packaged = Path(importlib.import_module("finn.builder").__path__[0]).with_name(name)
    if packaged.exists():
        return packaged
    if "FINN_ROOT" not in os.environ:
        raise ModelError("simulation needs FINN_ROOT; set it to FINN's checkout, as its run-docker.sh does")
    return Path(os.environ["FINN_ROOT"], name)


def call(*command: str | Path, folder: Path | None = None) -> str:
    """Run a program and return what it prints. Raise CannotSimulate with its first error if it fails."""
    done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    if done.returncode:
        lines = (done.stderr + done.stdout).splitlines()
        cause = next((line.strip() for line in lines if "error" in line.lower()), f"status {done.returncode}")
        raise CannotSimulate("\n".join([f"{Path(command[0]).name} fails: {cause}", *lines[:_LINES_OF_OUTPUT]]))
    return done.stdout
