"""Running a design: its layers one by one as compiled code, and the nodes around them by qonnx."""

import copy
import math

import numpy as np
from qonnx.core.onnx_exec import execute_node
from qonnx.custom_op.registry import getCustomOp

from tests.helpers.simulation.compilers import call
from tests.helpers.simulation.python_models import expected_outputs, stream_order
from tests.helpers.simulation.streams import pack, unpack
from tests.helpers.simulation.units import at_port, loader_of, unit_of


class WrongHardware(AssertionError):
    """A layer's code gives other words than FINN's Python model of the layer."""


class Simulator:
    def __init__(self, hls_compiler, rtl_compiler):
        self.hls_compiler, self.rtl_compiler = hls_compiler, rtl_compiler

    def run(self, design, samples):
        """The design's outputs for each sample. Extreme frames follow the samples through the layers."""
        offered = [_partition_inputs(design.parent, sample) for sample in samples]
        inputs = [
            np.stack([*(frame[index].ravel() for frame in offered), *_extreme_frames(design.layers, value.name)])
            for index, value in enumerate(design.layers.graph.input)
        ]
        outputs = self._run_layers(design.layers, inputs)
        return [_run_host(design.parent, sample, frame) for sample, frame in zip(samples, zip(*outputs))]

    def _run_layers(self, model, inputs):
        """Layers hand each other raw words, so that a disagreement about a datatype shows. A row is a frame."""
        layers = [getCustomOp(node) for node in model.graph.node]
        units = [unit_of(model, layer) for layer in layers]
        loaders = [loader_of(layer, unit) for layer, unit in zip(layers, units)]
        frames = len(inputs[0])
        commands = self._commands([*units, *filter(None, loaders)], frames)
        values = {value.name: data for value, data in zip(model.graph.input, inputs)}
        words = {name: _pack_input(model, name, data) for name, data in values.items()}
        for node, layer, unit, loader in zip(model.graph.node, layers, units, loaders):
            feeds = {f"in{index}_V": words[name] for index, name in enumerate(node.input) if name in words}
            if loader:
                (feeds["in1_V"],) = _exchange(loader, commands[loader.top], {"s_axis_0": feeds["in1_V"]}, frames)
            words.update(zip(node.output, _exchange(unit, commands[unit.top], feeds, frames)))
            given = {name: values[name] for name in node.input if name in values}
            for index, (name, want) in enumerate(zip(node.output, expected_outputs(model, layer, given))):
                datatype = _output_datatype(model, layer, index)
                lanes = int(at_port(layer.get_folded_output_shape, index)[-1])
                streamed = unpack(words[name], datatype, lanes).reshape(frames, -1)
                values[name] = streamed[:, np.argsort(stream_order(model, layer, want.shape[1]))]
                _require_equal(node, values[name], want, datatype, given.values())
        return [values[value.name] for value in model.graph.output]

    def _commands(self, units, frames):
        """For each unit's name, the command that runs it."""
        commands = {}
        for compiler, is_hls in ((self.hls_compiler, True), (self.rtl_compiler, False)):
            if own := [unit for unit in units if unit.is_hls == is_hls]:
                program = compiler.compile(own)
                commands |= {unit.top: [program, *compiler.arguments(unit, frames)] for unit in own}
        return commands


def _exchange(unit, command, feeds, frames):
    """The words of each output."""
    for port in unit.ports:
        if port.role != "output":
            words = port.memory if port.role == "memory" else feeds[port.name]
            (unit.folder / f"{port.name}.txt").write_text("".join(f"{word:b}\n" for word in words))
    call(*command, cwd=unit.folder)
    results = []
    for port in unit.outputs:
        lines, owed = (unit.folder / f"{port.name}.txt").read_text().split(), frames * port.words_a_frame
        if len(lines) != owed:
            raise WrongHardware(f"{unit.top} gives {len(lines)} words at {port.name}, not {owed}")
        results.append([int(line, 2) for line in lines])
    return results


def _require_equal(node, have, want, datatype, inputs):
    if datatype.is_integer():
        largest = max(np.abs(values).max() for values in (want, *inputs))
        python_rounds = largest > 2**24 and datatype.bitwidth() > 24  # it keeps integers in float32
        differs = np.abs(have - want) > (largest * 2.0**-21 if python_rounds else 0)
    else:
        differs = ~np.isclose(have, want, rtol=1e-5, atol=1e-6 * np.abs(want).max())
    if differs.any():
        where = f"{differs.sum()} of {differs.size} values in frames {np.flatnonzero(differs.any(axis=1)).tolist()}"
        raise WrongHardware(f"{node.name} is wrong in {where}, such as {have[differs][0]:g} for {want[differs][0]:g}")


def _pack_input(model, name, frames):
    reader = model.find_consumer(name)
    lanes = at_port(getCustomOp(reader).get_folded_input_shape, list(reader.input).index(name))[-1]
    return pack(frames, model.get_tensor_datatype(name), int(lanes))


def _output_datatype(model, layer, index):
    name = layer.onnx_node.output[index]
    if any(name == value.name for value in model.graph.output):  # FINN's driver goes by the annotation
        return model.get_tensor_datatype(name)
    return at_port(layer.get_output_datatype, index)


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
