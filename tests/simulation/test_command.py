"""`qonnx-ext simulate`, on build folders."""

import json
import shutil

import numpy as np
import pytest
from qonnx.core.datatype import DataType
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.custom_op.registry import getCustomOp

from qonnx_ext.building import build
from qonnx_ext.cli import main
from qonnx_ext.finn import upstream
from qonnx_ext.graph import build_folder
from tests.helpers.builder import Graph
from tests.helpers.command import files_in
from tests.helpers.simulation.generation import estimate

pytestmark = [pytest.mark.hardware, pytest.mark.finn]
FOLDED = build_folder.model_after("step_generate_estimate_reports")


def two_layers():
    """Ties occur at the first quantizer only."""
    g = Graph()
    hidden = g.op("MatMul", g.quant(g.input(1, 8)), g.quant(g.normal(8, 6)))
    return g.model(g.op("MatMul", g.quant(g.op("Relu", hidden), 0.4123, signed=0), g.quant(g.normal(6, 4))))


@pytest.fixture(scope="module")
def built(tmp_path_factory, simulator):
    folder = tmp_path_factory.mktemp("built")
    two_layers().save(str(folder / "net.onnx"))
    assert build(str(folder / "net.onnx"), output=str(folder / "out"))
    return (folder / "out").rename(folder / "moved")


@pytest.fixture
def folder(built, tmp_path):
    return shutil.copytree(built, tmp_path / "a copy")


@pytest.fixture
def simulate(capsys, simulator):
    """Returns the exit status, and the report or else the error."""

    def run_command(folder, *options):
        capsys.readouterr()
        status = main(["simulate", str(folder), *map(str, options)])
        printed = capsys.readouterr()
        return status, json.loads(printed.out) if "--json" in options else printed.out or printed.err

    return run_command


def change_last_mvau(folder, change):
    model = ModelWrapper(str(folder / FOLDED))
    node = [node for node in model.graph.node if node.op_type.startswith("MVAU")][-1]
    change(model, getCustomOp(node))
    model.save(str(folder / FOLDED))
    return node.name


def reverse_weights(model, layer):
    weights = layer.onnx_node.input[1]
    model.set_initializer(weights, model.get_initializer(weights)[::-1].copy())


def test_a_moved_folder_agrees_and_stays_as_it_is(folder, simulate):
    before = files_in(folder)
    status, printed = simulate(folder)
    assert status == 0
    assert "agrees with model.onnx on 8 samples" in printed
    assert "The HLS library is" in printed
    assert files_in(folder) == before


def test_the_users_samples(folder, simulate, tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(3, 8)))
    status, report = simulate(folder, "--inputs", tmp_path / "x.npy", "--json")
    assert (status, report["agrees"], report["samples"], report["not_run"]) == (0, True, 3, {})


def test_an_accumulator_of_four_bits(folder, simulate):
    def narrow(model, layer):
        layer.set_nodeattr("accDataType", "INT4")
        layer.set_nodeattr("outputDataType", "INT4")
        model.set_tensor_datatype(layer.onnx_node.output[0], DataType["INT4"])

    name = change_last_mvau(folder, narrow)
    status, printed = simulate(folder)
    assert status == 1
    assert f"The first layer that differs is {name}: it is wrong in" in printed


def test_right_code_for_other_weights(folder, simulate):
    name = change_last_mvau(folder, reverse_weights)
    status, report = simulate(folder, "--json")
    assert (status, report["agrees"], report["first_wrong_layer"]) == (1, False, name)
    assert "stock FINN" not in str(report["notes"])


@pytest.mark.parametrize(("is_approximate", "status"), [(True, 0), (False, 1)])
def test_an_approximate_build_is_held_to_its_own_layers(is_approximate, status, folder, simulate):
    model = ModelWrapper(str(folder / "model.onnx"))
    scale = model.find_producer(model.get_nodes_by_op_type("MatMul")[-1].input[0]).input[1]
    model.set_initializer(scale, np.float32(0.7))
    model.save(str(folder / "model.onnx"))
    (folder / build_folder.APPROXIMATION).write_text(json.dumps({"layers": [{}] * is_approximate}))
    assert simulate(folder)[0] == status


def test_a_layer_that_cannot_run_is_named_and_fails_the_command(folder, simulate):
    name = change_last_mvau(folder, lambda model, layer: layer.set_nodeattr("SIMD", 5))
    status, report = simulate(folder, "--json")
    assert (status, report["agrees"], report["problems"]) == (1, False, [])
    assert name in report["not_run"]
    assert report["right_layers"] and name not in report["right_layers"]


def test_a_folder_of_stock_finn(simulate, tmp_path):
    steps = upstream.builder_module("build_dataflow_config").estimate_only_dataflow_steps
    estimate(two_layers(), tmp_path, steps=steps)
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(4, 8)) * 0.3)
    np.save(tmp_path / "ties.npy", np.full((1, 8), 0.125))
    status, printed = simulate(tmp_path, "--inputs", tmp_path / "ties.npy")
    assert (status, "stock FINN's thresholds may round a tie the other way" in printed) == (1, True)
    assert simulate(tmp_path, "--inputs", tmp_path / "x.npy")[0] == 0
    (tmp_path / "model.onnx").unlink()
    status, printed = simulate(tmp_path)
    assert status == 0
    assert "agrees with step_qonnx_to_finn.onnx" in printed


@pytest.mark.parametrize(
    ("variable", "advice"), [("PATH", "apt install g++"), ("VERILATOR", "conda install"), ("AP_TYPES", "no ap_int.h")]
)
def test_a_missing_tool_gets_one_line(variable, advice, folder, simulate, monkeypatch, tmp_path):
    monkeypatch.setenv(variable, str(tmp_path))
    status, printed = simulate(folder)
    assert (status, printed.count("\n")) == (2, 1)
    assert advice in printed


def test_a_folder_without_a_build(simulate, tmp_path):
    status, printed = simulate(tmp_path)
    assert status == 2
    assert "holds no build that has reached the estimates" in printed
