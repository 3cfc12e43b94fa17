import numpy as np
import pytest

from qonnx_ext import ConvertQONNXtoFINN, ModelWarning
from tests.helpers.builder import QONNX, Graph, along
from tests.helpers.checks import (
    ROUNDING_MODES,
    assert_same_function,
    convert,
    needs_trunc_2,
    op_types,
    run,
    samples,
    streamline,
)


def on_and_beside_steps(scale):
    """Quarter steps across a 4-bit range and beyond, each with its three float32 neighbours on both sides."""
    points = [(np.arange(-80, 81) / 4 * scale).astype(np.float32)]
    for direction in (np.inf, -np.inf):
        points += [points[0]]
        for _ in range(3):
            points += [np.nextafter(points[-1], np.float32(direction))]
    return np.concatenate(points)[None]


def thresholded(model, given=None):
    """The conversion is exact to the bit."""
    result = assert_same_function(
        model, convert(model), given or samples(model, grid=1 / 16) + samples(model), exact=True
    )
    assert not {"Quant", "BipolarQuant", "Trunc"} & set(op_types(result))
    return result


def attributes(model):
    (node,) = model.get_nodes_by_op_type("MultiThreshold")
    found = {a.name: a.s.decode() or a.f for a in node.attribute}
    return found["out_dtype"], found["out_bias"], model.get_initializer(node.input[1]).shape[1]


@pytest.mark.parametrize("mode", ROUNDING_MODES)
@pytest.mark.parametrize("scale", [0.25, 0.0371, -0.3])
@pytest.mark.parametrize(("signed", "zero_point"), [(1, 0), (0, 0), (1, -3), (0, 2.5)])
def test_every_rounding_mode_on_and_beside_every_step(mode, scale, signed, zero_point):
    g, x = Graph(), on_and_beside_steps(scale)
    thresholded(g.model(g.quant(g.input(*x.shape), scale, zero_point, signed=signed, mode=mode)), [[x]])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"bits": 8}, ("INT8", -128, 255)),
        ({"bits": 4, "narrow": 1}, ("INT4", -7, 14)),
        ({"bits": 4, "signed": 0}, ("UINT4", 0, 15)),
        ({"bits": 4, "signed": 0, "narrow": 1}, ("UINT4", 0, 14)),
        ({"bits": 2, "narrow": 1}, ("INT2", -1, 2)),
        ({"bits": 1, "signed": 0}, ("BINARY", 0, 1)),
        ({"bits": 1}, ("BIPOLAR", -1, 1)),
    ],
)
@pytest.mark.parametrize("scale", [1, 0.3])
def test_the_node_has_the_form_that_hardware_takes(options, expected, scale):
    g, x = Graph(), on_and_beside_steps(scale)
    assert attributes(thresholded(g.model(g.quant(g.input(*x.shape), scale, **options)), [[x]])) == expected


@pytest.mark.parametrize("scale", [1, 0.5, -0.5, [0.5, -2, 3]])
def test_scaled_bipolar(scale):
    g = Graph()
    assert attributes(thresholded(g.model(g.bipolar(g.input(8, 3), scale)))) == ("BIPOLAR", -1, 1)


@pytest.mark.parametrize(("rank", "axis"), [(rank, axis) for rank in range(1, 6) for axis in range(rank)])
def test_per_channel_on_any_of_equal_axes(rank, axis):
    g = Graph()
    scale, zero_point = along([0.25, -0.125, 0.3], axis, rank), along([0, 1, -2], axis, rank)
    thresholded(g.model(g.quant(g.input(*[3] * rank), scale, zero_point)))


def test_scale_and_zero_point_on_different_axes():
    g = Graph()
    thresholded(g.model(g.quant(g.input(2, 2, 2, 2), along([0.1, 0.2], 1, 4), along([0, 1], 3, 4))))


def test_a_bit_width_per_channel():
    g = Graph()
    result = convert(g.model(g.quant(g.input(2, 2), 1, bits=[2, 4])))
    assert run(result, [np.float32([[9, 9], [-9, -9]])])[0].tolist() == [[1, 7], [-2, -8]]


@pytest.mark.parametrize("mode", ["CEIL", "FLOOR", "UP"])
def test_a_sum_of_zero_gives_level_zero_whatever_its_float_noise(mode):
    g = Graph()
    levels = np.array([[a, b, a + b] for a in range(1, 16) for b in range(1, 16)], np.float32)
    source = g.quant(g.input(*levels.shape), 0.1468, bits=5, signed=0)
    sums = g.op("MatMul", source, g.quant(np.array([[1], [1], [-1]]) * 0.471, 0.471))
    (result,) = run(convert(g.model(g.quant(sums, 0.99, mode=mode))), [levels * np.float32(0.1468)])
    assert not result.any()


def test_a_scalar_activation():
    g = Graph()
    thresholded(g.model(g.quant(g.op("ReduceMax", g.input(4), keepdims=0))))


@pytest.mark.parametrize("activation", ["Relu", "Selu"])
@pytest.mark.parametrize(
    "options",
    [{"signed": 0}, {"signed": 1}, {"signed": 0, "narrow": 1}, {"zero_point": 2}, {"bits": 1}, {"scale": -0.25}],
)
def test_relu_and_selu_go_into_the_thresholds_of_any_quantizer(activation, options):
    g = Graph()
    assert activation not in op_types(thresholded(g.model(g.quant(g.op(activation, g.input(1, 64)), **options))))


@pytest.mark.parametrize("as_output", [False, True])
def test_a_relu_with_another_reader_stays_for_that_reader(as_output):
    g = Graph()
    rectified = g.op("Relu", g.input(1, 16))
    quantized = g.quant(rectified, signed=0)
    model = g.model(quantized, rectified) if as_output else g.model(g.op("Add", quantized, rectified))
    assert "Relu" in op_types(thresholded(model))
    assert_same_function(model, streamline(model))


@needs_trunc_2
@pytest.mark.parametrize("mode", ["FLOOR", "ROUND", "CEIL"])
@pytest.mark.parametrize("signed", [0, 1])
def test_average_pooling_with_the_second_version_of_trunc(mode, signed):
    g = Graph()
    pooled = g.op("AveragePool", g.quant(g.input(1, 3, 4, 4), 0.3, signed=signed), kernel_shape=[2, 2], strides=[2, 2])
    model = g.model(
        g.op("Trunc", pooled, 0.075, 0, 6, 0.3, 4, domain=QONNX, rounding_mode=mode, signed=signed, narrow=0)
    )
    assert_same_function(model, streamline(thresholded(model)))


@pytest.mark.parametrize("mode", ["FLOOR", "ROUND"])
@pytest.mark.parametrize("signed", [0, 1])
def test_the_first_version_of_trunc_gets_its_range_from_upstream(mode, signed):
    g = Graph()
    summed = g.op("Mul", g.op("AveragePool", g.quant(g.input(1, 3, 6, 6), 0.3, signed=signed), kernel_shape=[3, 3]), 9)
    model = g.model(g.op("Trunc", summed, 0.3, 0, 8, 4, domain=QONNX, rounding_mode=mode))
    assert_same_function(model, streamline(thresholded(model)))


def test_an_unsaturated_trunc_of_unbounded_floats_stays():
    g = Graph()
    model = g.model(g.op("Trunc", g.input(1, 4), 0.3, 0, 8, 4, domain=QONNX, rounding_mode="FLOOR"))
    with pytest.warns(ModelWarning, match="'trunc0' .* does not saturate"):
        assert op_types(convert(model)) == ["Trunc"]


def test_a_zero_point_that_float32_rounds_stays():
    g = Graph()
    model = g.model(g.quant(g.input(1, 4), zero_point=np.int64(2**24 + 1)))
    with pytest.warns(ModelWarning, match="zero point is too large"):
        assert op_types(convert(model)) == ["Quant"]


def test_wide_quantizers_stay_by_default():
    g = Graph()
    with pytest.warns(ModelWarning, match="9 bits exceed the limit of 8"):
        assert op_types(convert(g.model(g.quant(g.input(1, 4), bits=9)))) == ["Quant"]


def test_the_filter_function_gets_a_model_and_a_node_and_decides():
    g = Graph()
    model = g.model(g.quant(g.dense(g.qdq(g.input(1, 4), 0.25), 4), 0.01, bits=10))

    def only_wide(wrapper, node):
        return wrapper.get_initializer(node.input[3]) > 8

    with pytest.warns(ModelWarning, match="filter function"):
        result = assert_same_function(model, model.transform(ConvertQONNXtoFINN(filter_function=only_wide)))
    assert (op_types(result)[0], attributes(result)[0]) == ("Quant", "INT10")


def test_all_graph_inputs_are_annotated():
    g = Graph()
    result = convert(g.model(g.op("Add", g.input(1, 4), g.op("Gather", g.normal(9), g.input(4, dtype=np.int32)))))
    assert [entry.quant_parameter_tensor_names[0].value for entry in result.graph.quantization_annotation] in (
        ["FLOAT32", "INT32"],
        ["INT32", "FLOAT32"],
    )
