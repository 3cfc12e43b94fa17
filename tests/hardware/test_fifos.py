import os
from dataclasses import replace

import pytest

from qonnx_ext.hardware import stalls
from qonnx_ext.hardware.fifos import size_fifos, with_sized_fifos
from qonnx_ext.hardware.pipeline import Pipeline
from tests.helpers.layer_networks import Network, random_design
from tests.helpers.tokens import deadlocks, frame_ends

SEEDS = range(int(os.environ.get("QONNX_EXT_NETWORKS", "12")))


def with_hls_stages(pipeline, count):
    stages = [
        replace(each, schedule=replace(each.schedule, stages=each.schedule.stages and count))
        for each in pipeline.stages
    ]
    return Pipeline(stages, pipeline.links)


def cycles_a_frame(pipeline, depths, frames=12):
    ends = frame_ends(pipeline, depths, frames)
    return (ends[-1] - ends[-7]) / 6


@pytest.mark.parametrize("seed", SEEDS)
def test_random_forks_and_joins_do_not_deadlock(seed):
    pipeline = Pipeline.of(random_design(seed))
    assert not deadlocks(pipeline, size_fifos(pipeline))


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_nor_do_they_in_packets_of_many_words(seed, monkeypatch):
    monkeypatch.setattr(stalls, "_PACKETS", (7, 7))
    pipeline = Pipeline.of(random_design(seed))
    depths = size_fifos(pipeline)
    assert not deadlocks(pipeline, depths)
    assert cycles_a_frame(pipeline, depths) <= 1.01 * pipeline.cycles


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_they_run_at_full_rate_whatever_the_depth_of_hls_pipelines(seed):
    pipeline = Pipeline.of(random_design(seed + 1, blocks=1))
    depths = size_fifos(pipeline)
    for case in (with_hls_stages(pipeline, count) for count in (1, 7, 16)):
        assert cycles_a_frame(case, depths) <= 1.01 * case.cycles


def test_a_design_of_many_sections_with_a_skip_over_all_of_them():
    network = Network(3)
    skip, x = network.fork(network.input(1, 4, 4, 2))
    for _ in range(12):
        x = network.block(x, nesting=1)
    network.sum(x, skip)
    pipeline = Pipeline.of(network.design())
    depths = size_fifos(pipeline)
    assert len(pipeline.stages) > 100
    assert not deadlocks(pipeline, depths)
    assert cycles_a_frame(pipeline, depths) <= 1.01 * pipeline.cycles


def test_a_skip_around_a_global_pool_holds_a_frame_and_nothing_else_is_deep():
    network = Network()
    x = network.input(1, 8, 8, 1)
    skip, x = network.fork(network.dense(x, 1, "rtl"))
    network.dense(network.sum(skip, network.global_pool(x)), 67)  # the slowest layer by far, as it has PE=1
    network.layers[-1] = network.layers[-1].folded({"PE": 1})
    pipeline = Pipeline.of(network.design())
    *shallow, deep = sorted(depths := size_fifos(pipeline))
    assert 64 <= deep <= 80 and max(shallow) <= 32
    assert deadlocks(pipeline, [min(depth, 63) for depth in depths])  # so the simulation can tell


def test_an_input_that_joins_midway_waits_outside():
    network = Network(1)
    x = network.input(1, 6, 6, 2)
    for _ in range(20):
        x = network.conv(x, 2)
    network.sum(x, late := network.input(*x.shape))
    pipeline = Pipeline.of(network.design())
    port = pipeline.stages[-2].layer.inputs.index(late)
    ends = [(link.reader.stage, link.reader.position) for link in pipeline.links]
    assert size_fifos(pipeline)[ends.index((len(pipeline.stages) - 2, port))] < late.size


def test_the_layers_carry_the_depths_on_both_sides_of_a_width_converter():
    design = random_design(2)
    pipeline = Pipeline.of(design)
    assert any(link.reader.port is None and pipeline.stages[link.reader.stage].layer for link in pipeline.links)
    assert [link.depth for link in Pipeline.of(with_sized_fifos(design)).links] == size_fifos(pipeline)
