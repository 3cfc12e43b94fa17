"""Thresholds and unequal-scale sums, over every integer input that they can get."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qonnx_ext.scales.ratios import simplest_fraction
from tests.helpers.builder import Graph
from tests.helpers.checks import assert_same_function, is_integer, op_types, run, streamline


def per_channel(*values):
    return np.reshape(values, (-1, 1, 1))


def written_out_gelu(g, x):
    return g.op("Mul", g.op("Mul", x, g.op("Add", g.op("Erf", g.op("Div", x, 2**0.5)), 1)), 0.5)


def written_out_tanh_gelu(g, x):
    inner = g.op("Mul", g.op("Add", x, g.op("Mul", g.op("Pow", x, 3), 0.044715)), 0.7978846)
    return g.op("Mul", g.op("Mul", 0.5, x), g.op("Add", 1, g.op("Tanh", inner)))


ACTIVATIONS = {
    **{
        name: lambda g, x, name=name: g.op(name, x)
        for name in (
            "Relu",
            "Sigmoid",
            "HardSigmoid",
            "Tanh",
            "Selu",
            "Elu",
            "Softplus",
            "HardSwish",
            "Gelu",
            "Mish",
            "Abs",
        )
    },
    "none": lambda g, x: x,
    "ReLU6": lambda g, x: g.op("Clip", x, 0, 6),
    "LeakyRelu": lambda g, x: g.op("LeakyRelu", x, alpha=0.1),
    "PRelu": lambda g, x: g.op("PRelu", x, per_channel(0.2, 0, 1.5, 0.01)),
    "PRelu with a negative slope": lambda g, x: g.op("PRelu", x, per_channel(0.2, -0.3, 0, -1)),
    "SiLU": lambda g, x: g.op("Mul", x, g.op("Sigmoid", x)),
    "HardSwish by HardSigmoid": lambda g, x: g.op("Mul", g.op("HardSigmoid", x, alpha=1 / 6), x),
    "HardSwish by Clip": lambda g, x: g.op("Div", g.op("Mul", x, g.op("Clip", g.op("Add", x, 3), 0, 6)), 6),
    "GELU by Erf": written_out_gelu,
    "GELU by Tanh": written_out_tanh_gelu,
}


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize(
    "quantizer",
    [{"scale": 0.11}, {"scale": 0.023, "bits": 8, "signed": 0, "zero_point": 17}, {"bits": 1, "zero_point": 0.5}],
)
def test_any_chain_folds_into_thresholds(name, quantizer):
    g = Graph(opset=20)
    accumulators = np.tile(np.arange(-1024, 1024, dtype=np.float32), (1, 4, 1, 1))
    x = g.op(
        "Add",
        g.op("Mul", g.input(*accumulators.shape, datatype="INT11"), per_channel(0.0061, -0.0043, 0, 0.019)),
        g.normal(4, 1, 1),
    )
    model = g.model(g.quant(ACTIVATIONS[name](g, x), **quantizer))
    result = streamline(model)
    assert all(is_integer(result, node.input) for node in result.get_nodes_by_op_type("MultiThreshold"))
    assert set(op_types(result)) <= {"MultiThreshold", "Sub", "Mul", "Add"}
    assert_same_function(model, result, [[accumulators]])


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("seed", range(4))
def test_a_sum_of_unequal_scales_gives_the_levels_of_exact_arithmetic(bits, seed):
    g = Graph(seed=seed)
    pairs = np.array(list(itertools.product(range(-(2 ** (bits - 1)), 2 ** (bits - 1)), range(2**bits))), np.float32)
    a, b = pairs.T.reshape(2, 1, 1, 1, -1).copy()
    scale_a, scale_b, step = (np.float32(g.random.uniform(0.1, 1)) for _ in range(3))
    scale_b *= (-1) ** seed
    total = g.op(
        "Add",
        g.op("Mul", g.input(*a.shape, datatype=f"INT{bits}"), scale_a),
        g.op("Mul", g.input(*b.shape, datatype=f"UINT{bits}"), scale_b),
    )
    result = streamline(g.model(g.quant(total, step, bits=bits)))
    assert result.get_tensor_datatype(result.get_nodes_by_op_type("MultiThreshold")[0].input[0]).is_integer()
    rounded_once = (a.astype(float) * float(scale_a) + b.astype(float) * float(scale_b)).astype(np.float32)
    levels = np.clip(np.rint(rounded_once / step), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    np.testing.assert_array_equal(run(result, [a, b])[0], levels * step)


@given(st.floats(2**-10, 2**10, width=32), st.booleans(), st.integers(1, 40))
def test_the_fraction_orders_all_sums_as_the_ratio_does(magnitude, negative, order):
    ratio = -magnitude if negative else magnitude
    p, q, exact = simplest_fraction(ratio, order)
    assert exact == (Fraction(ratio).denominator <= order)
    assert 0 < q <= 2 * order
    for steps in range(1, max(q, order + 1)):
        assert (Fraction(p * steps, q) // 1, -Fraction(p * steps, q) // 1) == (
            Fraction(ratio) * steps // 1,
            -Fraction(ratio) * steps // 1,
        )
