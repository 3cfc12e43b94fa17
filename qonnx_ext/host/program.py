"""The parent model's nodes as the steps that the host takes before and after the hardware."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.custom_op.registry import getCustomOp

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.exchange import open_model
from qonnx_ext.graph.refusal import Refusal
from qonnx_ext.graph.values import PARTITION_NODE, Shape, describe, inputs_of, is_constant, values_read
from qonnx_ext.hardware.selection.placement import downstream, upstream
from qonnx_ext.host.lines import Names, NumpyLine
from qonnx_ext.host.recipes import lines_of, source_of
from qonnx_ext.ops.quantizers import is_qonnx_quantizer
from qonnx_ext.ops.runtime import ONNXRUNTIME_DOMAINS, run_custom_op


@dataclass(frozen=True)
class DriverPort:
    """Where a stream enters or leaves the hardware."""

    index: int
    is_input: bool
    datatype: str
    shape: Shape
    values_per_word: int

    def __str__(self) -> str:
        return f"{'input' if self.is_input else 'output'} {self.index}"


def read_ports(final: ModelWrapper, partition: ModelWrapper) -> list[DriverPort]:
    """Ask FINN's layers for the ports, in the order of the parent model. FINN numbers them as in the final model."""
    inputs, outputs = ([value.name for value in values] for values in (final.graph.input, final.graph.output))
    ports = []
    for name in (value.name for value in (*partition.graph.input, *partition.graph.output)):
        if is_input := name in inputs:
            node = final.find_consumer(name)
            layer, position = getCustomOp(node), list(node.input).index(name)
            datatype, folded_shape = layer.get_input_datatype(position), layer.get_folded_input_shape(position)
        else:
            node = final.find_producer(name)
            layer, position = getCustomOp(node), list(node.output).index(name)
            datatype, folded_shape = layer.get_output_datatype(position), layer.get_folded_output_shape(position)
        index, shape = (inputs if is_input else outputs).index(name), tuple(partition.get_tensor_shape(name))
        ports.append(DriverPort(index, is_input, datatype.name, shape, int(folded_shape[-1])))
    return ports


@dataclass(frozen=True, eq=False)
class NumpyStep:
    """One node, as lines that take `x` from its source to its result."""

    node: ir.Node
    source: ir.Value
    lines: list[NumpyLine]

    @property
    def result(self) -> ir.Value:
        return self.node.outputs[0]


@dataclass(frozen=True, eq=False)
class OnnxStep:
    """Standard nodes, which onnxruntime runs together."""

    nodes: list[ir.Node]
    inputs: list[ir.Value]
    outputs: list[ir.Value]


Step = NumpyStep | OnnxStep


class HostProgram:
    """What the host does for one sample: `before`, then the hardware, then `after`."""

    def __init__(
        self, parent: ModelWrapper, ports: Sequence[DriverPort], input_names: Sequence[str], output_names: Sequence[str]
    ) -> None:
        """`ports` go with the partition's inputs and outputs. The names are the user's, which FINN's steps replace."""
        self.graph = graph = open_model(parent).graph
        self.users_names = {value: value.name or "" for value in (*graph.inputs, *graph.outputs)}
        self.users_names.update([*zip(graph.inputs, input_names), *zip(graph.outputs, output_names)])
        hardware = next(node for node in graph if node.op_type == PARTITION_NODE)
        self.ports = dict(zip(ports, (*inputs_of(hardware), *hardware.outputs), strict=True))
        by_index = sorted(self.ports.items(), key=lambda item: item[0].index)
        self.streams_in = [value for port, value in by_index if port.is_input]  # in the driver's order
        self.streams_out = [value for port, value in by_index if not port.is_input]
        self.obstacle: str | None = None  # why a node can run neither in numpy nor in onnxruntime

        self.names = Names()
        for stem, values in (("input", graph.inputs), ("result", self.streams_out)):
            self.names.variables |= {value: f"{stem}_{index}" for index, value in enumerate(values)}
        _quantize_constants(graph)
        nodes = [node for node in graph if node is not hardware and not is_constant(node.outputs[0])]
        earlier = upstream(list(graph), [hardware])
        later = [node for node in nodes if node not in earlier]
        early_outputs = [
            value for value in graph.outputs if value.producer() in earlier and value not in self.streams_out
        ]
        # What `after` needs of `before`.
        self.kept = list(dict.fromkeys([*_read_from_outside(later, known=self.streams_out), *early_outputs]))
        self.before = self._steps([node for node in nodes if node in earlier], [*self.streams_in, *self.kept])
        self.after = self._steps(later, graph.outputs)

    def _steps(self, nodes: list[ir.Node], results: Iterable[ir.Value]) -> list[Step]:
        """Give numpy's steps even stages and onnxruntime's odd ones, and put each node into the earliest."""
        for_onnxruntime = _for_onnxruntime(nodes)
        stage_of: dict[ir.Node | None, int] = {}
        stages: dict[int, list[ir.Node]] = defaultdict(list)
        for node in nodes:
            earliest = max((stage_of.get(value.producer(), 0) for value in values_read(node)), default=0)
            stage_of[node] = earliest + (earliest % 2 != (node in for_onnxruntime))
            stages[stage_of[node]].append(node)
        handed_on = {*results, *itertools.chain.from_iterable(map(_read_from_outside, stages.values()))}
        steps: list[Step] = []
        for stage, group in sorted(stages.items()):
            if stage % 2:
                outputs = [value for node in group for value in node.outputs if value in handed_on]
                steps.append(OnnxStep(group, _read_from_outside(group), outputs))
            else:
                steps += map(self._numpy_step, group)
        return steps

    def _numpy_step(self, node: ir.Node) -> Step:
        try:
            return NumpyStep(node, source_of(node), lines_of(node, self.names))
        except (Refusal, ModelError) as refusal:
            self.obstacle = self.obstacle or f"{describe(node)} cannot run without qonnx: {refusal}"
            return OnnxStep([node], _read_from_outside([node]), list(node.outputs))


def _quantize_constants(graph: ir.Graph) -> None:
    """Compute the quantized weights of the host's layers, so that no sample has to."""
    for node in filter(is_qonnx_quantizer, graph):
        if all(map(is_constant, inputs_of(node))):
            node.outputs[0].const_value = ir.Tensor(run_custom_op(node))


def _read_from_outside(nodes: Sequence[ir.Node], known: Iterable[ir.Value] = ()) -> list[ir.Value]:
    """List the tensors that these nodes read and do not compute, but for constants and those that are known."""
    inside = {*known, *(value for node in nodes for value in node.outputs)}
    read = dict.fromkeys(value for node in nodes for value in values_read(node))
    return [value for value in read if value not in inside and not is_constant(value)]


def _for_onnxruntime(nodes: list[ir.Node]) -> set[ir.Node]:
    """Choose the standard nodes that have no recipe, and those between them, which would split the file."""
    standard = [node for node in nodes if node.domain in ("", *ONNXRUNTIME_DOMAINS)]
    without_recipe = [node for node in standard if not _has_recipe(node)]
    return downstream(standard, without_recipe) & upstream(standard, without_recipe)


def _has_recipe(node: ir.Node) -> bool:
    try:
        lines_of(node, Names())
    except Refusal:
        return False
    return True
