"""A FINN build with our steps, as far as the C++ and Verilog that Vivado would be given."""

import importlib
from dataclasses import dataclass, field
from pathlib import Path

from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.finn import replace_steps, upstream
from qonnx_ext.simulation import generation

PART = "xczu3eg-sbva484-1-e"


@dataclass
class Design:
    parent: ModelWrapper  # the host's nodes around one partition
    layers: ModelWrapper  # that partition
    without_code: dict = field(default_factory=dict)


def estimate(model, folder, **options):
    """The options are those of `DataflowBuildConfig`."""
    config = upstream.builder_module("build_dataflow_config")
    defaults = {"steps": replace_steps(config.estimate_only_dataflow_steps), "target_fps": 1000, "fpga_part": PART}
    settings = config.DataflowBuildConfig(
        output_dir=str(folder),
        synth_clk_period_ns=10.0,
        generate_outputs=[config.DataflowOutputType.ESTIMATE_REPORTS],
        enable_build_pdb_debug=False,
        **defaults | options,
    )
    path = str(folder / "model.onnx")
    model.save(path)
    assert upstream.builder_module("build_dataflow").build_dataflow_cfg(path, settings) == 0
    names = ("dataflow_parent", "step_generate_estimate_reports")
    return Design(*(ModelWrapper(str(folder / "intermediate_models" / f"{name}.onnx")) for name in names)), settings


def generate_code(design, settings):
    """The design with its width converters, and each layer with its folder of code."""
    generated = generation.generate_code(design.layers, settings.fpga_part, 10.0, Path(settings.output_dir, "code"))
    insert_fifos = importlib.import_module("finn.transformation.fpgadataflow.insert_fifo").InsertFIFO
    generated.model.transform(insert_fifos(create_shallow_fifos=True))  # it must accept the layers
    return Design(design.parent, generated.model, generated.without_code)
