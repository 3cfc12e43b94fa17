from dataclasses import replace

import numpy as np
import pytest

from qonnx_ext.hardware.design import Design
from qonnx_ext.hardware.fifos import size_fifos
from qonnx_ext.hardware.layers.converter import WidthConverter
from qonnx_ext.hardware.pipeline import Pipeline
from qonnx_ext.hardware.record import UnknownLayer
from qonnx_ext.hardware.timing import UnknownSchedule, first_frame, timing_of
from tests.helpers.layer_networks import Network, random_design
from tests.helpers.tokens import frame_ends


@pytest.mark.parametrize("seed", range(6))
def test_rate_and_latency_are_those_of_a_token_simulation(seed):
    design = random_design(seed, blocks=1)
    pipeline, timing = Pipeline.of(design), timing_of(design)
    ends = frame_ends(pipeline, [10**6] * len(pipeline.links), frames=8)
    assert timing.latency == ends[0]
    assert timing.cycles == pytest.approx(ends[-1] - ends[-2], rel=0.01)


def test_shallow_fifos_count_in_the_latency():
    network = Network()
    network.dense(network.windows(network.dense(network.input(1, 8, 8, 7), 1), (3, 3), stride=(2, 2)), 13)
    pipeline = Pipeline.of(Design(tuple(layer.folded({"PE": 1, "SIMD": 1}) for layer in network.layers)))
    shallow = dict.fromkeys(range(len(pipeline.links)), 3)
    assert first_frame(pipeline, shallow)[0] > first_frame(pipeline, {})[0]


@pytest.mark.parametrize("seed", range(20))
def test_timetables_keep_their_words_in_order_and_within_a_frame(seed):
    pipeline = Pipeline.of(random_design(seed))
    for link in pipeline.links:
        writer, reader = (pipeline.stages[end.stage].schedule for end in (link.writer, link.reader))
        words, port = np.arange(link.words), link.reader.position
        written, needed = writer.written[link.writer.position](words), reader.needed[port](words)
        taken = (reader.taken or reader.needed)[port](words)
        assert np.all(np.diff(written) > 0) and np.all(np.diff(needed) >= 0) and np.all(np.diff(taken) >= 0)
        assert written[0] >= 0 and written[-1] < writer.iterations and needed[0] >= 0 and needed[-1] < reader.iterations
        assert taken[-1] - taken[0] < reader.iterations and taken[-1] < reader.iterations


@pytest.mark.parametrize(("words_in", "words_out", "cycles"), [(576, 768, 1152), (192, 576, 576), (576, 192, 576)])
def test_a_width_converter_is_slow_where_neither_width_divides_the_other(words_in, words_out, cycles):
    """The figures are those of finn-plus's Verilog."""
    assert WidthConverter.between(Network().input(1, 2304), words_in, words_out).schedule().cycles == cycles


def test_a_converter_that_finn_will_insert_can_be_the_slowest_layer():
    network = Network()
    network.threshold(network.threshold(network.input(1, 100, 6)))
    first, second = network.layers
    timing = timing_of(Design((first.folded({"PE": 2}), second.folded({"PE": 3}))))
    assert (timing.cycles, timing.slowest.kind) == (400, "StreamingDataWidthConverter")
    assert max(timing.layer_cycles.values()) < 310


def test_a_deep_fifo_names_the_fork_that_it_waits_for():
    network = Network()
    skip, x = network.fork(network.input(1, 8, 8, 1))
    inner_skip, x = network.fork(x)
    network.sum(network.conv(network.sum(network.conv(x, 1), inner_skip), 1), network.threshold(skip))
    pipeline = Pipeline.of(network.design())
    _, forks = first_frame(pipeline, dict(enumerate(size_fifos(pipeline))))
    outer, inner = network.layers[:2]
    waiting = [
        (pipeline.stages[pipeline.links[link].writer.stage].layer, pipeline.stages[fork].layer)
        for link, fork in forks.items()
    ]
    assert sorted((writer.name, fork.name) for writer, fork in waiting) == [
        (outer.name, outer.name),
        (inner.name, inner.name),
        (network.layers[-2].name, outer.name),
    ]


def test_the_depths_that_layers_ask_for_are_listed():
    network = Network()
    network.threshold(network.input(1, 10, 1))
    (fifo,) = timing_of(Design((network.layers[0].folded({"inFIFODepths": [40]}),))).fifos
    assert (fifo.writer, fifo.reader.name, fifo.bits, fifo.fork) == (None, network.layers[0].name, 160, None)


def test_a_layer_without_a_schedule_is_named():
    network = Network()
    network.threshold(network.input(1, 4))
    known = network.layers[0]
    foreign = UnknownLayer("mine", "mine", "Checksum", "hls", {}, known.inputs, known.outputs)
    for layer, named in ((foreign, r"'mine' \(Checksum_hls\)"), (replace(known, style=""), r"\(Thresholding\)")):
        with pytest.raises(UnknownSchedule, match=named):
            timing_of(Design((layer,)))
