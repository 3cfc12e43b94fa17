"""The few lines that `qonnx-ext convert` prints about its result."""

from __future__ import annotations

from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.graph.values import DATATYPE_KEY
from qonnx_ext.ops.layers import LAYERS_AND_GEMM
from qonnx_ext.ops.ranges import Range
from qonnx_ext.report.forecast import forecast_of_streamlined
from qonnx_ext.targets import Options

_REASONS_SHOWN = 12


def summarize(model: ModelWrapper, options: Options, is_streamlined: bool) -> list[str]:
    nodes, annotations = model.graph.node, model.graph.quantization_annotation
    layers = [node for node in nodes if node.op_type in LAYERS_AND_GEMM]
    thresholds = sum(node.op_type == "MultiThreshold" for node in nodes)
    if not is_streamlined:
        return [f"{len(nodes)} nodes: {len(layers)} layers, {thresholds} MultiThreshold; not streamlined"]
    integers = {
        annotation.tensor_name
        for annotation in annotations
        if any(
            entry.key == DATATYPE_KEY and Range.of_datatype(entry.value)
            for entry in annotation.quant_parameter_tensor_names
        )
    }
    count = sum(integers.issuperset(node.input) for node in layers)
    share = f" ({count / len(layers):.0%})" if layers else ""
    found = forecast_of_streamlined(model, options)
    reasons = [*found.blocking, *found.host_layers]
    lines = [f"{len(nodes)} nodes: {count} of {len(layers)} layers on integers{share}, {thresholds} MultiThreshold"]
    lines += [found.headline, *(f"no hardware: {r.op_type} at {r.node!r}: {r.cause}" for r in reasons[:_REASONS_SHOWN])]
    if reasons:
        lines.append("`qonnx-ext explain` goes through the whole model, and says what to change")
    return lines
