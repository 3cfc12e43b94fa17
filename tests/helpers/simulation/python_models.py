"""What FINN's Python execution says that one layer gives."""

import math
import re
from types import SimpleNamespace

import numpy as np
from qonnx.custom_op.registry import getCustomOp

from tests.helpers.simulation.units import at_port

# The others take float32, which rounds wide integers.
_INPUT_DTYPES = {"MVAU": np.float64, "VVAU": np.float64, "Thresholding": np.float64, "Lookup": np.int64}


def expected_outputs(model, layer, inputs):
    """One array for each output. In these and in the inputs, which go by name, a row is a frame."""
    frames = [_execute(model, layer, dict(zip(inputs, frame))) for frame in zip(*inputs.values())]
    return [np.stack(output) for output in zip(*frames)]


def stream_order(model, layer, size):
    """Which element of a frame comes when. Depthwise windows come one group of channels at a time."""
    node, order = layer.onnx_node, np.arange(size)
    if "DataWidthConverter" in node.op_type and (source := model.find_producer(node.input[0])) is not None:
        return stream_order(model, getCustomOp(source), size)
    if node.op_type.startswith("ConvolutionInputGenerator") and layer.get_nodeattr("depthwise"):
        simd, channels, kernel = map(layer.get_nodeattr, ("SIMD", "IFMChannels", "ConvKernelDim"))
        return order.reshape(-1, math.prod(kernel), channels // simd, simd).swapaxes(1, 2).ravel()
    return order


def _execute(model, layer, inputs):
    node, graph = layer.onnx_node, model.graph
    if "DataWidthConverter" in node.op_type:
        return [inputs[node.input[0]]]
    context = {name: model.get_initializer(name) for name in node.input}
    dtype = _INPUT_DTYPES.get(node.op_type.rpartition("_")[0], np.float32)
    for index, name in enumerate(node.input):
        if name in inputs:
            context[name] = inputs[name].reshape(_input_shape(model, layer, index)).astype(dtype)
    for index, name in enumerate(node.output):
        context[name] = np.zeros(at_port(layer.get_normal_output_shape, index), np.float32)
    if node.op_type.startswith("VVAU"):  # it tells by its producer that the windows are in Im2Col's order
        producer = SimpleNamespace(op_type="Im2Col", output=node.input[:1])
        graph = SimpleNamespace(node=[producer], initializer=graph.initializer)
    _before_specialization(layer).execute_node(layer, context, graph)
    return [context[name].ravel() for name in node.output]


def _input_shape(model, layer, index):
    if layer.onnx_node.op_type.startswith("MVAU") and index == 1:  # it names one matrix, but each head has its own
        return model.get_tensor_shape(layer.onnx_node.input[1])
    return at_port(layer.get_normal_input_shape, index)


def _before_specialization(layer):
    """The HLS and RTL classes execute only with Vivado."""
    executing = [base for base in type(layer).__mro__ if "execute_node" in vars(base)]
    return next(base for base in executing if not re.search("hls|rtl", base.__module__))
