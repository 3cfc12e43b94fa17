"""A build is held to the user's own file and data, and an option that changes the function is reported as that."""

import json
import shutil

import numpy as np
import pytest

from qonnx_ext.building import checks
from qonnx_ext.cli import main
from qonnx_ext.verification import Report
from tests.helpers.builder import Graph
from tests.helpers.builds import NEEDS_FINN
from tests.helpers.command import small
from tests.helpers.pages import Page
from tests.helpers.paths import DIGITS, ROOT

pytestmark = NEEDS_FINN

DIGITS_DATA = str(ROOT / "examples" / "digits_test.npz")


def test_a_forgotten_scale_shows_its_loss_also_in_the_moved_folder(build, tmp_path, capsys):
    status, printed = build(DIGITS, "--input-quant", "UINT8", "-o", tmp_path / "first")
    assert status == 0 and "assumed: the input holds only UINT8 whole numbers\n" in printed and "UNKNOWN" in printed
    assert "agreement" not in printed and "equivalent" not in printed

    out = str(shutil.move(tmp_path / "first", tmp_path / "out"))
    status, report = build(None, "--inputs", DIGITS_DATA, "--json")
    accuracy = report["accuracy"]
    assert status == 0 and report["changes"] == ["--input-quant UINT8"] and not report["verification"]["equivalent"]
    assert accuracy["model"] > 0.9 and accuracy["hardware"] < 0.75 and accuracy["agreement"] < 0.8
    assert any("CHANGED by --input-quant UINT8" in text for text in Page(tmp_path / "out" / "report.html").texts)

    assert main(["verify", DIGITS, out, "--inputs", DIGITS_DATA, "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["accuracy"]["hardware"] == accuracy["hardware"]
    assert main(["verify", DIGITS, out, "--samples", "2"]) == 0 and "assumes that" in capsys.readouterr().out


def test_the_right_scale_loses_nothing(build):
    status, report = build(DIGITS, "--input-quant", "UINT8:1/16", "--inputs", DIGITS_DATA, "--json")
    accuracy = report["accuracy"]
    assert status == 0 and report["verification"]["equivalent"]
    assert (accuracy["hardware"], accuracy["agreement"], accuracy["samples"]) == (accuracy["model"], 1, 360)
    assert report["step_verifications"]["the preparation"]["equivalent"]


def test_float_weights_are_rounded_only_on_request(build, tmp_path):
    g = Graph()
    model = g.model(g.op("MatMul", g.act(g.dense(g.quant(g.input(1, 8)), 6), 0.31), g.normal(6, 3)))
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(20, 8)))
    status, printed = build(model, "--strict")
    assert status == 1 and "--weight-quant" in printed
    status, report = build(model, "--strict", "--weight-quant", "INT8", "--inputs", tmp_path / "x.npy", "--json")
    assert status == 0 and 0 < report["verification"]["output_error"] < 0.02 and report["accuracy"]["model"] is None


def test_bad_data_stops_the_build_before_it_writes(build, tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((3, 7)))
    assert build(small(), "--inputs", tmp_path / "x.npy")[0] == 2 and not (tmp_path / "out").exists()


@pytest.mark.parametrize("options", [[], ["--input-quant", "INT8:1/8"]])
def test_a_fault_on_the_users_data_fails_the_build_with_or_without_options(build, tmp_path, monkeypatch, options):
    np.save(tmp_path / "x.npy", np.zeros((3, 8)))
    monkeypatch.setattr(checks, "verify", lambda *_, **__: Report(problems=["planted"]))
    status, printed = build(small(), "--inputs", tmp_path / "x.npy", *options)
    assert status == 1 and "does not compute what your model does" in printed
