"""FINN's steps from the estimates to a driver, with stand-ins for Vivado and Vitis HLS. Nothing is synthesized."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest

from qonnx_ext.graph.build_folder import LEDGER, LOCK
from tests.helpers.builds import NEEDS_FINN
from tests.helpers.command import files_in, small
from tests.helpers.paths import ROOT

pytestmark = NEEDS_FINN

STAND_INS = ROOT / "tests" / "helpers" / "vivado"
FETCHED = ("finn-hlslib", "attention-hlslib", "board_files", "nlohmann_json/json")


def machine_with_vivado(root):
    """The environment of a user who has sourced Vivado's settings and run `finn deps update`."""
    tools = root / "Vivado" / "2024.2"
    shutil.copytree(STAND_INS, tools / "bin")
    for name in FETCHED:
        (root / "deps" / name).mkdir(parents=True)
    (root / "deps" / FETCHED[-1] / "CMakeLists.txt").touch()
    environment = {name: text for name, text in os.environ.items() if not name.startswith(("FINN_", "PYTEST_"))}
    return environment | {
        "XILINX_VIVADO": str(tools),
        "FINN_DEPS": str(root / "deps"),
        "PYTHONPATH": os.pathsep.join(map(str, (tools / "bin" / "python", ROOT))),
        "STANDIN_ERROR": str(root / "complaint"),
        "NUM_DEFAULT_WORKERS": "1",
        "TMPDIR": str(root),
    }


@pytest.mark.skipif(not shutil.which("tclsh"), reason="the stand-ins need tclsh")
def test_the_summarys_last_line_reaches_a_driver(build, tmp_path):
    _, printed = build(small())
    program, *arguments = shlex.split(printed.splitlines()[-1])
    assert [program, *arguments] == ["qonnx-ext", "build", str(tmp_path / "out"), "--to", "bitfile"]
    command, machine = [sys.executable, "-m", "qonnx_ext", *arguments, "--json"], machine_with_vivado(tmp_path)
    out = tmp_path / "out"
    (out / "report" / "auto_folding_config.json").write_text(json.dumps({"MVAU_hls_9": {"PE": 1}}))
    done = subprocess.run(command, env=machine, capture_output=True, text=True)
    assert done.returncode == 0 and not (tmp_path / "complaint").exists(), done.stdout + done.stderr
    assert done.stderr.index("match no layer") < done.stderr.index("Running step"), "a warning came after the synthesis"

    report = json.loads(done.stdout)
    assert report["products"] == ["deploy"] and list((out / "deploy" / "bitfile").glob("*.bit"))
    assert (out / "deploy" / "driver" / "host.py").read_bytes() == (out / "host.py").read_bytes()
    driver = json.loads((out / "deploy" / "driver" / "settings.json").read_text())
    shapes = driver["driver_information"]["io_shape_dict"]
    assert [shapes["ishape_normal"], shapes["oshape_normal"]] == [
        [stream["shape"] for stream in report[side]] for side in ("inputs", "outputs")
    ]
    recorded = json.loads((out / LEDGER).read_text())
    assert [name for name in files_in(out) if not name.startswith((LEDGER, LOCK, *recorded))] == []

    bitfile = files_in(out / "deploy")
    (out / "report" / "auto_folding_config.json").unlink()
    status, printed = build(small(), "--fps", "1e6")
    assert status == 0 and "earlier_1" in printed
    assert not (out / "deploy").exists() and files_in(out / "earlier_1" / "deploy") == bitfile


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--to bitfile", "XILINX_VIVADO is not set"),
        ("--to ip", "finn-hlslib, attention-hlslib, nlohmann_json in"),
        ("--to bitfile --part xc7z010clg400-1", "needs a board"),
    ],
)
def test_what_is_missing_is_named_before_anything_is_written(build, tmp_path, options, cause):
    status, printed = build(small(), *options.split())
    assert status == 2 and cause in printed and not (tmp_path / "out").exists()


def test_a_missing_program_is_named_also_without_a_stop_step(build, tmp_path, monkeypatch):
    build(small())
    path = tmp_path / "out" / "dataflow_build_config.json"
    path.write_text("".join(line for line in path.read_text().splitlines(True) if "stop_step" not in line))
    (tmp_path / "2025.1").mkdir()
    monkeypatch.setenv("XILINX_VIVADO", str(tmp_path / "2025.1"))
    before = files_in(tmp_path / "out")
    status, printed = build(None)
    assert status == 2 and files_in(tmp_path / "out") == before
    assert all(words in printed for words in ("`vivado`", "`vitis-run`", "board_files", "finn deps update"))
