"""The public Transformation classes, and the drop-in `cleanup` functions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial

from numpy.typing import ArrayLike
from qonnx.core.datatype import BaseDataType
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.transformation.base import Transformation

from qonnx_ext import pipelines
from qonnx_ext.graph.files import PathLike, load_model, output_path, require_no_weights_file, save_model
from qonnx_ext.ops.inference import infer
from qonnx_ext.passes.cleanup.float_types import compute_in_float32
from qonnx_ext.passes.cleanup.fold_transposes import fold_transposes
from qonnx_ext.passes.cleanup.identities import remove_identities
from qonnx_ext.passes.cleanup.input_shapes import InputSize
from qonnx_ext.passes.cleanup.outputs import keep_outputs, remove_constant_outputs
from qonnx_ext.passes.cleanup.quant_nodes import normalize_quant_parameters, remove_redundant_quantizers
from qonnx_ext.passes.convert.activations import QuantFilter
from qonnx_ext.passes.convert.added_quantizers import InputGrid, quantize_input, quantize_weights, weight_levels
from qonnx_ext.passes.convert.weights import fold_weights
from qonnx_ext.passes.formats.qdq import convert_qdq_to_quant, pair_up_qdq
from qonnx_ext.passes.streamline.propagate_scales import propagate_scales


class _Passes(Transformation):
    """Runs its passes on the IR. One run is enough, and the model that it is given is not written to."""

    _passes: Sequence[pipelines.Pass]

    def apply(self, model: ModelWrapper) -> tuple[ModelWrapper, bool]:
        return pipelines.rewrite(model, *self._passes), False


class FoldTransposeIntoQuantInit(_Passes):
    """Fold Transposes into quantized constants. Scale, zero point and bit width move with their axes."""

    _passes = (infer, fold_transposes)


class NormalizeQuantParams(_Passes):
    """Make quantizer parameters scalars or broadcastable tensors, and give operators and domains one spelling."""

    _passes = (infer, normalize_quant_parameters)


class ConvertQDQToQuant(_Passes):
    """Turn QuantizeLinear and DequantizeLinear, with any Cast or Clip between them, into Quant."""

    _passes = (infer, pair_up_qdq, convert_qdq_to_quant)


class RemoveRedundantQuant(_Passes):
    """Drop each quantizer that provably changes none of the values that reach it."""

    _passes = (infer, remove_redundant_quantizers)


class RemoveDeadNodes(_Passes):
    """Drop the nodes that no output depends on, dead cycles included."""

    _passes = (infer,)


class RemoveIdentityOps(_Passes):
    """Drop the nodes that return an input exactly unchanged."""

    _passes = (infer, remove_identities)


class RemoveConstantOutputs(_Passes):
    """Drop the outputs that no input affects, such as the scale of a Brevitas QuantTensor, with their nodes."""

    _passes = (infer, remove_constant_outputs)


class KeepOutputs(_Passes):
    """Drop all outputs but the named ones, with their nodes. The others keep their order."""

    def __init__(self, names: str | Iterable[str]) -> None:
        self._passes = (partial(keep_outputs, names=[names] if isinstance(names, str) else [*names]), infer)


class QuantizeInput(_Passes):
    """Put a quantizer on an input that holds `(level - zero_point) * scale`, with levels of this QONNX datatype.

    For 8-bit pixels over 255, that is `QuantizeInput("UINT8", 1 / 255)`. If they were then normalized, give the
    `mean` and `deviation` of each channel. An input of integers, such as token ids, takes only the datatype.
    Of several inputs, `name` picks one.
    """

    def __init__(
        self,
        datatype: str | BaseDataType,
        scale: ArrayLike = 1,
        zero_point: ArrayLike = 0,
        name: str | None = None,
        mean: ArrayLike = 0,
        deviation: ArrayLike = 1,
    ) -> None:
        grid = InputGrid.checked(datatype, scale, zero_point, mean, deviation)
        self._passes = (partial(quantize_input, grid=grid, name=name), infer)


class QuantizeWeights(_Passes):
    """Round the float weights that are left to this signed QONNX datatype, with one scale for each output channel.

    That changes the results, so check the accuracy. Weights that are quantized already stay as they are.
    """

    def __init__(self, datatype: str | BaseDataType = "INT8") -> None:
        self._passes = (compute_in_float32, infer, partial(quantize_weights, levels=weight_levels(datatype)))


class ConvertQONNXtoFINN(_Passes):
    """Turn quantized weights into integer tensors, and activation quantizers into MultiThreshold nodes.

    `filter_function(model, node)` picks the Quant and BipolarQuant nodes to convert; by default, up to 8 bits.
    """

    def __init__(self, filter_function: QuantFilter | None = None) -> None:
        self._passes = (partial(pipelines.convert, quant_filter=filter_function),)


class PropagateScales(_Passes):
    """Move scales and biases forward, so that layers work on integers. Quantizer nodes stay, with a scale of 1."""

    _passes = (pipelines.make_static, fold_weights, convert_qdq_to_quant, propagate_scales)


class Streamline(_Passes):
    """Take a converted model to integer Conv and MatMul layers with integer thresholds between them."""

    _passes = (pipelines.streamline,)


def cleanup_model(
    model: ModelWrapper,
    preserve_qnt_ops: bool = True,
    override_inpsize: InputSize = None,
    extract_conv_bias: bool = False,
) -> ModelWrapper:
    """Return a new model with static shapes, constants and weight Transposes folded, and qonnx's readable names.

    `override_inpsize` is a batch size or the first input's shape. Without `preserve_qnt_ops`, quantized
    constants become plain floats. `extract_conv_bias` moves each convolution's bias into an Add.
    """
    clean = partial(
        pipelines.clean, input_size=override_inpsize, fold_quantizers=not preserve_qnt_ops, split_bias=extract_conv_bias
    )
    return pipelines.rewrite(model, clean, readable_names=True)


def cleanup(
    in_file: PathLike,
    *,
    out_file: PathLike | None = None,
    preserve_qnt_ops: bool = True,
    override_inpsize: InputSize = None,
    extract_conv_bias: bool = False,
) -> None:
    """Run `cleanup_model` from file to file. The default output is NAME_clean.onnx."""
    target = output_path(in_file, None, "clean") if out_file is None else out_file
    require_no_weights_file(in_file, target)
    save_model(cleanup_model(load_model(in_file), preserve_qnt_ops, override_inpsize, extract_conv_bias), target)
