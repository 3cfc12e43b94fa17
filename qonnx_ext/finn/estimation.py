"""Our estimate of resources, for any graph of FINN's layers."""

from __future__ import annotations

from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.graph.exchange import open_model
from qonnx_ext.hardware.boards import fpga_of_part
from qonnx_ext.hardware.design import Design


def estimate_resources(model: ModelWrapper, part: str) -> dict[str, dict[str, int]]:
    """Estimate the LUT, BRAM_18K, URAM and DSP of each hardware layer on a part such as "xc7z020clg400-1".

    The result is by node name. It needs only the layers' attributes and constants, and no FINN. FIFOs, width converters
    and DMAs count only once they are nodes of the graph, and the shell never does.
    """
    fabric = fpga_of_part(part).fabric
    return {layer.name: layer.resources(fabric).to_dict() for layer in Design.of(open_model(model).graph).layers}
