"""From a lowered graph to FINN's hardware layers: the plan, its datatypes and its folding. FINN is not imported."""

from qonnx_ext.hardware import layers as layers  # importing the records registers them
