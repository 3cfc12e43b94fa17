"""Planted faults, none of which FINN's estimates show, must be caught."""

import re
from pathlib import Path

import numpy as np
import pytest
from qonnx.core.datatype import DataType
from qonnx.custom_op.registry import getCustomOp

from qonnx_ext.simulation.generation import GeneratedDesign
from qonnx_ext.simulation.simulator import simulate_layers
from tests.helpers.builder import Graph
from tests.helpers.simulation.checks import assert_same_as_model
from tests.helpers.simulation.generation import estimate, generate_code
from tests.helpers.simulation.running import WrongHardware

pytestmark = [pytest.mark.hardware, pytest.mark.finn]


@pytest.fixture
def model():
    """Its sums need 10 bits, but only in an extreme frame: 8 inputs of -8 with weights of 5."""
    g = Graph()
    return g.model(g.op("MatMul", g.quant(g.input(1, 8), 1), g.quant([[5, weight] for weight in range(-4, 4)], 1)))


def only_layer(design):
    (node,) = design.layers.graph.node
    return getCustomOp(node)


@pytest.fixture(params=["hls", "rtl"])
def styled(request, model, tmp_path):
    """The estimated design with its MVAU in either style, and the build's settings."""
    design, settings = estimate(model, tmp_path)
    node = only_layer(design).onnx_node
    node.op_type, node.domain = f"MVAU_{request.param}", f"finn.custom_op.fpgadataflow.{request.param}"
    only_layer(design).set_nodeattr("resType", "dsp")
    return design, settings


def test_without_a_fault_all_is_right(styled, model, simulator):
    assert_same_as_model(simulator, generate_code(*styled), model)


def test_an_accumulator_one_bit_too_narrow(styled, model, simulator):
    design, settings = styled
    layer = only_layer(design)
    layer.set_nodeattr("accDataType", "INT9")
    layer.set_nodeattr("outputDataType", "INT9")
    design.layers.set_tensor_datatype(layer.onnx_node.output[0], DataType["INT9"])
    with pytest.raises(WrongHardware, match=r"MVAU_\w+ is wrong in"):
        assert_same_as_model(simulator, generate_code(design, settings), model)


def test_one_bit_flipped_in_the_weight_memory(styled, model, simulator):
    design = generate_code(*styled)
    memory = Path(only_layer(design).get_nodeattr("code_gen_dir_ipgen"), "memblock.dat")
    memory.write_text(re.sub(r"\w$", lambda digit: f"{int(digit[0], 16) ^ 1:x}", memory.read_text().strip()))
    with pytest.raises(WrongHardware, match=r"MVAU_\w+ is wrong in"):
        assert_same_as_model(simulator, design, model)


def test_a_layer_that_waits_for_more_input_than_it_gets(styled, model, simulator):
    design = generate_code(*styled)
    folder = Path(only_layer(design).get_nodeattr("code_gen_dir_ipgen"))
    for source in [*folder.glob("top_*.cpp"), *folder.glob("*_wrapper.v")]:
        source.write_text(re.sub(r"(#define MW1 |parameter\s+MW = )8", r"\g<1>16", source.read_text()))
    with pytest.raises(WrongHardware, match=r"gives \d+ words at \w+, not"):
        assert_same_as_model(simulator, design, model)


def test_right_code_for_other_weights(model, simulator, tmp_path):
    """FINN's Python model agrees with this code, so only the original model tells."""
    design, settings = estimate(model, tmp_path)
    weights = only_layer(design).onnx_node.input[1]
    design.layers.set_initializer(weights, design.layers.get_initializer(weights)[::-1].copy())
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_same_as_model(simulator, generate_code(design, settings), model)


def test_an_accumulator_that_only_a_combination_of_the_frames_overflows(styled, simulator):
    design, settings = styled
    layer = only_layer(design)
    layer.set_nodeattr("accDataType", "INT9")
    layer.set_nodeattr("outputDataType", "INT9")
    design.layers.set_tensor_datatype(layer.onnx_node.output[0], DataType["INT9"])
    generated = GeneratedDesign(generate_code(design, settings).layers, {})
    (fault,) = simulate_layers(generated, [-8 * np.eye(8)], simulator.tools).wrong.values()
    assert fault.endswith("for -320 in INT9, once its inputs are combined for the largest sums")


def test_an_mvu_that_loses_results_while_its_output_is_held_up(simulator, tmp_path):
    g = Graph()
    model = g.model(g.op("MatMul", g.quant(g.input(1, 8, 48)), g.quant(g.normal(48, 4))))
    design, settings = estimate(model, tmp_path)
    layer = only_layer(design)
    layer.onnx_node.op_type, layer.onnx_node.domain = "MVAU_rtl", "finn.custom_op.fpgadataflow.rtl"
    layer.set_nodeattr("resType", "dsp")
    layer.set_nodeattr("SIMD", 48)
    with pytest.raises(WrongHardware, match=r"MVAU_rtl_0 fails FINN.s own assertion .*queue"):
        assert_same_as_model(simulator, generate_code(design, settings), model)
