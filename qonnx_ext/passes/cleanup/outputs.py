"""The only passes that change a model's outputs."""

from __future__ import annotations

from collections.abc import Collection

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.runner import contract
from qonnx_ext.graph.values import is_constant, values_read
from qonnx_ext.ops.inference import compute_constants, is_random


def keep_outputs(editor: Editor, names: Collection[str]) -> None:
    present = [value.name for value in editor.graph.outputs]
    if not names:
        raise ModelError("at least one output must be kept")
    if missing := [name for name in names if name not in present]:
        raise ModelError(f"the model has no output {missing[0]!r}; its outputs are {present}")
    editor.set_outputs([value for value in editor.graph.outputs if value.name in names])


@contract(requires=[compute_constants])
def remove_constant_outputs(editor: Editor) -> None:
    """Drop the outputs that no graph input affects."""
    varying = set(editor.graph.inputs)
    for node in editor.graph:
        if is_random(node) or varying.intersection(values_read(node)):
            varying.update(value for value in node.outputs if not is_constant(value))
    if kept := [value for value in editor.graph.outputs if value in varying]:
        editor.set_outputs(kept)
    else:
        editor.notes.append("all outputs are constant, so none is dropped")
