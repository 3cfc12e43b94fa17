"""The FINNs that we build for, as records, and the user's options. No other module asks which FINN this is."""

from __future__ import annotations

import enum
from dataclasses import dataclass


class Fault(enum.Enum):
    """What only some FINNs get wrong. The faults of all three are handled where their layers are made."""

    LOSES_LONE_LAYERS = "its graph sorting drops a layer that is joined to no other"
    WHOLE_CONCAT_WORDS = "its width converters assume that all inputs of a Concat are as wide as the first"
    CONVERTS_WITHIN_VECTORS = "its width converters cannot join vectors, as a flattened image needs"
    FULL_TABLES = "its RTL thresholding takes a table with a step too few for a signed narrow range"
    SATURATES_SIGNED_LATE = "its RTL thresholding wraps signed inputs that are one bit wider than the thresholds"
    STALLED_MVU_LOSES_INPUT = "its RTL MVAU loses an operand if its input pauses while its output is held up"
    MISWIRES_LATER_OUTPUTS = "its InsertFIFO takes an output of the hardware for its layer's first"
    MVAU_MODEL_KEEPS_SHAPE = "its Python model of an MVAU cannot read a flattened image"
    STALLED_CROP_LOSES_WORD = "its RTL Crop loses the first word behind a gap while its output is held up"
    REQUANT_ROUNDS_SCALE = "its RTL Requant keeps only six decimals and 17 bits of its scale"


@dataclass(frozen=True)
class Target:
    """One FINN: the layers that it has, what it gets wrong, and where its layers can do more."""

    name: str
    layers: frozenset[str]
    faults: frozenset[Fault] = frozenset()
    has_floats: bool = False  # whether thresholds, elementwise layers and plain data movement take float32
    has_dynamic_weights: bool = False  # whether an MVAU takes an activation for its weights
    mixes_concat_types: bool = False  # whether the inputs of a Concat may differ in datatype
    has_xilinx_fifos: bool = True  # Q_srl.v and Vivado's FIFO, in place of finn-plus's fifo.sv
    upsamples_any_image: bool = False  # otherwise only signals, and square images by one factor


_EVERYWHERE = {
    *("MVAU", "VVAU", "Thresholding", "Lookup", "LabelSelect", "Pool", "GlobalAccPool", "UpsampleNearestNeighbour"),
    *("ConvolutionInputGenerator", "FMPadding", "FMPadding_Pixel", "DuplicateStreams", "StreamingConcat"),
}
_NEWER = {
    *("ElementwiseAdd", "ElementwiseSub", "ElementwiseMul", "ElementwiseDiv", "ElementwiseMax"),
    *("StreamingSplit", "Shuffle", "Crop", "Requant", "HWSoftmax", "LayerNorm"),
}

FINN_MAIN = Target(
    "finn-main",
    frozenset(_EVERYWHERE | {"AddStreams", "StreamingEltwise", "ChannelwiseOp", "StreamingMaxPool"}),
    frozenset(Fault) - {Fault.STALLED_CROP_LOSES_WORD, Fault.REQUANT_ROUNDS_SCALE},  # it has neither layer
)
FINN_DEV = Target(
    "finn-dev",
    frozenset(_EVERYWHERE | _NEWER),
    frozenset({Fault.REQUANT_ROUNDS_SCALE}),
    has_floats=True,
    mixes_concat_types=True,
    upsamples_any_image=True,
)
FINN_PLUS = Target(
    "finn-plus",
    frozenset(_EVERYWHERE | _NEWER | {"Reshape"}),
    frozenset({Fault.STALLED_CROP_LOSES_WORD, Fault.REQUANT_ROUNDS_SCALE}),
    has_floats=True,
    has_dynamic_weights=True,
    has_xilinx_fifos=False,
    mixes_concat_types=True,
    upsamples_any_image=True,
)
TARGETS = {target.name: target for target in (FINN_PLUS, FINN_DEV, FINN_MAIN)}

DEFAULT_MAX_BITS = 8  # the widest quantizer that stock FINN turns into thresholds
MAX_INTEGER_BITS = 48  # a DSP's accumulator. FINN's generators pass numbers through float64, which holds a few more
MAX_WORD_BITS = 8191  # the widest ap_int of Vitis HLS


@dataclass(frozen=True)
class Options:
    """What decides the layers, apart from the model."""

    target: Target = FINN_PLUS
    standalone_thresholds: bool = False
    keeps_stock_layers: bool = False  # a user's file names the layers, so no saving may rename or split one
    chooses_by_bits: bool = False  # a folding file of version 0.2 names the layers, so its rules choose them
    quantizes_input: bool = False  # whether the quantizer of a float input goes into hardware
    shuffles_input: bool = False  # whether a Transpose before the first layer goes into hardware
    requant_from_bits: float | None = None  # the width from which a table becomes a Requant layer; None goes by cost
    narrows_datatypes: bool = True
