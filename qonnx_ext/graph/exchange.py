"""From a ModelWrapper to an Editor and back. The source model is never written to."""

from __future__ import annotations

import math

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.errors import ModelError
from qonnx_ext.graph import limits
from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.labels import describe
from qonnx_ext.graph.structure import all_names
from qonnx_ext.graph.validate import validate
from qonnx_ext.graph.values import QONNX_DOMAIN, annotations_of, attribute
from qonnx_ext.graph.wrapper import LinearModelWrapper

FORMER_QONNX_DOMAINS = ("finn", "finn.custom_op.general", "onnx.brevitas")
_LARGE_TENSOR_ELEMENTS = 4096


def open_model(model: ModelWrapper) -> Editor:
    """Check the structure, and return the live nodes in order, with one spelling for domains and operators."""
    proto = model.model
    order = validate(proto)
    try:
        opened = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        raise ModelError(f"the model is malformed: {_root_cause(error)}") from error
    graph = opened.graph
    nodes = list(graph)
    graph.extend(nodes[index] for index in order)
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    graph.inputs.clear()
    graph.inputs.extend(inputs)
    _read_annotations(proto.graph, graph)
    _inline_functions(opened)
    editor = Editor(opened, all_names(proto.graph) | {value.name or "" for value in _values(graph)})
    editor.sweep()
    for value in graph.initializers.values():
        assert value.const_value is not None
        value.const_value = detached(value.const_value)
        value.shape, value.dtype = ir.Shape(value.const_value.shape.numpy()), value.const_value.dtype
    _normalize_spelling(graph)
    _give_outputs_producers(editor)
    opened.ir_version = max(opened.ir_version, 4)  # before that, initializers had to be graph inputs
    return editor


def close_model(editor: Editor) -> LinearModelWrapper:
    proto = ir.serde.serialize_model(editor.model)
    for value in _values(editor.graph):
        if entries := annotations_of(value):
            annotation = proto.graph.quantization_annotation.add(tensor_name=value.name)
            for key, entry in entries.items():
                annotation.quant_parameter_tensor_names.add(key=key, value=entry)
    return LinearModelWrapper.around(proto).cleanup()


def detached(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """A tensor that can be renamed without touching the proto it came from. Large data is read only on use."""
    if isinstance(tensor, ir.ExternalTensor):
        raise ModelError(f"the external data of tensor {tensor.name!r} was not loaded")
    try:
        data = tensor.numpy()
    except (ValueError, TypeError, AssertionError) as error:
        raise ModelError(f"the data of tensor {tensor.name!r} does not fit its shape and type") from error
    if tensor.dtype == ir.DataType.STRING:
        return ir.StringTensor(data)
    if math.prod(data.shape) < _LARGE_TENSOR_ELEMENTS:
        return ir.Tensor(data, tensor.dtype)
    return ir.LazyTensor(lambda: tensor, tensor.dtype, ir.Shape(data.shape))


def _root_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else _root_cause(error.__cause__)


def _values(graph: ir.Graph) -> list[ir.Value]:
    return [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]


def _read_annotations(proto: onnx.GraphProto, graph: ir.Graph) -> None:
    """Take them over from onnx_ir, which keeps them under a private key."""
    annotations = {entry.tensor_name: entry.quant_parameter_tensor_names for entry in proto.quantization_annotation}
    for value in _values(graph):
        if value.name in annotations:
            value.meta.clear()
            annotations_of(value).update((entry.key, entry.value) for entry in annotations[value.name] if entry.key)


def _inline_functions(model: ir.Model) -> None:
    """qonnx cannot execute local functions. Those that merely declare a QONNX operator must not hide it."""
    for identifier in [key for key in model.functions if key[0] in (QONNX_DOMAIN, *FORMER_QONNX_DOMAINS)]:
        del model.functions[identifier]
    if model.functions:
        try:
            InlinePass()(model)
        except (ir.passes.PassError, ir.passes.InvariantError, ValueError, RecursionError) as error:
            raise ModelError(f"the model's local functions cannot be inlined: {_root_cause(error)}") from error


def _normalize_spelling(graph: ir.Graph) -> None:
    declared = dict(graph.opset_imports)
    opset = declared.get("", declared.get("ai.onnx", 0))
    if opset < limits.MIN_OPSET:
        found = f"opset {opset}" if opset else "no default opset"
        raise ModelError(f"the model imports {found}; opset {limits.MIN_OPSET} or newer is needed")
    imports = {"": opset}  # qonnx takes the first entry for the default opset
    trunc_versions = set()
    for node in ir.traversal.RecursiveGraphIterator(graph):
        if not node.outputs or not node.outputs[0].name:
            raise ModelError(f"{describe(node)} has no output")
        version = declared.get(node.domain, 1)
        if node.domain in FORMER_QONNX_DOMAINS or node.op_type in ("Quant", "IntQuant", "BipolarQuant", "Trunc"):
            is_hardware = attribute(node, "backend") == "fpgadataflow"
            node.domain = "finn.custom_op.fpgadataflow" if is_hardware else QONNX_DOMAIN
        if node.op_type == "IntQuant":
            node.op_type = "Quant"
        if node.op_type == "Trunc":
            trunc_versions.add(2 if len(node.inputs) == 6 else 1)
        while node.inputs and node.inputs[-1] is None:
            node.resize_inputs(len(node.inputs) - 1)
        imports.setdefault(node.domain, version)
    if trunc_versions:  # qonnx picks Trunc's version by the import, which exporters get wrong or leave out
        imports[QONNX_DOMAIN] = max(trunc_versions)
    graph.opset_imports.clear()
    graph.opset_imports.update(imports)


def _give_outputs_producers(editor: Editor) -> None:
    seen = set()
    for position, value in enumerate(editor.graph.outputs):
        if value.producer() is None or value in seen:
            editor.graph.outputs[position] = output = editor.add("Identity", [value])
            annotations_of(output).update(annotations_of(value))
            if value.is_initializer():
                value.name, output.name = output.name, value.name
        seen.add(value)
