"""The order of all stages, top to bottom.

    cleanup > convert > streamline > lower > select layers > type > fold > size FIFOs > hand to FINN

Each stage is a function of an Editor. The transformations, the commands and the build steps all call these.
"""

from __future__ import annotations

from functools import partial

from qonnx_ext.graph.editor import Editor, Fact
from qonnx_ext.graph.runner import Pass as Pass
from qonnx_ext.graph.runner import contract
from qonnx_ext.graph.runner import rewrite as rewrite
from qonnx_ext.graph.runner import run as run
from qonnx_ext.hardware.requantization import replace_even_tables
from qonnx_ext.hardware.selection.obstacles import record_reasons
from qonnx_ext.hardware.selection.planning import Plan, carry_out, plan
from qonnx_ext.lowering import lower_to_streams
from qonnx_ext.lowering.bipolar import annotate_scaled_counts, encode_bipolar_streams
from qonnx_ext.lowering.constant_operands import move_constant_operands
from qonnx_ext.lowering.decomposition import decompose_convolutions
from qonnx_ext.lowering.stuck_channels import fold_stuck_channels
from qonnx_ext.ops.inference import infer, require_known_operators
from qonnx_ext.ops.quantizers import is_qdq, is_qonnx_quantizer
from qonnx_ext.passes.cleanup.constants import compute_constant_quantizers, fold_constants, require_few_copies
from qonnx_ext.passes.cleanup.float_types import compute_in_float32
from qonnx_ext.passes.cleanup.fold_transposes import fold_reshapes, fold_transposes
from qonnx_ext.passes.cleanup.identities import remove_identities
from qonnx_ext.passes.cleanup.input_shapes import InputSize, fix_input_shapes
from qonnx_ext.passes.cleanup.lstm_cells import require_short_sequences, unroll_lstm_cells
from qonnx_ext.passes.cleanup.quant_nodes import normalize_quant_parameters
from qonnx_ext.passes.cleanup.window_pads import make_pads_explicit
from qonnx_ext.passes.convert.activations import QuantFilter, annotate_inputs, convert_activations
from qonnx_ext.passes.convert.interpolation import convert_interpolations
from qonnx_ext.passes.convert.truncating_pools import convert_truncating_pools
from qonnx_ext.passes.convert.weights import extract_conv_biases, fold_weights
from qonnx_ext.passes.formats.attention import import_attention
from qonnx_ext.passes.formats.equivalents import import_channels_last, import_einsums, import_repeated_pixels
from qonnx_ext.passes.formats.masks import import_masks
from qonnx_ext.passes.formats.normalizations import import_normalizations
from qonnx_ext.passes.formats.qdq import convert_qdq_to_quant
from qonnx_ext.passes.formats.qoperators import import_qoperators
from qonnx_ext.passes.formats.spelled_quantizers import import_spelled_quantizers, import_weight_grids
from qonnx_ext.passes.streamline.probabilities import round_probabilities
from qonnx_ext.passes.streamline.propagate_scales import propagate_scales
from qonnx_ext.passes.streamline.signs import fold_signs_backward, fold_signs_forward
from qonnx_ext.passes.streamline.threshold_tables import fold_offsets_into_thresholds, merge_tables
from qonnx_ext.scales.sweep import analyse_corrections, commit
from qonnx_ext.targets import DEFAULT_MAX_BITS, Options

_MAX_SIMPLIFICATIONS = 6


# 1. Cleanup


@contract(ensures=Fact.STATIC_SHAPES)
def infer_static_shapes(editor: Editor, input_size: InputSize = None) -> None:
    """Give the inputs static shapes, and infer those of all other tensors."""
    require_known_operators(editor)
    if any(is_qonnx_quantizer(node) or is_qdq(node) for node in editor.graph):
        compute_in_float32(editor)
    infer(editor, fix_input_shapes(editor, input_size))
    require_few_copies(editor)


@contract(ensures=Fact.STATIC_SHAPES | Fact.FOLDED_CONSTANTS)
def make_static(editor: Editor, input_size: InputSize = None) -> None:
    """Infer static shapes, and fold all computation on constants other than their quantizers."""
    run(editor, partial(infer_static_shapes, input_size=input_size), unroll_lstm_cells)
    run(editor, fold_constants, make_pads_explicit)


def require_buildable(editor: Editor) -> None:
    """Refuse what would only stop a build after much work. It must see the model before `make_static` does."""
    run(editor, infer_static_shapes, require_short_sequences)


def clean(
    editor: Editor, input_size: InputSize = None, fold_quantizers: bool = False, split_bias: bool = False
) -> None:
    """Do the work of qonnx's cleanup, but for the names."""
    make_static(editor, input_size)
    run(editor, normalize_quant_parameters, fold_transposes)
    if split_bias:
        run(editor, extract_conv_biases, fold_constants, fold_reshapes)
    if fold_quantizers:
        run(editor, compute_constant_quantizers, fold_constants)


# 2. Convert


@contract(requires=[make_static])
def import_formats(editor: Editor) -> None:
    """Turn what other tools write for quantizers and layers into Quant, Q/DQ and float operators."""
    nodes = list(editor.graph)
    run(editor, import_qoperators, import_channels_last, import_einsums, import_attention)
    run(editor, import_spelled_quantizers, import_weight_grids, import_repeated_pixels)
    run(editor, import_masks, import_normalizations)
    if nodes != list(editor.graph):
        editor.facts = Fact.NONE  # inference has yet to check the operands of the new nodes
        make_static(editor)


@contract(requires=[import_formats], keeps=Fact.INTEGER_WEIGHTS)
def convert(editor: Editor, max_bits: int = DEFAULT_MAX_BITS, quant_filter: QuantFilter | None = None) -> None:
    """Turn quantized weights into integer tensors, and activation quantizers into MultiThreshold nodes."""
    run(editor, convert_interpolations, fold_weights, convert_truncating_pools)
    run(editor, partial(convert_activations, max_bits=max_bits, quant_filter=quant_filter))
    run(editor, convert_qdq_to_quant, normalize_quant_parameters, remove_identities, annotate_inputs)


# 3. Streamline


@contract(requires=[make_static, fold_weights, convert_qdq_to_quant])
def streamline(editor: Editor) -> None:
    """Propagate the scales, and save layers of the integer graph until that frees no more of them."""
    # Stock conversion leaves a signed quantizer's bias outside its MultiThreshold.
    run(editor, partial(fold_offsets_into_thresholds, ranges={}, extra_bits=0), round_probabilities)
    ranges = propagate_scales(editor)
    for _ in range(_MAX_SIMPLIFICATIONS):
        fold_offsets = partial(fold_offsets_into_thresholds, ranges=ranges, extra_bits=1)
        if not run(editor, fold_offsets, merge_tables, fold_signs_backward, fold_signs_forward):
            break
        ranges = propagate_scales(editor)
    run(editor, remove_identities, annotate_inputs)


# 4. Lower


def lower(editor: Editor, options: Options) -> None:
    """Turn tensors into channels-last streams, and convolutions into windows and matrices."""
    run(editor, move_constant_operands)
    if not options.keeps_stock_layers:
        run(editor, fold_stuck_channels, partial(decompose_convolutions, target=options.target))
    run(editor, partial(lower_to_streams, quantizes_input=options.quantizes_input))
    if run(editor, partial(encode_bipolar_streams, fuses_thresholds=not options.standalone_thresholds)):
        commit(analyse_corrections(editor))  # XNOR layers count bits, and what follows them makes up for that
        run(editor, annotate_scaled_counts)
    editor.facts |= Fact.LOWERED


# 5. Select layers, and 6. type them


def convert_to_hardware(editor: Editor, options: Options) -> None:
    """Plan the hardware, write on the other nodes why they are none, and make the layers with their datatypes."""
    chosen = plan_for(editor, options)
    record_reasons(editor, chosen)
    make_layers(editor, chosen)


def plan_for(editor: Editor, options: Options) -> Plan:
    """Choose each node's layers and its place. A graph from someone else's streamlining is lowered first."""
    if Fact.LOWERED not in editor.facts or options.quantizes_input:
        lower(editor, options)
    return plan(editor, options)


def make_layers(editor: Editor, chosen: Plan) -> None:
    """Put the planned layers in place of their nodes, and give them their datatypes."""
    run(editor, partial(carry_out, chosen=chosen), partial(replace_even_tables, options=chosen.options))


# 7. Fold: FINN first chooses HLS or RTL for each layer, so `finn/steps.py` calls `hardware/folding.py` from here on.
