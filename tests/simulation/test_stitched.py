"""Whole designs run cycle by cycle, with the FIFO depths as finn-plus takes them from our file."""

import importlib

import pytest
from qonnx.custom_op.registry import getCustomOp
from qonnx.transformation.general import GiveUniqueNodeNames

from qonnx_ext.finn import step_size_fifos, upstream
from qonnx_ext.graph.exchange import open_model
from qonnx_ext.hardware.design import Design
from qonnx_ext.hardware.timing import timing_of
from qonnx_ext.targets import FINN_PLUS
from tests.helpers import networks
from tests.helpers.simulation.generation import PART, estimate
from tests.helpers.stitching import simulate

pytestmark = [
    *(pytest.mark.hardware, pytest.mark.finn),
    pytest.mark.skipif(upstream.installed_target() != FINN_PLUS, reason="the bench has the FIFO of finn-plus"),
]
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


def test_it_hangs_with_finns_default_depth(simulator, tmp_path):
    timing, model = stitched(long_skip, 100_000, tmp_path)
    for fifo in model.get_nodes_by_op_type("StreamingFIFO_rtl"):
        getCustomOp(fifo).set_nodeattr("depth", 2)
    assert not simulate(model, simulator.tools, tmp_path, PART, FRAMES, patience=10 * timing.latency)
