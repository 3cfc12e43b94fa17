"""`qonnx-ext build MODEL` with a real FINN."""

import sys

import numpy as np
import pytest
from qonnx.core.modelwrapper import ModelWrapper

import qonnx_ext
from qonnx_ext.building import supervision
from qonnx_ext.finn import steps, upstream
from qonnx_ext.finn.boards import fpga_of_board
from qonnx_ext.hardware.boards import fpga_of_part
from tests.helpers.builder import Graph
from tests.helpers.builds import NEEDS_FINN
from tests.helpers.checks import assert_outputs, run, samples
from tests.helpers.command import small
from tests.helpers.following import outputs_by_the_recipes
from tests.helpers.pages import Page
from tests.helpers.paths import DIGITS

pytestmark = NEEDS_FINN


def test_the_digits_get_all_layers_in_hardware_and_the_recipes_give_their_floats(build, tmp_path):
    status, report = build(DIGITS, "--board", "pynq-z1", "--fps", "10000", "--input-quant", "UINT8:1/16", "--json")
    assert (status, report["built"], report["fits"], report["verification"]["equivalent"]) == (0, True, True, True)
    assert not {"Conv", "MatMul"} & {node["op_type"] for node in report["host"]}
    assert "the batch size of 32 is set to 1" in report["notes"][0]
    (stream,) = report["inputs"]
    assert [stream[key] for key in ("datatype", "layout", "scale", "offset")] == ["UINT8", "NHWC", 1 / 16, 0]
    images = np.float32(np.random.default_rng(0).integers(0, 17, (32, 1, 8, 8)) / 16)
    (wanted,) = run(qonnx_ext.cleanup_model(ModelWrapper(DIGITS)), [images])
    found = outputs_by_the_recipes(report, tmp_path / "out", {"quant_input.1": images[5:6]})
    assert_outputs([found["45"]], [wanted[5:6]])

    estimates = report["estimates"]
    parts = [*(layer["resources"] for layer in estimates["layers"]), *estimates["beside_layers"].values()]
    assert estimates["resources"]["LUT"] == pytest.approx(sum(part["LUT"] for part in parts), abs=len(parts))
    assert estimates["beside_layers"]["shell"]["LUT"] > 5000
    assert estimates["fps"] >= 10000 and estimates["fps"] == pytest.approx(1e8 / estimates["slowest_layer"]["cycles"])
    products = [layer["node"] for layer in estimates["layers"] if layer["op_type"].startswith("MVAU")]
    assert products == ["/0/Conv", "/5/Conv", "/11/Gemm"]
    assert {"/5/Conv", "Cycles", "Does it fit?", "Verification"} <= set(Page(tmp_path / "out" / "report.html").texts)


def test_without_its_flag_the_summary_asks_for_it_and_strict_fails(build):
    status, printed = build(DIGITS)
    assert status == 0 and "add --input-quant" in printed and len(printed.splitlines()) < 60
    assert "Running step" not in printed
    status, printed = build(DIGITS, "--strict")
    assert status == 1 and "add --input-quant" in printed


def test_recipes_for_several_inputs_and_outputs(build, tmp_path):
    g = Graph()
    image, signal = g.quant(g.input(1, 2, 4, 3), 0.11, 2), g.bipolar(g.input(1, 6))
    hidden = g.act(g.conv(image, 3, scale=[[[[0.1]]], [[[0.2]]], [[[0.15]]]]), 0.31)
    scores = g.op("Add", g.quant(g.dense(g.op("Flatten", hidden), 4)), g.quant(g.dense(signal, 4)))
    model = g.model(g.op("Softmax", scores), hidden, scores)
    status, report = build(model, "--json")
    assert status == 0
    for sample in samples(model, 2):
        found = outputs_by_the_recipes(report, tmp_path / "out", dict(zip(("x0", "x1"), sample)))
        assert_outputs([found[value.name] for value in model.graph.output], run(model, sample))


def test_the_summary_of_many_streams_and_reasons_fits_a_screen(build):
    g = Graph()
    hidden = g.quant(g.dense(g.quant(g.input(1, 4)), 4))
    heads = [g.op("Add", g.dense(hidden, 2), g.normal(2)) for _ in range(14)]
    status, printed = build(g.model(*heads, *(g.op("MatMul", hidden, g.normal(4, 2)) for _ in range(6))))
    assert status == 0 and len(printed.splitlines()) < 60 and "more in report.html" in printed


def test_a_missed_rate_and_a_part_that_is_too_small_are_said(build):
    g = Graph()
    model = g.model(g.op("MatMul", g.quant(g.input(1, 1024), bits=8), g.weights(1024, 1024, scale=0.01, bits=8)))
    status, printed = build(model, "--fps", "100000000")
    assert status == 0 and "MISSES the target" in printed and "NO: it needs" in printed


def test_the_fastest_design_fits_also_when_its_folder_is_built_again(build, tmp_path):
    g = Graph()
    status, report = build(
        g.model(g.dense(g.act(g.dense(g.quant(g.input(1, 256)), 256)), 16)), "--fps", "max", "--json"
    )
    assert (status, report["fits"], report["target_fps"]) == (0, True, None) and report["search"]["limit"]
    assert (
        max(layer["folding"].get("SIMD", 0) * layer["folding"].get("PE", 0) for layer in report["estimates"]["layers"])
        > 256
    )
    assert "polyline" in Page(tmp_path / "out" / "report.html").tags
    assert build(None, "--json")[1]["estimates"] == report["estimates"]


def test_a_blocker_is_named_and_the_last_builds_reports_are_gone(build, tmp_path):
    assert build(small())[0] == 0
    status, printed = build(small(between=lambda g, x: g.op("Hardmax", x)))
    assert status == 1 and "Hardmax 'hardmax3'" in printed and "fix:" in printed
    assert not list((tmp_path / "out" / "report").glob("estimate_*"))
    assert "The build failed." in Page(tmp_path / "out" / "report.html").texts


def test_a_step_that_fails_is_reported_and_an_interrupt_passes(build, monkeypatch):
    streams = sys.stdout, sys.stderr
    monkeypatch.setattr(steps, "cleanup_model", lambda model: small(Graph(seed=1)))
    status, printed = build(small())
    assert status == 1 and "step_tidy_up is NOT equivalent" in printed

    def interrupt(model):
        raise KeyboardInterrupt

    monkeypatch.setattr(steps, "cleanup_model", interrupt)
    assert build(small())[0] == 130 and (sys.stdout, sys.stderr) == streams


def test_a_wrong_partition_fails_the_build(build, monkeypatch):
    monkeypatch.setattr(supervision, "load_step", lambda models: small(Graph(seed=1)))
    status, report = build(small(), "--json")
    assert (status, report["built"], report["verification"]["equivalent"]) == (1, False, False)


def test_an_approximation_is_never_called_equivalent(build):
    if "Requant" not in upstream.installed_target().layers:
        pytest.skip("this FINN cannot approximate")
    g = Graph()
    sums = g.op("MatMul", g.quant(g.input(1, 64), 0.02, bits=8), g.weights(64, 64, scale=0.011, bits=8))
    model = g.model(g.dense(g.act(g.batchnorm(sums), 0.03, bits=8), 2))
    status, printed = build(model, "--approximate")
    assert (
        status == 0 and "Verified: approximate" in printed and "agreement" not in printed and "output error" in printed
    )
    assert printed.endswith("--approximate --to bitfile\n")


def test_boards_and_parts(build):
    zynq = {"LUT": 53200, "BRAM_18K": 280, "URAM": 0, "DSP": 220}
    assert fpga_of_board("Pynq-Z2").capacity == fpga_of_part("XC7Z020CLG484-1").capacity == zynq
    assert fpga_of_board("Ultra96-V2").capacity["DSP"] == 360 and fpga_of_board("KV260_SOM").capacity["URAM"] == 64
    assert fpga_of_board("U250").shell_flow == "vitis_alveo"
    status, printed = build(small(), "--board", "Pynq")
    assert status == 2 and "Pynq-Z1, Pynq-Z2" in printed
    assert build(small(), "--part", "Pynq-Z1")[0] == 2
    status, printed = build(small(), "--part", "xc7z010clg400-1")
    assert status == 0 and "Fits:     unknown" in printed
