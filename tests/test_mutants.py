"""A valid model that is changed at random gives a verified result or a ModelError, and nothing else."""

import contextlib
import warnings

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

import qonnx_ext
from qonnx_ext import ModelError
from qonnx_ext.graph.wrapper import LinearModelWrapper
from qonnx_ext.report.forecast import forecast
from tests.helpers.builder import QONNX, ints
from tests.helpers.checks import streamline
from tests.helpers.random_graphs import graphs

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
        return items[int(random.integers(len(items)))]

    node, names = pick(graph.node), ["", "gone", *(name for node in graph.node for name in (*node.input, *node.output))]
    kind = random.integers(10)
    if kind == 0 and len(graph.node) > 1:
        graph.node.remove(node)
    elif kind == 1 and node.input:
        node.input[int(random.integers(len(node.input)))] = pick(names)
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


@given(graphs(), st.integers(0, 2**32))
def test_a_flipped_bit_gives_a_verified_result_or_a_model_error(model, seed):
    random, data = np.random.default_rng(seed), bytearray(model.model.SerializeToString())
    data[random.integers(len(data))] ^= 1 << random.integers(8)
    with contextlib.suppress(DecodeError):
        check_mutant(LinearModelWrapper.around(onnx.ModelProto.FromString(bytes(data))))


def check_mutant(model):
    with contextlib.suppress(ModelError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result = streamline(qonnx_ext.cleanup_model(model))
        forecast(model)
        report = qonnx_ext.verify(model, result, samples=4)
        assert report, report
