"""One record for each of FINN's hardware layers. `hardware/record.py` says what a record holds."""

from qonnx_ext.hardware.layers import (
    converter,
    elementwise,
    lookup,
    matrix,
    pool,
    requant,
    routing,
    shuffle,
    thresholding,
    window,
)
from qonnx_ext.hardware.nodes import streams_of, without_style
from qonnx_ext.hardware.record import RECORDS as LAYERS

__all__ = ["converter", "elementwise", "lookup", "matrix", "pool", "requant", "routing", "shuffle", "thresholding"]
__all__ += ["LAYERS", "streams_of", "window", "without_style"]
