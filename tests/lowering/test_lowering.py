import pytest

from qonnx_ext.report.forecast import forecast
from tests.helpers import networks
from tests.helpers.builder import Graph, ints
from tests.helpers.checks import assert_same_function, lower, op_types


@pytest.mark.parametrize("make", networks.NETWORKS, ids=lambda make: make.__name__)
def test_a_network_is_lowered_with_nothing_in_the_way(make):
    model = networks.network(make)
    assert "Conv" not in op_types(assert_same_function(model, lower(model)))
    found = forecast(model)
    assert found.builds and not found.notes, found


def test_transposes_are_left_only_at_the_ends():
    types = op_types(lower(networks.network(networks.residual_on_an_accumulator)))
    assert [index for index, op_type in enumerate(types) if op_type == "Transpose"] == [1, len(types) - 1]


def test_a_flatten_and_a_channel_shuffle_go_into_the_weights():
    for make in (networks.signal, networks.channel_shuffle):
        assert op_types(lower(networks.network(make))).count("Transpose") <= 2


@pytest.mark.parametrize("fuses_thresholds", [False, True])
def test_bipolar_thresholds_stay_bipolar_only_inside_a_layer(fuses_thresholds):
    g = Graph()
    model = g.model(g.dense(g.bipolar(g.dense(g.quant(g.input(1, 4)), 4)), 2))
    result = assert_same_function(model, lower(model, standalone_thresholds=not fuses_thresholds))
    datatype = result.get_tensor_datatype(result.get_nodes_by_op_type("MultiThreshold")[1].output[0]).name
    assert datatype == ("BIPOLAR" if fuses_thresholds else "INT2")


def test_two_bipolar_factors_become_an_xnor_layer_that_feeds_its_thresholds_directly():
    types = op_types(lower(networks.network(networks.xnor_into_a_narrow_quantizer)))
    assert types == [
        "MultiThreshold",
        "MatMul",
        "MultiThreshold",
        "XnorPopcountMatMul",
        "MultiThreshold",
        "MatMul",
        "Mul",
    ]


def test_an_order_that_no_single_transpose_gives_does_not_bring_the_original_layer_back():
    g = Graph()
    regrouped = g.op("Reshape", networks.stem(g, 3, 2), ints(1, 6, 2, 2))
    model = networks.head(g, g.conv(regrouped, 2))
    assert "Conv" not in op_types(assert_same_function(model, lower(model)))


def test_a_bipolar_input_stays_one_bit_wide_before_ternary_weights():
    g = Graph()
    model = g.model(g.dense(g.input(1, 8, datatype="BIPOLAR"), 4, scale=0.4, bits=2, narrow=1))
    assert assert_same_function(model, lower(model)).get_tensor_datatype("x0").name == "BIPOLAR"
