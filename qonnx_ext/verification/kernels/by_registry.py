"""Runs custom operators by the code that qonnx, FINN or the user has registered for them."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper
from qonnx.custom_op import registry

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.values import Shape, annotations_of, describe, inputs_of, is_constant, static_shape
from qonnx_ext.graph.wrapper import LinearModelWrapper
from qonnx_ext.verification.kernels.by_onnxruntime import expected_shapes
from qonnx_ext.verification.kernels.common import Kernel
from qonnx_ext.verification.roles import layer_name, outputs_of
from qonnx_ext.verification.verdict import UnsupportedError, UnverifiableError


def registered_operator(node: ir.Node) -> Any | None:
    """Return the CustomOp that is registered for the node, if any."""
    assert node.graph is not None
    # Before qonnx had versions of custom operators, it gave them the default opset for their inner
    # nodes.
    version = node.graph.opset_imports[node.domain if hasattr(registry, "get_supported_versions") else ""]
    try:
        return registry.getCustomOp(ir.serde.serialize_node(node), onnx_opset_version=version)
    except Exception:  # older qonnx raises bare Exceptions, and a domain's module may fail in any way
        return None


def registry_kernel(node: ir.Node) -> Kernel:
    """Make the kernel that calls the `execute_node` of a CustomOp."""
    if (operator := registered_operator(node)) is None:
        cause = f"no custom operator is registered for it in domain {node.domain!r}"
        raise UnsupportedError(f"{describe(node)} is not supported: {cause}")
    inputs = [value.name or "" for value in inputs_of(node)]
    outputs = [value.name for value in outputs_of(node)]
    graph, shapes = None, list[Shape]()

    def run(operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        nonlocal graph, shapes
        try:
            tensors = dict(zip(inputs, operands))
            # A stream has no shape, so FINN drops the Reshape before a layer.
            if layer_name(node) and math.prod(shape := operator.get_normal_input_shape()) == operands[0].size:
                tensors[inputs[0]] = operands[0].reshape(shape)
            if graph is None:
                graph = _surroundings(node, tensors)
                shapes = _output_shapes(node, operator, graph, tensors)
            context = {name: np.zeros(shape, np.float32) for name, shape in zip(outputs, shapes)} | tensors
            operator.execute_node(context, graph)
            return [np.asarray(context[name]) for name in outputs]
        except Exception as error:  # an operator may fail in any way
            # FINN has no working Python for some layers.
            kind = UnverifiableError if layer_name(node) else ModelError
            raise kind(f"qonnx cannot run {describe(node)}: {type(error).__name__}: {error}") from error

    return run


def _surroundings(node: ir.Node, tensors: dict[str, np.ndarray]) -> onnx.GraphProto:
    """Make a graph of what operators look up: their producer, constants and annotations.

    Giving each operator the whole graph would take quadratic time.
    """
    producers = [found for value in inputs_of(node)[:1] if (found := value.producer())]
    graph = onnx.GraphProto(node=map(ir.serde.serialize_node, [*producers, node]))
    for value in dict.fromkeys((*inputs_of(node), *outputs_of(node))):
        name = value.name or ""
        if name in tensors:
            kind = helper.np_dtype_to_tensor_dtype(tensors[name].dtype)
            graph.value_info.append(helper.make_tensor_value_info(name, kind, tensors[name].shape))
        else:
            graph.value_info.append(ir.serde.serialize_value(value))
        if is_constant(value):
            graph.initializer.append(onnx.numpy_helper.from_array(tensors[name], name))
        annotation = graph.quantization_annotation.add(tensor_name=name)
        for key, entry in annotations_of(value).items():
            annotation.quant_parameter_tensor_names.add(key=key, value=entry)
    return graph


def _output_shapes(node: ir.Node, operator: Any, graph: onnx.GraphProto, tensors: dict[str, np.ndarray]) -> list[Shape]:
    """Find the shapes of the outputs, which many operators read from the blank arrays that they are given.

    Those that the file declares may be missing or stale, so they come second.
    """
    declared = [static_shape(value) or () for value in outputs_of(node)]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            stand_in = operator.make_shape_compatible_op(LinearModelWrapper.around(helper.make_model(graph)))
    except Exception:  # some operators have no stand-in
        return declared
    inferred = expected_shapes(node, stand_in, tensors)
    return inferred if len(inferred) == len(declared) else declared


@functools.cache
def threshold_axis(rank: int, layout: str) -> int:
    """Ask the installed qonnx for the channel axis of a MultiThreshold, on which its versions disagree."""
    node = helper.make_node("MultiThreshold", ["x", "steps"], ["y"], domain="qonnx.custom_op.general", out_dtype="INT8")
    if layout:
        node.attribute.append(helper.make_attribute("data_layout", layout))
    context = {"x": np.zeros((2,) * rank, np.float32), "steps": np.array([[1], [-1]], np.float32)}
    try:
        registry.getCustomOp(node).execute_node(context, None)
    except Exception:  # it refuses this layout at this rank
        return layout.index("C") if "C" in layout and len(layout) == rank else 1
    return int(np.argwhere(context["y"])[0].argmax())
