"""Bad input gets a ModelError from the library, and exit status 2 with one line from the command."""

import contextlib
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from qonnx.core.modelwrapper import ModelWrapper

import qonnx_ext
from qonnx_ext import ModelError
from qonnx_ext.cli import main
from qonnx_ext.explanation.forecast import forecast
from qonnx_ext.graph.wrapper import LinearModelWrapper
from tests.builder import QONNX, Graph, ints
from tests.checks import streamline
from tests.random_graphs import graphs

MLP = Path(__file__).parent / "models" / "mlp.onnx"


def quantized(**options):
    g = Graph()
    return g.model(g.dense(g.quant(g.input(1, 4), **options), 2)).model


def rewired(node, inputs=None, outputs=None):
    model = quantized()
    model.graph.node[node].input[:] = inputs or model.graph.node[node].input
    model.graph.node[node].output[:] = outputs or model.graph.node[node].output
    return model


def external(location):
    model = quantized()
    tensor = model.graph.initializer[0]
    onnx.external_data_helper.set_external_data(tensor, location)
    tensor.ClearField("raw_data")
    return model


def expanding(size):
    g = Graph()
    return g.model(g.op("Add", g.input(1), g.op("ReduceSum", g.op("ConstantOfShape", ints(*size))))).model


def nested(depth):
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, [1])
    leaf = body = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "leaf", [], [output])
    for _ in range(depth):
        body = helper.make_graph(
            [helper.make_node("If", ["c"], ["y"], "deep", then_branch=body, else_branch=leaf)], "g", [], [output]
        )
    body.input.extend(
        [
            helper.make_tensor_value_info("x", TensorProto.FLOAT, [1]),
            helper.make_tensor_value_info("c", TensorProto.BOOL, []),
        ]
    )
    return helper.make_model(body, opset_imports=[helper.make_opsetid("", 13)])


def huge_input():
    g = Graph()
    return g.model(g.quant(g.input(1, 10**6, 10**6))).model


def unknown_operator():
    g = Graph()
    return g.model(g.op("QuantLSTMCell", g.input(1, 4), domain=QONNX)).model


BAD_FILES = {
    "empty": (lambda: b"", "is empty"),
    "truncated": (lambda: MLP.read_bytes()[:3000], "truncated"),
    "lfs": (lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS"),
    "checkpoint": (lambda: b"PK\x03\x04" + bytes(60), "PyTorch checkpoint"),
    "old checkpoint": (lambda: b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19.", "PyTorch checkpoint"),
    "missing data": (lambda: external("absent.bin"), "external data.*absent.bin"),
    "escaping data": (lambda: external("../outside.bin"), "external data.*outside"),
    "cycle": (
        lambda: rewired(0, inputs=["matmul2_0", "c0", "c1", "c2"]),
        "cycle: Quant node 'quant0' -> MatMul node 'matmul2' -> Quant",
    ),
    "dangling": (lambda: rewired(2, inputs=["gone", "quant1_0"]), "'matmul2' reads 'gone'"),
    "two producers": (
        lambda: rewired(1, outputs=["quant0_0"]),
        "two producers: Quant node 'quant0' and Quant node 'quant1'",
    ),
    "NaN scale": (lambda: quantized(scale=np.nan), "'quant0' has a scale of nan"),
    "zero scale": (lambda: quantized(scale=[1, 0, 1, 1]), "'quant0' has a scale of 0"),
    "zero bits": (lambda: quantized(bits=0), "'quant0' has a bit width of 0"),
    "rounding mode": (lambda: quantized(mode="NEAREST"), "'quant0' has the unknown rounding mode"),
    "huge shape": (huge_input, "'x0' has shape .* more than"),
    "huge constant": (lambda: expanding([10**5, 10**5]), "'constantofshape0' has shape"),
    "large constant": (lambda: expanding([2**14, 2**14]), "'constantofshape0' grows the constants"),
    "nesting": (lambda: nested(18), "'deep' nests subgraphs"),
    "unknown operator": (unknown_operator, "QuantLSTMCell node 'quantlstmcell0'"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_for_what_it_is(name, tmp_path, capsys):
    make, message = BAD_FILES[name]
    (tmp_path / "outside.bin").write_bytes(bytes(4))
    path, content = tmp_path / "models" / "bad.onnx", make()
    path.parent.mkdir()
    path.write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
    with pytest.raises(ModelError, match=message):
        qonnx_ext.cleanup(path)
    for command in (["cleanup"], ["convert"], ["explain"], ["verify", str(path)]):
        assert main([*command, str(path)]) == 2
        printed = capsys.readouterr()
        assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "size", ["junk", "__import__('os').getcwd()", "", 0, -1, 1.5, True, (1, 0), (), "(1, 2, 3)", "9" * 30]
)
def test_a_junk_input_size(size):
    with pytest.raises(ModelError, match=r"input size|does not fit"):
        qonnx_ext.cleanup_model(ModelWrapper(str(MLP)), override_inpsize=size)


OPERATORS = [
    "Add",
    "Mul",
    "Conv",
    "MatMul",
    "Gemm",
    "Relu",
    "Reshape",
    "Transpose",
    "Concat",
    "MaxPool",
    "Gather",
    "Quant",
    "Trunc",
    "DequantizeLinear",
    "Pad",
    "Softmax",
    "MultiThreshold",
]
SETTINGS = [0, -1, 7, 0.5, "text", [0, 0], [9, 9, 9, 9], [-1]]
DATA = [
    np.zeros(0, np.float32),
    np.float32(0),
    np.float32(np.nan),
    np.float32(-1e30),
    np.float32([1, 2]),
    ints(-7),
    ints(1, 0, 5),
    np.ones((2, 2), np.int8),
    np.bool_(True),
    np.float64(0.5),
]


def mutate(graph, random):
    def pick(items):
        return items[random.integers(len(items))]

    node, names = pick(graph.node), ["", "gone", *(name for node in graph.node for name in (*node.input, *node.output))]
    kind = random.integers(10)
    if kind == 0 and len(graph.node) > 1:
        graph.node.remove(node)
    elif kind == 1 and node.input:
        node.input[random.integers(len(node.input))] = pick(names)
    elif kind == 2:
        node.op_type = pick(OPERATORS)
        node.domain = QONNX if node.op_type in ("Quant", "Trunc", "MultiThreshold") else ""
    elif kind == 3 and node.attribute:
        node.attribute.remove(pick(node.attribute))
    elif kind == 4 and node.attribute:
        found = pick(node.attribute)
        found.CopyFrom(helper.make_attribute(found.name, pick(SETTINGS)))
    elif kind == 5 and graph.initializer:
        tensor = pick(graph.initializer)
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(pick(DATA)), tensor.name))
    elif kind == 6 and graph.initializer:
        pick(graph.initializer).data_type = pick(
            [0, TensorProto.INT32, TensorProto.INT64, TensorProto.FLOAT16, TensorProto.STRING, 99]
        )
    elif kind == 7:
        items = pick([node.input, node.output])
        items[:] = pick([items[:-1], [*items, pick(names)]])
    elif kind == 8:
        pick([*graph.input, *graph.output, *graph.value_info]).type.tensor_type.elem_type = pick([0, 7, 10, 11, 99])
    elif dims := pick([*graph.input, *graph.output]).type.tensor_type.shape.dim:
        pick(dims).dim_value = pick([0, -1, 1, 5])


@given(graphs(), st.integers(0, 2**32), st.integers(1, 2))
def test_a_mutated_model_gives_a_verified_result_or_a_model_error(model, seed, count):
    random = np.random.default_rng(seed)
    for _ in range(count):
        mutate(model.graph, random)
    check_mutant(LinearModelWrapper.around(model.model))


def check_mutant(model):
    with contextlib.suppress(ModelError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result = streamline(qonnx_ext.cleanup_model(model))
        forecast(model)
        report = qonnx_ext.verify(model, result, samples=4)
        assert report, report
