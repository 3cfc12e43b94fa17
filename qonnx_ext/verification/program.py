"""Runs a model as qonnx's executor does, but in linear time and bounded memory.

Shapes come from running the model, and not from inference.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import TypeVar

import numpy as np
import onnx_ir as ir
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.errors import ModelError
from qonnx_ext.graph import limits
from qonnx_ext.graph.exchange import open_model
from qonnx_ext.graph.values import Shape, attribute, describe, inner_nodes, values_read
from qonnx_ext.verification.datatype_checks import DatatypeChecks
from qonnx_ext.verification.kernels import kernel_for
from qonnx_ext.verification.kernels.by_onnxruntime import expected_shapes, require_sane_size
from qonnx_ext.verification.kernels.common import Kernel, widened
from qonnx_ext.verification.kernels.lstm_cells import write_out_lstm_cells
from qonnx_ext.verification.kernels.quantizer_nodes import unpacked
from qonnx_ext.verification.quantized_tensors import QuantizedTensor, gives_levels, read_quantized
from qonnx_ext.verification.roles import ARITHMETIC, CURVES, WEIGHTED_SUMS, layer_name, outputs_of, role_of
from qonnx_ext.verification.verdict import UnsupportedError, UnverifiableError

Sample = Sequence[np.ndarray]  # one array for each input of a model
Entry = TypeVar("Entry")

_SPARE_ELEMENTS = 2**22
_SPARE_ENTRIES = 4  # however large, so that a layer and its activation are not computed again for each look
_RANDOM = ("Random", "Bernoulli", "Multinomial")
_SIZED_BY_DATA = ("NonZero", "Unique", "Compress", "NonMaxSuppression")
# The result of these has no more elements than the product of their operands' sizes.
_BOUNDED_BY_OPERANDS = ARITHMETIC | CURVES | {"Relu", "BatchNormalization", "MatMul", "Reshape", "Transpose"}


class TensorCache(dict[ir.Value, Entry]):
    """A dict in which the entries that can be computed again stay only while there is room."""

    def __init__(self, entries: Iterable[tuple[ir.Value, Entry]] = ()) -> None:
        super().__init__(entries)
        self._spare: dict[ir.Value, int] = {}
        self._spare_elements = 0

    def release(self, value: ir.Value, elements: int) -> None:
        """Allow an entry of this size to be dropped."""
        if value not in self._spare:
            self._spare[value] = elements
            self._spare_elements += elements
        self.shrink(_SPARE_ENTRIES)

    def shrink(self, least_entries: int = 0) -> None:
        """Drop released entries, the oldest first, until the others fit."""
        while self._spare_elements > _SPARE_ELEMENTS and len(self._spare) > least_entries:
            oldest = next(iter(self._spare))
            self._spare_elements -= self._spare.pop(oldest)
            del self[oldest]


class Trace:
    """The tensors of one model on one sample.

    Those that were dropped for room are computed again.
    """

    def __init__(self, program: Program, sample: Sample, check: bool = True) -> None:
        self.program, self.sample, self._check = program, sample, check
        self.stored = TensorCache(zip(program.inputs, sample))

    def __getitem__(self, value: ir.Value) -> np.ndarray:
        data = self.stored.get(value)
        data = self.program.constants.get(value) if data is None else data
        return self._computed_again(value) if data is None else data

    @property
    def outputs(self) -> list[np.ndarray]:
        return [self[value] for value in self.program.outputs]

    def operands(self, node: ir.Node) -> list[np.ndarray]:
        return [self[value] for value in self.program.reads[node]]

    def run(self, node: ir.Node) -> None:
        """Run the next node of the program."""
        self.stored.update(self.program.results(node, self.operands(node), self._check))
        self._release(self.program.last_reads[node])

    def _release(self, values: Iterable[ir.Value]) -> None:
        for value in values:
            if value in self.program.windows:
                self.stored.pop(value, None)
            elif value not in self.program.kept and value in self.stored:
                self.stored.release(value, self.stored[value].size)

    def _computed_again(self, value: ir.Value) -> np.ndarray:
        program, found = self.program, dict[ir.Value, np.ndarray]()
        for node in program.upstream([value], stop=self.stored):
            operands = [found[source] if source in found else self[source] for source in program.reads[node]]
            found |= program.results(node, operands, self._check)
        missing = {key: data for key, data in found.items() if key not in self.stored}
        self.stored.update(missing)
        self._release(missing)
        return found[value]


class Program:
    """A model, ready to run. What no input affects is computed once."""

    frames = 1  # how many of its runs make up one of the other model, which may have a larger batch
    _float16: Container[ir.Value] = ()  # the tensors that it rounds to float16

    def __init__(self, model: ModelWrapper, shapes_like: Sequence[Shape | None] = ()) -> None:
        """Prepare the model.

        Symbolic input dimensions come from `shapes_like`; a symbolic batch is 1 otherwise.
        """
        editor = open_model(model)
        self._graph = graph = editor.graph
        self.inputs = list(graph.inputs)
        for position, value in enumerate(self.inputs):
            _make_static(value, shapes_like[position] if position < len(shapes_like) else None)
        write_out_lstm_cells(editor)
        self.reads = {node: values_read(node) for node in graph}
        self.writes = {node: outputs_of(node) for node in graph}
        self._kernels: dict[ir.Node, Kernel] = {node: kernel_for(node) for node in graph}
        self._work_of: dict[ir.Node, float] = {}
        self.shapes: dict[ir.Value, Shape] = {}  # filled by the first run
        self.quantized_tensors: dict[ir.Value, QuantizedTensor] = {}  # for each of `quantized`, once it has run
        self._kept_elements = 0

        values = dict.fromkeys(value for node in graph for value in (*self.reads[node], *self.writes[node]))
        self.datatypes = DatatypeChecks(values, graph)
        self.constants = {
            value: self.datatypes.checked(value, unpacked(value.const_value))
            for value in values
            if value.const_value is not None and value.producer() is None
        }
        self.nodes: list[ir.Node] = []  # those that run for each sample, in order
        self.varying = set(self.inputs)  # the tensors that depend on the sample
        self.work = 0.0  # done so far, in runs of a small node; a count and not a clock, so that reports repeat
        self._fold_constants()
        self.position = {node: index for index, node in enumerate(self.nodes)}
        last_reader = {value: node for node in self.nodes for value in self.reads[node]}
        self.last_reads = {
            node: [value for value in self.reads[node] if last_reader[value] is node] for node in self.nodes
        }

        results = {node.outputs[0]: node for node in self.nodes if node.outputs[0] in self.varying}
        self._quantized_by_nodes = {value for value, node in results.items() if gives_levels(node, self.varying)}
        # Sliding windows are many times as large as their image and quick to make, so no trace
        # keeps them.
        self.windows = {value for value, node in results.items() if role_of(node) == "Im2Col"} - set(graph.outputs)
        self._host_types = {
            value: value.dtype.numpy() if value.dtype and value.dtype != ir.DataType.FLOAT16 else np.float32
            for node in filter(layer_name, self.nodes)
            for value in self.writes[node]
            if value.is_graph_output() or not all(map(layer_name, value.consumers()))
        }
        self.reset()

    def reset(self) -> None:
        """Forget what a comparison with another model has changed."""
        self.outputs = list(self._graph.outputs)
        self.quantized = set(self._quantized_by_nodes)
        self.kept = {*self.inputs, *self.outputs, *self.quantized}  # the tensors that no trace drops

    def rounding_to_float16(self) -> Program:
        """Make a twin that rounds each result of float16 arithmetic. Without any, return the program itself."""
        half = ir.DataType.FLOAT16
        tensors = {value for value in (*self.inputs, *self.constants) if value.dtype == half}
        results = set()
        for node, reads in self.reads.items():
            if node.op_type == "Cast" and attribute(node, "to") == half:
                tensors.update(self.writes[node])
            elif node.op_type != "Cast" and not tensors.isdisjoint(reads):
                floats = [value for value in self.writes[node] if value.dtype in (half, None)]
                tensors.update(floats)
                results.update(floats)
        if results.isdisjoint(self.varying):
            return self
        twin = copy.copy(self)
        twin._float16 = results
        twin.constants = self.constants | {
            v: _rounded_to_float16(self.constants[v]) for v in results & {*self.constants}
        }
        return twin

    def add_quantized(self, tensor: QuantizedTensor) -> None:
        """Count a tensor as quantized, since it was found to hold the levels of one."""
        self.quantized_tensors[tensor.value] = tensor
        self.quantized.add(tensor.value)
        self.kept.add(tensor.value)

    def frames_of(self, sample: Sample) -> Sample:
        """Turn a sample of the other model into what this program takes."""
        return [widened(data) for data in sample]

    def as_batch(self, value: ir.Value, data: np.ndarray, shape: Shape) -> np.ndarray:
        """Turn the data of an output into that of the other model, which has this shape."""
        return data

    def start(self, sample: Sample) -> Trace:
        """Begin a trace in which no node has run yet."""
        return Trace(self, list(map(self.datatypes.checked, self.inputs, self.frames_of(sample))))

    @property
    def work_per_run(self) -> float:
        return sum(self._work_of.get(node, 0) for node in self.nodes)

    def run(self, sample: Sample, on_progress: Callable[[], object] = lambda: None) -> Trace:
        """Run all nodes on a sample."""
        trace = self.start(sample)
        for node in self.nodes:
            trace.run(node)
            on_progress()
        return trace

    def call(self, node: ir.Node, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run a node's kernel on any operands, which go with `reads[node]`."""
        results = self._kernels[node](operands)
        if node not in self._work_of:
            self._work_of[node] = _work(node, operands, results[0])
        self.work += self._work_of[node]
        return results

    def results(self, node: ir.Node, operands: Sequence[np.ndarray], check: bool = True) -> dict[ir.Value, np.ndarray]:
        """Compute a node's outputs as their readers get them.

        `check` holds them to their datatypes.
        """
        outputs, results = self.writes[node], {}
        is_first_run = outputs[0] not in self.shapes
        if is_first_run and not _is_surely_small(node, operands):
            self._require_room(node, operands)
        for value, data in zip(outputs, self.call(node, operands)):
            data = np.asarray(data, self._host_types.get(value))
            data = _rounded_to_float16(data) if value in self._float16 else data
            results[value] = self.datatypes.checked(value, data) if check else data
            if is_first_run:
                self._note_shape(value, data.shape)
        if is_first_run and outputs[0] in self.quantized:
            self.quantized_tensors[outputs[0]] = read_quantized(node, operands)
        return results

    def upstream(self, values: Iterable[ir.Value], stop: Container[ir.Value] = ()) -> list[ir.Node]:
        """List the nodes that compute these tensors from the inputs and from `stop`, in order."""
        found: set[ir.Node] = set()
        pending = list(values)
        while pending:
            value = pending.pop()
            node = value.producer()
            if node is not None and node in self.position and node not in found and value not in stop:
                found.add(node)
                pending += self.reads[node]
        return sorted(found, key=self.position.__getitem__)

    def _fold_constants(self) -> None:
        """Run the nodes that read only constants, and list the others in `nodes`."""
        has_fixed_shapes = not any(node.op_type in _SIZED_BY_DATA for node in self._graph)
        growth, limit = 0, limits.MAX_FOLDED_ELEMENTS
        for node, reads in self.reads.items():
            is_random = node.op_type.startswith(_RANDOM)
            if is_random or not all(value in self.constants for value in reads):
                self.nodes.append(node)
                reads_only_a_shape = has_fixed_shapes and node.op_type in ("Shape", "Size")
                if is_random or not (reads_only_a_shape or self.varying.isdisjoint(reads)):
                    self.varying.update(self.writes[node])
                continue
            operands = [self.constants[value] for value in reads]
            growth += max(0, self._require_room(node, operands) - sum(data.size for data in operands))
            if growth > limit:
                raise UnsupportedError(f"{describe(node)} grows the constants past {limit} elements")
            for value, data in zip(self.writes[node], self.call(node, operands)):
                self.constants[value] = self.datatypes.checked(value, np.asarray(data))
                self.shapes[value] = data.shape

    def _require_room(self, node: ir.Node, operands: Sequence[np.ndarray]) -> int:
        """Refuse a result that is too large, before it is computed.

        Return its size, or 0 if that is unknown.
        """
        if node.domain or not operands or inner_nodes(node):
            return 0
        tensors = {value.name or "": data for value, data in zip(self.reads[node], operands)}
        shapes = expected_shapes(node, ir.serde.serialize_node(node), tensors)
        for shape in shapes:
            require_sane_size(node, shape)
        return sum(map(math.prod, shapes))

    def _note_shape(self, value: ir.Value, shape: Shape) -> None:
        self.shapes[value] = shape
        self._kept_elements += math.prod(shape) if value in self.kept else 0
        if self._kept_elements > (limit := limits.MAX_VERIFIED_ELEMENTS):
            raise UnverifiableError(f"the quantizers and outputs of a model hold more than {limit} values for a sample")


def input_shapes(model: ModelWrapper) -> list[Shape | None]:
    """List the shapes that the model declares for its inputs, with -1 for a symbolic dimension."""
    constants = {tensor.name for tensor in model.graph.initializer}
    types = [value.type.tensor_type for value in model.graph.input if value.name not in constants]
    return [
        tuple(dim.dim_value if dim.HasField("dim_value") else -1 for dim in kind.shape.dim)
        if kind.HasField("shape")
        else None
        for kind in types
    ]


def _rounded_to_float16(data: np.ndarray) -> np.ndarray:
    return widened(data.astype(np.float16)) if data.dtype == np.float32 else data


def _is_surely_small(node: ir.Node, operands: Sequence[np.ndarray]) -> bool:
    """Tell without shape inference, which takes longer than a small node, that the result will fit."""
    largest_size = math.prod(max(1, math.prod(filter(None, data.shape))) for data in operands)
    return node.op_type in _BOUNDED_BY_OPERANDS and largest_size <= limits.MAX_TENSOR_ELEMENTS


def _work(node: ir.Node, operands: Sequence[np.ndarray], result: np.ndarray) -> float:
    """Estimate the time of one run of a node, in runs of a small one."""
    products = 0.0
    if result.ndim > 1 and role_of(node) in WEIGHTED_SUMS:
        channels = result.shape[1] if node.op_type.startswith("Conv") else result.shape[-1]
        products = operands[1].size * result.size / max(channels, 1)
    return 1 + result.size / 10_000 + products / 2_000_000


def _make_static(value: ir.Value, like: Shape | None) -> None:
    """Fill in the symbolic dimensions of a graph input."""
    if not value.dtype:
        raise ModelError(f"graph input {value.name!r} has no element type")
    dims = list(like or ()) if value.shape is None else [d if isinstance(d, int) else -1 for d in value.shape]
    if like is not None and len(like) == len(dims):
        dims = [own if own >= 0 else other for own, other in zip(dims, like)]
    if dims and dims[0] < 0:
        dims[0] = 1
    if (value.shape is None and like is None) or min(dims, default=0) < 0:
        raise ModelError(f"input {value.name!r} has shape {value.shape}: give the input shape to make it static")
    require_sane_size(f"graph input {value.name!r}", dims)
    value.shape = ir.Shape(dims)
