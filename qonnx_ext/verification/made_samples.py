"""Makes seeded samples that matter: valid for each input, spanning its first quantizer, and on and beside the steps."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.values import attribute, shape_of, static_shape
from qonnx_ext.verification.datatype_checks import annotated_type
from qonnx_ext.verification.kernels.common import EXACT_IN_FLOAT32
from qonnx_ext.verification.program import Program, Sample, Trace
from qonnx_ext.verification.roles import MOVEMENTS, layer_name, outputs_of, role_of
from qonnx_ext.verification.verdict import UnverifiableError

_MAX_NODES_TO_QUANTIZER = 32


class SampleMaker:
    """Gives the next sample at each call."""

    def __init__(self, program: Program, seed: int) -> None:
        self._random, self._count = np.random.default_rng(seed), 0
        self._types = [value.dtype.numpy() if value.dtype else None for value in program.inputs]
        self._makers: list[Callable[[int], np.ndarray]] = []
        for value in program.inputs:
            if not isinstance(value.type, ir.TensorType) or value.type.dtype.numpy().kind not in "biuf":
                raise UnverifiableError(f"input {value.name!r} has type {value.type}, for which no samples can be made")
            maker = _discrete_maker(program, value, self._random) or _FloatMaker(program, value, self._random)
            self._makers.append(maker)

    def __call__(self) -> list[np.ndarray]:
        self._count += 1
        return [np.asarray(make(self._count - 1), dtype) for make, dtype in zip(self._makers, self._types)]

    def near(self, sample: Sample) -> list[np.ndarray]:
        """This sample, with a few of its elements drawn anew."""
        share = 2 ** self._random.uniform(-7, -1)
        return [np.where(self._random.random(old.shape) < share, new, old) for old, new in zip(sample, self())]


def _discrete_maker(
    program: Program, value: ir.Value, random: np.random.Generator
) -> Callable[[int], np.ndarray] | None:
    """For integer and fixed-point inputs."""
    datatype, shape, rows = annotated_type(value), shape_of(value), _rows_indexed(program, value)
    element = value.dtype.numpy() if value.dtype else np.dtype(np.float32)
    step = datatype.step if datatype else 1
    if datatype is not None:
        low, high = int(datatype.low / step), int(datatype.high / step)
    elif element.kind in "iu":
        low, high = np.iinfo(element.name).min, np.iinfo(element.name).max
    elif element.kind == "b" or rows is not None:
        low, high = 0, rows or 1
    else:
        return None
    if rows is not None:
        low, high = 0, min(high, max(rows - 1, 0))
    elif high - low > EXACT_IN_FLOAT32:  # such a type says nothing about the values
        low, high = max(low, -255), 255

    def make(kind: int) -> np.ndarray:
        if datatype is not None and datatype.name == "BIPOLAR":
            return random.choice([-1, 1], shape)
        shrink = 4 ** (kind % 8 - 5) if kind % 8 > 5 and rows is None else 1
        return random.integers(low // shrink, -(-high // shrink), shape, endpoint=True) * step

    return make


def _rows_indexed(program: Program, value: ir.Value) -> int | None:
    """The length of the shortest axis that this input indexes."""
    sizes, pending, seen = [], [value], {value}
    while pending:
        for reader, position in pending.pop().uses():
            indices = 0 if layer_name(reader) else 1  # FINN's Lookup has its operands the other way round
            if role_of(reader) in ("Gather", "GatherElements") and position == indices:
                table = reader.inputs[1 - indices]
                shape = program.constants[table].shape if table in program.constants else table and static_shape(table)
                sizes += [shape[attribute(reader, "axis", 0)]] if shape else []
            elif role_of(reader) in ("Cast", "Concat") or (position == 0 and role_of(reader) in MOVEMENTS):
                pending += [output for output in reader.outputs if output not in seen]
                seen.update(reader.outputs)
    return min(sizes, default=None)


class _FloatMaker:
    """Cycles through kinds of samples, sized to the first quantizer that the input reaches."""

    def __init__(self, program: Program, value: ir.Value, random: np.random.Generator):
        self._program, self._value, self._random, self._shape = program, value, random, shape_of(value)
        self._paths = _paths_to_first_quantizers(program, value) if math.prod(self._shape) else []
        self._sizes = [self._spanning_size(path) for path in self._paths] or [1.0]
        self._steps = list(map(self._near_steps, self._paths, self._sizes))

    def __call__(self, count: int) -> np.ndarray:
        random, shape, kind = self._random, self._shape, count % 8
        which = count // 8 % len(self._sizes)
        size, normal = self._sizes[which], random.standard_normal(shape)
        if kind == 1 and self._paths:
            return self._at_steps(which)
        if kind == 2:  # few binary digits, which puts sums on ties further in
            grid = 2.0 ** (round(math.log2(size)) - random.integers(1, 7))
            return np.rint(normal * size / grid) * grid
        if kind == 3:
            return normal * size * 10 ** random.uniform(-3.5, -0.5)
        if kind == 4:
            return random.uniform(0, 3 * size, shape)
        if kind == 5:  # offsets along the axes, which pooling does not average away
            offsets = (random.standard_normal([n if random.random() < 0.5 else 1 for n in shape]) for _ in range(3))
            return sum(offsets, normal) * size * 0.6
        return normal * size * (1 if kind == 0 else 2 ** random.uniform(-1, 2))

    def _run(self, path: list[ir.Node], data: np.ndarray) -> Trace:
        """Other inputs are zero. Annotations are not applied, since these need not be valid samples."""
        blanks = [np.zeros(shape_of(v), v.dtype.numpy() if v.dtype else None) for v in self._program.inputs]
        trace = Trace(self._program, blanks)
        trace.stored[self._value] = np.asarray(data, trace[self._value].dtype)
        for node in path:
            trace.stored.update(self._program.results(node, trace.operands(node), check=False))
        return trace

    def _levels(self, path: list[ir.Node], data: np.ndarray) -> np.ndarray:
        trace, value = self._run(path, data), path[-1].outputs[0]
        return self._program.quantized_tensors[value].levels(trace[value])

    def _spanning_size(self, path: list[ir.Node]) -> float:
        """The power of two at which normal samples spread most evenly over the levels; near 1 if it hardly matters."""
        draws = self._random.standard_normal((min(8, 1 + 256 // math.prod(self._shape)), *self._shape))

        def score(exponent: int) -> float:
            levels = [self._levels(path, draw * 2.0**exponent) for draw in draws]
            shares = np.unique(levels, return_counts=True)[1] / np.size(levels)
            return float(-(shares * np.log2(shares)).sum()) - 0.03 * abs(exponent)

        coarse = max(range(-18, 19, 3), key=score)
        return 2.0 ** max(range(coarse - 2, coarse + 3), key=score)

    def _at_steps(self, which: int) -> np.ndarray:
        """Each element on a step, just beside it, or on the nearest round number, which is where exact ties are."""
        pool = self._steps[which]
        return np.take_along_axis(pool, self._random.integers(len(pool), size=(1, *self._shape)), axis=0)[0]

    def _near_steps(self, path: list[ir.Node], size: float) -> np.ndarray:
        """Several inputs, along a new first axis."""
        targets = self._targets(path)
        count = min(8, 1 + 512 // math.prod(self._shape))
        return np.concatenate([self._bisected(path, size, targets) for _ in range(count)])

    def _targets(self, path: list[ir.Node]) -> np.ndarray | None:
        """For each element of the input, an element of the site that it decides, as far as data movement tells."""
        size = math.prod(self._shape)
        if size > EXACT_IN_FLOAT32:  # positions travel as floats
            return None
        sources = np.arange(size, dtype=np.float32).reshape(self._shape)
        trace = self._run(path, np.zeros(self._shape))
        for node in (node for node in path if role_of(node) in MOVEMENTS):
            (source, *others), (x, *settings) = self._program.reads[node], trace.operands(node)
            is_moved = source in self._program.varying and self._program.varying.isdisjoint(others)
            if is_moved and x.shape == sources.shape:
                sources = self._program.call(node, [sources, *settings])[0]
        if not sources.size or sources.size != trace[path[-1].outputs[0]].size:
            return None
        targets = np.zeros(size, np.intp)
        targets[sources.reshape(-1).astype(np.intp)] = np.arange(sources.size)
        return targets.reshape(self._shape)

    def _bisected(self, path: list[ir.Node], size: float, targets: np.ndarray | None) -> np.ndarray:
        low, high = (self._random.standard_normal((2, *self._shape)) * 1.5 * size).astype(np.float32)
        if targets is not None:
            start = self._levels(path, low)
            for _ in range(32):
                middle = (low + high) / 2
                has_stepped = (self._levels(path, middle) != start).take(targets)
                low, high = np.where(has_stepped, low, middle), np.where(has_stepped, middle, high)
        grid = size / 2**12
        return np.stack([low, high, np.rint(high / grid) * grid])


def _paths_to_first_quantizers(program: Program, value: ir.Value) -> list[list[ir.Node]]:
    """For each site that the input reaches first, the nodes that compute it."""
    found, queue = [], [value]
    for tensor in queue:
        if tensor in program.quantized:
            found.append(program.upstream([tensor]))
        elif len(queue) < _MAX_NODES_TO_QUANTIZER and tensor in program.varying:
            readers = [reader for reader, _ in tensor.uses() if reader in program.position]
            queue += [v for v in dict.fromkeys(v for reader in readers for v in outputs_of(reader)) if v not in queue]
    return [path for path in found if len(path) <= _MAX_NODES_TO_QUANTIZER][:4]
