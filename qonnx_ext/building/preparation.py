"""What the commands do to the user's model at their request, before any conversion."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from pathlib import Path

from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext import pipelines
from qonnx_ext.building.request import Request
from qonnx_ext.errors import ModelError, ModelWarning
from qonnx_ext.graph.exchange import open_model
from qonnx_ext.graph.files import load_model
from qonnx_ext.graph.values import shape_of
from qonnx_ext.passes.cleanup.batch import set_batch_to_one
from qonnx_ext.passes.cleanup.input_shapes import InputSize
from qonnx_ext.passes.cleanup.outputs import remove_constant_outputs
from qonnx_ext.report.forecast import make_origins_unique
from qonnx_ext.spellings import input_quant
from qonnx_ext.transformations import QuantizeInput

_SOURCE_KEY = "qonnx_ext.source"  # in a folder's model.onnx: the name of the user's file


def with_input_quantizers(model: ModelWrapper, options: str | Sequence[str] | None) -> ModelWrapper:
    """Apply each `--input-quant`."""
    grids = [input_quant(text) for text in ([options] if isinstance(options, str) else options or [])]
    names = [grid.name for grid in grids]
    if len(names) > 1 and (None in names or len(set(names)) < len(names)):
        raise ModelError("each --input-quant must name another input, as NAME=TYPE")
    for grid in grids:
        model, _ = QuantizeInput(*grid).apply(model)
    return model


def without_constant_outputs(model: ModelWrapper) -> tuple[ModelWrapper, list[str]]:
    """Also returns a line that names them, if there were any."""
    result = pipelines.rewrite(model, pipelines.infer_static_shapes, remove_constant_outputs)
    kept = {value.name for value in result.graph.output}
    dropped = [repr(value.name) for value in model.graph.output if value.name not in kept]
    return result, [f"dropped constant outputs: {', '.join(dropped)}"] if dropped else []


def with_batch_of_one(model: ModelWrapper, input_size: InputSize = None) -> ModelWrapper:
    """The very model that is given, if its batch is 1 already or has to stay."""
    editor = open_model(model)
    pipelines.run(editor, functools.partial(pipelines.infer_static_shapes, input_size=input_size))
    if all(len(shape_of(value)) < 2 or shape_of(value)[0] < 2 for value in editor.graph.inputs):
        return model
    changes: list[bool] = []
    make_static = functools.partial(pipelines.make_static, input_size=input_size)
    result = pipelines.rewrite(model, make_static, lambda editor: changes.append(set_batch_to_one(editor)))
    return result if any(changes) else model


def prepare_for_build(request: Request) -> tuple[ModelWrapper, list[str]]:
    """The model that is built and verified against, and what was changed or assumed on the way to it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ModelWarning)
        shaped = functools.partial(pipelines.infer_static_shapes, input_size=request.input_shape)
        model = pipelines.rewrite(load_model(request.source), shaped, make_origins_unique)
        model, notes = without_constant_outputs(model)
        model = with_input_quantizers(with_batch_of_one(model), request.input_quant)
    notes += [str(warning.message) for warning in caught if issubclass(warning.category, ModelWarning)]
    if request.input_quant:
        notes.append("--input-quant rounds data that is off its grid, and the verification takes that as given")
    if source_name(model) is None:
        model.model.metadata_props.add(key=_SOURCE_KEY, value=Path(request.source).name.encode(errors="replace"))
    return model, list(dict.fromkeys(notes))


def source_name(model: ModelWrapper) -> str | None:
    return next((entry.value for entry in model.model.metadata_props if entry.key == _SOURCE_KEY), None)
