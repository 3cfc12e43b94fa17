"""The plan, its datatypes and its folding, for each target. No FINN is needed."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qonnx_ext
from qonnx_ext import ModelError, pipelines
from qonnx_ext.graph.exchange import close_model, open_model
from qonnx_ext.graph.values import attribute, constant_of, datatype_of, inputs_of, is_finn_layer, set_attributes
from qonnx_ext.hardware.datatypes import set_datatypes
from qonnx_ext.hardware.design import Design
from qonnx_ext.hardware.folding import hold_to_constraints
from qonnx_ext.hardware.layers.window import Axis, SlidingWindow
from qonnx_ext.hardware.requantization import fit_requant
from qonnx_ext.hardware.selection.obstacles import why_on_host
from qonnx_ext.ops.multithreshold import ThresholdTable
from qonnx_ext.ops.ranges import Range
from qonnx_ext.targets import FINN_DEV, FINN_MAIN, FINN_PLUS, TARGETS, Options
from tests.helpers import networks
from tests.helpers.builder import QONNX, Graph, ints
from tests.helpers.checks import assert_same_function, lower, lower_streamlined, op_types, streamline
from tests.helpers.plans import hardware, kinds, layers


def dense_with(weights, source=lambda g: g.quant(g.input(1, 4))):
    g = Graph()
    return g.model(g.op("MatMul", source(g), g.quant(np.array(weights, float), 1)))


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize("make", networks.NETWORKS, ids=lambda make: make.__name__)
def test_a_plan_uses_only_the_targets_layers_and_each_stream_has_one_reader(make, target):
    if target is FINN_MAIN and make in (networks.gate_and_padded_pixel, networks.upsampled):
        pytest.skip("FINN main can neither multiply two streams nor upsample an oblong image")
    editor = hardware(networks.network(make), target=target)
    assert set(kinds(editor)) <= target.layers
    for value in (value for node in layers(editor) for value in node.outputs):
        readers = [reader for reader, _ in value.uses()]
        assert not any(map(is_finn_layer, readers)) or (len(readers) == 1 and not value.is_graph_output())
    typed = close_model(editor).model
    set_datatypes(editor, Options(target))
    editor.prune()
    assert [node.attribute for node in close_model(editor).graph.node] == [node.attribute for node in typed.graph.node]


@pytest.mark.parametrize("make", networks.NETWORKS, ids=lambda make: make.__name__)
def test_lowering_again_changes_no_node(make):
    once = lower(networks.network(make))
    assert sorted(op_types(lower_streamlined(once))) == sorted(op_types(once))


@pytest.mark.parametrize(
    ("values", "datatype"), [((0, 1), "UINT2"), ((-1, 0), "INT2"), ((0, 0), "UINT2"), ((-1, 1), "BIPOLAR")]
)
def test_weights_take_one_bit_only_if_they_are_bipolar(values, datatype):
    (layer,) = layers(hardware(dense_with([values] * 2 + [values[::-1]] * 2)))
    assert attribute(layer, "weightDataType") == datatype


def test_a_one_bit_unsigned_input_is_not_taken_for_bipolar():
    (layer,) = layers(hardware(dense_with([[3], [1], [2], [0]], lambda g: g.input(1, 4, datatype="BINARY"))))
    assert attribute(layer, "inputDataType") == datatype_of(layer.inputs[0]) == "UINT2"


def test_an_xnor_layer_can_count_all_its_inputs():
    g = Graph()
    counted = g.op("MatMul", g.bipolar(g.input(1, 128)), g.bipolar(g.normal(128, 4)))
    layer = layers(hardware(g.model(g.dense(g.bipolar(g.op("Add", counted, [-127, 0, 3, 127])), 2))))[0]
    assert attribute(layer, "binaryXnorMode") and Range.of_datatype(datatype_of(layer.inputs[2])).max >= 128
    assert constant_of(layer.inputs[2]).max() == 128


@pytest.mark.parametrize(("image", "kind"), [((4, 4), "GlobalAccPool"), ((2, 4), "Pool"), ((8,), "Pool")])
def test_only_a_square_image_is_summed_by_global_acc_pool(image, kind):
    g = Graph()
    assert kind in kinds(hardware(networks.head(g, g.op("GlobalAveragePool", networks.stem(g, *image)))))


@pytest.mark.parametrize("narrow", [0, 1])
def test_a_pool_holds_its_lowest_signed_sum(narrow):
    g = Graph()
    x = g.op("AveragePool", g.quant(g.input(1, 2, 4, 4), 0.5, bits=2, narrow=narrow), kernel_shape=[3, 3])
    (layer,) = layers(hardware(g.model(g.conv(g.quant(x, 0.13), 2, kernel=1, pad=0))), "Pool")
    assert Range.of_datatype(datatype_of(layer.outputs[0])).min <= (-9 if narrow else -18)
    assert attribute(layer, "AccumBits") == Range.of_datatype(datatype_of(layer.outputs[0])).bits


def test_finn_main_gets_both_addends_in_one_type():
    g = Graph()
    x = networks.stem(g)
    model = networks.head(g, g.op("Add", x, g.quant(g.conv(x, 4), 0.31, bits=6)))
    (layer,) = layers(hardware(model, target=FINN_MAIN), "AddStreams")
    assert {datatype_of(value) for value in inputs_of(layer)} == {attribute(layer, "inputDataType")} == {"INT6"}


@pytest.mark.parametrize(("target", "is_narrower"), [(FINN_PLUS, True), (FINN_MAIN, False)])
def test_finn_main_gets_thresholds_as_wide_as_a_signed_input(target, is_narrower):
    g = Graph()
    model = g.model(g.dense(g.quant(g.dense(g.quant(g.input(1, 16), bits=8), 4), 0.26, bits=2), 2))
    editor = hardware(model, target=target, standalone_thresholds=True)
    (layer,) = layers(editor, "Thresholding")
    layer.op_type, layer.domain = "Thresholding_rtl", f"{layer.domain}.rtl"
    set_datatypes(editor, Options(target=target))
    inputs, thresholds = (Range.of_datatype(datatype_of(value)) for value in inputs_of(layer))
    assert (thresholds.bits < inputs.bits) == is_narrower


@pytest.mark.parametrize(("target", "style"), [(FINN_PLUS, None), (FINN_MAIN, "hls")])
def test_finn_main_gets_no_rtl_mvau(target, style):
    g = Graph()
    (layer,) = layers(hardware(g.model(g.dense(g.quant(g.input(1, 8)), 4)), target=target), "MVAU")
    assert attribute(layer, "preferred_impl_style") == style


def test_finn_main_gets_company_for_a_layer_that_it_would_drop():
    assert kinds(hardware(networks.network(networks.separate_towers), target=FINN_MAIN)).count("ChannelwiseOp") == 1


def test_an_uneven_split_does_not_use_the_split_layer():
    g = Graph()
    first, second = g.op("Split", networks.stem(g), ints(1, 3), axis=1, outputs=2)
    assert "StreamingSplit" not in kinds(hardware(g.model(g.conv(first, 2), g.conv(second, 2))))


@pytest.mark.parametrize(("bits", "keeps", "stands_alone"), [(4, False, False), (5, False, True), (5, True, False)])
def test_tables_above_four_bits_stand_alone_unless_a_file_names_the_layers(bits, keeps, stands_alone):
    g = Graph()
    model = g.model(g.dense(g.act(g.batchnorm(g.dense(g.quant(g.input(1, 8)), 4)), 0.07, bits), 2))
    assert ("Thresholding" in kinds(hardware(model, keeps_stock_layers=keeps))) == stands_alone


@pytest.mark.parametrize(("groups", "width"), [(2, 8), (4, 4), (8, 16)])
def test_a_grouped_convolution_stores_no_zeros(groups, width):
    g = Graph()
    model = g.model(g.conv(g.quant(g.input(1, 8, 3, 3)), width, group=groups))
    assert_same_function(model, lower(model))
    weights = [constant_of(node.inputs[1]) for node in layers(hardware(model)) if node.op_type in ("MVAU", "VVAU")]
    assert sum(matrix.size for matrix in weights) == width * 9 * 8 // groups


@settings(max_examples=30)
@given(st.lists(st.tuples(*(st.integers(1, 4),) * 3, *(st.integers(0, 2),) * 2), min_size=1, max_size=2))
def test_the_subpixel_form_equals_the_transposed_convolution(axes):
    sizes, kernel, strides, begins, ends = map(list, zip(*axes))
    ends = [min(end, k - 1) for end, k in zip(ends, kernel)]
    sizes = [size + 2 for size in sizes]
    g = Graph()
    x = g.op(
        "ConvTranspose", g.quant(g.input(1, 2, *sizes)), g.weights(2, 3, *kernel), strides=strides, pads=begins + ends
    )
    model = g.model(g.conv(g.quant(g.batchnorm(x), 0.37), 2, kernel=1, pad=0))
    assert_same_function(model, lower(model))


def test_a_transposed_convolution_multiplies_no_zeros():
    g = Graph()
    x = g.op("ConvTranspose", networks.stem(g, 8, 8), g.weights(4, 4, 4, 4), strides=[2, 2], pads=[1] * 4)
    model = networks.head(g, x)

    def products(editor):
        return sum(layer.outputs[0].size * layer.terms for layer in Design.of(layers(editor, "MVAU")).layers)

    assert products(hardware(model)) < products(hardware(model, keeps_stock_layers=True)) / 2


def test_an_hls_mvau_gets_the_simd_that_its_width_needs():
    g = Graph()
    editor = hardware(g.model(g.dense(g.quant(g.input(1, 3 * 1031)), 1)))
    (change,) = hold_to_constraints(editor, FINN_PLUS)
    assert "SIMD=1031" in change and not hold_to_constraints(editor, FINN_PLUS)
    set_attributes(layers(editor)[0], {"SIMD": 4})
    with pytest.raises(ModelError, match="must divide 3093"):
        hold_to_constraints(editor, FINN_PLUS)


@given(*(st.integers(1, 12),) * 3, st.integers(1, 3))
def test_a_workable_axis_has_the_same_windows(size, kernel, stride, dilation):
    axis = Axis(size + (kernel - 1) * dilation, kernel, stride, dilation)
    workable = axis.workable()
    assert workable.outputs == axis.outputs and workable.stride <= workable.size < 2 * workable.used


def test_sliding_windows_that_simulation_showed_wrong_are_known():
    narrow = SlidingWindow(Axis(9, 3, 2, 1), Axis(3, 3, 1, 1), 6, is_depthwise=False)
    skipping = SlidingWindow(Axis(6, 1, 2, 1), Axis(6, 2, 1, 1), 6, is_depthwise=True)
    assert [narrow.works(6, parallel) for parallel in (False, True)] == [True, False]
    assert [skipping.works(3, parallel) for parallel in (False, True)] == [False, True]


@given(st.integers(0, 1000))
def test_the_range_of_a_difference_of_tables_is_exact(seed):
    random = np.random.default_rng(seed)
    rising, falling = (
        ThresholdTable.of_vectors(np.sort(random.integers(-9, 9, (2, n)), axis=1), -n // 2) for n in (7, 3)
    )
    found = np.array([rising.level(np.array(x)) - falling.level(np.array(x)) for x in range(-5, 7)])
    bounds = rising.range_of_difference(falling, Range.between(-5, 6))
    assert (bounds.min, bounds.max) == (found.min(), found.max())


@settings(max_examples=30)
@given(st.integers(0, 1000), st.sampled_from([0, 0.3]))
def test_the_error_of_a_requant_is_that_over_every_input(seed, bend):
    random, inputs = np.random.default_rng(seed), Range.between(-400, 500)
    steps = np.arange(63) ** (1 + bend) * random.uniform(0.4, 9, (3, 1)) + random.uniform(-450, 0, (3, 1))
    table = ThresholdTable.of_vectors(steps.astype(np.float32), -32).for_integers(inputs)
    line, x = fit_requant(table, inputs, Range.between(-32, 31)), np.arange(-400, 501)
    actual = np.abs(line.levels(x[None]) - np.stack([table.level(value) for value in x], axis=1)).max()
    assert actual <= line.largest_error(table, inputs) and (bend or line.largest_error(table, inputs) == 0)


def test_several_labels_are_chosen_among_values_above_the_lowest_of_their_type():
    g = Graph()
    model = g.model(g.op("TopK", g.act(g.dense(g.quant(g.input(1, 4)), 5)), ints(3), outputs=2)[1])
    for target in TARGETS.values():
        (layer,) = layers(hardware(model, target=target), "LabelSelect")
        assert attribute(layer, "inputDataType") == "INT5"


def test_layer_normalization_gets_its_epsilon_by_a_scale_before_it():
    g = Graph(17)
    normalized = g.op("LayerNormalization", g.dense(g.quant(g.input(1, 8), 1), 4, scale=0.5), np.ones(4), epsilon=0.4)
    editor = hardware(g.model(g.dense(g.quant(normalized), 2)))
    (scaling,), (layer,) = layers(editor, "ElementwiseMul"), layers(editor, "LayerNorm")
    assert attribute(layer, "epsilon") == 1e-5 / 16
    assert constant_of(scaling.inputs[1]).item() == pytest.approx(0.5 * math.sqrt(1e-5 / 16 / 0.4))


@pytest.mark.parametrize(("stuck_at", "pad", "channels"), [(-9, 1, 6), (9, 0, 6), (9, 1, 8)])
@pytest.mark.parametrize("flattens", [False, True])
def test_a_stuck_channel_is_folded_into_the_next_layer_unless_padding_would_tell(stuck_at, pad, channels, flattens):
    g = Graph()
    is_live = np.array([1, 0, 1, 1, 1, 1, 0, 1.0]).reshape(8, 1, 1)
    x = g.op("Add", g.op("Mul", g.conv(g.quant(g.input(1, 2, 6, 6)), 8), is_live), (1 - is_live) * stuck_at)
    x = g.op("MaxPool", g.act(x, 0.31), kernel_shape=[2, 2], strides=[2, 2])
    x = g.dense(g.op("Flatten", x), 3) if flattens else g.conv(x, 3, pad=pad)
    model = g.model(g.quant(x, 0.53, bits=6))
    assert_same_function(model, lower(model))
    first, second = layers(hardware(model), "MVAU")
    assert attribute(first, "MH") == attribute(second, "MW") // 9 == (6 if flattens else channels)


@pytest.mark.parametrize(("scale", "between"), [(0.0103, []), (0.0625, ["ElementwiseMul", "ElementwiseAdd"])])
def test_a_wide_quantizer_is_one_layer_unless_it_rounds_ties_to_even(scale, between):
    g = Graph()
    model = g.model(g.dense(g.quant(g.dense(g.quant(g.input(1, 8)), 4, scale=0.125), scale, bits=12), 2))
    assert kinds(hardware(model)) == ["MVAU", *between, "Requant", "MVAU"]


def on_rows(g, *shape):
    return g.act(g.dense(g.quant(g.input(*shape)), 4))


@pytest.mark.parametrize(
    "make",
    [
        lambda g: g.dense(g.op("Reshape", on_rows(g, 6, 5), ints(1, 24)), 3),
        lambda g: g.dense(g.op("Reshape", on_rows(g, 1, 5), ints(2, 2)), 3),
        lambda g: g.dense(on_rows(g, 3, 2, 5), 3),
        lambda g: g.dense(g.op("Add", on_rows(g, 3, 5), g.quant(g.input(3, 4))), 3),
        lambda g: g.dense(g.quant(g.input(3, 5, datatype="UINT8"), 9), 3),
        lambda g: g.op("TopK", on_rows(g, 3, 5), ints(1), outputs=2)[1],
        lambda g: g.dense(g.op("Gather", g.weights(8, 4), g.input(5, dtype=np.int64, datatype="UINT3")), 2),
        lambda g: g.quant(g.input(2, 3, 4, 4, datatype="INT8"), 9),
        lambda g: g.op("Add", g.input(3, 5, datatype="UINT4"), g.input(3, 5, datatype="UINT4")),
        lambda g: g.op("Sub", g.input(1, 5, datatype="UINT4"), g.input(1, 5, datatype="INT3")),
    ],
)
@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_streams_to_and_from_the_host_have_a_batch_of_one(make, target):
    g = Graph()
    model = g.model(make(g))
    assert_same_function(model, lower(model, target=target))
    streams = Design.of(hardware(model, target=target).graph).streams
    assert {stream.tensor.shape[0] for stream in streams if not (stream.writer and stream.reader)} == {1}


def test_a_lowered_model_is_not_lowered_again_and_keeps_the_causes(monkeypatch):
    g = Graph()
    pooled = g.op("MaxPool", networks.stem(g, 6, 6), kernel_shape=[2, 2], dilations=[2, 2])
    editor = open_model(lower(g.model(g.conv(pooled, 2))))
    monkeypatch.delattr(pipelines, "lower")
    assert "no dilation" in " ".join(map(str, pipelines.plan_for(editor, Options()).refusals.values()))


def test_each_node_on_the_host_says_why():
    g = Graph()
    editor = open_model(streamline(g.model(g.op("Sin", g.conv(g.quant(g.input(1, 2, 4, 4)), 2)))))
    pipelines.convert_to_hardware(editor, Options())
    assert {node.op_type: why_on_host(node) for node in editor.graph if not is_finn_layer(node)} == {
        "MultiThreshold": "it quantizes floats, so that the hardware takes integers",
        "Transpose": "it only reorders, between your layout and the stream's",
        "Mul": "it turns the hardware's integers into floats",
        "Sin": "FINN has no layer for it",
    }


def assert_hardware_computes(model, editor, target=FINN_PLUS):
    hold_to_constraints(editor, target)
    assert qonnx_ext.verify(model, close_model(editor), samples=4).equivalent


@pytest.mark.parametrize("target", [FINN_PLUS, FINN_DEV], ids=lambda target: target.name)
@pytest.mark.parametrize("shape", [(1, 1031), (1, 2, 1031), (1, 2 * 1031), (1, 2053)])
def test_vectors_that_no_simd_divides_are_padded(shape, target):
    g = Graph()
    model = g.model(g.dense(g.quant(g.input(*shape), 0.02, bits=8), 2))
    editor = hardware(model, target=target)
    assert shape[-1] < attribute(layers(editor)[-1], "MW") < shape[-1] + 32
    assert_hardware_computes(model, editor, target)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (lambda g: g.quant(g.input(1, 1031), bits=8), "no folding suits"),
        (lambda g: g.op("Flatten", networks.stem(g, 33, 33, channels=2)), "at most 1024 pixels"),
    ],
)
def test_the_plan_refuses_what_finn_main_could_not_fold(source, cause):
    g = Graph()
    editor = open_model(streamline(g.model(g.dense(source(g), 2))))
    assert cause in " ".join(map(str, pipelines.plan_for(editor, Options(FINN_MAIN)).refusals.values()))


@pytest.mark.parametrize(("kernel", "bits", "shift", "kept_bits"), [(3, 2, 2, 4), (3, 3, 3, 4), (2, 2, 3, 2)])
def test_a_truncating_pool_whose_sums_finn_would_not_hold_sums_and_shifts_apart(kernel, bits, shift, kept_bits):
    g = Graph()
    x = g.quant(g.input(1, 2, 6, 6), 0.125, bits=bits)
    sums = g.op("Mul", g.op("AveragePool", x, kernel_shape=[kernel] * 2, strides=[kernel] * 2), float(kernel**2))
    pooled = g.op("Trunc", sums, 0.125, 0, kept_bits + shift, kept_bits, domain=QONNX, rounding_mode="FLOOR")
    model = g.model(g.conv(pooled, 2))
    editor = hardware(model)
    set_datatypes(editor, Options())
    summing, shifting = layers(editor, "Pool")
    assert (attribute(summing, "Size"), attribute(shifting, "Size")) == (0, shift)
    assert -(2 ** (attribute(summing, "AccumBits") - 1)) <= -(2 ** (bits - 1)) * kernel**2
    assert_hardware_computes(model, editor)
