"""Runs a design's layers one by one as compiled code, and holds each to the verifier's kernel for it.

Layers hand each other raw stream words, so that a disagreement about a datatype shows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from qonnx.custom_op.registry import getCustomOp

from qonnx_ext.ops.ranges import EXACT_IN_FLOAT32
from qonnx_ext.simulation.compilers import HlsCompiler, RtlCompiler
from qonnx_ext.simulation.generation import WIDTH_CONVERTER, GeneratedDesign, plain_layers
from qonnx_ext.simulation.streams import Words, from_text, pack, to_text, unpack
from qonnx_ext.simulation.tools import CannotSimulate, Tools, call
from qonnx_ext.simulation.units import Layer, Unit, at_port, units_of
from qonnx_ext.verification.program import Program

Frames = np.ndarray  # a tensor's values, with a row for each frame


class WrongLayer(Exception):
    """A layer's code gives other words than its attributes and parameters say."""


@dataclass
class Simulation:
    """What a run of the layers has shown. It ends at the first wrong layer."""

    right: list[str] = field(default_factory=list)  # the layers' names
    not_run: dict[str, str] = field(default_factory=dict)  # with the reason. The verifier's kernel has stood in
    wrong: dict[str, str] = field(default_factory=dict)  # at most one, with what it does
    outputs: list[Frames] = field(default_factory=list)  # none after a wrong layer


def simulate_layers(
    design: GeneratedDesign, inputs: Sequence[Frames], tools: Tools, progress: Callable[[str], None] = lambda _: None
) -> Simulation:
    """Send all frames through each layer, back to back."""
    return _Simulator(design, len(inputs[0]), progress).run(inputs, tools)


class _Simulator:
    def __init__(self, design: GeneratedDesign, frames: int, progress: Callable[[str], None]) -> None:
        self._model, self._frames, self._progress = design.model, frames, progress
        self._reference = Program(plain_layers(design.model))
        self._reference_nodes = {node.name: node for node in self._reference.nodes}
        self._producers = {name: node for node in design.model.graph.node for name in node.output}
        self._not_run = dict(design.without_code)
        self._units: dict[str, list[Unit]] = {}  # by layer
        self._commands: dict[Unit, list[str | Path]] = {}
        self._words: dict[str, Words] = {}  # by tensor
        self._values: dict[str, Frames] = {}

    def run(self, inputs: Sequence[Frames], tools: Tools) -> Simulation:
        graph, result = self._model.graph, Simulation(not_run=self._not_run)
        self._compile_all(tools)
        self._values = {value.name: data for value, data in zip(graph.input, inputs, strict=True)}
        for number, node in enumerate(graph.node, start=1):
            self._progress(f"Running {node.name}, layer {number} of {len(graph.node)}")
            try:
                self._run_layer(node)
            except WrongLayer as fault:
                result.wrong[node.name] = str(fault)
                return result
            except CannotSimulate as reason:
                self._not_run[node.name] = str(reason)
            if node.name not in self._not_run:
                result.right.append(node.name)
        result.outputs = [self._values[value.name] for value in graph.output]
        return result

    def _compile_all(self, tools: Tools) -> None:
        for node in (node for node in self._model.graph.node if node.name not in self._not_run):
            try:
                self._units[node.name] = units_of(self._model, getCustomOp(node))
            except Exception as reason:  # FINN's layers check their folding by assertions
                self._not_run[node.name] = str(reason) or repr(reason)
        for style, compiler in (("HLS", HlsCompiler), ("RTL", RtlCompiler)):
            layers = {unit: name for name, units in self._units.items() for unit in units}
            if units := [unit for unit in layers if unit.is_hls == (style == "HLS")]:
                self._progress(f"Compiling the {style} layers")
                self._compile(compiler(tools), units, layers)

    def _compile(self, compiler: HlsCompiler | RtlCompiler, units: list[Unit], layers: dict[Unit, str]) -> None:
        """Compile all at once or, if that fails, in halves, until the culprits stand alone."""
        try:
            program = compiler.compile(units)
        except CannotSimulate as reason:
            if len(units) == 1:
                self._not_run[layers[units[0]]] = str(reason)
            else:
                self._compile(compiler, units[: len(units) // 2], layers)
                self._compile(compiler, units[len(units) // 2 :], layers)
        else:
            self._commands |= {unit: [program, *compiler.arguments(unit, self._frames)] for unit in units}

    def _run_layer(self, node: onnx.NodeProto) -> None:
        wanted = self._wanted(node)
        self._values.update(zip(node.output, wanted, strict=True))
        if node.name in self._not_run:
            return
        layer = getCustomOp(node)
        for index, (name, words) in enumerate(zip(node.output, self._run_units(layer))):
            datatype = self._output_datatype(layer, index)
            values_per_word = int(at_port(layer.get_folded_output_shape, index)[-1])
            streamed = unpack(words, datatype, values_per_word).reshape(self._frames, -1)
            self._words[name], self._values[name] = words, streamed[:, np.argsort(self._stream_order(name))]
            _require_equal(self._values[name], wanted[index], datatype)

    def _wanted(self, node: onnx.NodeProto) -> list[Frames]:
        """Compute the layer's outputs from the inputs that it really gets."""
        if node.op_type.startswith(WIDTH_CONVERTER):
            return [self._values[node.input[0]]]
        program, twin, results = self._reference, self._reference_nodes[node.name], []
        for frame in range(self._frames):
            operands = [
                program.constants[value]
                if value in program.constants
                else _as_tensor(self._values[value.name or ""][frame], self._model.get_tensor_shape(value.name))
                for value in program.reads[twin]
            ]
            results.append([np.ravel(data) for data in program.call(twin, operands)])
        return [np.stack(output).astype(np.float64) for output in zip(*results)]

    def _run_units(self, layer: Layer) -> list[Words]:
        unit, *loaders = self._units[layer.onnx_node.name]
        streamed = [index for index, name in enumerate(layer.onnx_node.input) if name in self._values]
        feeds = {f"in{index}_V": self._input_words(layer, index) for index in streamed}
        for loader in loaders:
            (feeds["in1_V"],) = self._run_unit(loader, {"s_axis_0": feeds["in1_V"]})
        return self._run_unit(unit, feeds)

    def _input_words(self, layer: Layer, index: int) -> Words:
        """Take the words of the layer before, or else pack the values as FINN's driver does."""
        name = layer.onnx_node.input[index]
        if name in self._words:
            return self._words.pop(name)
        values, datatype = self._values[name][:, self._stream_order(name)], self._model.get_tensor_datatype(name)
        values_per_word = int(at_port(layer.get_folded_input_shape, index)[-1])
        words = pack(values, datatype, values_per_word)
        if datatype.is_integer() and (unpack(words, datatype, values_per_word) != values.ravel()).any():
            raise WrongLayer(f"takes {datatype.name}, but is given {values.min():g} to {values.max():g}")
        return words

    def _run_unit(self, unit: Unit, feeds: dict[str, Words]) -> list[Words]:
        for port in unit.ports:
            if port.role != "output":
                text = port.memory.encode() if port.role == "memory" else to_text(feeds[port.name])
                (unit.folder / f"{port.name}.txt").write_bytes(text)
        call(*self._commands[unit], folder=unit.folder)
        streams = [from_text((unit.folder / f"{port.name}.txt").read_bytes()) for port in unit.outputs]
        for port, words in zip(unit.outputs, streams):
            if len(words) != (owed := self._frames * port.words_per_frame):
                raise WrongLayer(f"gives {len(words)} words at {port.name}, not {owed}")
        return streams

    def _output_datatype(self, layer: Layer, index: int) -> Any:
        name = layer.onnx_node.output[index]
        if any(name == value.name for value in self._model.graph.output):  # FINN's driver goes by the annotation
            return self._model.get_tensor_datatype(name)
        return at_port(layer.get_output_datatype, index)

    def _stream_order(self, tensor: str) -> np.ndarray:
        """Tell which element of a frame comes when. Depthwise windows come one group of channels at a time."""
        node, order = self._producers.get(tensor), np.arange(self._values[tensor].shape[1])
        if node is not None and node.op_type.startswith(WIDTH_CONVERTER):
            return self._stream_order(node.input[0])
        if node is not None and node.op_type.startswith("ConvolutionInputGenerator"):
            names = ("depthwise", "SIMD", "IFMChannels", "ConvKernelDim")
            is_depthwise, simd, channels, kernel = map(getCustomOp(node).get_nodeattr, names)
            if is_depthwise:
                return order.reshape(-1, math.prod(kernel), channels // simd, simd).swapaxes(1, 2).ravel()
        return order


def _as_tensor(values: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Give a frame its shape, and float32 unless that would round its integers."""
    is_exact = np.abs(values).max() <= EXACT_IN_FLOAT32 or np.array_equal(values.astype(np.float32), values)
    return values.astype(np.float32 if is_exact else np.float64).reshape(shape)


def _require_equal(have: Frames, want: Frames, datatype: Any) -> None:
    if datatype.is_integer():
        differs = have != want
    else:
        largest = np.abs(want[np.isfinite(want)]).max(initial=0)
        differs = ~np.isclose(have, want, rtol=1e-5, atol=1e-6 * largest, equal_nan=True)
    if differs.any():
        example = f"{have[differs][0]:.9g} for {want[differs][0]:.9g}"
        raise WrongLayer(f"is wrong in {differs.sum()} of {differs.size} values, such as {example} in {datatype.name}")
