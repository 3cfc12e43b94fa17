"""Running a design: its layers by the package's simulator, and the nodes around them by qonnx."""

import copy
import math
from dataclasses import dataclass

import numpy as np
from qonnx.core.onnx_exec import execute_node

from qonnx_ext.simulation.generation import GeneratedDesign
from qonnx_ext.simulation.simulator import simulate_layers
from qonnx_ext.simulation.tools import Tools


class WrongHardware(AssertionError):
    """A layer's code gives other words than the layer should."""


@dataclass
class Simulator:
    tools: Tools

    def run(self, design, samples):
        """The design's outputs for each sample. Extreme frames follow the samples through the layers."""
        offered = [_partition_inputs(design.parent, sample) for sample in samples]
        inputs = [
            np.stack([*(frame[index].ravel() for frame in offered), *_extreme_frames(design.layers, value.name)])
            for index, value in enumerate(design.layers.graph.input)
        ]
        result = simulate_layers(GeneratedDesign(design.layers, design.without_code), inputs, self.tools)
        assert not result.not_run, "\n".join(f"{layer}: {reason}" for layer, reason in result.not_run.items())
        for layer, fault in result.wrong.items():
            raise WrongHardware(f"{layer} {fault}")
        return [_run_host(design.parent, sample, frame) for sample, frame in zip(samples, zip(*result.outputs))]


def _extreme_frames(model, name):
    """All lowest, all highest, a mix of the two, and a uniform draw."""
    datatype, size = model.get_tensor_datatype(name), math.prod(model.get_tensor_shape(name))
    random = np.random.default_rng(list(name.encode()))
    low, high = (datatype.min(), datatype.max()) if datatype.is_integer() else (-4, 4)
    uniform = random.choice([low, high], size) if datatype.name == "BIPOLAR" else random.integers(low, high + 1, size)
    return [np.full(size, low), np.full(size, high), random.choice([low, high], size), uniform]


def _partition_inputs(parent, sample):
    (partition,) = parent.get_nodes_by_op_type("StreamingDataflowPartition")
    context = _context(parent, sample)
    for node in parent.graph.node:
        if node == partition:
            return [context[name] for name in node.input]
        _execute(parent, node, context)


def _run_host(parent, sample, partition_outputs):
    context = _context(parent, sample)
    for node in parent.graph.node:
        if node.op_type == "StreamingDataflowPartition":
            for name, values in zip(node.output, partition_outputs, strict=True):
                context[name] = values.reshape(context[name].shape).astype(context[name].dtype)
        else:
            _execute(parent, node, context)
    return [context[value.name] for value in parent.graph.output]


def _context(parent, sample):
    inputs = {value.name: data for value, data in zip(parent.graph.input, sample, strict=True)}
    return parent.make_empty_exec_context() | inputs


def _execute(parent, node, context):
    execute_node(copy.copy(node), context, parent.graph, opset_version=parent.model.opset_import[0].version)
