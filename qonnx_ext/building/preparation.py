"""What the commands do to the user's model before any conversion, and the record of that in a folder's model.onnx."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext import pipelines
from qonnx_ext.errors import ModelError
from qonnx_ext.graph import build_folder
from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.exchange import close_model, open_model
from qonnx_ext.graph.files import load_model
from qonnx_ext.graph.values import shape_of
from qonnx_ext.passes.cleanup.batch import set_batch_to_one
from qonnx_ext.passes.cleanup.input_shapes import InputSize
from qonnx_ext.passes.cleanup.outputs import remove_constant_outputs
from qonnx_ext.report.forecast import make_origins_unique
from qonnx_ext.spellings import input_quant
from qonnx_ext.transformations import QuantizeInput, QuantizeWeights

_SOURCE_KEY = "qonnx_ext.source"  # JSON with the name of the user's file, and the Changes


@dataclass(frozen=True)
class Changes:
    """The options that change a model."""

    input_shape: InputSize = None
    input_quant: Sequence[str] = ()
    weight_quant: str | None = None

    @classmethod
    def of(cls, options: Any) -> Changes:
        """Take them from a Request or from the command's arguments."""
        grids = [options.input_quant] if isinstance(options.input_quant, str) else list(options.input_quant or ())
        return cls(options.input_shape, grids, options.weight_quant)

    @property
    def assumptions(self) -> dict[str, str]:
        """What each option that changes the function takes for granted, by the option as typed."""
        found = {f"--input-quant {text}": input_quant(text).assumption for text in self.input_quant}
        if self.weight_quant:
            found[f"--weight-quant {self.weight_quant}"] = f"rounding float weights to {self.weight_quant} does no harm"
        return found

    def shaped(self, model: ModelWrapper) -> ModelWrapper:
        """Apply `--input-shape`."""
        if self.input_shape is None:
            return model
        return pipelines.rewrite(model, functools.partial(pipelines.infer_static_shapes, input_size=self.input_shape))

    def quantized(self, model: ModelWrapper) -> ModelWrapper:
        """Apply `--input-quant` and `--weight-quant`."""
        grids = list(map(input_quant, self.input_quant))
        names = [grid.name for grid in grids]
        if len(names) > 1 and (None in names or len(set(names)) < len(names)):
            raise ModelError("each --input-quant must name another input, as NAME=TYPE")
        for grid in grids:
            model, _ = QuantizeInput(*grid).apply(model)
        return QuantizeWeights(self.weight_quant).apply(model)[0] if self.weight_quant else model


@dataclass(frozen=True)
class Source:
    """What a build starts from."""

    name: str  # of the user's file
    changes: Changes
    original: ModelWrapper  # that file, at the input shape that was asked for
    model: ModelWrapper  # what FINN is given

    @functools.cached_property
    def behind_options(self) -> ModelWrapper:
        """The user's model with the quantizers that the options add."""
        return self.changes.quantized(self.original)


def source_in_file(path: Path, changes: Changes) -> tuple[Source, list[str]]:
    """Prepare the user's model. Also return notes on what was changed or assumed on the way."""
    original = changes.shaped(load_model(path))
    editor = open_model(changes.quantized(original))
    pipelines.run(editor, prepare)
    editor.model.metadata_props[_SOURCE_KEY] = json.dumps({"name": path.name, **asdict(changes)}, default=int)
    return Source(path.name, changes, original, close_model(editor)), list(dict.fromkeys(editor.notes))


def source_in_folder(model_path: Path) -> Source:
    """Read a folder's model. If options have changed its function, the user's own lies beside it."""
    model = load_model(model_path)
    record = next((entry.value for entry in model.model.metadata_props if entry.key == _SOURCE_KEY), "{}")
    try:
        options = dict(json.loads(record))
        name, changes = str(options.pop("name", model_path.name)), Changes(**options)
        is_changed = bool(changes.assumptions)
    except (ValueError, TypeError, AttributeError) as error:
        raise ModelError(f"the metadata {_SOURCE_KEY} of {str(model_path)!r} is damaged: {error}") from error
    original = load_model(model_path.with_name(build_folder.ORIGINAL)) if is_changed else model
    return Source(name, changes, original, model)


def prepare(editor: Editor) -> None:
    """Make the changes that every build makes, and that leave the result for each sample as it is."""
    pipelines.run(editor, pipelines.require_buildable, drop_constant_outputs, make_origins_unique)
    if any(len(shape_of(value)) > 1 and shape_of(value)[0] > 1 for value in editor.graph.inputs):
        pipelines.run(editor, pipelines.make_static, set_batch_to_one, pipelines.infer_static_shapes)


def drop_constant_outputs(editor: Editor) -> None:
    """Drop the outputs that hardware cannot have, with a note that names them."""
    names = [value.name for value in editor.graph.outputs]
    pipelines.run(editor, pipelines.infer_static_shapes, remove_constant_outputs)
    kept = {value.name for value in editor.graph.outputs}
    if dropped := [repr(name) for name in names if name not in kept]:
        editor.notes.append(f"dropped constant outputs: {', '.join(dropped)}")
