"""Build steps for FINN's `build_dataflow`. Only this package imports FINN, and only when a step runs."""

from qonnx_ext.finn.steps import (
    replace_steps,
    step_convert_to_hw,
    step_create_dataflow_partition,
    step_qonnx_to_finn,
    step_streamline,
    step_tidy_up,
)

__all__ = [
    "replace_steps",
    "step_convert_to_hw",
    "step_create_dataflow_partition",
    "step_qonnx_to_finn",
    "step_streamline",
    "step_tidy_up",
]
