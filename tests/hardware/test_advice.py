"""Advice is tested by following it."""

import re

import numpy as np
import pytest
from onnxruntime.quantization import CalibrationDataReader, quantize_static
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.report.forecast import forecast
from qonnx_ext.transformations import QuantizeInput, QuantizeWeights
from tests.helpers.builder import Graph
from tests.helpers.checks import samples


def reasons_for(model):
    found = forecast(model)
    assert not found.builds
    return found.blocking + found.host_layers


def with_options_of(advice, model):
    """Do what the options in this advice do."""
    for datatype, divisor in set(re.findall(r"--input-quant (\w+)(?::1/(\d+))?", advice)):
        model = model.transform(QuantizeInput(datatype, 1 / int(divisor or 1)))
    for datatype in set(re.findall(r"--weight-quant (\w+)", advice)):
        model = model.transform(QuantizeWeights(datatype))
    return model


def unquantized_input(g):
    return g.dense(g.act(g.dense(g.input(1, 4), 4)), 2)


def one_layer_on_floats(g):
    return g.dense(g.input(1, 4), 2)


def token_ids(g):
    return g.dense(g.op("Gather", g.weights(100, 4), g.input(1, 3, dtype=np.int64)), 2)


def float_ends(g):
    hidden = g.act(g.dense(g.act(g.op("MatMul", g.input(1, 4), g.normal(4, 4))), 4))
    return g.op("MatMul", hidden, g.normal(4, 2))


def one_float_layer(g):
    return g.op("Conv", g.input(1, 2, 4, 4), g.normal(3, 2, 3, 3))


def float_table(g):
    return g.dense(g.quant(g.op("Gather", g.normal(16, 4), g.input(1, 3, dtype=np.int64, datatype="UINT4"))), 2)


@pytest.mark.parametrize(
    "make", [unquantized_input, one_layer_on_floats, token_ids, float_ends, one_float_layer, float_table]
)
def test_the_options_that_the_advice_names_make_the_model_build(make):
    g = Graph()
    model = g.model(make(g))
    advice = " ".join(reason.advice for reason in reasons_for(model))
    assert forecast(with_options_of(advice, model)).builds


def test_an_embedding_on_the_host_is_a_layer_and_is_told_the_width_of_its_indices():
    g = Graph()
    model = g.model(token_ids(g))
    (reason,) = reasons_for(model)
    assert "--input-quant UINT7" in reason.advice and forecast(model).headline.startswith("1 of 2 layers")


def test_a_float_network_is_sent_to_a_calibration_that_makes_it_build(tmp_path):
    g = Graph()
    hidden = g.op("Relu", g.op("Conv", g.input(1, 2, 6, 6), g.normal(4, 2, 3, 3), kernel_shape=[3, 3]))
    model = g.model(g.op("MatMul", g.op("Flatten", hidden), g.normal(64, 3)))
    (advice,) = {reason.advice for reason in reasons_for(model)}
    assert "quantize_static" in advice and "Brevitas" in advice and "--input-quant" not in advice

    class Samples(CalibrationDataReader):
        feeds = iter([{"x0": x} for (x,) in samples(model)])

        def get_next(self):
            return next(self.feeds, None)

    del model.model.opset_import[1:]
    model.save(str(tmp_path / "float.onnx"))
    quantize_static(tmp_path / "float.onnx", tmp_path / "quantized.onnx", Samples())
    assert forecast(ModelWrapper(str(tmp_path / "quantized.onnx"))).builds


def test_a_layer_behind_a_missing_quantizer_is_not_told_to_quantize_the_input():
    g = Graph()
    model = g.model(g.dense(g.act(g.dense(g.op("Relu", g.dense(g.input(1, 4), 4)), 4)), 2))
    first, second = reasons_for(model)
    assert "--input-quant" in first.advice and second.advice.startswith("Put a quantizer before it")


@pytest.mark.parametrize(
    ("op_type", "make"),
    [
        ("Einsum", lambda g, x: g.op("Einsum", x, g.weights(2, 4), g.weights(4, 4), equation="tbi,ti,io->tbo")),
        ("GRU", lambda g, x: g.op("GRU", x, g.weights(1, 12, 4), g.weights(1, 12, 4), hidden_size=4)),
        ("LSTM", lambda g, x: g.op("LSTM", x, g.weights(1, 16, 4), g.weights(1, 16, 4), hidden_size=4)),
    ],
)
def test_every_node_with_weights_counts_as_a_layer(op_type, make):
    g = Graph()
    model = g.model(g.dense(g.quant(make(g, g.input(2, 1, 4))), 2))
    (reason,) = reasons_for(model)
    assert (reason.op_type, reason.cause) == (op_type, "FINN has no layer for it")
    assert forecast(model).headline.startswith("1 of 2 layers")
