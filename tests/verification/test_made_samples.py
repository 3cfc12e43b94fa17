"""Made samples are valid, reach the steps of each feature's first quantizer, and say where they reach nothing."""

import numpy as np
import pytest
from onnx import TensorProto

from qonnx_ext import verify
from qonnx_ext.verification import aiming
from qonnx_ext.verification.made_samples import SampleMaker
from qonnx_ext.verification.program import Program
from tests.helpers.builder import QONNX, Graph, along, ints
from tests.helpers.verifier import outputs


def made(model, count=64, seed=0):
    make = SampleMaker(Program(model), seed)
    return np.stack([make()[0] for _ in range(count)])


@pytest.mark.parametrize("scale", [2.0**-12, 0.25, 512.0])
def test_they_span_the_first_quantizer_and_hit_its_ties(scale):
    g = Graph()
    steps = made(g.model(g.quant(g.op("Transpose", g.op("Mul", g.input(4, 8), 2)), scale))) * 2 / scale
    assert set(np.clip(np.rint(steps), -8, 7).ravel()) == set(range(-8, 8))
    assert (steps % 1 == 0.5).sum() > 50 and (np.abs(steps).max(axis=(1, 2)) < 0.5).any()


def test_they_respect_datatypes_indices_and_the_seed():
    g = Graph()
    assert set(made(g.model(g.op("Relu", g.input(1, 16, datatype="BIPOLAR")))).ravel()) == {-1, 1}
    g = Graph()
    data = made(g.model(g.quant(g.op("Sub", g.input(1, 16, datatype="UINT12"), 4090), 4)))
    assert data.min() >= 0 and data.max() == 4095 and (data % 1 == 0).all()
    g = Graph()
    model = g.model(g.op("Gather", g.weights(7, 2), g.op("Flatten", g.input(2, 4, dtype=np.int64))))
    assert set(made(model).ravel()) == set(range(7))
    assert (made(model) == made(model)).all() and (made(model) != made(model, seed=1)).any()


def test_an_input_with_more_positions_than_float32_counts(monkeypatch):
    monkeypatch.setattr(aiming, "EXACT_IN_FLOAT32", 16)
    g = Graph()
    assert made(g.model(g.bipolar(g.input(1, 20))), count=2).shape == (2, 1, 20)


MEANS, DEVIATIONS = np.array([0, 37, -9000, 0.002]), np.array([1, 1, 3, 1e-4])


def normalized(g, x):
    return g.op("Div", g.op("Sub", x, MEANS), DEVIATIONS)


def batchnorm(g, x, means=MEANS, deviations=DEVIATIONS):
    return g.op("BatchNormalization", x, np.ones(len(means)), np.zeros(len(means)), means, deviations**2, epsilon=0.0)


def floats(g, dtype):
    return g.op("Cast", g.input(1, 4, dtype=dtype), to=TensorProto.FLOAT)


def each_by_itself(g):
    parts = g.op("Split", g.op("Sub", g.input(1, 12), np.tile(MEANS, 3)), axis=1, outputs=12)
    return g.op("Concat", *(g.quant(part, 0.25 * 4.0 ** (index % 5)) for index, part in enumerate(parts)), axis=1)


def mean_behind_a_layer(g):
    weights = g.normal(4, 3)
    return g.quant(batchnorm(g, g.op("MatMul", g.input(1, 4), weights), MEANS @ weights, np.ones(3)))


def mean_behind_a_convolution(g):
    weights = g.normal(2, 3, 3, 3)
    means = weights.sum(axis=(2, 3)) @ MEANS[:3]
    return g.quant(batchnorm(g, g.op("Conv", g.input(1, 3, 10, 10), weights, strides=[4, 4]), means, np.ones(2)))


def thresholds(g):
    steps = MEANS[:, None] + DEVIATIONS[:, None] * np.arange(-7, 8) / 4
    return g.op("MultiThreshold", g.input(1, 4), steps, domain=QONNX, out_dtype="UINT4")


FRONTS = {
    "mean and deviation": lambda g: g.quant(normalized(g, g.input(1, 4))),
    "BatchNormalization of an image": lambda g: g.quant(batchnorm(g, g.input(1, 4, 2, 2))),
    "transposed first": lambda g: g.quant(normalized(g, g.op("Transpose", g.input(4, 3)))),
    "negated and rectified": lambda g: g.act(g.op("Sub", MEANS, g.input(1, 4))),
    "a scale for each channel": lambda g: g.quant(g.input(1, 3, 2), along([1e-4, 1, 1e4], 1, 3)),
    "int32 scaled down": lambda g: g.quant(g.op("Div", floats(g, np.int32), 2.0**31), 1 / 8),
    "int64 with a mean": lambda g: g.quant(g.op("Sub", floats(g, np.int64), 1e6), 100),
    "int16 with a mean": lambda g: g.quant(g.op("Sub", floats(g, np.int16), 9000), 2),
    "a logarithm": lambda g: g.quant(g.op("Log", g.input(1, 4))),
    "a distance": lambda g: g.act(g.op("Abs", g.op("Sub", g.input(1, 4), [0, 0, 1, 1]))),
    "a quantizer for each feature": each_by_itself,
    "thresholds": thresholds,
    "a float layer behind the mean": lambda g: g.quant(g.op("MatMul", normalized(g, g.input(1, 4)), g.normal(4, 4))),
    "the mean behind a float layer": mean_behind_a_layer,
    "the mean behind a convolution": mean_behind_a_convolution,
}


@pytest.mark.parametrize("front", FRONTS)
def test_they_reach_most_levels_of_every_feature(front):
    g = Graph()
    model = g.model(FRONTS[front](g))
    program = Program(model)
    results = np.stack([program.run([x]).outputs[0].ravel() for x in made(model, 128)])
    assert min(len(set(feature)) for feature in results.T) >= 12


def test_they_fall_on_both_sides_of_a_single_step():
    g = Graph()
    model = g.model(g.bipolar(normalized(g, g.input(1, 4))))
    assert np.abs(np.mean([outputs(model, [x])[0] for x in made(model, 32)], axis=0)).max() < 0.7


def test_a_fault_in_one_feature_with_a_mean_is_found():
    def network(deviations):
        g = Graph()
        return g.model(g.quant(g.op("Div", g.op("Sub", g.input(1, 4), MEANS), deviations), 1 / 32, bits=8))

    for feature in range(4):
        assert verify(network(DEVIATIONS), network(DEVIATIONS * (1 + np.eye(4)[feature] / 50)), samples=8).problems


@pytest.mark.parametrize(
    ("branch", "place"),
    [
        (lambda g, x: g.act(g.op("Sub", g.dense(g.quant(x), 4), 1000)), "the result of Quant node 'quant5'"),
        (lambda g, x: g.quant(g.op("Mul", x, [1, 1, 0, 1])), "1 of 4 values in the result of Quant node 'quant1'"),
        (lambda g, x: g.op("Where", g.op("Equal", x, 12345), 0, x), "the result of Equal node 'equal0'"),
    ],
)
def test_the_verdict_names_a_part_that_no_sample_exercises(branch, place):
    g = Graph()
    x = g.input(1, 4)
    model = g.model(g.op("Add", branch(g, x), g.op("Gather", x, ints(3, 2, 1, 0), axis=1)))
    report = verify(model, model, samples=32)
    assert report and f"warning: no sample changes {place}, so" in str(report)
