"""Runs a design's layers one by one as compiled code, and holds each to the verifier's kernel for it.

Layers hand each other raw stream words, so that a disagreement about a datatype shows.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from qonnx.custom_op.registry import getCustomOp

from qonnx_ext.graph.values import shape_of
from qonnx_ext.ops.ranges import EXACT_IN_FLOAT32
from qonnx_ext.simulation.compilers import HlsCompiler, RtlCompiler
from qonnx_ext.simulation.generation import WIDTH_CONVERTER, GeneratedDesign, plain_layers
from qonnx_ext.simulation.streams import Words, from_text, pack, to_text, unpack
from qonnx_ext.simulation.tools import CannotSimulate, Tools, call
from qonnx_ext.simulation.top_modules import FinnLayer, TopModule, at_port, modules_of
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
    return _Simulator(design, progress).run(inputs, tools)


class _Simulator:
    def __init__(self, design: GeneratedDesign, progress: Callable[[str], None]) -> None:
        self._model, self._progress = design.model, progress
        self._reference = Program(plain_layers(design.model))
        self._reference_nodes = {node.name: node for node in self._reference.nodes}
        self._producers = {name: node for node in design.model.graph.node for name in node.output}
        self._not_run = dict(design.without_code)
        self._modules: dict[str, list[TopModule]] = {}  # by layer
        self._programs: dict[TopModule, Path] = {}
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
                self._modules[node.name] = modules_of(self._model, getCustomOp(node))
            except Exception as reason:  # FINN's layers check their folding by assertions
                self._not_run[node.name] = str(reason) or repr(reason)
        for style, compiler in (("HLS", HlsCompiler), ("RTL", RtlCompiler)):
            layers = {module: name for name, modules in self._modules.items() for module in modules}
            if modules := [module for module in layers if module.is_hls == (style == "HLS")]:
                self._progress(f"Compiling the {style} layers")
                self._compile(compiler(tools), modules, layers)

    def _compile(
        self, compiler: HlsCompiler | RtlCompiler, modules: list[TopModule], layers: dict[TopModule, str]
    ) -> None:
        """Compile all at once or, if that fails, in halves, until the culprits stand alone."""
        try:
            self._programs |= dict.fromkeys(modules, compiler.compile(modules))
        except CannotSimulate as reason:
            if len(modules) == 1:
                self._not_run[layers[modules[0]]] = str(reason)
            else:
                self._compile(compiler, modules[: len(modules) // 2], layers)
                self._compile(compiler, modules[len(modules) // 2 :], layers)

    def _run_layer(self, node: onnx.NodeProto) -> None:
        given = {name: self._values[name] for name in node.input if name in self._values}
        wanted = self._wanted(node, given)
        self._values.update(zip(node.output, wanted, strict=True))
        if node.name in self._not_run:
            return
        for name, (words, values) in zip(node.output, self._checked(node, given, wanted, self._words)):
            self._words[name], self._values[name] = words, values
        if node.op_type.startswith(("MVAU", "VVAU")) and list(given) == [node.input[0]]:
            weights = self._model.get_initializer(node.input[1])
            if node.op_type.startswith("VVAU"):  # each value has one weight, so one frame serves all channels
                weights = weights.reshape(len(weights), -1).T.reshape(-1, 1)
            extremes = {node.input[0]: _for_extreme_sums(given[node.input[0]], weights.reshape(-1, weights.shape[-1]))}
            try:
                self._checked(node, extremes, self._wanted(node, extremes), {})
            except WrongLayer as fault:
                raise WrongLayer(f"{fault}, once its inputs are combined for the largest sums") from fault

    def _wanted(self, node: onnx.NodeProto, given: dict[str, Frames]) -> list[Frames]:
        """Compute the layer's outputs from the inputs that it really gets."""
        if node.op_type.startswith(WIDTH_CONVERTER):
            return [given[node.input[0]]]
        program, twin, results = self._reference, self._reference_nodes[node.name], []
        for frame in zip(*given.values()):
            streams = dict(zip(given, frame))
            operands = [
                _as_tensor(streams[name], shape_of(value)) if name in streams else program.constants[value]
                for name, value in zip(filter(None, node.input), program.reads[twin])
            ]
            results.append([np.ravel(data) for data in program.call(twin, operands)])
        return [np.stack(output).astype(np.float64) for output in zip(*results)]

    def _checked(
        self, node: onnx.NodeProto, given: dict[str, Frames], wanted: list[Frames], words: dict[str, Words]
    ) -> list[tuple[Words, Frames]]:
        """Run the layer's code, and hold it to what is wanted. Inputs without `words` are packed as the driver does."""
        layer, frames, (module, *loaders) = getCustomOp(node), len(wanted[0]), self._modules[node.name]
        feeds = {
            f"in{index}_V": words.pop(name) if name in words else self._packed(layer, index, given[name])
            for index, name in enumerate(node.input)
            if name in given
        }
        for loader in loaders:
            (feeds["in1_V"],) = self._run_module(loader, {"s_axis_0": feeds["in1_V"]}, frames)
        results = []
        for index, stream in enumerate(self._run_module(module, feeds, frames)):
            datatype = self._output_datatype(layer, index)
            streamed = unpack(stream, datatype, int(at_port(layer.get_folded_output_shape, index)[-1]))
            values = streamed.reshape(frames, -1)[:, np.argsort(self._stream_order(node.output[index]))]
            _require_equal(values, wanted[index], datatype)
            results.append((stream, values))
        return results

    def _packed(self, layer: FinnLayer, index: int, frames: Frames) -> Words:
        name = layer.onnx_node.input[index]
        values, datatype = frames[:, self._stream_order(name)], self._model.get_tensor_datatype(name)
        if name in self._producers:
            datatype = at_port(layer.get_input_datatype, index)
        values_per_word = int(at_port(layer.get_folded_input_shape, index)[-1])
        words = pack(values, datatype, values_per_word)
        if datatype.is_integer() and (unpack(words, datatype, values_per_word) != values.ravel()).any():
            raise WrongLayer(f"takes {datatype.name}, but is given {values.min():g} to {values.max():g}")
        return words

    def _run_module(self, module: TopModule, feeds: dict[str, Words], frames: int) -> list[Words]:
        for port in module.ports:
            if port.role != "output":
                text = port.memory.encode() if port.role == "memory" else to_text(feeds[port.name])
                (module.folder / f"{port.name}.txt").write_bytes(text)
        compiler = HlsCompiler if module.is_hls else RtlCompiler
        try:
            call(self._programs[module], *compiler.arguments(module, frames), folder=module.folder)
        except CannotSimulate as failure:
            if assertion := re.search(r"Assertion failed in \S+ (.*)", str(failure)):  # as verilator words it
                raise WrongLayer(f"fails FINN's own assertion {assertion[1]!r}") from failure
            raise
        streams = [from_text((module.folder / f"{port.name}.txt").read_bytes()) for port in module.outputs]
        for port, words in zip(module.outputs, streams):
            if len(words) != (owed := frames * port.words_per_frame):
                raise WrongLayer(f"gives {len(words)} words at {port.name}, not {owed}")
        return streams

    def _output_datatype(self, layer: FinnLayer, index: int) -> Any:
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


def _for_extreme_sums(frames: Frames, weights: np.ndarray) -> Frames:
    """Make the two frames that take a column of weights to the highest and the lowest sum, as samples seldom do.

    Each value is one that its place has had in some frame, so an accumulator that is sized by ranges holds the sums.
    """
    low, high = (bound.reshape(-1, len(weights)) for bound in (frames.min(axis=0), frames.max(axis=0)))
    extremes = []
    for signed in (weights, -weights):
        reach = high @ signed.clip(min=0) + low @ signed.clip(max=0)
        extremes.append(np.where(signed.T[reach.argmax(axis=1)] > 0, high, low).ravel())
    return np.stack(extremes)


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
