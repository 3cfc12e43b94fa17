import os
import shutil
import sys
from pathlib import Path

import pytest

from qonnx_ext.finn import upstream
from qonnx_ext.finn.placeholders import put_placeholders
from tests.helpers.paths import ROOT
from tests.helpers.simulation.compilers import STAND_IN, HlsCompiler, RtlCompiler
from tests.helpers.simulation.simulation import Simulator

INSTALLED = ROOT / "build"  # by `make test-hardware`


@pytest.fixture(scope="session")
def simulator(request, tmp_path_factory):
    verilator = shutil.which(os.environ.get("VERILATOR", INSTALLED / "verilator/bin/verilator"))
    ap_types = Path(os.environ.get("AP_TYPES", INSTALLED / "hls4ml/hls4ml/templates/vivado/ap_types")).resolve()
    library = Path(os.environ.get("FINN_HLSLIB", STAND_IN)).resolve()
    needs = {
        "FINN": upstream.is_installed(),
        "g++": shutil.which("g++"),
        "verilator": verilator,
        f"ap_int.h in {ap_types}": (ap_types / "ap_int.h").exists(),
        f"bnn-library.h in {library}": (library / "bnn-library.h").exists(),
    }
    if missing := [name for name, is_there in needs.items() if not is_there]:
        pytest.fail(f"found no {', no '.join(missing)}; see docs/hardware-tests.md", pytrace=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FINN_BUILD_DIR", str(tmp_path_factory.mktemp("code")))
        patch.setenv("NUM_DEFAULT_WORKERS", "1")
        put_placeholders()
        cache = request.config.cache.mkdir("hardware")
        yield Simulator(HlsCompiler(cache, ap_types, library), RtlCompiler(cache, Path(verilator).absolute()))


@pytest.fixture(autouse=True)
def restore_standard_streams(monkeypatch):
    for name in ("stdout", "stderr"):  # FINN's builder replaces them
        monkeypatch.setattr(sys, name, getattr(sys, name))
