"""One node as a function of the tensors that it reads."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import helper

from qonnx_ext.errors import ModelError
from qonnx_ext.graph import limits
from qonnx_ext.graph.labels import describe
from qonnx_ext.graph.values import (
    annotations_of,
    constant_of,
    inner_nodes,
    input_of,
    inputs_of,
    is_constant,
    is_op,
    shape_of,
    static_shape,
    values_read,
)
from qonnx_ext.ops.arrays import fits
from qonnx_ext.ops.multithreshold import channel_axis
from qonnx_ext.ops.qdq import integer_type_range, is_qdq, qdq_parameters
from qonnx_ext.ops.quantizers import is_integer_quantizer, read_quantizer
from qonnx_ext.ops.refusal import Refusal
from qonnx_ext.ops.runtime import custom_op, kernel_of, newest_runnable_opset, start_session, version_of

NodeKernel = Callable[[Sequence[np.ndarray]], list[np.ndarray]]

_COMPARISONS_PER_CALL = 2**24  # qonnx's MultiThreshold holds one byte for each


def kernel_for(node: ir.Node) -> NodeKernel:
    """The kernel takes the tensors in the order of `values_read`."""
    try:
        if any(value.dtype and value.dtype.bitwidth < 8 for value in (*inputs_of(node), *node.outputs)):
            return _on_packed_integers(node)
        if node.domain and not is_qdq(node):
            return _custom(node)
    except Refusal as refusal:
        raise ModelError(f"cannot run {describe(node)}: {refusal}") from refusal
    if inner_nodes(node):
        return _with_bodies(node)
    kernel, present = kernel_of(node), [value is not None for value in node.inputs]
    if all(present):
        return kernel
    positions = np.cumsum(present) - 1
    return lambda operands: kernel([operands[i] if given else None for i, given in zip(positions, present)])


def _custom(node: ir.Node) -> NodeKernel:
    proto = ir.serde.serialize_node(node)
    operator = custom_op(proto, version_of(node))
    if is_op(node, "Quant", "Trunc") and _is_beyond_qonnx(node, operator):
        quantizer = read_quantizer(node)
        return lambda operands: [quantizer(operands[0])]
    if operator is None:
        raise Refusal("the installed qonnx does not have this operator")
    graph = None if is_integer_quantizer(node) or is_op(node, "MultiThreshold") else _surroundings(node, proto)
    names, results = [value.name for value in inputs_of(node)], list(proto.output)
    blanks = {} if graph is None else {value.name: static_shape(value) or () for value in node.outputs}

    def run(operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        context = {name: np.zeros(shape, np.float32) for name, shape in blanks.items()} | dict(zip(names, operands))
        try:
            if node.op_type == "MVAU":  # FINN drops the flatten before this layer, since a stream has no shape
                context[names[0]] = operands[0].reshape(operator.get_normal_input_shape())
            operator.execute_node(context, graph)
        except Exception as error:  # an operator may fail in any way
            raise ModelError(f"qonnx cannot run {describe(node)}: {type(error).__name__}: {error}") from error
        return [np.asarray(context[name]) for name in results]

    return _in_slices(node, run) if is_op(node, "MultiThreshold") else run


def _is_beyond_qonnx(node: ir.Node, operator: Any) -> bool:
    """Older qonnx runs Trunc's second version as the first. None takes several bit widths or a misplaced vector."""
    if operator is None or math.prod(static_shape(input_of(node, 3)) or ()) > 1:
        return True
    if input_of(node, 3).dtype in (ir.DataType.INT8, ir.DataType.UINT8):  # its 2**bits would overflow
        return True
    if node.op_type == "Trunc" and ("signed" in operator.get_nodeattr_types()) != (len(node.inputs) == 6):
        return True
    result = static_shape(node.outputs[0])
    return result is not None and not all(fits(static_shape(value) or (), result) for value in inputs_of(node))


def _surroundings(node: ir.Node, proto: onnx.NodeProto) -> onnx.GraphProto:
    """What operators look up in the graph: their producer, constants and annotations. The whole would be quadratic."""
    producer = input_of(node).producer() if node.inputs else None
    graph = onnx.GraphProto(node=[*([ir.serde.serialize_node(producer)] if producer else []), proto])
    for value in dict.fromkeys((*inputs_of(node), *node.outputs)):
        graph.value_info.append(ir.serde.serialize_value(value))
        if is_constant(value):
            graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(constant_of(value)), value.name))
        annotation = graph.quantization_annotation.add(tensor_name=value.name)
        for key, entry in annotations_of(value).items():
            annotation.quant_parameter_tensor_names.add(key=key, value=entry)
    return graph


def _in_slices(node: ir.Node, run: NodeKernel) -> NodeKernel:
    shape, thresholds = static_shape(input_of(node)), static_shape(input_of(node, 1))
    if not shape or not thresholds or len(shape) < 2 or math.prod(shape) * thresholds[-1] <= _COMPARISONS_PER_CALL:
        return run
    axis = max(set(range(len(shape))) - {channel_axis(node)}, key=shape.__getitem__)
    parts = min(shape[axis], math.prod(shape) * thresholds[-1] // _COMPARISONS_PER_CALL + 1)
    return lambda x: [np.concatenate([run([part, x[1]])[0] for part in np.array_split(x[0], parts, axis)], axis)]


def _with_bodies(node: ir.Node) -> NodeKernel:
    """execute_onnx cannot pass the enclosing graph's tensors to a body. Here they are inputs of the session."""
    values = values_read(node)
    inputs = [ir.serde.serialize_value(value) for value in dict.fromkeys(values)]
    outputs = [onnx.ValueInfoProto(name=value.name) for value in node.outputs]
    graph = helper.make_graph([ir.serde.serialize_node(node)], "node", inputs, outputs)
    session = functools.cache(lambda: start_session(graph, {"": min(version_of(node), newest_runnable_opset())}))

    def run(operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        feed = {value.name: np.asarray(x, order="C") for value, x in zip(values, operands)}
        options = onnxruntime.RunOptions()
        options.log_severity_level = 4
        watchdog = threading.Timer(limits.MAX_BODY_SECONDS, setattr, (options, "terminate", True))
        watchdog.start()
        try:
            return session().run(None, feed, options)
        except Exception as error:  # onnxruntime's exceptions share no other base
            if options.terminate:
                raise ModelError(f"{describe(node)} does not end within {limits.MAX_BODY_SECONDS} s") from error
            raise ModelError(f"onnxruntime cannot run {describe(node)}: {error}") from error
        finally:
            watchdog.cancel()

    return run


def _on_packed_integers(node: ir.Node) -> NodeKernel:
    """onnxruntime cannot exchange 4-bit tensors with numpy, so these follow the ONNX specification directly."""
    output = node.outputs[0]
    assert output.dtype is not None
    dtype = output.dtype.numpy()
    if is_op(node, "Cast", "Identity", "Reshape", "Flatten"):
        return lambda x: [x[0].astype(np.float32).astype(dtype).reshape(shape_of(output))]
    if not is_qdq(node):
        raise Refusal("it works on integers of fewer than 8 bits")
    scale, zero_point = qdq_parameters(node)
    if node.op_type == "DequantizeLinear":
        return lambda x: [np.asarray((x[0].astype(np.float32) - zero_point) * scale)]
    bounds = integer_type_range(output)
    return lambda x: [np.asarray(np.clip(np.rint(x[0] / scale) + zero_point, bounds.min, bounds.max)).astype(dtype)]
