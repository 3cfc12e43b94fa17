import os
import sys

import pytest

from qonnx_ext.errors import ModelError
from qonnx_ext.finn.placeholders import put_placeholders
from qonnx_ext.simulation.tools import find_tools
from tests.helpers.paths import ROOT
from tests.helpers.simulation.running import Simulator

INSTALLED = {  # by `make test-hardware`
    "VERILATOR": ROOT / "build/verilator/bin/verilator",
    "AP_TYPES": ROOT / "build/hls4ml/hls4ml/templates/vivado/ap_types",
    "XDG_CACHE_HOME": ROOT / "build/cache",
}


@pytest.fixture(scope="session")
def simulator(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, path in INSTALLED.items():
            patch.setenv(name, os.environ.get(name, str(path.resolve())))
        patch.setenv("FINN_BUILD_DIR", str(tmp_path_factory.mktemp("finn")))
        patch.setenv("NUM_DEFAULT_WORKERS", "1")
        put_placeholders()
        try:
            tools = find_tools()
        except ModelError as error:
            pytest.fail(f"{error}, or run `make test-hardware`", pytrace=False)
        yield Simulator(tools)


@pytest.fixture(autouse=True)
def restore_standard_streams(monkeypatch):
    for name in ("stdout", "stderr"):  # FINN's builder replaces them
        monkeypatch.setattr(sys, name, getattr(sys, name))
