"""Constant folding."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from qonnx_ext.errors import ModelError
from qonnx_ext.graph import limits
from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import (
    constant_of,
    describe,
    input_of,
    inputs_of,
    is_constant,
    is_op,
    static_shape,
    values_read,
)
from qonnx_ext.ops.inference import compute_constants
from qonnx_ext.ops.quantizers import is_integer_quantizer, is_qdq, passes_levels_on, read_quantizer
from qonnx_ext.ops.runtime import run_custom_op


def require_few_copies(editor: Editor) -> None:
    """Refuse a model that would grow too large when each reader of a shared constant gets its copy, as FINN needs."""
    varying, seen, copied = set(editor.graph.inputs), set(), 0
    for node in editor.graph:
        if not varying.isdisjoint(values_read(node)):
            varying.update(node.outputs)
        elif all(map(is_constant, node.outputs)):
            continue
        for value in inputs_of(node):
            if value in seen:
                copied += math.prod(static_shape(value) or ())
            elif value not in varying:
                seen.add(value)
        if copied > limits.MAX_COPIED_ELEMENTS:
            raise ModelError(
                f"{describe(node)} takes the copies of shared constants past {limits.MAX_COPIED_ELEMENTS} elements"
            )


def fold_constants(editor: Editor) -> None:
    """Compute each node that reads only constants, other than a quantizer, and replace it by initializers."""
    compute_constants(editor)
    for node in editor.nodes():
        if is_op(node, "Identity") and node.outputs[0].is_graph_output() and input_of(node).is_initializer():
            continue
        for value in node.outputs:
            if value.const_value is not None:
                editor.replace(value, editor.initializer(value.const_value))


def compute_constant_quantizers(editor: Editor) -> None:
    """Compute each quantizer of a constant, and the constants that follow from it, for constant folding to replace."""

    def compute(node: ir.Node) -> None:
        with editor.noting_refusal(node, "is not folded"):
            if (data := _quantized_constant(node)) is not None:
                node.outputs[0].const_value = ir.Tensor(data)

    compute_constants(editor, compute)


def _quantized_constant(node: ir.Node) -> np.ndarray | None:
    if is_op(node, "FloatQuant") and all(map(is_constant, inputs_of(node))):
        return run_custom_op(node)
    if not is_integer_quantizer(node) or not _has_constant_source(node):
        return None
    quantizer = read_quantizer(node)
    data = constant_of(quantizer.source)
    return None if data is None else quantizer(data)


def _has_constant_source(node: ir.Node) -> bool:
    source = input_of(node)
    while (producer := source.producer()) and (passes_levels_on(producer) or is_qdq(producer, "QuantizeLinear")):
        source = input_of(producer)
    return is_constant(source)
