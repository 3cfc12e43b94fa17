import json

import numpy as np
import pytest
from qonnx.core.datatype import DataType
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext import ModelError, QuantizeInput
from qonnx_ext.cli import main
from qonnx_ext.transformations import QuantizeWeights
from tests.helpers.builder import Graph, along
from tests.helpers.checks import assert_integer_only, assert_outputs, assert_same_function, op_types, run, streamline
from tests.helpers.paths import MODELS


@pytest.mark.parametrize(
    ("datatype", "scale", "zero_point"),
    [
        ("UINT8", 1 / 255, 0),
        ("uint8", 2 / 255, 127.5),
        (DataType["INT4"], 0.3, -3),
        ("UINT4", [[[0.5]], [[0.25]]], 0),
        ("BINARY", 1, 0),
        ("TERNARY", 0.7, 0),
        ("BIPOLAR", 0.5, 0),
    ],
)
def test_values_on_the_grid_are_kept_and_all_readers_get_integers(datatype, scale, zero_point):
    g = Graph()
    x = g.input(1, 2, 4, 4)
    model = g.model(g.conv(x, 3, pad=0), g.conv(x, 2, kernel=1, pad=0))
    result = model.transform(QuantizeInput(datatype, scale, zero_point))
    assert result.transform(QuantizeInput(datatype, scale, zero_point)).model == result.model
    kind = DataType[str(datatype).upper()]
    levels = np.resize([n for n in range(kind.max(), kind.min() - 1, -1) if kind.allowed(n)], (8, 1, 2, 4, 4))
    given = [[np.float32((sample - zero_point) * np.array(scale))] for sample in levels]
    assert_same_function(model, result, given)
    assert_integer_only(assert_same_function(model, streamline(result), given))


def test_values_off_the_grid_are_rounded_and_clipped():
    g = Graph()
    result = g.model(g.op("Neg", g.input(4))).transform(QuantizeInput("UINT2", 0.5))
    assert_outputs(run(result, [np.float32([-1, 0.3, 1.2, 9])]), [np.float32([0, -0.5, -1, -1.5])])


@pytest.mark.parametrize("channels_last", [False, True])
def test_normalized_pixels(channels_last):
    g, mean, deviation = Graph(), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    x = g.op("Transpose", g.input(1, 4, 4, 3), perm=[0, 3, 1, 2]) if channels_last else g.input(1, 3, 4, 4)
    model = g.model(g.dense(g.op("Flatten", g.act(g.conv(x, 2))), 2))
    pixels = np.float32((g.random.integers(0, 256, (3, 1, 4, 4, 3)) / 255 - mean) / deviation)
    given = [[sample if channels_last else sample.transpose(0, 3, 1, 2)] for sample in pixels]
    result = model.transform(QuantizeInput("UINT8", 1 / 255, mean=mean, deviation=deviation))
    assert_integer_only(assert_same_function(model, streamline(result), given))


def test_means_that_fit_two_axes_are_refused():
    g = Graph()
    with pytest.raises(ModelError, match="second or its last axis"):
        g.model(g.op("Neg", g.input(1, 3, 4, 3))).transform(QuantizeInput("UINT8", mean=[1, 2, 3]))


@pytest.mark.parametrize("dtype", [np.int64, np.int32])
def test_an_input_of_integers_gets_the_datatype(dtype):
    g = Graph()
    ids = g.input(1, 4, dtype=dtype)
    model = g.model(g.op("Gather", g.weights(8, 3), ids), g.dense(g.op("Cast", ids, to=1), 2))
    result = streamline(model.transform(QuantizeInput("UINT3")))
    assert_same_function(model, result, [[np.array([[0, 7, 2, 5]], dtype)]])
    (layer,) = result.get_nodes_by_op_type("MatMul")
    assert result.get_tensor_datatype("x0") == result.get_tensor_datatype(layer.input[0]) == DataType["UINT3"]


# Each case: the input's shape, the weights' shape, their axis of output channels, and the layer.
LAYERS = {
    "conv": ((1, 4, 5), (6, 2, 3), 0, lambda g, x, w: g.op("Conv", x, w, group=2)),
    "deconv": ((1, 4, 5), (4, 3, 2), 1, lambda g, x, w: g.op("ConvTranspose", x, w)),
    "depthwise deconv": ((1, 4, 5), (4, 1, 6), 0, lambda g, x, w: g.op("ConvTranspose", x, w, group=4)),
    "matmul": ((1, 2, 5), (5, 3), 1, lambda g, x, w: g.op("MatMul", x, w)),
    "left": ((1, 5, 2), (3, 5), 0, lambda g, x, w: g.op("MatMul", w, x)),
    "transposed": ((1, 5), (3, 5), 0, lambda g, x, w: g.op("MatMul", x, g.op("Transpose", w))),
    "gemm": ((1, 5), (3, 5), 0, lambda g, x, w: g.op("Gemm", x, w, [1, 2, 3], transB=1)),
    "gemm left": ((5, 2), (5, 3), 1, lambda g, x, w: g.op("Gemm", w, x, transA=1)),
    "einsum": ((1, 2, 5), (3, 5), 0, lambda g, x, w: g.op("Einsum", w, x, equation="oi,...i->...o")),
}


@pytest.mark.parametrize(("shape", "weight_shape", "axis", "layer"), LAYERS.values(), ids=LAYERS)
def test_float_weights_are_rounded_per_output_channel(shape, weight_shape, axis, layer):
    def with_weights(data):
        g = Graph()
        return g.model(layer(g, g.quant(g.input(*shape)), g.constant(data)))

    sizes = along(2.0 ** np.arange(weight_shape[axis]), axis, len(weight_shape))
    weights = Graph().normal(*weight_shape) * sizes
    step = np.abs(weights).max(tuple(set(range(weights.ndim)) - {axis}), keepdims=True) / 7
    result = with_weights(weights).transform(QuantizeWeights("INT4"))
    assert result.transform(QuantizeWeights("INT4")).model == result.model
    assert_integer_only(assert_same_function(with_weights(np.rint(weights / step) * step), streamline(result)))


def test_an_embedding_and_a_channel_of_zeros_become_integers():
    g = Graph()
    rows = g.op("Gather", g.normal(8, 3), g.input(1, 4, dtype=np.int64, datatype="UINT3"))
    model = g.model(g.op("MatMul", rows, g.normal(3, 2) * [0, 1]))
    assert_integer_only(assert_same_function(model, streamline(model.transform(QuantizeWeights("INT20")))))


def test_weights_that_are_quantized_already_stay():
    g = Graph()
    on_a_grid = g.random.integers(-100, 100, (4, 4)) * np.float32(0.013)
    model = g.model(g.op("MatMul", g.op("Mul", g.dense(g.input(1, 4), 4), g.normal(4)), on_a_grid))
    assert op_types(model.transform(QuantizeWeights("INT2"))) == op_types(model)


@pytest.mark.parametrize("datatype", ["UINT8", "BIPOLAR", "INT32", "FLOAT32"])
def test_weights_take_signed_integers_only(datatype):
    with pytest.raises(ModelError, match="choose INT2 to INT24"):
        QuantizeWeights(datatype)


def two_inputs():
    g = Graph()
    return g.model(g.dense(g.input(1, 4), 2), g.dense(g.input(1, 3), 2), g.op("Neg", g.input(2, dtype=np.int32)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["UINT8"], r"name the input.*'x0', 'x1'"),
        (["UINT8", 1, 0, "y"], "no input 'y'"),
        (["UINT8", 0.5, 0, "x2"], "'x2' holds integers"),
        (["UINT8", 1, 0, "x0", [1, 2, 3]], "3 means or deviations fit neither"),
        (["UINT8", 1, 0, "x0", 0, [1, 1, 0, 1]], "deviation of an input must be positive"),
        (["UINT8", [1, 2], 0, "x0"], "does not broadcast"),
        (["FLOAT32"], "cannot be quantized to 'FLOAT32'"),
        (["INT32"], "cannot be quantized"),
        (["INT8", 0], "positive"),
        (["INT8", np.nan], "finite"),
        (["INT8", "much"], "must be a number"),
        (["BIPOLAR", 1, 1], "zero point"),
    ],
)
def test_what_cannot_be_meant_is_refused(arguments, message):
    with pytest.raises(ModelError, match=message):
        two_inputs().transform(QuantizeInput(*arguments))


def test_the_flag(tmp_path, capsys):
    model, path = two_inputs(), str(tmp_path / "net.onnx")
    model.rename_tensor("x1", "a=b:0")
    model.save(path)
    flags = ["--input-quant", "x0=UINT8:1/255", "--input-quant", "a=b:0=INT4:0.5:-2"]
    assert main(["convert", path]) == 0
    assert "MultiThreshold" not in op_types(ModelWrapper(str(tmp_path / "net_finn.onnx")))
    assert main(["convert", path, *flags]) == 0
    wanted = model.transform(QuantizeInput("UINT8", 1 / 255, 0, "x0"))
    wanted = wanted.transform(QuantizeInput("INT4", 0.5, -2, "a=b:0"))
    assert_same_function(wanted, assert_integer_only(ModelWrapper(str(tmp_path / "net_finn.onnx"))))
    assert main(["convert", path, *flags[:2], *flags[:2]]) == 2
    assert "another input" in capsys.readouterr().err


def test_explain_takes_the_flag(tmp_path, capsys):
    g, path = Graph(), str(tmp_path / "net.onnx")
    g.model(g.dense(g.input("N", 4), 2)).save(path)
    for flags, builds in (([], False), (["--input-quant", "UINT8"], True)):
        assert main(["explain", path, "--json", "--input-shape", "1", *flags]) == 0
        assert json.loads(capsys.readouterr().out)["builds"] is builds


@pytest.mark.parametrize("text", ["UINT8:1/0", "UINT8:", "UINT8:1:0:0", "UINT8:2**-8"])
def test_a_malformed_flag(text, capsys):
    assert main(["convert", str(MODELS / "mlp.onnx"), "--input-quant", text]) == 2
    assert "as UINT8:1/255 is" in capsys.readouterr().err
