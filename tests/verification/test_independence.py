"""A fault in the converter must not cancel out in the verifier."""

import numpy as np
import pytest

from benchmarks.converter_faults import CONVERTER_FAULTS
from benchmarks.faults import pooling_network
from qonnx_ext import verify
from tests.helpers.builder import Graph
from tests.helpers.checks import convert, run, samples, streamline


@pytest.mark.parametrize("fault", CONVERTER_FAULTS)
def test_a_fault_in_the_converter_is_rejected_while_it_is_still_in_force(fault):
    model = pooling_network(np.random.default_rng(0))
    assert verify(model, streamline(model), samples=8)
    with CONVERTER_FAULTS[fault]():
        faulty = streamline(model)
        report = verify(model, faulty)
    assert report.problems and report.unverified is None
    sample = list(report.failing_input.values())
    assert not np.array_equal(run(faulty, sample)[0], run(model, sample)[0])


@pytest.mark.parametrize("spelling", ["Quant", "QuantizeLinear"])
@pytest.mark.parametrize("on_weights", [False, True])
def test_one_quantizer_with_a_wrong_zero_point(spelling, on_weights):
    g = Graph()
    x = g.input(1, 8)
    source = g.constant(g.normal(1, 8)) if on_weights else x
    levels = g.quant(source, 0.1, 3, bits=8) if spelling == "Quant" else g.qdq(source, 0.1, np.int8(3))
    model = g.model(g.op("Add", x, levels))
    with CONVERTER_FAULTS["has the zero point off by one"]():
        faulty = convert(model)
        assert verify(model, faulty).problems
    (sample,) = samples(model, 1)
    assert np.abs(run(faulty, sample)[0] - run(model, sample)[0]).max() == pytest.approx(0.1, rel=1e-3)


def test_a_zero_point_stored_as_an_integer_is_added_in_qonnxs_precision():
    g = Graph()
    model = g.model(g.quant(g.input(1, 64), 0.25, np.int64(2)))
    assert verify(model, convert(model), samples=8)
