"""Chains of nodes that only move data, followed against the flow."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import (
    has_constant_parameters,
    has_one_reader,
    input_of,
    is_op,
    shape_of,
    static_shape,
)
from qonnx_ext.ops.arrays import shrink, varying_axes
from qonnx_ext.ops.movement import is_movement, move_data

_MAX_LENGTH = 16


def only_moves(node: ir.Node) -> bool:
    """Whether it moves one tensor into one other, the same way for every input."""
    if not is_movement(node) or len(node.outputs) > 1 or not has_constant_parameters(node):
        return False
    shapes = [static_shape(value) for value in (input_of(node), node.outputs[0])]
    return all(shape is not None and 0 not in shape for shape in shapes)


def chain_before(value: ir.Value, with_max_pools: bool = False) -> tuple[ir.Value, list[ir.Node]]:
    """The tensor from which this one is moved, and the nodes between, whose results nothing else reads."""
    chain: list[ir.Node] = []
    while (node := value.producer()) is not None and has_one_reader(value) and len(chain) < _MAX_LENGTH:
        is_pool = is_op(node, "MaxPool", "GlobalMaxPool") and len(node.outputs) == 1
        if not (only_moves(node) or (with_max_pools and is_pool and static_shape(input_of(node)))):
            break
        chain.insert(0, node)
        value = input_of(node)
    return value, chain


def parameter_before(chain: Sequence[ir.Node], parameter: np.ndarray) -> np.ndarray | None:
    """Given a shrunk parameter of the chain's result, the one that goes with its input, if there is one."""
    for node in reversed(chain):
        shape = shape_of(input_of(node))
        if not is_movement(node):
            if not varying_axes(parameter, len(shape)) <= {0, 1}:  # within a pool's window
                return None
        elif parameter.ndim:
            (sources,) = move_data(node, np.arange(math.prod(shape), dtype=np.int32).reshape(shape))
            found = np.full(math.prod(shape), np.nan)
            found[sources] = parameter
            if (found[sources] != parameter).any():  # copies of one element differ
                return None
            parameter = _shrunk_with_gaps(found.reshape(shape))
    return parameter


def replayed(editor: Editor, chain: Sequence[ir.Node], value: ir.Value) -> ir.Value:
    """Copies of the nodes, each beside its original, that start from another tensor."""
    for node in chain:
        editor.cursor = node
        (value,) = editor.copy(node, [value, *node.inputs[1:]])
    return value


def _shrunk_with_gaps(array: np.ndarray) -> np.ndarray:
    """NaN marks the elements that are dropped, which may take any of the values."""
    for axis in range(array.ndim):
        least, most = (reduce.reduce(array, axis, keepdims=True) for reduce in (np.fmin, np.fmax))
        if np.array_equal(least, most, equal_nan=True):
            array = least
    return shrink(np.where(np.isnan(array), np.nanmax(array), array))
