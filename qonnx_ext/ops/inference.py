"""Infers shapes, element types and the values of constant results, in one walk. No node is changed."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from qonnx_ext.errors import ModelError
from qonnx_ext.graph import limits
from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.serialization import read_tensor
from qonnx_ext.graph.values import (
    attribute,
    constant_of,
    describe,
    inner_nodes,
    input_of,
    inputs_of,
    is_constant,
    is_op,
    optional_input,
    static_shape,
)
from qonnx_ext.ops.movement import RESHAPES, move_data
from qonnx_ext.ops.quantizers import check_parameters, is_qdq, is_qonnx_quantizer
from qonnx_ext.ops.runtime import kernel_of
from qonnx_ext.ops.shapes import ShapeInference, is_known_operator
from qonnx_ext.ops.traits import Trait, has_trait


def require_known_operators(editor: Editor) -> None:
    for node in editor.graph:
        if not is_known_operator(node):
            where = f"no custom operator is registered for it in domain {node.domain!r}"
            raise ModelError(
                f"{describe(node)} is not supported: {where if node.domain else 'ONNX does not define it'}"
            )


def infer(editor: Editor, prepare: Callable[[ir.Node], None] | None = None) -> None:
    """Infer each tensor's shape and type, and compute the constant ones. Nothing is computed through a quantizer.

    Shapes in the file may be stale, so they serve only where nothing can be inferred. `prepare` sees each
    node once its inputs are inferred.
    """
    inference = ShapeInference(editor.graph.opset_imports)
    for value in editor.graph.inputs:
        if not value.dtype:
            raise ModelError(f"graph input {value.name!r} has no element type")
        _require_sane_size(value, f"graph input {value.name!r}")
    budget = limits.MAX_FOLDED_ELEMENTS
    for node in editor.nodes():
        if prepare:
            prepare(node)
        if is_qonnx_quantizer(node) or is_qdq(node):
            check_parameters(node)
        if _read_constant_node(node):
            continue
        for value, (kind, shape) in zip(node.outputs, inference(node)):
            value.type, value.shape = kind or value.type, _merged(shape, value.shape)
            _require_sane_size(value, f"the result of {describe(node)}")
        budget = _compute_if_constant(node, budget)


def compute_constants(editor: Editor, prepare: Callable[[ir.Node], None] | None = None) -> None:
    """Compute the nodes that read only constants, in a graph whose shapes are known.

    `prepare` sees each node once its inputs are computed.
    """
    budget = limits.MAX_FOLDED_ELEMENTS
    for node in editor.nodes():
        if prepare:
            prepare(node)
        if not is_constant(node.outputs[0]) and not _read_constant_node(node):
            budget = _compute_if_constant(node, budget)


def is_random(node: ir.Node) -> bool:
    if is_op(node, "Dropout") and (is_training := optional_input(node, 2)) is not None:
        data = constant_of(is_training)
        return data is None or bool(data.any())
    return has_trait(node, Trait.RANDOM)


def _read_constant_node(node: ir.Node) -> bool:
    """Give the output of a Constant node its tensor. Returns whether the node is one."""
    if node.op_type != "Constant" or not isinstance(tensor := attribute(node, "value"), ir.TensorProtocol):
        return False
    output, checked = node.outputs[0], read_tensor(ir.serde.serialize_tensor(tensor))
    output.const_value, output.type, output.shape = (
        checked,
        ir.TensorType(checked.dtype),
        ir.Shape(checked.shape.numpy()),
    )
    return True


def _compute_if_constant(node: ir.Node, budget: int) -> int:
    """Compute a node that reads only constants. Returns by how many more elements the constants may grow."""
    if _is_computable(node):
        budget -= max(0, sum(map(_size, node.outputs)) - sum(map(_size, inputs_of(node))))
        if budget < 0:
            raise ModelError(f"{describe(node)} grows the constants past {limits.MAX_FOLDED_ELEMENTS} elements")
        for value, data in zip(node.outputs, _compute(node)):
            if value.name and isinstance(data, np.ndarray):  # an omitted output has no name
                value.const_value, value.shape = ir.Tensor(data), ir.Shape(data.shape)
    return budget


def _merged(inferred: ir.Shape | None, declared: ir.Shape | None) -> ir.Shape | None:
    """Return the inferred shape, with the declared sizes where inference has found none."""
    if inferred is None or declared is None or inferred.is_static() or len(inferred) != len(declared):
        return declared if inferred is None else inferred
    is_open = [not isinstance(size, int) and size.value is None for size in inferred]
    return ir.Shape([old if unknown else new for new, old, unknown in zip(inferred, declared, is_open)])


def _size(value: ir.Value) -> int:
    return math.prod(static_shape(value) or ())


def _require_sane_size(value: ir.Value, label: str) -> None:
    if _size(value) > limits.MAX_TENSOR_ELEMENTS:
        raise ModelError(f"{label} has shape {value.shape}, more than {limits.MAX_TENSOR_ELEMENTS} elements")


def _is_computable(node: ir.Node) -> bool:
    if node.domain:
        return False
    if has_trait(node, Trait.READS_SHAPE):
        return static_shape(input_of(node)) is not None
    if not all(map(is_constant, inputs_of(node))) or is_qdq(node) or is_random(node):
        return False
    if any(value.dtype == ir.DataType.STRING for value in (*inputs_of(node), *node.outputs)):
        return False
    return is_known_operator(node) and not inner_nodes(node)


def _compute(node: ir.Node) -> list[np.ndarray]:
    if has_trait(node, Trait.READS_SHAPE):
        shape = np.array(static_shape(input_of(node)), np.int64)
        part = shape[attribute(node, "start", 0) : attribute(node, "end")]
        return [part if node.op_type == "Shape" else np.asarray(shape.prod())]
    inputs = [constant_of(value) for value in node.inputs]
    if node.op_type in (*RESHAPES, "Transpose") and inputs[0] is not None:
        return move_data(node, inputs[0])
    if any(value.dtype and value.dtype.bitwidth < 8 for value in (*inputs_of(node), *node.outputs)):
        return []  # onnxruntime cannot exchange such tensors with numpy
    return kernel_of(node)(inputs)
