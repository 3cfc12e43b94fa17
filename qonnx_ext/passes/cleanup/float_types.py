"""Takes a quantized model in float16 or float64 to float32, the only float type of qonnx and FINN."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.serialization import read_tensor
from qonnx_ext.graph.values import all_values, is_op, produced_by, set_attributes

_OTHER_FLOATS = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "precision")


def compute_in_float32(editor: Editor) -> None:
    """Change all floats to float32, and put Casts at the inputs and outputs, whose types stay. No shape is needed.

    A float32 model is left alone, also if it computes a part in float64.
    """
    graph = editor.graph
    inputs = [v for v in graph.inputs if v.dtype in _OTHER_FLOATS and not all(is_op(n, "Cast") for n in v.consumers())]
    outputs = [value for value in graph.outputs if value.dtype in _OTHER_FLOATS and not produced_by(value, "Cast")]
    half_constants = [value for value in graph.initializers.values() if value.dtype in _OTHER_FLOATS[:2]]
    found = {value.dtype for value in (*inputs, *outputs, *half_constants)}
    if not found:
        return
    if ir.DataType.BFLOAT16 in found:
        raise ModelError("the model computes in bfloat16, which qonnx and FINN cannot run; export it in float32")
    final_casts = [value.producer() for value in graph.outputs if not value.uses() and produced_by(value, "Cast")]
    output_types = {value: value.dtype for value in graph.outputs if value.producer() not in final_casts}
    nodes = [node for node in ir.traversal.RecursiveGraphIterator(graph) if node not in final_casts]
    for node in nodes:
        _retype_attributes(node)
    for scope in (graph, *graph.subgraphs()):
        for value in all_values(scope):
            if value.dtype in _OTHER_FLOATS and value not in graph.inputs and value.producer() not in final_casts:
                value.type = ir.TensorType(ir.DataType.FLOAT)
                value.const_value = value.const_value and _as_float32(value.const_value)
    editor.cursor = graph[0]
    for value in inputs:
        uses, as_float32 = value.uses(), editor.cast(value, ir.DataType.FLOAT)
        for reader, position in uses:
            editor.set_input(reader, position, as_float32)
    editor.cursor = None
    for value, dtype in output_types.items():
        if dtype in _OTHER_FLOATS:
            editor.replace_output(value, editor.cast(value, dtype))
    editor.notes.append(
        f"the model's {'float64' if found == {ir.DataType.DOUBLE} else 'float16'} arithmetic is done in float32"
    )


def _retype_attributes(node: ir.Node) -> None:
    for name, found in list(node.attributes.items()):
        if name in _TYPE_ATTRIBUTES and found.value in _OTHER_FLOATS:
            set_attributes(node, {name: ir.DataType.FLOAT.value})
        elif found.type is ir.AttributeType.TENSOR and found.value.dtype in _OTHER_FLOATS:
            node.attributes[name] = ir.AttrTensor(name, _as_float32(found.value))


def _as_float32(tensor: ir.TensorProtocol) -> ir.Tensor:
    checked = read_tensor(ir.serde.serialize_tensor(tensor))
    with np.errstate(over="ignore"):
        return ir.Tensor(checked.numpy().astype(np.float32))
