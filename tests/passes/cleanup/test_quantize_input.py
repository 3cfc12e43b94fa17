import json

import numpy as np
import pytest
from qonnx.core.datatype import DataType
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext import ModelError, QuantizeInput
from qonnx_ext.cli import main
from tests.helpers.builder import Graph
from tests.helpers.checks import assert_integer_only, assert_outputs, assert_same_function, op_types, run, streamline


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


def two_inputs():
    g = Graph()
    return g.model(g.dense(g.input(1, 4), 2), g.dense(g.input(1, 3), 2), g.op("Neg", g.input(2, dtype=np.int32)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["UINT8"], r"name the input.*'x0', 'x1'"),
        (["UINT8", 1, 0, "y"], "no input 'y'"),
        (["UINT8", 1, 0, "x2"], "'x2' is of type INT32"),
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
    with pytest.raises(SystemExit, match="2"):
        main(["convert", "net.onnx", "--input-quant", text])
    assert "as UINT8:1/255 is" in capsys.readouterr().err
