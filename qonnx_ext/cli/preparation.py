"""What the commands do to the user's model at their request, before any conversion."""

from __future__ import annotations

import functools
import warnings
from argparse import Namespace

from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext import pipelines
from qonnx_ext.errors import ModelError, ModelWarning
from qonnx_ext.finn.journal import Message
from qonnx_ext.graph.exchange import open_model
from qonnx_ext.graph.files import load_model
from qonnx_ext.graph.values import shape_of
from qonnx_ext.passes.cleanup.batch import set_batch_to_one
from qonnx_ext.passes.cleanup.input_shapes import InputSize
from qonnx_ext.passes.cleanup.outputs import remove_constant_outputs
from qonnx_ext.transformations import QuantizeInput


def with_input_quantizers(model: ModelWrapper, arguments: Namespace) -> ModelWrapper:
    names = [wish.name for wish in arguments.input_quant]
    if len(names) > 1 and (None in names or len(set(names)) < len(names)):
        raise ModelError("each --input-quant must name another input, as NAME=TYPE")
    for wish in arguments.input_quant:
        model, _ = QuantizeInput(*wish).apply(model)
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


def prepare_for_build(arguments: Namespace) -> tuple[ModelWrapper, list[Message]]:
    """The model that is built and verified against, and what was changed or assumed on the way to it."""
    with warnings.catch_warnings(record=True) as caught:
        shaped = functools.partial(pipelines.infer_static_shapes, input_size=arguments.input_shape)
        model, notes = without_constant_outputs(pipelines.rewrite(load_model(arguments.model), shaped))
        model = with_input_quantizers(with_batch_of_one(model), arguments)
    notes += [str(warning.message) for warning in caught if issubclass(warning.category, ModelWarning)]
    if arguments.input_quant:
        notes.append("--input-quant rounds data that is off its grid, and the verification takes that as given")
    return model, [Message(note) for note in dict.fromkeys(notes)]
