"""The order in which passes run. Each pipeline works on one Editor, so a model is converted to the IR once."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import onnx
import onnx_ir as ir
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.errors import ModelError
from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.exchange import close_model, open_model
from qonnx_ext.graph.labels import describe
from qonnx_ext.graph.refusal import Cause, Refusal
from qonnx_ext.graph.runner import Pass as Pass
from qonnx_ext.graph.runner import rewrite as rewrite
from qonnx_ext.graph.runner import run, trace
from qonnx_ext.graph.values import attribute, input_of, inputs_of, is_constant, is_op, produced_by, set_attributes
from qonnx_ext.hardware.cost import Cost, cost_of_graph
from qonnx_ext.hardware.requantization import replace_even_tables
from qonnx_ext.hardware.selection.planning import Plan, carry_out, has_weights, plan
from qonnx_ext.lowering import lower_to_streams
from qonnx_ext.lowering.bipolar import annotate_doubled_counts, encode_bipolar_streams
from qonnx_ext.lowering.decomposition import decompose_convolutions
from qonnx_ext.lowering.stuck_channels import fold_stuck_channels
from qonnx_ext.ops.inference import compute_constants, infer, require_known_operators
from qonnx_ext.ops.layers import LAYERS
from qonnx_ext.ops.quantizers import read_quantizer
from qonnx_ext.ops.ranges import Range
from qonnx_ext.passes.cleanup.constant_quantizers import compute_constant_quantizers, fold_into_constant_quantizers
from qonnx_ext.passes.cleanup.constants import fold_constants, require_few_copies
from qonnx_ext.passes.cleanup.identities import remove_identities
from qonnx_ext.passes.cleanup.input_shapes import InputSize, fix_input_shapes
from qonnx_ext.passes.cleanup.quant_parameters import broadcast_quantizer_inputs, normalize_quant_parameters
from qonnx_ext.passes.cleanup.windows import respell_windows
from qonnx_ext.passes.convert.activations import convert_activations
from qonnx_ext.passes.convert.annotations import annotate_inputs
from qonnx_ext.passes.convert.plain_layers import extract_conv_biases, simplify_layers
from qonnx_ext.passes.convert.truncating_pools import convert_truncating_pools
from qonnx_ext.passes.formats.channels_last import import_channels_last
from qonnx_ext.passes.formats.interpolation import import_interpolation, is_interpolation
from qonnx_ext.passes.formats.qdq import convert_qdq_to_quant, pair_up_qdq
from qonnx_ext.passes.formats.qoperators import import_qoperators
from qonnx_ext.passes.formats.repeats import import_repeated_pixels
from qonnx_ext.passes.formats.spelled_quantizers import import_spelled_quantizers
from qonnx_ext.passes.formats.weight_grids import import_weight_grids
from qonnx_ext.passes.streamline.signs import fold_signs_backward, fold_signs_forward
from qonnx_ext.passes.streamline.threshold_tables import fold_offsets_into_thresholds, merge_tables
from qonnx_ext.scales.analysis import Analysis
from qonnx_ext.scales.form import FloatInput, NoRule
from qonnx_ext.scales.rules.quantizers import reachable_levels
from qonnx_ext.scales.sweep import analyse_activations, analyse_corrections, analyse_weights, annotate, commit
from qonnx_ext.targets import DEFAULT_MAX_BITS, Options

QuantFilter = Callable[[ModelWrapper, onnx.NodeProto], bool]

_MAX_TRUNC_BITS = 16  # as in stock FINN, the limit on bits is for Quant nodes only
_MAX_SWEEPS = 4
_MAX_SIMPLIFICATIONS = 6


def infer_static_shapes(editor: Editor, input_size: InputSize = None) -> None:
    require_known_operators(editor)
    infer(editor, fix_input_shapes(editor, input_size))
    require_few_copies(editor)


def make_static(editor: Editor, input_size: InputSize = None) -> None:
    """Static shapes, and no computation on constants other than their quantizers."""
    run(editor, functools.partial(infer_static_shapes, input_size=input_size), fold_constants, respell_windows)


def clean(
    editor: Editor, input_size: InputSize = None, fold_quantizers: bool = False, split_bias: bool = False
) -> None:
    make_static(editor, input_size)
    run(editor, normalize_quant_parameters, fold_into_constant_quantizers)
    if split_bias:
        run(editor, extract_conv_biases, _fold_new_constants)
        run(editor, functools.partial(fold_into_constant_quantizers, op_type="Reshape"))
    if fold_quantizers:
        run(editor, compute_constant_quantizers, fold_constants)


def import_qdq(editor: Editor) -> None:
    run(editor, pair_up_qdq, convert_qdq_to_quant)


def import_formats(editor: Editor) -> None:
    """For a static graph: what other tools write for quantizers and layers becomes Quant, Q/DQ and float operators."""
    nodes = list(editor.graph)
    run(editor, import_qoperators, import_channels_last, import_spelled_quantizers, import_weight_grids)
    run(editor, import_repeated_pixels)
    if nodes != list(editor.graph):
        make_static(editor)
    if any(map(is_interpolation, editor.graph)):
        run(editor, functools.partial(import_interpolation, quantized=_interpolations_of_integers(editor)))


def fold_weights(editor: Editor, inspect: Callable[[Analysis], None] | None = None) -> None:
    """Layers become plain Conv and MatMul nodes on integer weights, followed by their scale and bias."""
    run(editor, broadcast_quantizer_inputs, pair_up_qdq, simplify_layers, _fold_new_constants)
    analysis = analyse_weights(editor)
    if inspect:
        inspect(analysis)
    for node, refusal in analysis.refusals.items():
        if node.op_type in LAYERS:
            editor.note(node, f"keeps float weights: {refusal}")
    commit(analysis)
    annotate(analysis)
    run(editor, _fold_new_constants)


def convert(editor: Editor, max_bits: int = DEFAULT_MAX_BITS, quant_filter: QuantFilter | None = None) -> None:
    run(editor, make_static, import_formats, fold_weights, convert_truncating_pools)
    rejected = set()
    if quant_filter is not None:
        import_qdq(editor)
        view = close_model(editor)
        quantizers = [node for node in view.graph.node if node.op_type in ("Quant", "BipolarQuant")]
        rejected = {node.output[0] for node in quantizers if not _passes_filter(quant_filter, view, node)}

    def admit(node: ir.Node, levels: Range) -> None:
        limit = _MAX_TRUNC_BITS if node.op_type == "Trunc" else max_bits if quant_filter is None else None
        if limit is not None and levels.bits > limit:
            raise Refusal(f"its {levels.bits} bits exceed the limit of {limit}", Cause.TOO_MANY_BITS)
        if node.outputs[0].name in rejected:
            raise Refusal("the filter function returned False")

    unsaturated, gaps = _unsaturated_levels(editor), _gaps_around_zero(editor)
    run(editor, functools.partial(convert_activations, admit=admit, unsaturated=unsaturated, gaps=gaps))
    run(editor, convert_qdq_to_quant, normalize_quant_parameters, remove_identities, annotate_inputs)


def streamline(editor: Editor) -> None:
    make_static(editor)
    prepare_sweep(editor)
    # Stock conversion leaves a signed quantizer's bias outside.
    run(editor, functools.partial(fold_offsets_into_thresholds, ranges={}, extra_bits=0))
    analysis = _sweep(editor)
    for _ in range(_MAX_SIMPLIFICATIONS):
        if not _simplify(editor, analysis):
            break
        analysis = _sweep(editor)
    run(editor, remove_identities, annotate_inputs)


def propagate_scales(editor: Editor) -> None:
    make_static(editor)
    prepare_sweep(editor)
    _sweep(editor)


def lower(editor: Editor, options: Options) -> dict[ir.Node, Refusal]:
    """For a streamlined graph, or one that is lowered already. Returns why nodes keep their form."""
    refusals: dict[ir.Node, Refusal] = {}

    def lower_streams(editor: Editor) -> None:
        refusals.update(
            lower_to_streams(editor, takes_float_inputs=options.quantizes_input or not has_weights(editor.graph))
        )

    def encode_bipolar(editor: Editor) -> None:
        if encode_bipolar_streams(editor, fuses_thresholds=not options.standalone_thresholds):
            analysis = analyse_corrections(editor)
            commit(analysis)
            annotate(analysis)
            annotate_doubled_counts(editor)

    if not options.keeps_stock_layers:
        run(editor, fold_stuck_channels, functools.partial(decompose_convolutions, target=options.target))
    run(editor, lower_streams, encode_bipolar)
    return refusals


def plan_for(editor: Editor, options: Options) -> Plan:
    """It lowers first, since the graph may come from anyone's streamlining."""
    unlowered = lower(editor, options)
    found = plan(editor, options)
    return dataclasses.replace(found, refusals={node: unlowered.get(node, why) for node, why in found.refusals.items()})


def make_layers(editor: Editor, chosen: Plan) -> None:
    """Put the planned layers in place of their nodes, with their datatypes."""
    run(
        editor,
        functools.partial(carry_out, chosen=chosen),
        functools.partial(replace_even_tables, options=chosen.options),
    )


def withheld_saving(editor: Editor, options: Options) -> Cost | None:
    """What the hardware for a streamlined graph costs more, because it keeps the layers that stock FINN would make."""

    def price(variant: Options) -> Cost:
        copy = open_model(close_model(editor))
        make_layers(copy, plan_for(copy, variant))
        return cost_of_graph(copy.graph)

    saving = price(options) - price(dataclasses.replace(options, keeps_stock_layers=False, requant_from_bits=None))
    return saving if saving.memory > 0 or saving.work > 0 else None


def _sweep(editor: Editor) -> Analysis:
    """Merging a chain's constants can let a rule through that had refused, so a sweep with refusals is repeated."""
    for _ in range(_MAX_SWEEPS):
        analysis = analyse_activations(editor)
        refusals = {n: why for n, why in analysis.refusals.items() if not isinstance(why, (FloatInput, NoRule))}
        notes = [(node, why) for node, why in refusals.items() if _reads_integers(analysis, node)]
        has_changed = commit(analysis)
        annotate(analysis)
        trace(editor, "propagate_scales")
        if not has_changed or not refusals:
            break
    for node, why in notes:
        editor.note(node, f"stays on floats: {why}")
    return analysis


def _simplify(editor: Editor, analysis: Analysis) -> bool:
    """Save layers of the integer graph. Returns whether its ranges or scales have to be propagated again."""
    ranges = {value: form.range for value, form in analysis.forms.items() if form.base is value and form.range}
    fold_offsets = functools.partial(fold_offsets_into_thresholds, ranges=ranges, extra_bits=1)
    return run(editor, fold_offsets, merge_tables, fold_signs_backward, fold_signs_forward)


def prepare_sweep(editor: Editor, inspect_weights: Callable[[Analysis], None] | None = None) -> None:
    """For a static graph."""
    run(editor, functools.partial(fold_weights, inspect=inspect_weights), convert_qdq_to_quant)


def _passes_filter(quant_filter: QuantFilter, model: ModelWrapper, node: onnx.NodeProto) -> bool:
    try:
        return quant_filter(model, node)
    except Exception as error:  # the user's code may fail in any way
        raise ModelError(f"the filter function failed on {describe(node)}: {error!r}") from error


def _reads_integers(analysis: Analysis, node: ir.Node) -> bool:
    return any(not is_constant(value) and analysis.form(value).range is not None for value in inputs_of(node))


def _fold_new_constants(editor: Editor) -> None:
    compute_constants(editor)
    fold_constants(editor)


def _unsaturated_levels(editor: Editor) -> dict[str, Range | Refusal]:
    """The first version of Trunc does not clip, so its levels follow from its input's range. A copy is swept."""
    if not any(is_op(node, "Trunc") and len(node.inputs) == 5 for node in editor.graph):
        return {}
    copy = open_model(close_model(editor))
    run(copy, infer, convert_qdq_to_quant)
    truncations = {node.outputs[0].name or "": node for node in copy.graph if is_op(node, "Trunc")}
    analysis = analyse_activations(copy)
    found: dict[str, Range | Refusal] = {}
    for name, node in truncations.items():
        try:
            found[name] = reachable_levels(analysis, read_quantizer(node))
        except Refusal as refusal:
            found[name] = refusal
    return found


def _gaps_around_zero(editor: Editor) -> dict[str, float]:
    """For quantizers that step at 0 and read scaled integers: the smallest scale, by output name. A copy is swept."""

    def steps_at_zero(node: ir.Node) -> bool:
        return is_op(node, "Quant") and attribute(node, "rounding_mode", "ROUND").upper() in ("CEIL", "FLOOR", "UP")

    if not any(map(steps_at_zero, editor.graph)):
        return {}
    copy = open_model(close_model(editor))
    run(copy, infer, convert_qdq_to_quant)
    sources = {}
    for node in filter(steps_at_zero, copy.graph):
        rectifier = produced_by(input_of(node), "Relu")
        sources[node.outputs[0].name or ""] = input_of(node if rectifier is None else rectifier)
    analysis, gaps = analyse_activations(copy), {}
    for name, source in sources.items():
        with contextlib.suppress(Refusal):
            integers = analysis.integers(source)
            if integers.scale.any() and not integers.bias.any():
                gaps[name] = float(abs(integers.scale[integers.scale != 0]).min())
    return gaps


def _interpolations_of_integers(editor: Editor) -> set[str | None]:
    """By output name. A copy is swept, in which each repeats pixels, so that the integers go on to the next."""
    copy = open_model(close_model(editor))
    infer(copy)
    names = {node.outputs[0].name for node in copy.graph if is_interpolation(node)}
    for node in filter(is_interpolation, copy.graph):
        set_attributes(node, {"mode": "nearest"})
    prepare_sweep(copy)
    analysis = analyse_activations(copy)
    found = set()
    for value in (node.outputs[0] for node in copy.graph if node.outputs[0].name in names):
        with contextlib.suppress(Refusal):  # the sweep of the real graph reports it
            analysis.integers(value)
            found.add(value.name)
    return found
