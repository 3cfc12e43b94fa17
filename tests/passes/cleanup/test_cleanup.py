import inspect

import numpy as np
import onnx
import pytest
from onnx import helper
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.custom_op import general
from qonnx.transformation.channels_last import ConvertToChannelsLastAndClean
from qonnx.transformation.general import GiveReadableTensorNames, GiveUniqueNodeNames
from qonnx.util import cleanup as stock

import qonnx_ext
from qonnx_ext import ModelError, ModelWarning, cleanup_model
from tests.helpers.builder import QONNX, Graph, ints
from tests.helpers.checks import assert_outputs, assert_same_function, op_types, run, samples, streamline
from tests.helpers.paths import MODELS


def wiring(model):
    return [(node.name, list(node.input), list(node.output)) for node in model.graph.node]


@pytest.mark.skipif("override_batchsize" in inspect.signature(stock.cleanup).parameters, reason="qonnx 0.3 has others")
@pytest.mark.parametrize("name", ["cleanup", "cleanup_model"])
def test_signatures_are_those_of_stock(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters.values() for module in (qonnx_ext, stock))
    assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in theirs]


@pytest.mark.parametrize("name", ["cnv", "resnet_down"])
def test_names_are_those_of_stock(name):
    model = ModelWrapper(str(MODELS / f"{name}.onnx"))
    result = cleanup_model(model)
    assert wiring(result) == wiring(result.transform(GiveUniqueNodeNames()).transform(GiveReadableTensorNames()))
    assert wiring(result) == wiring(stock.cleanup_model(model))


def test_one_tensor_may_be_both_operands():
    g = Graph()
    x = g.quant(g.input(1, 8))
    model = g.model(g.quant(g.op("Mul", x, x), 0.3))
    assert_same_function(model, streamline(assert_same_function(model, cleanup_model(model))))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_split_of_constants_folds_with_all_its_outputs(axis):
    g = Graph()
    x = g.input(1, 4)
    parts = g.op("Split", g.normal(*[(8, 4), (4, 8)][axis]), axis=axis, outputs=2)
    model = g.model(*(g.op("MatMul", x, g.quant(part)) for part in parts))
    assert op_types(assert_same_function(model, cleanup_model(model))) == ["Quant", "Quant", "MatMul", "MatMul"]


def merge_batch_and_time(batch):
    g = Graph()
    x = g.quant(g.input(batch, 3, 4))
    rows = g.op("Unsqueeze", g.op("Mul", g.op("Gather", g.op("Shape", x), np.int64(0)), np.int64(3)), ints(0))
    merged = g.op("Reshape", x, g.op("Concat", rows, ints(4), axis=0), shape=("rows" if batch == "N" else 3 * batch, 4))
    return g.model(g.dense(merged, 2))


@pytest.mark.parametrize(("size", "batch"), [(5, 5), ("5", 5), ((2, 3, 4), 2), ("(2,3,4)", 2), (np.int64(2), 2)])
def test_shape_arithmetic_on_a_symbolic_batch_folds(size, batch):
    result = cleanup_model(merge_batch_and_time("N"), override_inpsize=size)
    assert sorted(op_types(result)) == ["MatMul", "Quant", "Quant", "Reshape"]
    assert_same_function(merge_batch_and_time(batch), result)


def test_a_symbolic_batch_becomes_one_with_a_warning():
    with pytest.warns(ModelWarning, match="symbolic batch"):
        result = cleanup_model(merge_batch_and_time("N"))
    assert result.get_tensor_shape("global_out") == [3, 2]


def test_other_transformations_leave_a_symbolic_batch():
    result = merge_batch_and_time("N").transform(qonnx_ext.RemoveIdentityOps())
    assert_same_function(merge_batch_and_time(2), cleanup_model(result, override_inpsize=2))


def test_other_symbolic_dimensions_need_the_input_shape():
    g = Graph()
    with pytest.raises(ModelError, match=r"'x0'.*input shape"):
        cleanup_model(g.model(g.op("Relu", g.input(1, 3, "H", "W"))))


@pytest.mark.parametrize("target", [(1, 8), (1, -1), (-1, 8)])
def test_a_static_batch_is_changed_in_activation_reshapes_only(target):
    g = Graph()
    weights = g.op("Reshape", g.weights(16), ints(1, 8, 2))
    model = g.model(g.op("MatMul", g.op("Reshape", g.input(1, 2, 4), ints(*target)), weights))
    rows = [x for (x,) in samples(model, 3)]
    expected = np.concatenate([run(model, [x])[0] for x in rows], axis=1)
    assert_outputs(run(cleanup_model(model, override_inpsize=3), [np.concatenate(rows)]), [expected])


def test_constants_are_not_folded_through_a_quantizer_unless_asked():
    g = Graph()
    model = g.model(g.op("Add", g.input(1, 3), g.op("Add", g.op("Neg", g.weights(3)), g.qdq(g.normal(3), 0.1))))
    assert sorted(op_types(cleanup_model(model))) == sorted(op_types(model))
    assert op_types(assert_same_function(model, cleanup_model(model, preserve_qnt_ops=False))) == ["Add"]


def test_a_conv_bias_is_extracted_with_its_quantizer():
    g = Graph()
    model = g.model(g.conv(g.input(1, 2, 4, 4), 3, bias=[g.weights(3, scale=[0.1, 0.2, 0.3])]))
    result = assert_same_function(model, cleanup_model(model, extract_conv_bias=True))
    assert op_types(result) == ["Quant", "Quant", "Conv", "Add"]


def test_stale_shapes_node_order_and_opset_order_do_not_matter():
    g = Graph()
    output = g.op("Add", g.dense(g.quant(g.input(1, 4)), 3), g.op("Unsqueeze", g.normal(3), ints(0)))
    messy = g.model(output)
    messy.set_tensor_shape("matmul2_0", [7, 7])
    for items in (messy.graph.node, messy.model.opset_import):
        items.reverse()
    result = assert_same_function(g.model(output), cleanup_model(messy))
    assert (result.model.opset_import[0].domain, "Unsqueeze" in op_types(result)) == ("", False)


def test_optional_inputs_may_be_empty_names():
    g = Graph()
    larger = g.op("Resize", g.act(g.input(1, 2, 2, 2)), "", [1, 1, 2, 2], mode="nearest")
    reference = g.model(g.conv(larger, 2))
    g.nodes[-1].input.append("")
    assert_same_function(reference, streamline(cleanup_model(g.model(g.nodes[-1].output[0]))))


def test_registered_custom_operators_pass_through():
    g = Graph(opset=11)
    pooled = g.op(
        "MaxPool",
        g.conv(g.input(1, 2, 4, 4), 3, strides=[1, 1], dilations=[1, 1]),
        kernel_shape=[2, 2],
        strides=[2, 2],
        pads=[0] * 4,
    )
    model = stock.cleanup_model(g.model(pooled)).transform(ConvertToChannelsLastAndClean())
    shapes = [model.get_tensor_shape(node.output[0]) for node in model.graph.node]
    del model.graph.value_info[:]
    result = cleanup_model(model)
    assert "qonnx.custom_op.channels_last" in [node.domain for node in result.graph.node]
    assert [result.get_tensor_shape(node.output[0]) for node in result.graph.node] == shapes


def test_an_unknown_operator_is_named():
    g = Graph()
    with pytest.raises(ModelError, match="Mystery node 'mystery0'"):
        cleanup_model(g.model(g.op("Mystery", g.input(1, 4), domain="some.vendor")))


def test_local_functions_are_inlined():
    g = Graph()
    x = g.input(1, 4)
    model = g.model(g.op("Twice", x, domain="local"))
    body = [helper.make_node("Add", ["a", "a"], ["b"])]
    model.model.functions.append(
        helper.make_function("local", "Twice", ["a"], ["b"], body, [helper.make_opsetid("", 13)])
    )
    assert run(cleanup_model(model), [np.ones((1, 4), np.float32)])[0].tolist() == [[2] * 4]


def test_annotations_and_metadata_survive():
    g = Graph()
    model = g.model(g.op("Relu", g.input(1, 4, datatype="INT8")))
    model.graph.quantization_annotation[0].quant_parameter_tensor_names.add(key="mine", value="kept")
    model.set_metadata_prop("board", "Pynq")
    model.model.doc_string = "about"
    result = cleanup_model(model)
    entries = {entry.key: entry.value for entry in result.graph.quantization_annotation[0].quant_parameter_tensor_names}
    assert entries == {"finn_datatype": "INT8", "mine": "kept"}
    assert (result.get_metadata_prop("board"), result.model.doc_string) == ("Pynq", "about")


@pytest.mark.parametrize(
    ("name", "written"), [("net.onnx", "net_clean.onnx"), ("NET.ONNX", "NET_clean.onnx"), ("net", "net_clean.onnx")]
)
def test_cleanup_writes_beside_the_input_and_never_over_it(tmp_path, name, written):
    original = (MODELS / "mlp.onnx").read_bytes()
    (tmp_path / name).write_bytes(original)
    qonnx_ext.cleanup(tmp_path / name)
    assert (tmp_path / name).read_bytes() == original
    assert ModelWrapper(str(tmp_path / written)).graph.input[0].name == "global_in"


def test_four_thousand_stacked_nodes_hit_no_recursion_limit():
    g = Graph()
    x = g.quant(g.input(1, 2))
    for _ in range(1000):  # the longest path has three times as many nodes as Python allows frames
        x = g.op("Transpose", g.op("Max", g.op("Neg", x), g.op("Relu", x)))
    assert "MultiThreshold" in op_types(streamline(cleanup_model(g.model(x, inner_shapes=False))))


def test_an_empty_input_stays_empty():
    g = Graph()
    model = g.model(g.op("Relu", g.input(0, 3)))
    with pytest.warns(ModelWarning, match="'x0' is empty"):
        assert cleanup_model(model).get_tensor_shape("global_out") == [0, 3]
    assert cleanup_model(model, override_inpsize=2).get_tensor_shape("global_out") == [2, 3]


def test_the_first_output_of_a_node_may_be_omitted():
    g = Graph()
    _, last = g.op("RNN", g.quant(g.input(3, 1, 2)), g.normal(1, 4, 2), g.normal(1, 4, 4), hidden_size=4, outputs=2)
    whole = g.model(last)
    g.nodes[-1].output[0] = ""
    result = streamline(cleanup_model(g.model(last, inner_shapes=False)))
    assert result.get_nodes_by_op_type("RNN")[0].output[0] == ""
    assert qonnx_ext.verify(whole, result)


@pytest.mark.skipif("FloatQuant" not in dir(general), reason="this qonnx has no FloatQuant")
def test_a_float_quantizer_of_a_constant_folds_if_asked():
    g = Graph()
    flags = {"has_inf": 0, "has_nan": 0, "has_subnormal": 1, "saturation": 1, "rounding_mode": "ROUND"}
    weights = g.op("FloatQuant", g.normal(4, 3), 0.5, 2, 1, 1, 6, domain=QONNX, **flags)
    model = g.model(g.op("MatMul", g.input(1, 4), g.quant(g.op("Neg", weights))))
    assert "FloatQuant" in op_types(cleanup_model(model))
    assert op_types(assert_same_function(model, cleanup_model(model, preserve_qnt_ops=False))) == ["MatMul"]


def test_a_quantizer_that_is_not_folded_says_why():
    g = Graph()
    model = g.model(g.op("Add", g.input(1, 3), g.weights(3, bits=2.5)))
    with pytest.warns(ModelWarning, match="'quant0' is not folded: its bit width is fractional"):
        cleanup_model(model, preserve_qnt_ops=False)


@pytest.mark.parametrize("op_type", ["Gelu", "FastGelu", "FusedMatMul"])
def test_operators_of_onnxruntime_pass_through_with_their_shapes(op_type):
    g = Graph()
    operands, shape = ([g.normal(4, 6)], (1, 6)) if op_type == "FusedMatMul" else ([], (1, 4))
    output = g.dense(g.quant(g.op(op_type, g.input(1, 4), *operands, domain="com.microsoft", shape=shape)), 2)
    result = assert_same_function(g.model(output), cleanup_model(g.model(output, inner_shapes=False)))
    assert result.get_tensor_shape(f"{op_type}_0_out0") == list(shape)
    assert_same_function(result, streamline(result))


def test_the_batch_option_of_qonnx_0_3_works_after_install():
    with qonnx_ext.install():
        result = stock.cleanup_model(merge_batch_and_time("N"), override_batchsize=2)
    assert_same_function(merge_batch_and_time(2), result)


def test_a_split_into_many_parts_keeps_its_shapes():
    g = Graph()
    parts = g.op("Split", g.input(1, 81), ints(2, *[1] * 79), axis=1, outputs=80)
    result = cleanup_model(g.model(g.op("Neg", g.op("Concat", *parts[::-1], axis=1)), inner_shapes=False))
    assert result.get_tensor_shape("Concat_0_out0") == [1, 81]


def test_a_constant_node_with_an_omitted_output_is_folded():
    g = Graph()
    _, last = g.op("RNN", g.normal(3, 1, 2), g.normal(1, 4, 2), g.normal(1, 4, 4), hidden_size=4, outputs=2)
    output = g.op("Add", g.input(1, 1, 4), last)
    whole = g.model(output)
    g.nodes[0].output[0] = ""
    assert op_types(assert_same_function(whole, cleanup_model(g.model(output, inner_shapes=False)))) == ["Add"]


def test_string_constants_pass_through():
    g = Graph()
    labels = g.op("Reshape", np.array(["cat", "dog"], object), ints(2, 1))
    outputs = [g.op("Gather", labels, g.op("ArgMax", g.input(2))), g.op("Concat", labels, labels, axis=1)]
    assert op_types(streamline(g.model(*outputs))).count("Concat") == 1


@pytest.mark.filterwarnings("error")
def test_a_trailing_zipmap_keeps_its_type():
    g = Graph()
    scores = g.dense(g.quant(g.input(1, 4)), 2)
    maps = g.op("Identity", g.op("ZipMap", scores, domain="ai.onnx.ml", classlabels_strings=["cat", "dog"]))
    entry = onnx.helper.make_map_type_proto(onnx.TensorProto.STRING, onnx.helper.make_tensor_type_proto(1, []))
    g.types[maps] = onnx.helper.make_sequence_type_proto(entry)
    result = streamline(cleanup_model(g.model(maps, inner_shapes=False)))
    assert op_types(result) == ["MultiThreshold", "MatMul", "Mul", "ZipMap"]
    assert result.graph.output[0].type == g.types[maps]


def test_an_stft_is_one_sided_by_default():
    g = Graph(opset=17)
    spectrum = g.op("STFT", g.input(1, 32, 1), np.int64(8), np.ones(16), shape=(1, 3, 9, 2))
    assert cleanup_model(g.model(spectrum)).get_tensor_shape("global_out") == [1, 3, 9, 2]
