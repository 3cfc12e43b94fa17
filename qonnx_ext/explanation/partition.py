"""What stands in the way of FINN's partitioning, once the hardware layers are inferred."""

from __future__ import annotations

from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.explanation.findings import Finding, listed
from qonnx_ext.explanation.floats import float_reasons, is_layer
from qonnx_ext.graph.exchange import open_model
from qonnx_ext.graph.labels import origin_of
from qonnx_ext.graph.values import is_finn_layer
from qonnx_ext.lowering.placement import between_hardware


def describe_obstacles(model: ModelWrapper) -> tuple[bool, str]:
    """Whether partitioning would fail, and why. If it would not, the text names the layers that stay on the host."""
    editor = open_model(model)
    blocking = between_hardware(editor.graph, is_finn_layer)
    has_hardware = any(map(is_finn_layer, editor.graph))
    nodes = blocking or list(filter(is_layer, editor.graph))
    if has_hardware and not nodes:
        return False, ""
    reasons = float_reasons(editor)
    findings = [Finding(origin_of(n), n.op_type, reasons.get(n, "this FINN has no layer for it")) for n in nodes]
    if blocking:
        headline = (
            "these nodes lie between hardware layers but are none themselves, so there can be no single partition:"
        )
    else:
        headline = "these layers stay on the host:" if has_hardware else "no layer becomes hardware:"
    return bool(blocking) or not has_hardware, "\n".join([headline, *listed(list(dict.fromkeys(findings)))])
