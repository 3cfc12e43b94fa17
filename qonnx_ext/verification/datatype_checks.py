"""Holds tensors to the FINN datatypes that they are annotated with."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from qonnx.core.datatype import DataType

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.values import attribute, datatype_of, input_of
from qonnx_ext.verification.kernels.common import is_whole
from qonnx_ext.verification.roles import MOVEMENTS, describe_tensor, role_of

_ROUNDED_BY_QONNX = 0.01  # its executor rounds an integer-annotated tensor that is off by no more than this


class DiscreteType(NamedTuple):
    """An integer or fixed-point datatype, which holds the multiples of `step` from `low` to `high`."""

    name: str
    low: float
    high: float
    step: float

    def holds(self, data: np.ndarray) -> bool:
        """Tell whether it can represent all of the data."""
        # Past 2^24, float32 rounds the largest value of a type up to the next power of two.
        high = max(self.high, float(np.float32(self.high))) if data.dtype == np.float32 else self.high
        if float(data.min()) < self.low or float(data.max()) > high:
            return False
        if self.name == "BIPOLAR":
            return bool((np.abs(data) == 1).all())
        return is_whole(data if self.step == 1 else data / self.step)


class DatatypeChecks:
    """Checks each tensor of a model as it is computed, and collects a sentence for each that does not fit."""

    def __init__(self, values: Iterable[ir.Value]) -> None:
        self.faults: dict[ir.Value, str] = {}
        self._datatypes = {
            value: datatype
            for value in values
            if (datatype := annotated_type(value)) and not _is_checked_upstream(value, datatype)
        }

    def checked(self, value: ir.Value, data: np.ndarray) -> np.ndarray:
        """Check a tensor's data, and return it as qonnx's executor would pass it on."""
        datatype = self._datatypes.get(value)
        if datatype is None or not data.size or data.dtype.kind not in "biuf" or datatype.holds(data):
            return data
        if datatype.step == 1 and data.dtype.kind == "f" and np.abs(np.rint(data) - data).max() <= _ROUNDED_BY_QONNX:
            data = np.asarray(np.rint(data))
        if not datatype.holds(data) and not np.isnan(data).any():
            fault = f"holds values from {data.min():g} to {data.max():g} that it cannot represent"
            self.faults.setdefault(value, f"{describe_tensor(value)} is annotated {datatype.name}, but {fault}")
        return data


def annotated_type(value: ir.Value) -> DiscreteType | None:
    """Return the tensor's annotation, if that is an integer or fixed-point type."""
    name = datatype_of(value)
    try:
        return discrete_type(name) if name else None
    except (KeyError, ValueError, IndexError, AssertionError) as error:
        raise ModelError(f"tensor {value.name!r} has the unknown datatype {name!r}") from error


@functools.lru_cache(maxsize=256)
def discrete_type(name: str) -> DiscreteType | None:
    """Look a FINN datatype up. A float type gives None."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        datatype = DataType[name]
    if not (datatype.is_integer() or datatype.is_fixed_point()):
        return None
    step = 1 if datatype.is_integer() else datatype.scale_factor()
    return DiscreteType(datatype.name, datatype.min(), datatype.max(), step)


def _is_checked_upstream(value: ir.Value, datatype: DiscreteType) -> bool:
    """Tell whether the tensor only rearranges one of the same datatype."""
    node = value.producer()
    if node is None or (role := role_of(node)) == "Gather" or (role not in MOVEMENTS and role != "Im2Col"):
        return False
    is_padded = any(attribute(node, "pad_amount", ()))
    padding_fits = not is_padded or datatype.holds(np.array(attribute(node, "pad_value", 0)))
    return padding_fits and annotated_type(input_of(node)) == datatype
