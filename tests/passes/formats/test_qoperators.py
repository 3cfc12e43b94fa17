"""onnxruntime's QOperator format, held to onnxruntime's own kernels."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

from qonnx_ext import ModelError, ModelWarning, verify
from qonnx_ext.cli import main
from tests.helpers.builder import Graph, ints
from tests.helpers.checks import assert_integer_only, convert, op_types, run, samples, streamline

MICROSOFT = "com.microsoft"


class Quantized(Graph):
    """A quantized tensor is its levels, scale and zero point, which is how these operators take it."""

    def __init__(self, dtype=np.uint8, is_dyadic=True, opset=13):
        super().__init__(opset)
        self.dtype, self.is_dyadic = dtype, is_dyadic

    def scale(self, size):
        """With powers of two, float32 is exact and many values are ties."""
        return size if self.is_dyadic else size * self.random.uniform(0.8, 1.2, np.shape(size))

    def grid(self, scale, offset=3):
        return self.scale(scale), self.dtype(np.iinfo(self.dtype).min + 128 + offset)

    def source(self, *shape, scale=1 / 8, offset=-5):
        grid = self.grid(scale, offset)
        return self.op("QuantizeLinear", self.input(*shape), *grid), *grid

    def stored(self, *shape, channels=None):
        scale = 1 / 16 if channels is None else 2.0 ** -self.random.integers(3, 6, channels)
        return self.random.integers(-9, 9, shape, np.int8), self.scale(scale), np.zeros(np.shape(scale), np.int8)

    def bias(self, size):
        return self.random.integers(-300, 300, size, np.int32)

    def contrib(self, op_type, *operands, shape, dtype=None, **attributes):
        levels = self.op(op_type, *operands, domain=MICROSOFT, shape=shape, **attributes)
        self.types[levels].tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype))
        return levels


def unary(op_type, shape, **attributes):
    return lambda g, out: g.contrib(op_type, *g.source(1, 4, 4, 4), *out, shape=shape, **attributes)


def binary(op_type, second):
    return lambda g, out: g.contrib(op_type, *g.source(1, 3, 8), *second(g), *out, shape=(1, 3, 8))


def constant_operand(g):
    return g.random.integers(90, 120, 8).astype(g.dtype), g.scale(1 / 32), g.dtype(101)


def gemm(g, out, transposed):
    weights = g.stored(*((5, 6) if transposed else (6, 5)), channels=5)
    return g.contrib("QGemm", *g.source(3, 6), *weights, g.bias(5), *out, shape=(3, 5), transB=transposed, alpha=0.5)


def concat(g, out):
    same = g.op("QuantizeLinear", g.input(1, 2, 8), *out), *out
    return g.contrib("QLinearConcat", *out, *g.source(1, 3, 8), *same, shape=(1, 5, 8), axis=1)


def where(g, out):
    condition = g.random.random((3, 8)) < 0.5
    return g.contrib("QLinearWhere", condition, *g.source(3, 8), *g.source(3, 8, scale=1 / 2), *out, shape=(3, 8))


POOL = {"kernel_shape": [2, 2], "strides": [2, 2]}
OPERATORS = {
    "conv": lambda g, out: g.op("QLinearConv", *g.source(1, 2, 5, 5), *g.stored(3, 2, 3, 3), *out, pads=[1] * 4),
    "grouped conv by channel": lambda g, out: g.op(
        "QLinearConv", *g.source(1, 4, 9), *g.stored(4, 2, 3, channels=4), *out, g.bias(4), group=2, strides=[2]
    ),
    "channels-last conv": lambda g, out: g.contrib(
        "QLinearConv", *g.source(1, 5, 4, 2), *g.stored(3, 2, 2, 2), *out, shape=(1, 4, 3, 3), channels_last=1
    ),
    "matmul": lambda g, out: g.op("QLinearMatMul", *g.source(2, 3, 6), *g.stored(6, 6, channels=6), *out),
    "matmul of activations": lambda g, out: g.op("QLinearMatMul", *g.source(2, 3, 4), *g.source(2, 4, 5), *out),
    "gemm": lambda g, out: gemm(g, out, 0),
    "transposed gemm": lambda g, out: gemm(g, out, 1),
    "add": binary("QLinearAdd", lambda g: g.source(1, 3, 8, scale=1 / 16, offset=2)),
    "add of a constant": binary("QLinearAdd", constant_operand),
    "mul": binary("QLinearMul", lambda g: g.source(1, 3, 1, scale=1 / 2)),
    "leaky relu": unary("QLinearLeakyRelu", (1, 4, 4, 4), alpha=0.25),
    "sigmoid": unary("QLinearSigmoid", (1, 4, 4, 4)),
    "pool": unary("QLinearAveragePool", (1, 4, 2, 2), **POOL),
    "padded pool": unary("QLinearAveragePool", (1, 4, 3, 3), pads=[1] * 4, count_include_pad=1, **POOL),
    "channels-last pool": unary("QLinearAveragePool", (1, 2, 2, 4), channels_last=1, **POOL),
    "global pool": lambda g, out: g.contrib(
        "QLinearGlobalAveragePool", *g.source(1, 40, 1, 2), *out, shape=(1, 40, 1, 1)
    ),
    "channels-last global pool": unary("QLinearGlobalAveragePool", (1, 1, 1, 4), channels_last=1),
    "concat": concat,
    "concat on one grid": lambda g, out: g.contrib(
        "QLinearConcat", *out, *[g.op("QuantizeLinear", g.input(2, 3), *out), *out] * 2, shape=(2, 6), axis=1
    ),
    "where": where,
}


def by_onnxruntime(model, sample):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.model.SerializeToString(), options)
    return session.run(None, {value.name: data for value, data in zip(model.graph.input, sample)})


def assert_same_as_onnxruntime(model, result):
    for sample in samples(model, 4):
        for have, want in zip(run(result, sample), by_onnxruntime(model, sample), strict=True):
            assert have.dtype == want.dtype
            np.testing.assert_allclose(have, want, rtol=1e-5, atol=1e-6)
    return result


@pytest.mark.parametrize(("dtype", "is_dyadic"), [(np.uint8, True), (np.int8, True), (np.uint8, False)])
@pytest.mark.parametrize("name", OPERATORS)
def test_each_level_is_that_of_the_kernel(name, dtype, is_dyadic):
    g = Quantized(dtype, is_dyadic)
    out = g.grid(1 / 4)
    model = g.model(g.op("DequantizeLinear", OPERATORS[name](g, out), *out), inner_shapes=False)
    converted = assert_same_as_onnxruntime(model, convert(model))
    assert {node.domain for node in converted.graph.node} <= {"", "qonnx.custom_op.general"}
    assert not [op_type for op_type in op_types(converted) if "Linear" in op_type or op_type == "Cast"]
    assert verify(model, converted, samples=8)
    assert convert(converted).model == converted.model
    assert_integer_only(assert_same_as_onnxruntime(model, streamline(model)))


BETWEEN = {
    "MaxPool": lambda g, x: g.op("MaxPool", x, **POOL),
    "Pad": lambda g, x: g.op("Pad", x, ints(0, 0, 1, 0, 0, 0, 0, 2), np.uint8(131)),
    "Resize": lambda g, x: g.op("Resize", x, "", [1, 1, 2, 2]),
    "Split": lambda g, x: g.op("Concat", *g.op("Split", x, axis=1, outputs=2)[::-1], axis=1),
    "Clip": lambda g, x: g.op("Transpose", g.op("Clip", x, np.uint8(131), np.uint8(135)), perm=[0, 1, 3, 2]),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_levels_pass_through_other_operators_without_casts(name):
    g = Quantized()
    middle, out = g.grid(1 / 4), g.grid(1 / 2)
    x = g.op("QLinearConv", *g.source(1, 2, 4, 4), *g.stored(4, 2, 1, 1), *middle)
    y = g.op("QLinearConv", BETWEEN[name](g, x), *middle, *g.stored(2, 4, 2, 2), *out)
    model = g.model(g.op("DequantizeLinear", y, *out), g.op("DequantizeLinear", x, *middle), g.op("ArgMax", y, axis=1))
    assert "Cast" not in op_types(assert_same_as_onnxruntime(model, convert(model)))
    assert_integer_only(assert_same_as_onnxruntime(model, streamline(model)))


def test_integer_inputs_and_outputs_at_opset_10():
    g = Quantized(opset=10)
    x = g.input(1, 2, 4, 4, dtype=np.uint8, datatype="UINT8")
    model = g.model(g.op("QLinearConv", x, *g.grid(1 / 32), *g.stored(3, 2, 3, 3, channels=3), *g.grid(1 / 4)))
    assert "Conv" in op_types(assert_integer_only(assert_same_as_onnxruntime(model, streamline(model))))


def test_a_quantized_table():
    g = Quantized()
    table, scale, zero_point = g.stored(4, 6)
    rows = g.op(
        "DequantizeLinear", g.op("Gather", table, g.input(3, dtype=np.int64, datatype="UINT2")), scale, zero_point
    )
    model = g.model(g.op("MatMul", rows, g.op("DequantizeLinear", *g.stored(6, 2))))
    assert "Cast" not in op_types(assert_integer_only(assert_same_as_onnxruntime(model, streamline(model))))


@pytest.mark.parametrize(
    ("op_type", "shapes"), [("ConvInteger", [(1, 2, 4), (3, 2, 2)]), ("MatMulInteger", [(2, 4), (4, 3)])]
)
def test_integer_sums_that_are_cast_to_floats(op_type, shapes):
    g = Quantized()
    x, _, zero_point = g.source(*shapes[0])
    sums = g.op(op_type, x, g.random.integers(0, 256, shapes[1], np.uint8), zero_point, np.uint8(120))
    floats = g.op("Mul", g.op("Cast", sums, to=TensorProto.FLOAT), 0.01)
    result = assert_integer_only(assert_same_as_onnxruntime(g.model(floats), streamline(g.model(floats))))
    assert op_type.removesuffix("Integer") in op_types(result)
    with pytest.warns(ModelWarning, match="its sums are read as int32"):
        assert op_type in op_types(assert_same_as_onnxruntime(g.model(sums), convert(g.model(sums))))


def test_dynamic_quantization_is_named_with_advice(tmp_path, capsys):
    g = Quantized()
    x, scale, zero_point = g.op("DynamicQuantizeLinear", g.input(2, 4), outputs=3)
    sums = g.op("MatMulInteger", x, g.stored(4, 3)[0], zero_point)
    model = g.model(g.op("Mul", g.op("Cast", sums, to=TensorProto.FLOAT), scale))
    with pytest.warns(ModelWarning, match="'dynamicquantizelinear0' finds its scale at run time.*statically") as caught:
        assert op_types(assert_same_as_onnxruntime(model, convert(model))) == op_types(model)
    assert [warning.category for warning in caught].count(ModelWarning) == 1
    model.save(str(tmp_path / "net.onnx"))
    assert main(["explain", str(tmp_path / "net.onnx")]) == 0
    printed = capsys.readouterr().out
    assert "0 of 1 layers" in printed and "'dynamicquantizelinear0' finds" in printed and "statically" in printed


@pytest.mark.parametrize("name", ["concat", "where"])
def test_a_node_that_lacks_an_input_is_named(name):
    g = Quantized()
    levels = OPERATORS[name](g, g.grid(1 / 4))
    g.nodes[-1].input.pop()
    with pytest.raises(ModelError, match=f"{g.nodes[-1].name}' lacks input"):
        convert(g.model(levels))


@pytest.mark.parametrize("omitted", [[], [""]])
def test_an_omitted_zero_point_is_zero(omitted):
    g = Quantized()
    source = g.source(1, 8)
    whole = g.model(g.contrib("QLinearSigmoid", *source, 1 / 256, np.uint8(0), shape=(1, 8)))
    g.nodes[-1].input[4:] = omitted
    assert_same_as_onnxruntime(whole, convert(g.model(g.nodes[-1].output[0])))
