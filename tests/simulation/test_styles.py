"""Styles and memories that a folding or specialization file may ask for."""

import pytest
from qonnx.custom_op.registry import getCustomOp

from qonnx_ext.finn import step_minimize_bit_width, upstream
from qonnx_ext.hardware.nodes import without_style
from tests.helpers import networks
from tests.helpers.builder import Graph
from tests.helpers.checks import op_types
from tests.helpers.simulation.checks import FOLDINGS, assert_same_as_model
from tests.helpers.simulation.generation import estimate, generate_code

pytestmark = [pytest.mark.hardware, pytest.mark.finn]


@pytest.mark.parametrize(
    ("make", "folding", "mem_modes"),
    [
        (networks.depthwise_and_dilated, "parallel", {"MVAU": "internal_embedded", "VVAU": "internal_embedded"}),
        (networks.xnor_into_a_narrow_quantizer, "default", {"MVAU": "internal_embedded"}),
        (networks.depthwise_and_dilated, "standalone", {"Thresholding": "internal_decoupled"}),
    ],
)
def test_the_memories_of_hls_layers(make, folding, mem_modes, simulator, tmp_path):
    model = networks.network(make)
    design, settings = estimate(model, tmp_path, **FOLDINGS[folding])
    nodes = [node for node in design.layers.graph.node if without_style(node.op_type) in mem_modes]
    assert {without_style(node.op_type) for node in nodes} == set(mem_modes)
    for node in nodes:
        kind = without_style(node.op_type)
        node.op_type, node.domain = f"{kind}_hls", "finn.custom_op.fpgadataflow.hls"
        getCustomOp(node).set_nodeattr("mem_mode", mem_modes[kind])
    design.layers = step_minimize_bit_width(design.layers, settings)  # the datatypes depend on the style
    assert_same_as_model(simulator, generate_code(design, settings), model)


def test_the_rtl_float_arithmetic_of_a_versal(simulator, tmp_path):
    if "LayerNorm" not in upstream.installed_target().layers:
        pytest.skip("this FINN has no float layers")
    g = Graph()
    sums = g.op("MatMul", g.quant(g.input(1, 8)), g.quant(g.normal(8, 6)))
    normalized = g.op("Mul", g.op("Softmax", g.op("Mul", sums, g.normal(6))), g.normal(6))
    model = g.model(g.op("MatMul", g.quant(normalized, 0.03), g.quant(g.normal(6, 2))))
    design, settings = estimate(model, tmp_path, fpga_part="xcvc1902-vsva2197-2MP-e-S")
    assert "ElementwiseMul_rtl" in op_types(design.layers)
    for node in design.layers.get_nodes_by_op_type("HWSoftmax_rtl"):
        node.op_type, node.domain = "HWSoftmax_hls", "finn.custom_op.fpgadataflow.hls"
    assert_same_as_model(simulator, generate_code(design, settings), model)
