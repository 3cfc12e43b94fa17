"""The public query for what scale propagation knows about each tensor of a model."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext import pipelines
from qonnx_ext.graph.exchange import open_model
from qonnx_ext.graph.refusal import Refusal
from qonnx_ext.graph.values import all_values, is_constant
from qonnx_ext.ops.ranges import Range
from qonnx_ext.passes.convert.weights import fold_weights
from qonnx_ext.passes.formats.qdq import convert_qdq_to_quant
from qonnx_ext.scales.analysis import Analysis
from qonnx_ext.scales.sweep import analyse_activations


@dataclass(frozen=True, eq=False)
class TensorQuantization:
    """A tensor is `scale * integers + bias`, with the integers in `range`. If it is not, only `reason` is set.

    Scale and bias are float64 arrays that broadcast to the tensor, and are scalars if they do not vary.
    """

    scale: np.ndarray | None = None  # never negative
    bias: np.ndarray | None = None  # the value that the integer 0 stands for
    range: tuple[int, int] | None = None  # the lowest and the highest integer
    datatype: str | None = None  # the name of the smallest QONNX datatype for the integers
    reason: str | None = None  # why the tensor is not of this form


def tensor_quantization(model: ModelWrapper) -> dict[str, TensorQuantization]:
    """Describe, by tensor name, the graph inputs, the initializers and each result that an output needs."""
    editor = open_model(model)
    names = [value.name for value in all_values(editor.graph) if value.name]
    pipelines.make_static(editor)
    found: dict[str, TensorQuantization] = {}

    def describe_weights(analysis: Analysis) -> None:
        for value, form in list(analysis.forms.items()):
            if is_constant(form.base) and form.range and not is_constant(value):
                found[value.name or ""] = _describe(analysis, value)

    pipelines.run(editor, partial(fold_weights, inspect=describe_weights), convert_qdq_to_quant)
    values = {value.name or "": value for value in all_values(editor.graph)}
    analysis = analyse_activations(editor, quantizers_stay=False)
    found |= {name: _describe(analysis, value) for name, value in values.items() if name not in found}
    absorbed = TensorQuantization(reason="it is part of a quantizer, or of a computation on constants")
    return {name: found.get(name, absorbed) for name in names}


def _describe(analysis: Analysis, value: ir.Value) -> TensorQuantization:
    try:
        integers = analysis.integers(value)
    except Refusal as refusal:
        return TensorQuantization(reason=str(refusal))
    signs = np.where(integers.scale < 0, -1.0, 1.0)  # a negative scale is reported as negated integers
    bounds = integers.range * Range.between(signs, signs, bipolar=True)
    return TensorQuantization(
        np.asarray(integers.scale * signs), integers.bias, (bounds.min, bounds.max), bounds.datatype
    )
