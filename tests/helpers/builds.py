"""Estimate builds with the installed FINN."""

import logging
import sys

import pytest
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.finn import replace_steps, upstream
from qonnx_ext.finn.placeholders import put_placeholders

NEEDS_FINN = [pytest.mark.finn, pytest.mark.skipif(not upstream.is_installed(), reason="FINN is not installed")]
SETTINGS = {
    "synth_clk_period_ns": 10.0,
    "target_fps": 1000,
    "fpga_part": "xczu3eg-sbva484-1-e",
    "enable_build_pdb_debug": False,
}


@pytest.fixture
def configuration(monkeypatch):
    """FINN's module of that name."""
    put_placeholders()
    monkeypatch.setattr(logging, "captureWarnings", lambda _: None)  # or a first build hides its warnings from pytest
    for stream in ("stdout", "stderr"):  # the builder replaces them
        monkeypatch.setattr(sys, stream, getattr(sys, stream))
    return upstream.builder_module("build_dataflow_config")


@pytest.fixture
def build(tmp_path, configuration):
    """Runs a build, and returns a function that loads its intermediate models by name."""

    def estimate(model, **options):
        model.save(str(tmp_path / "model.onnx"))
        options.setdefault("steps", replace_steps(configuration.estimate_only_dataflow_steps, samples=8))
        outputs = [configuration.DataflowOutputType.ESTIMATE_REPORTS]
        cfg = configuration.DataflowBuildConfig(
            output_dir=str(tmp_path), generate_outputs=outputs, **SETTINGS | options
        )
        assert upstream.builder_module("build_dataflow").build_dataflow_cfg(str(tmp_path / "model.onnx"), cfg) == 0
        return lambda name="step_generate_estimate_reports": ModelWrapper(
            str(tmp_path / "intermediate_models" / f"{name}.onnx")
        )

    return estimate
