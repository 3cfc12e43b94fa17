"""Whole designs run cycle by cycle, with the FIFO depths as finn-plus takes them from our file."""

import importlib
import os
import random

import numpy as np
import pytest
from onnx import TensorProto, helper
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.custom_op.registry import getCustomOp
from qonnx.transformation.general import GiveUniqueNodeNames

from qonnx_ext.finn import step_size_fifos, upstream
from qonnx_ext.graph.exchange import open_model
from qonnx_ext.hardware.design import Design
from qonnx_ext.hardware.layers.window import Axis, SlidingWindow
from qonnx_ext.hardware.timing import timing_of
from qonnx_ext.targets import FINN_MAIN, FINN_PLUS
from tests.helpers import networks
from tests.helpers.builder import Graph
from tests.helpers.simulation.generation import PART, estimate
from tests.helpers.stitching import observed_orders, simulate

pytestmark = [pytest.mark.hardware, pytest.mark.finn]
only_finn_plus = pytest.mark.skipif(upstream.installed_target() != FINN_PLUS, reason="the bench has finn-plus's FIFO")
FRAMES = 9


def long_skip(g):
    x = networks.stem(g)
    small = g.act(g.conv(g.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]), 6))
    return networks.head(g, g.op("Concat", g.op("Resize", small, "", [1, 1, 2, 2]), x, axis=1))


def stitched(make, fps, folder):
    """Return the timing that we claim, and the model with the FIFOs that FINN makes."""
    design, cfg = estimate(networks.network(make), folder, target_fps=fps)
    model = step_size_fifos(design.layers, cfg)
    timing = timing_of(Design.of(open_model(model).graph))
    from_file = importlib.import_module("finn.transformation.fpgadataflow.set_fifo_depths").ApplyFIFODepthsFromFile
    model = model.transform(upstream.stock("InsertDWC")())
    model = model.transform(upstream.stock("InsertFIFO")(create_shallow_fifos=True))
    model = model.transform(upstream.stock("SpecializeLayers")(PART)).transform(GiveUniqueNodeNames())
    return timing, model.transform(from_file(cfg.fifo_config_file))


def cycles_a_frame(ends):
    return (ends[-1] - ends[-5]) / 4


@only_finn_plus
@pytest.mark.parametrize(
    ("make", "fps"),
    [(long_skip, 100_000), (networks.residual_on_an_accumulator, 200_000), (networks.depthwise_and_dilated, 200_000)],
)
def test_a_design_runs_as_fast_as_claimed(simulator, tmp_path, make, fps):
    timing, model = stitched(make, fps, tmp_path)
    ends = simulate(model, simulator.tools, tmp_path, PART, FRAMES, patience=2 * FRAMES * timing.latency)
    assert len(ends) == FRAMES, "deadlock"
    assert timing.cycles <= 1e8 / fps
    assert cycles_a_frame(ends) == pytest.approx(timing.cycles, rel=0.01)
    assert ends[0] == pytest.approx(timing.latency, rel=0.03)


@only_finn_plus
def test_it_hangs_with_finns_default_depth(simulator, tmp_path):
    timing, model = stitched(long_skip, 100_000, tmp_path)
    for fifo in model.get_nodes_by_op_type("StreamingFIFO_rtl"):
        getCustomOp(fifo).set_nodeattr("depth", 2)
    assert not simulate(model, simulator.tools, tmp_path, PART, FRAMES, patience=10 * timing.latency)


def assert_orders_are_safe(model, tools, folder):
    """No RTL layer takes fewer words, or gives fewer, than its schedule says while its other side is held up."""
    layers = {layer.name: layer for layer in Design.of(open_model(model).graph).layers}
    nodes = [node for node in model.graph.node if node.op_type.endswith("_rtl")]
    unsafe = []
    for node, (taken, given) in zip(nodes, observed_orders(model, nodes, tools, folder, PART)):
        layer, schedule = layers[node.name], layers[node.name].schedule()

        def cycles(timetables, words, schedule=schedule):
            return np.add.outer(np.arange(40) * schedule.iterations, timetables[0](np.arange(words))).ravel()

        written = cycles(schedule.written, layer.output_words())
        needed = cycles(schedule.needed, layer.input_words())
        takes = cycles(schedule.taken or schedule.needed, layer.input_words())
        assert len(taken) > layer.output_words() and len(given) > layer.input_words()
        takes_too_few = taken < np.searchsorted(takes, written[schedule.holds :][: len(taken)])
        gives_too_few = given < np.searchsorted(written, needed[: len(given)])
        if takes_too_few.any() or gives_too_few.any():
            unsafe.append(
                (node.name, dict(layer.attributes), np.flatnonzero(takes_too_few), np.flatnonzero(gives_too_few))
            )
    assert not unsafe, "\n".join(map(str, unsafe))


def test_rtl_layers_keep_to_the_order_of_their_schedules(simulator, tmp_path):
    g = Graph()
    x = g.act(g.conv(networks.stem(g), 6), bits=8)
    x = g.op("Add", g.conv(x, 6), g.conv(x, 6, kernel=1, pad=0))
    if upstream.installed_target() == FINN_PLUS:  # verilator refuses the InnerShuffle of dev, and main has none
        x = g.op("Transpose", g.quant(x, 0.3, bits=8), perm=[0, 3, 2, 1])
    design, cfg = estimate(networks.head(g, x), tmp_path, target_fps=100_000)
    model = step_size_fifos(design.layers, cfg).transform(upstream.stock("InsertDWC")())
    model = model.transform(upstream.stock("SpecializeLayers")(PART)).transform(GiveUniqueNodeNames())
    assert model.get_nodes_by_op_type("Thresholding_rtl")
    assert model.get_nodes_by_op_type("MVAU_rtl") or upstream.installed_target() == FINN_MAIN
    assert_orders_are_safe(model, simulator.tools, tmp_path)


def random_window(draw):
    """Return the attributes of a ConvolutionInputGenerator that works, and the shapes of its input and output."""
    while True:
        sizes = [(draw.randint(1, 8), draw.randint(1, 3), draw.randint(1, 3), draw.choice([1, 1, 2])) for _ in "yx"]
        window = SlidingWindow(*(Axis(*each) for each in sizes), draw.choice([1, 2, 4]), draw.random() < 0.5)
        axes, is_parallel = (window.rows, window.columns), draw.random() < 0.2
        is_valid = all(max(axis.span, axis.stride) <= axis.size < 2 * axis.used for axis in axes)
        if is_valid and window.works(1, is_parallel):
            break
    attributes = dict(zip(("IFMDim", "ConvKernelDim", "Stride", "Dilation"), zip(*sizes)))
    attributes |= {"IFMChannels": window.channels, "OFMDim": [axis.outputs for axis in axes], "SIMD": 1}
    attributes |= {"depthwise": int(window.is_depthwise), "parallel_window": int(is_parallel)}
    attributes |= {"inputDataType": "UINT8", "outputDataType": "UINT8", "backend": "fpgadataflow"}
    taps = window.rows.kernel * window.columns.kernel
    return attributes, [1, *attributes["IFMDim"], window.channels], [1, *attributes["OFMDim"], taps * window.channels]


def test_so_do_random_window_generators(simulator, tmp_path):
    draw, nodes, inputs, outputs = random.Random(0), [], [], []
    for number in range(int(os.environ.get("QONNX_EXT_NETWORKS", "16"))):
        attributes, *shapes = random_window(draw)
        for values, name, shape in zip((inputs, outputs), "xy", shapes):
            values.append(helper.make_tensor_value_info(f"{name}{number}", TensorProto.FLOAT, shape))
        place = {"name": f"window{number}", "domain": "finn.custom_op.fpgadataflow.rtl"}
        nodes.append(
            helper.make_node("ConvolutionInputGenerator_rtl", [f"x{number}"], [f"y{number}"], **place, **attributes)
        )
    model = ModelWrapper(helper.make_model(helper.make_graph(nodes, "windows", inputs, outputs)))
    assert_orders_are_safe(model, simulator.tools, tmp_path)
