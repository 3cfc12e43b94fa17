"""Layers in the form that FINN expects: no Gemm, no bias input, and every attribute spelled out."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import (
    attribute,
    input_of,
    inputs_of,
    optional_input,
    set_attributes,
    shape_of,
    static_shape,
)
from qonnx_ext.ops.windows import Window

_CONV_ATTRIBUTES = ("group", "kernel_shape", "strides", "dilations", "pads")


def simplify_layers(editor: Editor) -> None:
    for node in _static(editor, "Gemm", "Sum", "Conv", "ConvTranspose"):
        if node.op_type == "Gemm":
            editor.replace(node.outputs[0], _gemm_as_matmul(editor, node))
        elif node.op_type == "Sum":
            editor.replace(node.outputs[0], functools.reduce(functools.partial(_add, editor), inputs_of(node)))
        elif "auto_pad" in node.attributes or not all(name in node.attributes for name in _CONV_ATTRIBUTES):
            _spell_out_attributes(node)
    extract_conv_biases(editor)


def extract_conv_biases(editor: Editor) -> None:
    for node in _static(editor, "Conv", "ConvTranspose"):
        if (bias := optional_input(node, 2)) is not None:
            shape = shape_of(node.outputs[0])
            per_channel = editor.reshape(bias, (1, shape[1], *[1] * (len(shape) - 2)))
            editor.replace(node.outputs[0], editor.add("Add", [editor.copy(node, node.inputs[:2])[0], per_channel]))


def _static(editor: Editor, *op_types: str) -> Iterator[ir.Node]:
    def is_static(node: ir.Node) -> bool:
        return not node.domain and all(static_shape(value) is not None for value in (*inputs_of(node), *node.outputs))

    return filter(is_static, editor.nodes(*op_types))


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


def _spell_out_attributes(node: ir.Node) -> None:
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
