"""What the commands do to the user's model at their request, before any conversion."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path

from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext import pipelines
from qonnx_ext.building.request import Request
from qonnx_ext.errors import ModelError
from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.exchange import close_model, open_model
from qonnx_ext.graph.files import load_model
from qonnx_ext.graph.values import shape_of
from qonnx_ext.passes.cleanup.batch import set_batch_to_one
from qonnx_ext.passes.cleanup.input_shapes import InputSize
from qonnx_ext.passes.cleanup.outputs import remove_constant_outputs
from qonnx_ext.report.forecast import make_origins_unique
from qonnx_ext.spellings import input_quant
from qonnx_ext.transformations import QuantizeInput

_SOURCE_KEY = "qonnx_ext.source"  # in a folder's model.onnx: the name of the user's file


def at_input_shape(model: ModelWrapper, input_shape: InputSize) -> ModelWrapper:
    """Apply `--input-shape`."""
    if input_shape is None:
        return model
    return pipelines.rewrite(model, functools.partial(pipelines.infer_static_shapes, input_size=input_shape))


def with_input_quantizers(model: ModelWrapper, options: str | Sequence[str] | None) -> ModelWrapper:
    """Apply each `--input-quant`."""
    grids = [input_quant(text) for text in ([options] if isinstance(options, str) else options or [])]
    names = [grid.name for grid in grids]
    if len(names) > 1 and (None in names or len(set(names)) < len(names)):
        raise ModelError("each --input-quant must name another input, as NAME=TYPE")
    for grid in grids:
        model, _ = QuantizeInput(*grid).apply(model)
    return model


def drop_constant_outputs(editor: Editor) -> None:
    """Drop the outputs that hardware cannot have, with a note that names them."""
    names = [value.name for value in editor.graph.outputs]
    pipelines.run(editor, pipelines.infer_static_shapes, remove_constant_outputs)
    kept = {value.name for value in editor.graph.outputs}
    if dropped := [repr(name) for name in names if name not in kept]:
        editor.notes.append(f"dropped constant outputs: {', '.join(dropped)}")


def prepare(editor: Editor) -> None:
    """Make the changes that every build makes, and that leave the result for each sample as it is."""
    pipelines.run(editor, drop_constant_outputs, make_origins_unique)
    if any(len(shape_of(value)) > 1 and shape_of(value)[0] > 1 for value in editor.graph.inputs):
        pipelines.run(editor, pipelines.make_static, set_batch_to_one, pipelines.infer_static_shapes)


def prepare_for_build(request: Request) -> tuple[ModelWrapper, list[str]]:
    """Return the model that is built, and notes on what was changed or assumed on the way to it."""
    model = at_input_shape(load_model(request.source), request.input_shape)
    editor = open_model(with_input_quantizers(model, request.input_quant))
    pipelines.run(editor, prepare)
    if request.input_quant:
        editor.notes.append("--input-quant rounds data that is off its grid, and the verification takes that as given")
    file_name = Path(request.source).name.encode(errors="replace").decode()
    editor.model.metadata_props.setdefault(_SOURCE_KEY, file_name)
    return close_model(editor), list(dict.fromkeys(editor.notes))


def source_name(model: ModelWrapper) -> str | None:
    return next((entry.value for entry in model.model.metadata_props if entry.key == _SOURCE_KEY), None)
