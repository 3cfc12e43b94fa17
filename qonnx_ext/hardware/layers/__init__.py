"""One record for each of FINN's hardware layers. `hardware/record.py` says what a record holds."""

from qonnx_ext.hardware.layers import (  # noqa: F401 (importing a record registers it)
    converter,
    elementwise,
    fifo,
    lookup,
    matrix,
    pool,
    requant,
    routing,
    shuffle,
    thresholding,
    window,
)
