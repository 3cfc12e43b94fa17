"""Gives layers the form that FINN expects: integer weights, no Gemm, no bias input, and every attribute set."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor, Fact
from qonnx_ext.graph.runner import contract, run
from qonnx_ext.graph.values import (
    attribute,
    has_static_shapes,
    input_of,
    inputs_of,
    optional_input,
    set_attributes,
    shape_of,
)
from qonnx_ext.ops.layers import LAYERS
from qonnx_ext.ops.windows import Window
from qonnx_ext.passes.cleanup.constants import fold_constants
from qonnx_ext.passes.cleanup.quant_nodes import broadcast_quantizer_inputs
from qonnx_ext.passes.convert.weight_blocks import split_by_blocks
from qonnx_ext.passes.formats.qdq import pair_up_qdq
from qonnx_ext.passes.formats.spelled_quantizers import import_weight_grid
from qonnx_ext.scales.analysis import Analysis
from qonnx_ext.scales.sweep import analyse_weights, commit

_CONV_ATTRIBUTES = ("group", "kernel_shape", "strides", "dilations", "pads")


@contract(ensures=Fact.INTEGER_WEIGHTS)
def fold_weights(editor: Editor, inspect: Callable[[Analysis], None] | None = None) -> None:
    """Turn a static graph's layers into plain Conv and MatMul nodes on integer weights, then their scale and bias.

    `inspect` sees what is known about the weights while their quantizers are still there.
    """
    run(editor, broadcast_quantizer_inputs, pair_up_qdq, simplify_layers, extract_conv_biases, fold_constants)
    analysis = analyse_weights(editor)
    if inspect:
        inspect(analysis)
    refused = {node: refusal for node, refusal in analysis.refusals.items() if node.op_type in LAYERS}
    weights = {node: analysis.form(input_of(node, 1)) for node in refused}
    commit(analysis)
    run(editor, fold_constants)
    # Weights whose own scales do not suit their layer, such as powers of two by block, may lie on a grid that does.
    on_a_grid = [node for node in refused if node.graph is not None and import_weight_grid(editor, node)]
    for node in refused:
        if node not in on_a_grid and not (node.graph is not None and split_by_blocks(editor, node, weights[node])):
            editor.note(node, f"keeps float weights: {refused[node]}")
    if on_a_grid:
        commit(analyse_weights(editor))


def simplify_layers(editor: Editor) -> None:
    """Turn Gemm into MatMul and Sum into Add, and set the attributes that convolutions leave to their defaults."""
    for node in _static(editor, "Gemm", "Sum", "Conv", "ConvTranspose"):
        if node.op_type == "Gemm":
            editor.replace(node.outputs[0], _gemm_as_matmul(editor, node))
        elif node.op_type == "Sum":
            editor.replace(node.outputs[0], functools.reduce(functools.partial(_add, editor), inputs_of(node)))
        elif "auto_pad" in node.attributes or not all(name in node.attributes for name in _CONV_ATTRIBUTES):
            _set_default_attributes(node)


def extract_conv_biases(editor: Editor) -> None:
    """Move each convolution's bias into an Add behind it."""
    for node in _static(editor, "Conv", "ConvTranspose"):
        if (bias := optional_input(node, 2)) is not None:
            shape = shape_of(node.outputs[0])
            per_channel = editor.reshape(bias, (1, shape[1], *[1] * (len(shape) - 2)))
            editor.replace(node.outputs[0], editor.add("Add", [editor.copy(node, node.inputs[:2])[0], per_channel]))


def _static(editor: Editor, *op_types: str) -> Iterator[ir.Node]:
    return (node for node in editor.nodes(*op_types) if not node.domain and has_static_shapes(node))


def _add(editor: Editor, a: ir.Value, b: ir.Value) -> ir.Value:
    return editor.add("Add", [a, b], np.broadcast_shapes(shape_of(a), shape_of(b)))


def _gemm_as_matmul(editor: Editor, node: ir.Node) -> ir.Value:
    def times(value: ir.Value, name: str) -> ir.Value:
        factor = attribute(node, name, 1.0)
        assert value.dtype is not None
        return value if factor == 1 else editor.add("Mul", [value, editor.constant(factor, value.dtype.numpy())])

    a, b = (
        editor.transpose(input_of(node, position), (1, 0)) if attribute(node, name) else input_of(node, position)
        for position, name in enumerate(("transA", "transB"))
    )
    product = times(editor.add("MatMul", [a, b], shape_of(node.outputs[0])), "alpha")
    bias = optional_input(node, 2)
    return product if bias is None or attribute(node, "beta") == 0 else _add(editor, product, times(bias, "beta"))


def _set_default_attributes(node: ir.Node) -> None:
    kernel = list(shape_of(input_of(node, 1))[2:])
    wanted = {"group": attribute(node, "group", 1)}
    if node.op_type == "Conv":
        wanted |= Window.of(node).attributes
        node.attributes.pop("auto_pad", None)
    else:
        defaults = {"kernel_shape": kernel, "strides": [1] * len(kernel), "dilations": [1] * len(kernel)}
        if attribute(node, "auto_pad", "NOTSET") == "NOTSET":
            defaults["pads"] = [0] * 2 * len(kernel)
        wanted |= {name: list(attribute(node, name, default)) for name, default in defaults.items()}
    set_attributes(node, wanted)
