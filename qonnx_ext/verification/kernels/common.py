"""What all kernels share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.values import attribute

# From the tensors that a node reads, in the order of `values_read`, to the outputs that it does not omit.
Kernel = Callable[[Sequence[np.ndarray]], list[np.ndarray]]
Prepared = TypeVar("Prepared")

EXACT_IN_FLOAT32 = 2**24  # it holds every integer up to this


def required(node: ir.Node, name: str) -> Any:
    """Return an attribute that has no default."""
    if (found := attribute(node, name)) is None:
        raise ValueError(f"it lacks the attribute {name!r}")
    return found


def by_position(node: ir.Node, operands: Sequence[np.ndarray]) -> dict[int, np.ndarray]:
    """Key the operands by their position among the node's inputs, of which some may be omitted."""
    return dict(zip((position for position, value in enumerate(node.inputs) if value is not None), operands))


def remembering(prepare: Callable[[np.ndarray], Prepared]) -> Callable[[np.ndarray], Prepared]:
    """Wrap a function so that it prepares a node's constant once, since each run passes the very same array."""
    last: list[tuple[np.ndarray, Prepared]] = []

    def recall(data: np.ndarray) -> Prepared:
        if not last or last[0][0] is not data:
            last[:] = [(data, prepare(data))]
        return last[0][1]

    return recall


def largest(data: np.ndarray) -> float:
    """Return the largest magnitude, without a copy of the data."""
    return max(float(data.max(initial=0)), -float(data.min(initial=0)))


def is_whole(data: np.ndarray) -> bool:
    """Tell whether all values are integers."""
    return data.dtype.kind != "f" or not np.count_nonzero(np.rint(data) != data)
