"""Mends nodes that are written for another opset than the model's, as qonnx's transformations leave them.

MergeONNXModels declares the newer of two opsets for both models, InsertTopK writes opset 11's TopK into any
model, and Change3DTo4DTensors adds an axis to some attributes only.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.refusal import Refusal
from qonnx_ext.graph.values import (
    attribute,
    constant_of,
    describe,
    inner_nodes,
    input_of,
    is_op,
    optional_input,
    set_attributes,
    static_shape,
)

_REDUCTIONS = ("Max", "Min", "Mean", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare")
# For each operator: the opset from which on these attributes are the inputs after the first.
_ATTRIBUTES_AS_INPUTS: dict[str, tuple[int, tuple[str, ...]]] = {
    "Upsample": (9, ("scales",)),
    "Slice": (10, ("starts", "ends", "axes")),
    "TopK": (10, ("k",)),
    "Clip": (11, ("min", "max")),
    "Pad": (11, ("pads", "value")),
    "Dropout": (12, ("ratio",)),
    "Split": (13, ("split",)),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "ReduceSum"), (13, ("axes",))),
    **{f"Reduce{kind}": (18, ("axes",)) for kind in _REDUCTIONS},
}
_OPSET_OF_INSERTED_TOPK = 11


def takes_settings_as_inputs(op_type: str, opset: int) -> bool:
    """Tell whether the operator's settings, such as a Slice's `starts`, are inputs at this opset, or attributes."""
    return op_type in _ATTRIBUTES_AS_INPUTS and opset >= _ATTRIBUTES_AS_INPUTS[op_type][0]


def adapt_to_opset(editor: Editor) -> None:
    """Rewrite each node in the form that the model's opset defines. A valid model keeps its meaning."""
    topks = (node for node in editor.graph if is_op(node, "TopK") and len(node.inputs) == 2)
    if editor.opset < _OPSET_OF_INSERTED_TOPK and any("largest" in node.attributes for node in topks):
        _raise_opset_for_topk(editor)
    if _was_given_a_fourth_axis(editor.graph):
        for node in editor.nodes("Reshape"):
            target, declared = constant_of(optional_input(node, 1)), static_shape(node.outputs[0]) or ()
            if target is not None and target.shape == (3,) and declared[3:] == (1,):
                editor.set_input(node, 1, editor.constant([*target, 1], np.int64))
    for node in editor.nodes(*_ATTRIBUTES_AS_INPUTS, "Resize", "BatchNormalization", "MaxPool", "STFT"):
        if node.domain:
            continue
        if takes_settings_as_inputs(node.op_type, editor.opset):
            _attributes_to_inputs(editor, node)
        if is_op(node, "Upsample", "Resize") and len(node.inputs) == 2 and editor.opset >= 10:
            _to_current_resize(editor, node)
        elif is_op(node, "BatchNormalization") and editor.opset >= 9 and attribute(node, "spatial") == 1:
            del node.attributes["spatial"]
        elif is_op(node, "MaxPool") and _count(node, "dilations") == 1 and _count(node, "kernel_shape") == 2:
            set_attributes(node, {"dilations": [*attribute(node, "dilations"), 1]})
        elif is_op(node, "STFT"):  # the shape inference of older onnx takes the wrong default
            set_attributes(node, {"onesided": attribute(node, "onesided", 1)})


def raise_opset(editor: Editor, opset: int) -> None:
    """Raise a static model to this opset, of at most 17, for an operator that its own lacks. Or refuse."""
    if editor.opset >= opset:
        return
    for node in editor.graph:
        if _changes_meaning(node, editor.opset):
            raise Refusal(f"{describe(node)} cannot be raised to opset {opset}; export the model at that opset")
    if editor.opset < 13:
        for node in filter(_is_softmax, editor.graph):
            set_attributes(node, {"axis": -1})
    cursor, editor.graph.opset_imports[""] = editor.cursor, opset
    adapt_to_opset(editor)
    editor.cursor = cursor


def _is_softmax(node: ir.Node) -> bool:
    return is_op(node, "Softmax", "LogSoftmax", "Hardmax")


def _changes_meaning(node: ir.Node, opset: int) -> bool:
    """Tell whether later opsets, up to 17, read a node of this one in a way that `adapt_to_opset` does not mend."""
    if _is_softmax(node) and opset < 13:  # it took all axes from `axis` on together
        rank = len(static_shape(input_of(node)) or ())
        return attribute(node, "axis", 1) not in (-1, rank - 1)
    if is_op(node, "Resize") and opset == 10:
        factors = constant_of(input_of(node, 1))
        return factors is None or bool((factors < 1).any())
    if is_op(node, "BatchNormalization"):
        return len(node.outputs) > 1 or attribute(node, "spatial", 1) != 1
    has_dropped_mode = attribute(node, "coordinate_transformation_mode") == "tf_half_pixel_for_nn"
    return has_dropped_mode or is_op(node, "RoiAlign", "Scatter") or bool(inner_nodes(node))


def _was_given_a_fourth_axis(graph: ir.Graph) -> bool:
    """Tell whether Change3DTo4DTensors may have run. It leaves no tensor of three axes, whatever a Reshape says."""
    results = (value for node in graph for value in node.outputs)
    return all(value.shape is not None and len(value.shape) != 3 for value in (*graph.inputs, *results))


def _raise_opset_for_topk(editor: Editor) -> None:
    """Raise the whole model to opset 11, since FINN needs TopK's count as an input."""
    for node in editor.graph:
        if inner_nodes(node):
            raise ModelError(f"TopK needs opset 11, to which {describe(node)} cannot be raised; export at opset 11")
    editor.graph.opset_imports[""] = _OPSET_OF_INSERTED_TOPK


def _attributes_to_inputs(editor: Editor, node: ir.Node) -> None:
    for position, name in enumerate(_ATTRIBUTES_AS_INPUTS[node.op_type][1], start=1):
        found = node.attributes.get(name)
        if found is None or optional_input(node, position) is not None:
            continue
        if found.type in (ir.AttributeType.INT, ir.AttributeType.INTS):
            constant = editor.constant(np.reshape(found.value, -1), np.int64)
        elif found.type in (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS):
            constant = editor.constant(found.value)
        else:
            continue  # shape inference reports it
        editor.set_input(node, position, constant)
        del node.attributes[name]


def _to_current_resize(editor: Editor, node: ir.Node) -> None:
    """Turn an Upsample, or a Resize of opset 10, into a Resize that computes the same."""
    node.op_type, scales = "Resize", input_of(node, 1)
    if editor.opset == 10 or "coordinate_transformation_mode" in node.attributes:
        return
    factors = constant_of(scales)
    if attribute(node, "mode", "nearest") == "nearest" and factors is not None and (factors < 1).any():
        raise ModelError(f"{describe(node)} shrinks by the rule of opset 10 in a model of opset {editor.opset}")
    editor.set_input(node, 1, editor.constant([]))
    editor.set_input(node, 2, scales)
    set_attributes(node, {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"})


def _count(node: ir.Node, name: str) -> int:
    found = node.attributes.get(name)
    return len(found.value) if found is not None and found.type is ir.AttributeType.INTS else 0
