"""Keeps parameters, such as scales, as minimal broadcastable arrays, so that the axes they vary along are visible."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from qonnx_ext.graph.values import Shape


def shrink(data: ArrayLike) -> np.ndarray:
    """Cut each axis along which nothing changes to length 1. An array of one value becomes a scalar."""
    array = np.asarray(data)
    for axis, size in enumerate(array.shape if array.size > 1 else ()):
        if size > 1:
            first = array[(slice(None),) * axis + (slice(1),)]
            if (array == first).all():
                array = first
    return array.reshape(()) if array.size == 1 else array


def with_rank(array: np.ndarray, rank: int) -> np.ndarray:
    """Add the leading axes that broadcasting implies."""
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


def varying_axes(array: np.ndarray, rank: int) -> set[int]:
    """Return the axes of a tensor of this rank along which a shrunk parameter varies."""
    return {rank - array.ndim + axis for axis, size in enumerate(array.shape) if size > 1}


def along(vector: np.ndarray, axis: int, rank: int) -> np.ndarray:
    """Shape a vector to broadcast along one axis."""
    return vector.reshape([vector.size if index == axis % rank else 1 for index in range(rank)])


def fits(parameter: Shape, tensor: Shape) -> bool:
    """Tell whether a parameter broadcasts to a tensor without enlarging it."""
    return len(parameter) <= len(tensor) and all(p in (1, t) for p, t in zip(parameter[::-1], tensor[::-1]))


def is_whole(array: np.ndarray) -> bool:
    return bool((np.rint(array) == array).all() and np.isfinite(array).all())
