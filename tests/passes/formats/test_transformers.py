"""Masks, norms and ONNX's Attention. Their ordinary forms are built in tests/lowering/test_operators.py."""

import numpy as np
import onnx
import pytest

import qonnx_ext
from qonnx_ext.graph.refusal import Cause
from qonnx_ext.report.forecast import forecast
from tests.helpers.builder import Graph, ints
from tests.helpers.checks import as_if_from_a_file, assert_same_function, convert, op_types, samples, streamline
from tests.helpers.operators import case
from tests.helpers.transformers import attention, ending, heads, linear, spelled_norm, tokens

PAST = np.tri(5, dtype=bool)
needs_attention = pytest.mark.skipif(not onnx.defs.has("Attention"), reason="this ONNX is older than opset 23")


def test_a_boolean_input_stays_one_that_qonnx_can_run():
    g = Graph()
    x, is_padding = tokens(g), g.input(1, 1, 1, 5, dtype=bool)
    model = ending(g, attention(g, x, lambda scores: g.op("Where", is_padding, -1e4, scores)))
    data = samples(model)[0][0]
    given = [[data, np.arange(5).reshape(1, 1, 1, 5) >= length] for length in (0, 2, 5)]
    assert "Where" not in op_types(assert_same_function(model, streamline(model), given))


def test_two_infinite_masks_in_a_row_become_finite():
    g = Graph()
    x, bias = tokens(g), np.where(np.arange(5) < 4, g.normal(5), -np.inf)
    model = ending(g, attention(g, x, lambda scores: g.op("Add", g.op("Where", PAST, scores, -np.inf), bias)))
    assert_same_function(model, streamline(model))
    assert forecast(model).builds


@pytest.mark.parametrize("low_mask_first", [False, True])
def test_infinity_stays_below_the_lowest_float_and_a_finite_mask_builds(low_mask_first):
    def network(fill):
        g = Graph()
        masks = [np.where(PAST, 0, fill), np.where(np.arange(5) < 2, np.finfo(np.float32).min, 0)]
        first, second = masks[::-1] if low_mask_first else masks
        return ending(g, attention(g, tokens(g), lambda scores: g.op("Add", g.op("Add", scores, first), second)))

    model = network(-np.inf)
    assert_same_function(model, streamline(model))
    assert {reason.code for reason in forecast(model).blocking} == {Cause.NOT_FINITE}
    assert forecast(network(-1e9)).builds


def test_a_mask_stays_infinite_where_the_model_looks_for_nan():
    g = Graph()
    weights = g.op("Softmax", g.op("Where", np.tri(5, 6, -1, dtype=bool), tokens(g), -np.inf))
    model = g.model(g.op("Where", g.op("IsNaN", weights), 0, weights))
    with pytest.warns(qonnx_ext.ModelWarning, match="infinities for which no number can stand"):
        assert_same_function(model, streamline(model))


def test_a_mask_that_hides_an_infinity_stays():
    g = Graph()
    model = g.model(g.op("Where", np.arange(6) > 2, 1, g.op("Div", tokens(g), np.float32([1, 1, 1, 0, 0, 0]))))
    assert "Where" in op_types(assert_same_function(model, convert(model)))


@pytest.mark.parametrize("name", ["norm opset_11", "norm rms", "causal_mask infinite", "constant_tokens around"])
def test_a_second_run_changes_nothing(name):
    once = streamline(case(name))
    assert op_types(streamline(as_if_from_a_file(once))) == op_types(once)


def test_the_other_nodes_keep_their_meaning_when_a_norm_raises_the_opset():
    g = Graph(opset=9)
    x = g.op("Unsqueeze", g.op("Clip", spelled_norm(g, tokens(g)), min=-1.0, max=1.5), axes=[1])
    model = g.model(g.op("Softmax", g.op("Slice", x, starts=[1], ends=[4], axes=[2]), axis=3))
    assert "LayerNormalization" in op_types(assert_same_function(model, convert(model)))


def test_a_norm_stays_spelled_out_beside_a_softmax_that_newer_opsets_lack():
    g = Graph(opset=11)
    model = g.model(g.op("Softmax", spelled_norm(g, tokens(g)), axis=1))
    with pytest.warns(qonnx_ext.ModelWarning, match="cannot be raised to opset 17"):
        assert "Sqrt" in op_types(assert_same_function(model, convert(model)))


@pytest.mark.parametrize("form", ["unbiased", "other tensor", "epsilon outside", "other axis", "second reader"])
def test_a_relative_of_a_norm_keeps_its_values(form):
    g = Graph()
    x = tokens(g)
    deviation = g.op("Sub", x, g.op("ReduceMean", x, axes=[1 if form == "other axis" else 2]))
    variance = g.op("Div", g.op("ReduceSum", g.op("Mul", deviation, deviation), ints(2)), 5)
    steps = ("Sqrt", "Add") if form == "epsilon outside" else ("Add", "Sqrt")
    for step in steps:
        variance = g.op(step, variance, *[0.1] * (step == "Add"))
    result = g.op("Div", x if form == "other tensor" else deviation, variance)
    model = g.model(result, *[variance] * (form == "second reader"))
    is_fused = "LayerNormalization" in op_types(assert_same_function(model, streamline(model)))
    assert is_fused == (form not in ("other tensor", "epsilon outside"))


@needs_attention
def test_the_rms_normalization_operator():
    g = Graph(opset=23)
    model = ending(g, g.op("RMSNormalization", tokens(g), g.normal(5, 6), axis=1, epsilon=0.01))
    assert_same_function(model, streamline(model))
    assert forecast(model).builds


@needs_attention
@pytest.mark.filterwarnings("ignore:.*reads probabilities in 22 bits")
@pytest.mark.parametrize(
    ("mask", "settings"),
    [
        (None, {"is_causal": 1, "scale": 0.3}),
        (None, {"softcap": 2.0}),
        (None, {"q_num_heads": 4, "kv_num_heads": 2}),
        (PAST.T, {"is_causal": 1}),
        (np.tri(5, k=-1, dtype=bool), {}),  # the first query sees nothing
        (np.where(np.tri(5, k=-1), 0.5, -np.inf), {}),
        (np.linspace(-1, 1, 25).reshape(5, 5), {}),
    ],
)
def test_the_attention_operator(mask, settings):
    g = Graph(opset=23)
    x = tokens(g)
    is_flat = "q_num_heads" in settings
    operands = [linear(g, x, width) for width in (12, 6, 4)] if is_flat else [heads(g, x, 2) for _ in "qkv"]
    model = ending(g, g.op("Attention", *operands, *([] if mask is None else [mask]), **settings))
    assert_same_function(model, streamline(model))
    assert forecast(model).builds


@needs_attention
@pytest.mark.filterwarnings("ignore:.*reads probabilities in 22 bits")
def test_causal_attention_behind_padding_that_an_input_marks():
    g = Graph(opset=23)
    x, is_token = tokens(g), g.input(1, 1, 5, 5, dtype=bool)
    model = ending(g, g.op("Attention", *(heads(g, x, 2) for _ in "qkv"), is_token, is_causal=1))
    given = [[samples(model)[0][0], np.tile(np.arange(5) >= start, (1, 1, 5, 1))] for start in (0, 2, 5)]
    assert_same_function(model, streamline(model), given)
    assert forecast(model).builds
