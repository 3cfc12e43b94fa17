"""Each choice that the search can make, as generated hardware."""

import json
from pathlib import Path

import numpy as np
import pytest
from qonnx.custom_op.registry import getCustomOp

from qonnx_ext.finn import upstream
from qonnx_ext.graph.exchange import open_model
from qonnx_ext.hardware.design import Design
from qonnx_ext.hardware.layers.matrix import MVAU
from qonnx_ext.targets import Fault
from tests.helpers.builder import Graph
from tests.helpers.simulation.checks import assert_same_as_model
from tests.helpers.simulation.generation import estimate, generate_code

pytestmark = [pytest.mark.hardware, pytest.mark.finn]
SERIES_7, ULTRASCALE, VERSAL = "xc7z020clg400-1", "xczu7ev-ffvc1156-2-e", "xcvc1902-vsva2197-2MP-e-S"


def dense(bits, signed=1):
    """Two layers whose inputs and narrow weights have so many bits."""
    g, step = Graph(), 0.5 ** (bits - 2)

    def layer(x, *shape):
        weights = g.random.integers(1 - 2 ** (bits - 1), 2 ** (bits - 1), shape) / 2**bits
        return g.op("MatMul", x, g.quant(weights, 0.5**bits, bits=bits))

    x = layer(g.quant(g.input(1, 12), step, bits=bits, signed=signed), 12, 8)
    return g.model(layer(g.quant(x, 1.013 * step, bits=bits, signed=signed), 8, 6))


def convolutions():
    """A plain and a depthwise one, with tables of 8 bits for each channel."""
    g = Graph()
    x = g.act(g.batchnorm(g.conv(g.quant(g.input(1, 2, 6, 6)), 4)), 0.013, bits=8)
    x = g.op("Conv", x, g.weights(4, 1, 3, 3), group=4, pads=[1] * 4)
    return g.model(g.conv(g.act(x, 0.26), 2, kernel=1, pad=0))


def simulated(simulator, model, folder, **options):
    """Return the layers, once their hardware has given the model's numbers."""
    design, settings = estimate(model, folder, standalone_thresholds=True, mvau_wwidth_max=2**30, **options)
    assert_same_as_model(simulator, generate_code(design, settings), model)
    return Design.of(open_model(design.layers).graph).layers


def with_defaults(folder, **defaults):
    """Write a folding file that sets these attributes, each as [value, operator types], and leaves the rest open."""
    path = folder / "folding.json"
    path.write_text(json.dumps({"Defaults": defaults}))
    return str(path)


@pytest.mark.parametrize(
    ("bits", "signed", "part", "fps"),
    [(2, 0, SERIES_7, 1e7), (2, 1, ULTRASCALE, 1e8), (3, 1, VERSAL, 1e7), (3, 0, ULTRASCALE, 5e6)],
)
def test_rtl_where_finn_would_take_hls(bits, signed, part, fps, simulator, tmp_path, monkeypatch):
    if Fault.STALLED_MVU_LOSES_INPUT in upstream.installed_target().faults:
        pytest.skip("the search gives this FINN no RTL MVAU")
    styles = MVAU.styles
    monkeypatch.setattr(MVAU, "styles", lambda *arguments: styles(*arguments)[:1])
    layers = simulated(simulator, dense(bits, signed), tmp_path, fpga_part=part, target_fps=fps)
    assert {layer.style for layer in layers if layer.kind == "MVAU"} == {"rtl"}


@pytest.mark.parametrize(("bits", "multipliers", "memory"), [(4, "lut", "distributed"), (8, "dsp", "block")])
def test_hls_where_finn_would_take_rtl(bits, multipliers, memory, simulator, tmp_path, monkeypatch):
    monkeypatch.setattr(MVAU, "styles", lambda *_: ["hls"])
    monkeypatch.setattr(MVAU, "alternatives", lambda *_: [[{"resType": multipliers, "ram_style": memory}]])
    layers = simulated(simulator, dense(bits), tmp_path, target_fps=4e6)
    built = {(layer.style, layer.attributes["resType"]) for layer in layers if layer.kind == "MVAU"}
    assert built == {("hls", multipliers)}


@pytest.mark.parametrize(
    ("memory", "from_depth", "multipliers", "part", "fps"),
    [
        ("block", 65, "dsp", SERIES_7, 1e3),
        ("distributed", 1025, "lut", ULTRASCALE, 4e5),
        ("ultra", 256, "dsp", VERSAL, 2e6),
    ],
)
def test_each_memory_and_multiplier(memory, from_depth, multipliers, part, fps, simulator, tmp_path):
    folding = with_defaults(
        tmp_path,
        ram_style=[memory, ["ConvolutionInputGenerator_rtl", "MVAU_hls", "MVAU_rtl", "VVAU_hls", "VVAU_rtl"]],
        resType=[multipliers, ["MVAU_hls", "VVAU_hls"]],
        depth_trigger_bram=[from_depth, ["Thresholding_rtl"]],
        depth_trigger_uram=[2**30, ["Thresholding_rtl"]],
    )
    layers = simulated(simulator, convolutions(), tmp_path, fpga_part=part, target_fps=fps, folding_config_file=folding)
    assert {"ConvolutionInputGenerator", "MVAU", "VVAU", "Thresholding"} <= {layer.kind for layer in layers}
    assert {layer.attributes["ram_style"] for layer in layers if "ram_style" in layer.attributes} == {memory}


@pytest.mark.parametrize("bits", [3, 8])  # FINN takes HLS for the first
def test_weights_in_uram_that_the_driver_loads(bits, simulator, tmp_path):
    """The simulator feeds a layer from `memblock.dat`, so the driver's file must hold the same words."""
    mvaus = ["MVAU_hls", "MVAU_rtl"]
    folding = with_defaults(tmp_path, ram_style=["ultra", mvaus], runtime_writeable_weights=[1, mvaus])
    model = dense(bits)
    options = {"fpga_part": ULTRASCALE, "target_fps": 4e6, "folding_config_file": folding}
    design = generate_code(*estimate(model, tmp_path, standalone_thresholds=True, **options))
    assert_same_as_model(simulator, design, model)
    nodes = [node for node in design.layers.graph.node if node.op_type in mvaus]
    assert len(nodes) == 2
    for node, layer in zip(nodes, map(getCustomOp, nodes)):
        layer.make_weight_file(design.layers.get_initializer(node.input[1]), "decoupled_runtime", str(tmp_path / "w"))
        words = Path(layer.get_nodeattr("code_gen_dir_ipgen"), "memblock.dat").read_text().split()
        parts = np.reshape((tmp_path / "w").read_text().split(), (len(words), -1))  # of 32 bits, the lowest first
        assert [int("".join(row[::-1]), 16) for row in parts] == [int(word, 16) for word in words]
