"""Build steps for FINN's `build_dataflow`. Only this package imports FINN, and only when a step runs."""

from qonnx_ext.finn.estimation import estimate_resources
from qonnx_ext.finn.fifos import SizeFIFOs, step_size_fifos
from qonnx_ext.finn.step_lists import replace_steps
from qonnx_ext.finn.steps import (
    step_apply_folding_config,
    step_convert_to_hw,
    step_create_dataflow_partition,
    step_generate_estimate_reports,
    step_minimize_bit_width,
    step_minimize_bit_width_datatype_only,
    step_minimize_bit_width_initial,
    step_prepare_synthesis,
    step_qonnx_to_finn,
    step_specialize_layers,
    step_streamline,
    step_synthesize_bitfile,
    step_target_fps_parallelization,
    step_tidy_up,
)

__all__ = [
    "SizeFIFOs",
    "estimate_resources",
    "replace_steps",
    "step_apply_folding_config",
    "step_convert_to_hw",
    "step_create_dataflow_partition",
    "step_generate_estimate_reports",
    "step_minimize_bit_width",
    "step_minimize_bit_width_datatype_only",
    "step_minimize_bit_width_initial",
    "step_prepare_synthesis",
    "step_qonnx_to_finn",
    "step_size_fifos",
    "step_specialize_layers",
    "step_streamline",
    "step_synthesize_bitfile",
    "step_target_fps_parallelization",
    "step_tidy_up",
]
