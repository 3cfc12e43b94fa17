"""Stands for Xilinx dev's `finn.builder.build_dataflow_phases`: phases that call steps which were bound at import."""

from finn.builder.build_dataflow_steps import (
    step_apply_folding_config,
    step_convert_to_hw,
    step_create_dataflow_partition,
    step_generate_estimate_reports,
    step_minimize_bit_width,
    step_qonnx_to_finn,
    step_specialize_layers,
    step_streamline,
    step_target_fps_parallelization,
    step_tidy_up,
)


def _run(model, cfg, *steps):
    for step in steps:
        model = step(model, cfg)
        model.save(f"{cfg.output_dir}/intermediate_models/{step.__name__}.onnx")
    return model


def step_set_fifo_depths(model, cfg):
    raise RuntimeError("this needs Vivado")


def phase_prepare_model(model, cfg):
    return _run(model, cfg, step_qonnx_to_finn, step_tidy_up, step_streamline)


def phase_convert_to_hardware(model, cfg):
    return _run(model, cfg, step_convert_to_hw, step_create_dataflow_partition, step_specialize_layers)


def phase_optimize_hardware(model, cfg):
    model = _run(model, cfg, step_target_fps_parallelization, step_apply_folding_config, step_minimize_bit_width)
    if cfg.generate_outputs != ["estimate_reports"]:
        model = _run(model, cfg, step_set_fifo_depths)
    return _run(model, cfg, step_generate_estimate_reports)


def phase_build_hardware(model, cfg):
    raise RuntimeError("this needs Vivado")


build_dataflow_phase_lookup = {name: phase for name, phase in globals().items() if name.startswith("phase_")}
