"""Reads samples from the user's arrays or files."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.files import PathLike
from qonnx_ext.graph.values import shape_of

Inputs = np.ndarray | Mapping[str, np.ndarray] | Sequence[Mapping[str, np.ndarray]] | PathLike


def read_samples(
    given: Inputs, inputs: Sequence[ir.Value], other_names: Sequence[str | None]
) -> list[list[np.ndarray]]:
    """Split the data into samples. Arrays go by the input names of either model, or else by position."""
    if isinstance(given, (str, os.PathLike)):
        given = _load(given)
    if isinstance(given, Sequence) and given and all(isinstance(item, Mapping) for item in given):
        return [sample for item in given for sample in read_samples(item, inputs, other_names)]
    named = {str(key).removeprefix("in/"): given[key] for key in given} if isinstance(given, Mapping) else {"": given}
    own_names = [value.name for value in inputs]
    names = next((names for names in (own_names, other_names) if all(name in named for name in names)), list(named))
    if len(names) != len(inputs) or (names not in (own_names, other_names) and set(names) & {*own_names}):
        raise ModelError(f"the data has the arrays {list(named)}, but the model's inputs are {own_names}")
    columns = [_split(np.asarray(named[str(name)]), value) for name, value in zip(names, inputs)]
    if len({len(column) for column in columns}) > 1:
        raise ModelError(f"the data has different numbers of samples for the inputs {own_names}")
    return [list(sample) for sample in zip(*columns)]


def _load(path: PathLike) -> np.ndarray | dict[str, np.ndarray]:
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            arrays = dict(loaded)
        if not all(isinstance(data, np.ndarray) for data in arrays.values()):
            raise ValueError("a zip archive of other files")
        return arrays
    except OSError as error:
        raise ModelError(f"cannot read {os.fspath(path)!r}: {error.strerror}") from error
    except MemoryError as error:
        raise ModelError(f"the data in {os.fspath(path)!r} does not fit in memory") from error
    except Exception as error:  # numpy passes on those of zipfile, zlib and tokenize
        fault = "is damaged, or not a .npy or .npz file of numbers; pickles are never loaded"
        raise ModelError(f"{os.fspath(path)!r} {fault}") from error


def _split(data: np.ndarray, value: ir.Value) -> list[np.ndarray]:
    shape = shape_of(value)
    assert value.dtype is not None
    row = shape[1:]
    ends_in_rows = data.ndim >= len(row) and data.shape[data.ndim - len(row) :] == row
    if not data.size or not ends_in_rows or data.size % int(np.prod(shape)):
        raise ModelError(f"the data for input {value.name!r} has shape {list(data.shape)}; one sample is {list(shape)}")
    if data.dtype.kind not in "biuf" or not np.isfinite(data).all():
        raise ModelError(f"the data for input {value.name!r} is not all finite numbers")
    converted = data.astype(value.dtype.numpy())
    if not (np.isfinite(converted) if converted.dtype.kind == "f" else converted == data).all():
        raise ModelError(f"the data for input {value.name!r} does not fit its type, {converted.dtype}")
    return [np.asarray(sample) for sample in converted.reshape(-1, *shape)]
