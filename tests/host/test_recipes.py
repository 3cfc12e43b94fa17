"""The numpy lines for the host's nodes, on graphs in which a Neg stands for the hardware."""

import numpy as np
import pytest

from qonnx_ext.host.routes import routes_of
from tests.helpers.builder import QONNX, Graph, along, ints
from tests.helpers.checks import ROUNDING_MODES, convert, run, samples
from tests.helpers.following import follow
from tests.host.parents import program_of

PER_CHANNEL = along([0.5, 0.03, 0.31], 1, 4)


def traced(model):
    program = program_of(model)
    return routes_of(program), program.names.constants


def quantized_input(*quantizer, **options):
    """The levels of a Quant node, as conversion gives them, channels last."""
    g = Graph()
    user = g.model(g.quant(g.input(1, 3, 4, 5), *quantizer, **options))
    converted = convert(user)
    (node,) = converted.get_nodes_by_op_type("MultiThreshold")
    g = Graph()
    attributes = {a.name: a.s.decode() or a.f for a in node.attribute}
    table = converted.get_initializer(node.input[1])
    levels = g.op("MultiThreshold", g.input(1, 3, 4, 5), table, domain=QONNX, **attributes)
    return user, g.model(g.op("Neg", g.op("Transpose", levels, perm=[0, 2, 3, 1])))


@pytest.mark.parametrize("mode", ROUNDING_MODES)
@pytest.mark.parametrize(("scale", "zero_point"), [(0.25, 0), (1 / 255, 0), (0.0371, 3), (PER_CHANNEL, 0)])
def test_an_input_recipe_is_exact_on_ties_too(mode, scale, zero_point):
    _, parent = quantized_input(scale, zero_point, mode=mode)
    (stream, _), constants = traced(parent)
    ties = np.float32(np.random.default_rng(0).integers(-24, 24, (1, 3, 4, 5)) * np.float32(scale) / 2)
    for x in (ties, np.nextafter(ties, np.float32(-9)), np.nextafter(ties, np.float32(9)), *samples(parent, 1)[0]):
        assert np.array_equal(-follow(stream.recipe, x, constants), run(parent, [x])[0])
    assert (stream.layout, stream.tensor, stream.is_users) == ("NHWC", "x0", True)


@pytest.mark.parametrize(("scale", "zero_point"), [(1 / 255, 0), (0.0371, 3), (PER_CHANNEL, 0)])
def test_an_inputs_scale_and_offset_give_the_users_quantized_floats(scale, zero_point):
    user, parent = quantized_input(scale, zero_point)
    (stream, _), constants = traced(parent)
    ((x,),) = samples(parent, 1)
    floats = stream.meaning.factor * follow(stream.recipe, x, constants) + stream.meaning.addend
    np.testing.assert_allclose(floats.transpose(0, 3, 1, 2), run(user, [x])[0], rtol=1e-5, atol=1e-6)


def test_a_plain_quantizer_is_told_by_its_scale_and_needs_no_file():
    (stream, _), constants = traced(quantized_input(1 / 255, 0, 8, signed=0)[1])
    assert (stream.recipe[0], constants) == ("x = np.round(x / 0.003921569).clip(0, 255)", {})


def test_the_filling_of_a_table_does_not_hide_its_scale():
    g = Graph()
    table = [[-np.inf, -np.inf, -0.25, np.nextafter(np.float32(0.25), np.float32(1)), 0.75, np.inf, np.inf]]
    levels = g.op("MultiThreshold", g.input(1, 4), table, domain=QONNX, out_dtype="INT3", out_bias=-3.0)
    assert traced(g.model(g.op("Neg", levels)))[0][0].recipe == ["x = np.round(x / 0.5).clip(-1, 2)"]


def test_uneven_thresholds_have_no_scale():
    g = Graph()
    levels = g.op("MultiThreshold", g.input(1, 4), [[-1, 0, 5]], domain=QONNX, out_dtype="UINT2")
    (stream, _), constants = traced(g.model(g.op("Neg", levels)))
    assert stream.meaning is None
    assert follow(stream.recipe, np.float32([[-2, -1, 4, 5]]), constants).tolist() == [[0, 1, 2, 3]]


ENDINGS = {
    "scaled": lambda g, x: g.op("Add", g.op("Mul", PER_CHANNEL, x), 0.7),
    "reversed operands": lambda g, x: g.op("Sub", 3, g.op("Div", g.op("Sub", x, PER_CHANNEL), 7)),
    "flattened": lambda g, x: g.op("Mul", g.op("Flatten", x), g.normal(60)),
    "reciprocal": lambda g, x: g.op("Div", 2, x),
    "softmax": lambda g, x: g.op("Softmax", g.op("Mul", x, 40), axis=1),
    "log softmax": lambda g, x: g.op("LogSoftmax", x, axis=2),
    "functions": lambda g, x: g.op("Relu", g.op("Tanh", g.op("Sigmoid", x))),
    "wide quantizer": lambda g, x: g.quant(x, 0.001, 5, bits=12),
    "cast": lambda g, x: g.op("Cast", x, to=7),
}


@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("ending", ENDINGS)
def test_an_output_recipe_gives_the_hosts_floats(ending, opset):
    g = Graph(opset)
    parent = g.model(ENDINGS[ending](g, g.op("Transpose", g.op("Neg", g.input(1, 4, 5, 3)), perm=[0, 3, 1, 2])))
    (_, stream), constants = traced(parent)
    ((x,),) = samples(parent, 1)
    (wanted,) = run(parent, [x])
    np.testing.assert_allclose(follow(stream.recipe, -x, constants), wanted, rtol=1e-4, atol=1e-6)
    assert stream.is_rounded == (ending == "wide quantizer")
    if ending in ("scaled", "reversed operands", "flattened"):
        floats = stream.meaning.factor * -x + stream.meaning.addend
        np.testing.assert_allclose(floats.transpose(0, 3, 1, 2).reshape(wanted.shape), wanted, rtol=1e-5, atol=1e-6)


def test_a_recipe_ends_where_the_host_does_more_and_forks_with_the_graph():
    g = Graph()
    source = g.op("Cos", g.input(1, 6))
    scaled = g.op("Mul", g.op("Neg", g.op("Reshape", source, ints(1, 2, 3))), 2)
    logits = g.op("Add", scaled, 1)
    streams, _ = traced(g.model(g.op("Sin", scaled), logits))
    assert [(s.tensor, s.is_users, len(s.recipe)) for s in streams] == [
        (source, False, 1),
        (scaled, False, 1),
        (logits, True, 2),
    ]
