"""A FINN build with our steps, as far as the C++ and Verilog that Vivado would be given."""

from dataclasses import dataclass

from qonnx.core.modelwrapper import ModelWrapper
from qonnx.transformation.general import GiveUniqueNodeNames

from qonnx_ext.finn import replace_steps, upstream

PART = "xczu3eg-sbva484-1-e"


@dataclass
class Design:
    parent: ModelWrapper  # the host's nodes around one partition
    layers: ModelWrapper  # that partition


def estimate(model, folder, **options):
    """The options are those of `DataflowBuildConfig`."""
    config = upstream.builder_module("build_dataflow_config")
    settings = config.DataflowBuildConfig(
        output_dir=str(folder),
        steps=replace_steps(config.estimate_only_dataflow_steps),
        synth_clk_period_ns=10.0,
        fpga_part=PART,
        generate_outputs=[config.DataflowOutputType.ESTIMATE_REPORTS],
        enable_build_pdb_debug=False,
        **{"target_fps": 1000, **options},
    )
    path = str(folder / "model.onnx")
    model.save(path)
    assert upstream.builder_module("build_dataflow").build_dataflow_cfg(path, settings) == 0
    names = ("dataflow_parent", "step_generate_estimate_reports")
    return Design(*(ModelWrapper(str(folder / "intermediate_models" / f"{name}.onnx")) for name in names)), settings


def generate_code(design, settings):
    """The design with its width converters, and each layer with its folder of code."""
    from finn.transformation.fpgadataflow.insert_dwc import InsertDWC
    from finn.transformation.fpgadataflow.insert_fifo import InsertFIFO
    from finn.transformation.fpgadataflow.specialize_layers import SpecializeLayers

    steps, layers = upstream.builder_module("build_dataflow_steps"), design.layers
    if hasattr(steps, "step_transpose_decomposition"):  # FINN main has no Shuffle
        layers = steps.step_transpose_decomposition(layers, settings)
    layers = layers.transform(InsertDWC()).transform(SpecializeLayers(PART)).transform(GiveUniqueNodeNames())
    layers.transform(InsertFIFO(create_shallow_fifos=True))  # it must accept the layers, but FIFOs are not simulated
    return Design(design.parent, steps.step_hw_codegen(layers, settings))
