"""Reads the user's inputs and labels, a piece at a time, so that memory does not grow with their number."""

from __future__ import annotations

import functools
import math
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import onnx_ir as ir

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.files import PathLike
from qonnx_ext.graph.values import Shape, shape_of
from qonnx_ext.verification.accuracy import Classifier, find_classifier
from qonnx_ext.verification.program import Trace

Labels = np.ndarray | Sequence[int] | Mapping[str, np.ndarray] | PathLike
Inputs = np.ndarray | Mapping[str, np.ndarray] | Sequence[Mapping[str, np.ndarray]] | PathLike

# Such as y, Y_test, testY, labels, target and gt.
_NAME_OF_LABELS = re.compile(r"label|target|class|truth|(^|[\W_]|test|train|val)(ys?|gt)($|[\W_]|test|train|val)", re.I)
_CHECKED_AT_ONCE = 2**20  # elements


class _Array(NamedTuple):
    """An array in memory or in a file."""

    shape: Shape
    dtype: np.dtype
    pieces: Callable[[int], Iterator[np.ndarray]]  # goes through its elements, this many at a time


class Chunk(NamedTuple):
    """The data for several runs of the model."""

    inputs: list[np.ndarray]  # with the runs along a new first axis
    size: int  # the user's samples in it; copies of the last one may fill the last batch up
    labels: np.ndarray | None  # a row of classes for each of those

    def run(self, index: int, batch: int) -> Chunk:
        """Take one run out as a chunk of its own."""
        labels = None if self.labels is None else self.labels[index * batch : (index + 1) * batch]
        return Chunk([stack[index : index + 1] for stack in self.inputs], min(batch, self.size - index * batch), labels)


class UserData:
    """The user's samples for a model, and their labels if there are any.

    Bad data raises ModelError at once.
    """

    def __init__(
        self, inputs: Inputs, labels: Labels | None, trace: Trace, other_names: Sequence[str | None], limit: int | None
    ) -> None:
        """Check the first `limit` samples.

        `trace` is any run of the model, and `other_names` also name its inputs.
        """
        self._values, self.warnings = trace.program.inputs, list[str]()
        arrays = _arrays_of(inputs, self._values, other_names)
        keys = _keys_of_inputs(arrays, self._values, other_names)
        self._inputs = [arrays.pop(key) for key in keys]
        self.batch = _batch_size(trace, self._inputs)  # the samples in one run
        self._total = _common_count(self._inputs, self._values, self.batch)
        self.count = min(self._total, limit or self._total)
        self._labels: _Array | None = None
        self.classifier = find_classifier(trace, for_labels=False)
        self._check()
        if labels is not None:
            arrays = _arrays_of(labels, (), ())
            self._take_labels({key: arrays[key] for key in arrays if not key or key not in keys}, trace)
        elif named := {key: arrays[key] for key in arrays if _NAME_OF_LABELS.search(key) or key.startswith("arr_")}:
            try:
                self._take_labels(named, trace)
            except ModelError as error:  # nobody has asked for them
                self._labels, self.classifier = None, find_classifier(trace, for_labels=False)
                self.warnings.append(f"there is no accuracy, since {error}")

    def chunks(self, runs: int) -> Iterator[Chunk]:
        """Go through the data, with this many runs of the model in a chunk."""
        samples = runs * self.batch
        arrays = [*self._inputs, *filter(None, [self._labels])]
        readers = [array.pieces(samples * math.prod(array.shape) // self._total) for array in arrays]
        for start, pieces in zip(range(0, self.count, samples), zip(*readers)):
            count = min(samples, self.count - start)
            rows = [piece.reshape(min(samples, self._total - start), -1)[:count] for piece in pieces]
            labels = self._classes(rows[-1]) if self._labels else None
            filled_up = [np.pad(data, ((0, -count % self.batch), (0, 0)), mode="edge") for data in rows]
            yield Chunk(list(map(_as_runs, filled_up, self._values)), count, labels)

    def _check(self) -> None:
        """Read all data once, so that a fault near its end does not wait for a long run."""
        elements_in_a_run = sum(math.prod(shape_of(value)) for value in self._values)
        for _ in self.chunks(1 + _CHECKED_AT_ONCE // elements_in_a_run):
            pass

    def _take_labels(self, arrays: dict[str, _Array], trace: Trace) -> None:
        """Choose the one array that holds a class, or a one-hot row, for each of the model's decisions."""
        self.classifier = classifier = find_classifier(trace, for_labels=True)
        if classifier is None:
            outputs = [list(data.shape) for data in trace.outputs]
            raise ModelError(
                f"labels need exactly one output of classes or class scores, and the model's are {outputs}"
            )
        wanted = self._total * classifier.decisions // self.batch
        fitting = [key for key, array in arrays.items() if _fits_as_labels(array, wanted, classifier)]
        fitting = [key for key in fitting if _NAME_OF_LABELS.search(key)] or fitting
        if len(fitting) > 1:
            raise ModelError(
                f"any of the arrays {fitting} could be the labels; save the right one in a file of its own"
            )
        if not fitting:
            found = ", ".join(f"{key or 'an array'} of {a.dtype} {list(a.shape)}" for key, a in arrays.items())
            raise ModelError(
                f"the labels must be {wanted} class numbers or one-hot rows, but there is {found or 'none'}"
            )
        self._labels = arrays[fitting[0]]
        self._label_width = math.prod(self._labels.shape) // wanted
        self._check()

    def _classes(self, labels: np.ndarray) -> np.ndarray:
        """Convert rows of labels to class numbers."""
        assert self.classifier is not None
        if self._label_width > 1:
            one_hot = labels.reshape(len(labels), -1, self._label_width)
            if ((one_hot == one_hot.max(axis=-1, keepdims=True)).sum(axis=-1) != 1).any():
                raise ModelError("the labels are not one-hot: a row marks no class, or several")
            return one_hot.argmax(axis=-1)
        labels, classes = labels.astype(np.float64), self.classifier.classes
        labels = np.where(labels == -1, 0, labels) if classes == 2 else labels  # bipolar ones
        is_wrong = (labels % 1 != 0) | ((labels < 0) | (labels >= classes) if classes else False)
        if is_wrong.any():
            allowed = f"the model's classes are 0 to {classes - 1}" if classes else "classes are integers"
            raise ModelError(f"the labels hold {labels[is_wrong][0]:g}, but {allowed}")
        return labels


def read_samples(
    given: Inputs, inputs: Sequence[ir.Value], other_names: Sequence[str | None]
) -> list[list[np.ndarray]]:
    """Read all of a small data set at once, as the inputs of one run after the other."""
    arrays = _arrays_of(given, inputs, other_names)
    chosen = [arrays[key] for key in _keys_of_inputs(arrays, inputs, other_names)]
    count = _common_count(chosen, inputs, batch=1)
    stacks = [_as_runs(next(array.pieces(math.prod(array.shape))), value) for array, value in zip(chosen, inputs)]
    return [[stack[index, ...] for stack in stacks] for index in range(count)]


def _as_runs(data: np.ndarray, value: ir.Value) -> np.ndarray:
    """Convert data to the type and shape of an input, with the runs along a new first axis."""
    assert value.dtype is not None
    if not np.isfinite(data).all():
        raise ModelError(f"the data for input {value.name!r} is not all finite numbers")
    converted = data.astype(value.dtype.numpy())
    if not (np.isfinite(converted) if converted.dtype.kind == "f" else converted == data).all():
        raise ModelError(f"the data for input {value.name!r} does not fit its type, {converted.dtype}")
    return converted.reshape(-1, *shape_of(value))


def _keys_of_inputs(
    arrays: Mapping[str, _Array], inputs: Sequence[ir.Value], other_names: Sequence[str | None]
) -> list[str]:
    """Choose an array for each input: by the names in either model, else by shape, else by position."""
    names = [value.name or "" for value in inputs]
    for wanted in (names, other_names):
        if len(wanted) == len(inputs) and all(name in arrays for name in wanted):
            return list(map(str, wanted))
    keys = list(arrays)
    if len(keys) > len(inputs):
        keys = [key for key in keys if not _NAME_OF_LABELS.search(key) and not key.startswith("out/")]
    if len(keys) > len(inputs):
        keys = [key for key in keys if any(_has_shape_of_samples(arrays[key], value) for value in inputs)]
    if len(keys) > len(inputs):
        advice = f"save only the right ones, or name them {names}"
        raise ModelError(f"any of the arrays {keys} could be the model's inputs; {advice}")
    if len(keys) < len(inputs) or set(keys) & set(names):
        found = {key: list(array.shape) for key, array in arrays.items()}
        wanted_shapes = {value.name: list(shape_of(value)) for value in inputs}
        raise ModelError(f"the data has the arrays {found}, but the model's inputs are {wanted_shapes}")
    return keys


def _has_shape_of_samples(array: _Array, value: ir.Value) -> bool:
    """Tell whether the array ends in the input's shape without its first axis.

    Axes of size 1 do not matter.
    """
    own, wanted = ([size for size in shape if size != 1] for shape in (array.shape, shape_of(value)[1:]))
    return 0 not in array.shape and (not wanted or own[-len(wanted) :] == wanted)


def _batch_size(trace: Trace, arrays: Sequence[_Array]) -> int:
    """Count the samples in one run: the first axis, if all inputs and outputs share it and the data has no other."""
    inputs = [shape_of(value) for value in trace.program.inputs]
    outputs = [trace[value].shape for value in trace.program.outputs if value in trace.program.varying]
    first_axes = {shape[:1] for shape in (*inputs, *outputs)}
    is_batched = len(first_axes) == 1 and all(len(shape) > 1 for shape in inputs)
    comes_in_runs = all(array.shape[1:] == shape for array, shape in zip(arrays, inputs))
    return inputs[0][0] if is_batched and not comes_in_runs else 1


def _common_count(arrays: Sequence[_Array], inputs: Sequence[ir.Value], batch: int) -> int:
    counts = {value.name: _count(array, value, batch) for array, value in zip(arrays, inputs)}
    if len(set(counts.values())) != 1:
        raise ModelError(f"the data has different numbers of samples for the inputs: {counts}")
    return max(counts.values())


def _count(array: _Array, value: ir.Value, batch: int) -> int:
    """Count the samples that an array holds for an input."""
    if array.dtype.kind not in "biuf":
        raise ModelError(f"the data for input {value.name!r} is not all finite numbers; pickles are never loaded")
    shape = shape_of(value)
    count, left_over = divmod(math.prod(array.shape) * batch, max(math.prod(shape), 1))
    if left_over or not _has_shape_of_samples(array, value):
        raise ModelError(
            f"the data for input {value.name!r} has shape {list(array.shape)}; one sample is {list(shape)}"
        )
    return count


def _fits_as_labels(array: _Array, count: int, classifier: Classifier) -> bool:
    size, width = math.prod(array.shape), array.shape[-1] if len(array.shape) > 1 else 1
    is_one_hot = size == count * width and classifier.classes in (width, None)
    return array.dtype.kind in "biuf" and (size == count or is_one_hot)


def _arrays_of(given: Inputs | Labels, inputs: Sequence[ir.Value], names: Sequence[str | None]) -> dict[str, _Array]:
    """Name the arrays in any form of data. A lone array has the name ""."""
    if isinstance(given, (str, os.PathLike)):
        return _arrays_in_file(Path(given))
    if isinstance(given, Mapping):
        return {str(key).removeprefix("in/"): _in_memory(np.asarray(given[key])) for key in given}
    if not (isinstance(given, Sequence) and given and all(isinstance(item, Mapping) for item in given)):
        return {"": _in_memory(np.asarray(given))}
    samples = [sample for item in given for sample in read_samples(item, inputs, names)]  # type: ignore[arg-type]
    return {value.name or "": _in_memory(np.stack(column)) for value, column in zip(inputs, zip(*samples))}


def _in_memory(data: np.ndarray) -> _Array:
    def pieces(size: int) -> Iterator[np.ndarray]:
        return (data.flat[start : start + size] for start in range(0, data.size, size))

    return _Array(data.shape, data.dtype, pieces)


def _arrays_in_file(path: Path) -> dict[str, _Array]:
    """Read the headers in an .npy or .npz file. numpy would load an array of an .npz whole."""
    with _reading(path, None) as file:
        members: Sequence[str | None] = [None]
        if file.read(2) == b"PK":
            members = [name for name in zipfile.ZipFile(file).namelist() if name.endswith(".npy")]
            if not members:
                raise ValueError("a zip archive of other files")
    arrays = {}
    for member in members:
        with _reading(path, member) as file:
            shape, _, dtype = _header(file)
        key = (member or "").removesuffix(".npy").removeprefix("in/")
        arrays[key] = _Array(shape, dtype, functools.partial(_pieces_of_file, path, member))
    return arrays


def _pieces_of_file(path: Path, member: str | None, size: int) -> Iterator[np.ndarray]:
    with _reading(path, member) as file:
        shape, is_transposed, dtype = _header(file)
        if is_transposed:  # each sample is spread over the whole file
            yield from _in_memory(np.frombuffer(file.read(), dtype).reshape(shape, order="F")).pieces(size)
            return
        for start in range(0, math.prod(shape), size):
            count = min(size, math.prod(shape) - start)
            yield np.frombuffer(file.read(count * dtype.itemsize), dtype, count)


def _header(file: IO[bytes]) -> tuple[Shape, bool, np.dtype]:
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0)(file)


@contextmanager
def _reading(path: Path, member: str | None) -> Iterator[IO[bytes]]:
    """Open a file, or a member of it, and turn what goes wrong while it is read into a ModelError."""
    try:
        with path.open("rb") as file:
            if member is None:
                yield file
            else:
                with zipfile.ZipFile(file) as archive, archive.open(member) as stored:
                    yield stored
    except OSError as error:
        raise ModelError(f"cannot read {str(path)!r}: {error.strerror or error}") from error
    except MemoryError as error:
        raise ModelError(f"the data in {str(path)!r} does not fit in memory") from error
    except Exception as error:  # numpy passes on those of zipfile, zlib and tokenize
        fault = "is damaged, or not a .npy or .npz file of numbers; pickles are never loaded"
        raise ModelError(f"{str(path)!r} {fault}") from error
