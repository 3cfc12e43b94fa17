"""`qonnx_ext.build` leaves the caller's process alone, and nothing outlives the caller."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import qonnx_ext
from tests.helpers.builds import NEEDS_FINN
from tests.helpers.command import small

_CALLER = """
import logging, os, sys, qonnx_ext
def state():
    return os.getcwd(), dict(os.environ), set(sys.modules), list(logging.root.handlers), sys.stdout, sys.stderr
before, lines = state(), []
result = qonnx_ext.build("net.onnx", fps=1e4, samples=2, progress=lines.append)
assert state() == before and "Verifying against your model" in lines
assert result and result.fits and result.fps >= 1e4 and str(result.folder) == "net_build", result
assert result.report["estimates"]["resources"] == result.resources and "Verified: equivalent" in result.summary
"""
_ENDLESS_STEP = """
import subprocess
def step_wait(model, cfg):
    subprocess.run("echo $$ $PPID > pids.tmp; mv pids.tmp pids; sleep 100", shell=True)
"""

pytestmark = NEEDS_FINN


def test_the_caller_stays_as_it_was_and_needs_no_home_and_no_working_vivado(tmp_path):
    small().save(str(tmp_path / "net.onnx"))
    (tmp_path / "Vivado" / "2024.2").mkdir(parents=True)
    machine = os.environ | {"HOME": str(tmp_path / "net.onnx"), "XILINX_VIVADO": str(tmp_path / "Vivado" / "2024.2")}
    done = subprocess.run([sys.executable, "-c", _CALLER], cwd=tmp_path, env=machine, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert "xsi" not in (tmp_path / "net_build" / "console.log").read_text().lower()


def test_the_child_and_its_programs_end_with_a_killed_parent(tmp_path):
    import psutil  # comes with FINN

    small().save(str(tmp_path / "model.onnx"))
    (tmp_path / "mine.py").write_text(_ENDLESS_STEP)
    settings = {"output_dir": ".", "synth_clk_period_ns": 10, "board": "ZCU104", "generate_outputs": []}
    steps = {"steps": ["step_tidy_up", "mine.step_wait"]}
    (tmp_path / "dataflow_build_config.json").write_text(json.dumps(settings | steps))
    with subprocess.Popen([sys.executable, "-m", "qonnx_ext", "build", tmp_path]) as parent:
        while not (tmp_path / "pids").exists():
            assert parent.poll() is None
            time.sleep(0.05)
        processes = [psutil.Process(int(pid)) for pid in (tmp_path / "pids").read_text().split()]
        parent.kill()
    _, left = psutil.wait_procs(processes, timeout=3)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)


@pytest.mark.parametrize("options", [{"fps": 0}, {"fps": "fast"}, {"to": "board"}, {"board": "U50", "part": "xcu50"}])
def test_bad_arguments_are_refused_before_anything_starts(options, tmp_path):
    with pytest.raises(qonnx_ext.ModelError):
        qonnx_ext.build(Path("missing.onnx"), tmp_path / "out", **options)
