"""The few lines that `qonnx-ext convert` prints about its result."""

from __future__ import annotations

from qonnx_ext.explanation.floats import float_reasons, is_layer, reads_floats
from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.labels import origin_of

_REASONS_SHOWN, _NAMES_SHOWN = 12, 3


def summarize(editor: Editor, is_streamlined: bool) -> list[str]:
    nodes = list(editor.graph)
    layers = list(filter(is_layer, nodes))
    thresholds = sum(node.op_type == "MultiThreshold" for node in nodes)
    if not is_streamlined:
        return [f"{len(nodes)} nodes: {len(layers)} layers, {thresholds} MultiThreshold; not streamlined"]
    integer = sum(not reads_floats(node) for node in layers)
    share = f" ({integer / len(layers):.0%})" if layers else ""
    lines = [f"{len(nodes)} nodes: {integer} of {len(layers)} layers on integers{share}, {thresholds} MultiThreshold"]
    by_reason: dict[str, list[str]] = {}
    for node, reason in float_reasons(editor).items():
        by_reason.setdefault(reason, []).append(f"{node.op_type} at {origin_of(node)!r}")
    for reason, names in list(by_reason.items())[:_REASONS_SHOWN]:
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        lines.append(f"float: {', '.join(names[:_NAMES_SHOWN])}{more}: {reason}")
    if len(by_reason) > _REASONS_SHOWN:
        hidden = sum(map(len, list(by_reason.values())[_REASONS_SHOWN:]))
        lines.append(f"float: {hidden} more nodes; `qonnx-ext explain` goes through the whole model")
    return lines
