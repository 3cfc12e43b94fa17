"""Static shapes for the graph inputs."""

from __future__ import annotations

import ast
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.values import Shape, constant_of, input_of, is_constant, is_op, optional_input, static_shape

InputSize = int | str | Sequence[int] | None


def fix_input_shapes(editor: Editor, size: InputSize = None) -> Callable[[ir.Node], None] | None:
    """Make the inputs static. `size` is a batch size or the first input's shape; without it, a symbolic batch is 1.

    If that changes a static batch, returns the hook by which shape inference carries the change through
    Reshapes.
    """
    requested, inputs = _parse(size), list(editor.graph.inputs)
    first = inputs[0].shape if inputs else None
    old_batch = first[0] if first else None
    batch = requested[0] if isinstance(requested, tuple) else requested or 1
    sizes: dict[object, int] = {}  # of the symbolic dimensions, which the other inputs may share
    if isinstance(requested, tuple) and inputs:
        if first is not None and len(first) != len(requested):
            raise ModelError(f"input {inputs[0].name!r} has shape {first}, which {list(requested)} does not fit")
        sizes = {dim: new for dim, new in zip(first or (), requested) if not isinstance(dim, int) and dim.value}
        inputs.pop(0).shape = ir.Shape(requested)
    for value in inputs:
        dims = [sizes.get(dim, dim) for dim in value.shape or ()]
        if dims and requested is None and _is_open(dims[0]):
            editor.notes.append(f"input {value.name!r} has a symbolic batch size, which is set to 1")
        if dims and requested is None and dims[0] == 0:
            editor.notes.append(f"input {value.name!r} is empty; if its 0 stands for any batch size, give the size")
        if dims and (_is_open(dims[0]) or (requested is not None and dims[0] == old_batch)):
            dims[0] = batch
        if value.shape is None or any(map(_is_open, dims)):
            raise ModelError(f"input {value.name!r} has shape {value.shape}: give the input shape to make it static")
        value.shape = ir.Shape(dims)
    if requested is None or not isinstance(old_batch, int) or old_batch == batch:
        return None
    return lambda node: _rebatch_reshape(editor, node, old_batch, batch)


def _is_open(dim: object) -> bool:
    return not isinstance(dim, int) or dim < 0


def _parse(size: InputSize) -> int | Shape | None:
    if size is None:
        return None
    parsed: Any = size
    if isinstance(size, str):
        try:
            parsed = ast.literal_eval(size.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            parsed = None
    dims = list(parsed) if isinstance(parsed, (tuple, list)) else [parsed]
    if not dims or not all(isinstance(d, numbers.Integral) and d is not True and 0 < int(d) < 2**31 for d in dims):
        raise ModelError(f"the input size {size!r} is neither a batch size such as 1 nor a shape such as (1,3,32,32)")
    return tuple(map(int, dims)) if isinstance(parsed, (tuple, list)) else int(dims[0])


def _rebatch_reshape(editor: Editor, node: ir.Node, old_batch: int, batch: int) -> None:
    """Put the new batch size into a Reshape's target, where the exporter has written the old one."""
    target = constant_of(optional_input(node, 1)) if is_op(node, "Reshape") else None
    if target is None or is_constant(input_of(node)) or (static_shape(input_of(node)) or ())[:1] != (batch,):
        return
    if target.size and target[0] == old_batch:
        editor.set_input(node, 1, editor.constant([batch, *target[1:]], np.int64))
