"""Xilinx dev's phases, imitated on top of the installed FINN."""

import functools
import importlib.util
import sys
from pathlib import Path

import pytest

import qonnx_ext
from qonnx_ext import ModelError
from qonnx_ext.finn import replace_steps, upstream
from qonnx_ext.finn.step_lists import ESTIMATE_STEP, put_steps_into, step_names, wrap_steps
from tests.helpers import networks
from tests.helpers.builds import NEEDS_FINN, SETTINGS
from tests.helpers.checks import assert_same_function, op_types, samples

pytestmark = NEEDS_FINN
MODEL = networks.network(networks.residual_on_an_accumulator)  # stock FINN does not build it


@pytest.fixture(autouse=True)
def phases(configuration, monkeypatch):
    path = Path(__file__).with_name("imitated_phases.py")
    spec = importlib.util.spec_from_file_location("finn.builder.build_dataflow_phases", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setitem(sys.modules, spec.name, module)
    for name, phase in module.build_dataflow_phase_lookup.items():
        monkeypatch.setitem(upstream.stock("build_dataflow_step_lookup"), name, phase)
    monkeypatch.setattr(configuration, "default_build_dataflow_steps", list(module.build_dataflow_phase_lookup))
    return module


def assert_built(saved):
    assert not {"Conv", "MatMul"} & set(op_types(saved("dataflow_parent")))
    assert_same_function(MODEL, saved("dataflow_parent"), samples(MODEL, 1))


def test_replace_steps_reaches_into_phases_and_leaves_their_module_alone(build, phases):
    before = dict(vars(phases))
    steps = replace_steps(samples=1)
    assert_built(build(MODEL, steps=steps, stop_step="phase_optimize_hardware"))
    assert steps[-1] == "phase_build_hardware" and vars(phases) == before


def test_install_reaches_into_phases(build, phases):
    before = dict(vars(phases))
    with qonnx_ext.install():
        assert_built(build(MODEL, steps=list(phases.build_dataflow_phase_lookup)[:-1]))
    assert vars(phases) == before


def test_a_build_for_a_bitfile_stops_at_the_estimates_without_sizing_fifos(configuration, tmp_path):
    seen = []

    def around(step):
        return functools.wraps(step)(lambda model, cfg: seen.append(step.__name__) or step(model, cfg))

    outputs = list(map(configuration.DataflowOutputType, ["estimate_reports", "bitfile"]))
    cfg = configuration.DataflowBuildConfig(
        output_dir=str(tmp_path), generate_outputs=outputs, stop_step=ESTIMATE_STEP, **SETTINGS
    )
    put_steps_into(cfg, samples=1)
    wrap_steps(cfg, around)
    MODEL.save(str(tmp_path / "model.onnx"))
    assert upstream.builder_module("build_dataflow").build_dataflow_cfg(str(tmp_path / "model.onnx"), cfg) == 0
    assert (seen[0], seen[-1], len(seen)) == ("step_qonnx_to_finn", ESTIMATE_STEP, 10)
    assert step_names(cfg) == ([], seen)
    assert (tmp_path / "report" / "estimate_network_performance.json").exists()


def test_a_step_inside_a_phase_is_no_place_to_start(configuration):
    cfg = configuration.DataflowBuildConfig(output_dir=".", generate_outputs=[], start_step="step_tidy_up", **SETTINGS)
    with pytest.raises(ModelError, match="start_step is 'step_tidy_up', but this build has only phase_prepare_model"):
        put_steps_into(cfg)
