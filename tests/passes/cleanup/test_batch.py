"""A fixed batch becomes 1 only where the samples are independent."""

import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qonnx_ext import ModelWarning, pipelines
from qonnx_ext.passes.cleanup.batch import set_batch_to_one
from tests.helpers.builder import Graph, ints
from tests.helpers.checks import assert_outputs, convert, run, samples

BATCH = 4  # as large as other axes, so that the shapes alone tell nothing


def with_batch_of_one(model):
    return pipelines.rewrite(model, pipelines.make_static, set_batch_to_one)


def attention(g, x):
    heads = g.op("Reshape", g.op("Transpose", x, perm=[1, 0, 2]), ints(4, BATCH * 2, 2))
    heads = g.op("Transpose", heads, perm=[1, 0, 2])
    scores = g.op("Softmax", g.op("MatMul", heads, g.op("Transpose", heads, perm=[0, 2, 1])))
    return g.op("Reshape", g.op("MatMul", scores, heads), ints(BATCH, -1))


def image(g, x):
    return g.op("Unsqueeze", x, ints(3))


INDEPENDENT = {
    "network": lambda g, x: g.dense(g.op("Flatten", g.op("GlobalAveragePool", g.act(g.batchnorm(g.conv(x, 3))))), 2),
    "attention": attention,
    "merged rows": lambda g, x: g.op(
        "Reshape", g.op("Gemm", g.op("Reshape", x, ints(-1, 4)), g.weights(3, 4), g.normal(3), transB=1), ints(4, 12)
    ),
    "class token": lambda g, x: g.op("Concat", g.op("Expand", g.normal(1, 1, 4), ints(BATCH, 1, 4)), x, axis=1),
    "squeeze of all axes": lambda g, x: g.op("Squeeze", g.op("ReduceMean", x, axes=[2])),
    "batch second": lambda g, x: g.op("ReduceMax", g.op("Transpose", x, perm=[1, 0, 2]), axes=[0], keepdims=0),
    "last step": lambda g, x: g.op("Gather", g.op("Transpose", x, perm=[1, 0, 2]), np.int64(3)),
    "resize by sizes": lambda g, x: g.op("Resize", image(g, x), "", "", ints(BATCH, 4, 8, 2)),
    "slice and pad": lambda g, x: g.op("Pad", g.op("Slice", x, ints(0, 1), ints(BATCH, 3)), ints(0, 1, 0, 0, 0, 2)),
    "expand": lambda g, x: g.op("Expand", image(g, x), ints(BATCH, 4, 4, 2)),
    "split": lambda g, x: g.op("Mul", *g.op("Split", x, axis=1, outputs=2)),
    "lookup": lambda g, x: g.op("Gather", g.normal(4, 3), g.op("ArgMax", x, axis=1)),
    "q/dq": lambda g, x: g.qdq(x, [0.1, 0.2, 0.3, 0.4], np.zeros(4, np.int8)),
    "weights on the left": lambda g, x: g.op("MatMul", g.weights(2, 4), x),
}
MIXING = {
    "mean": lambda g, x: g.op("Sub", x, g.op("ReduceMean", x, axes=[0])),
    "softmax": lambda g, x: g.op("Softmax", x, axis=0),
    "bias by sample": lambda g, x: g.op("Add", x, g.normal(BATCH, 1, 1)),
    "scale by sample": lambda g, x: g.quant(x, np.reshape([1, 2, 3, 4], (BATCH, 1, 1)) / 7),
    "q/dq by sample": lambda g, x: g.qdq(x, [0.1, 0.2, 0.3, 0.4], np.zeros(4, np.int8), axis=0),
    "weights by sample": lambda g, x: g.op("MatMul", x, g.weights(BATCH, 4, 2)),
    "all pairs": lambda g, x: g.op("Gemm", g.op("Flatten", x), g.op("Flatten", x), transB=1),
    "summed": lambda g, x: g.op("Gemm", g.op("Flatten", x), g.normal(BATCH, 2), transA=1),
    "crossed": lambda g, x: g.op("Add", x, g.op("Transpose", x, perm=[1, 0, 2])),
    "as channels": lambda g, x: g.conv(g.op("Transpose", x, perm=[1, 0, 2]), 2),
    "reversed": lambda g, x: g.op("Slice", x, ints(-1), ints(-9), ints(0), ints(-1)),
    "shifted": lambda g, x: g.op("Pad", x, ints(1, 0, 0, -1, 0, 0)),
    "shuffled": lambda g, x: g.op("Gather", x, ints(1, 0, 3, 2)),
    "paired": lambda g, x: g.op("Reshape", x, ints(2, 32)),
    "unknown": lambda g, x: g.op("CumSum", x, np.int64(0)),
}


def model_of(*steps):
    g = Graph()
    x = g.quant(g.input(BATCH, 4, 4))
    for step in steps:
        x = step(g, x)
    return g.model(x)


def assert_same_for_each_sample(model, result):
    (batch,) = samples(model, 1)[0]
    assert_outputs([np.concatenate([run(result, [row[None]])[0] for row in batch])], run(model, [batch]))


@pytest.mark.parametrize("prepare", [lambda model: model, convert], ids=["exported", "converted"])
@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_samples(name, prepare):
    model = model_of(INDEPENDENT[name])
    with pytest.warns(ModelWarning, match="batch size of 4 is set to 1"):
        result = with_batch_of_one(prepare(model))
    assert_same_for_each_sample(model, result)
    assert with_batch_of_one(result).model == result.model


@pytest.mark.parametrize("name", MIXING)
def test_samples_that_meet_stay_a_batch(name):
    model = model_of(MIXING[name])
    with pytest.warns(ModelWarning, match=r"node '\w+' keeps the batch size at 4: "):
        assert with_batch_of_one(model).model == pipelines.rewrite(model, pipelines.make_static).model


def test_inputs_that_do_not_share_a_batch():
    g = Graph()
    with pytest.warns(ModelWarning, match="do not share their first axis"):
        result = with_batch_of_one(g.model(g.op("MatMul", g.input(2, 3), g.input(3, 2))))
    assert result.get_tensor_shape("x0") == [2, 3]


AXES = st.integers(0, 2)
STEPS = st.one_of(
    st.permutations([0, 1, 2]).map(lambda perm: lambda g, x: g.op("Transpose", x, perm=perm)),
    st.sampled_from([(4, 4, 4), (2, 8, 4), (8, 2, 4), (1, 16, 4), (4, 2, 8), (2, 2, 16)]).map(
        lambda shape: lambda g, x: g.op("Reshape", x, ints(*shape))
    ),
    AXES.map(lambda axis: lambda g, x: g.op("Softmax", x, axis=axis)),
    AXES.map(lambda axis: lambda g, x: g.op("Sub", x, g.op("ReduceMax", x, axes=[axis]))),
    AXES.map(lambda axis: lambda g, x: g.op("Add", x, g.normal(*g.shape(x)[axis:]))),
    st.just(lambda g, x: g.dense(x, g.shape(x)[-1])),
)


@settings(max_examples=settings().max_examples // 2)
@given(st.lists(STEPS, min_size=1, max_size=4))
def test_a_changed_model_gives_each_sample_the_values_it_had(steps):
    model = model_of(*steps)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ModelWarning)
        result = with_batch_of_one(model)
    if result.get_tensor_shape("x0")[0] == 1:
        (batch,) = samples(model, 1)[0]
        apart = np.stack([run(result, [row[None]])[0] for row in batch])
        assert_outputs([np.sort(apart, axis=None)], [np.sort(run(model, [batch])[0], axis=None)])
