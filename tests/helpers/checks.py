"""Judging results by qonnx's own executor."""

import warnings

import numpy as np
import pytest
from onnx import helper
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx
from qonnx.custom_op import general
from qonnx.custom_op.general.quant import resolve_rounding_mode

import qonnx_ext
from qonnx_ext import pipelines
from qonnx_ext.graph.wrapper import LinearModelWrapper
from qonnx_ext.targets import Options


def _knows_mode(mode):
    try:
        return bool(resolve_rounding_mode(mode))
    except ValueError:
        return False


ROUNDING_MODES = list(filter(_knows_mode, ["ROUND", "CEIL", "FLOOR", "UP", "DOWN", "HALF_UP", "HALF_DOWN"]))
HAS_TRUNC_2 = hasattr(general.trunc, "trunc_v2")
needs_trunc_2 = pytest.mark.skipif(not HAS_TRUNC_2, reason="this qonnx cannot run the second version of Trunc")
LAYERS = ("Conv", "ConvTranspose", "MatMul", "Gemm")


def op_types(model):
    return [node.op_type for node in model.graph.node]


def as_if_from_a_file(model):
    """Without the facts that our results remember, so that no pass is skipped."""
    return LinearModelWrapper.around(model.model)


def convert(model):
    return model.transform(qonnx_ext.ConvertQONNXtoFINN())


def streamline(model):
    return convert(model).transform(qonnx_ext.Streamline())


def lower(model, **options):
    return lower_streamlined(streamline(model), **options)


def lower_streamlined(model, **options):
    return pipelines.rewrite(model, pipelines.make_static, lambda editor: pipelines.lower(editor, Options(**options)))


def samples(model, count=3, seed=0, grid=None):
    """With a grid, values are its multiples, so that many land on ties."""
    random, made = np.random.default_rng(seed), []
    for _ in range(count):
        arrays = []
        for value in model.graph.input:
            data = random.normal(0, 1.5, model.get_tensor_shape(value.name))
            datatype = model.get_tensor_datatype(value.name)
            if datatype.name == "BIPOLAR":
                data = np.sign(data)
            elif datatype.is_integer():
                data = random.integers(datatype.min(), datatype.max() + 1, data.shape)
            elif grid:
                data = np.rint(data / grid) * grid
            arrays.append(np.asarray(data, helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)))
        made.append(arrays)
    return made


def run(model, sample):
    """All outputs, in order. A false annotation, or a tensor that the executor would fill with zeros, fails."""
    graph = model.graph
    defined = {v.name for v in (*graph.input, *graph.initializer)} | {name for n in graph.node for name in n.output}
    assert {name for node in graph.node for name in node.input if name} | {v.name for v in graph.output} <= defined
    if not model.check_all_tensor_shapes_specified():
        model = _without_omitted_inputs(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The values of tensor|Output shapes disagree")
        results = execute_onnx(model, {value.name: data for value, data in zip(graph.input, sample, strict=True)})
    return [results[value.name] for value in graph.output]


def _without_omitted_inputs(model):
    """qonnx 0.3 cannot run a Resize that omits an input. An empty tensor means the same."""
    model = ModelWrapper(model.model, make_deepcopy=True)
    for node in model.get_nodes_by_op_type("Resize"):
        if len(node.input) == 4 and not node.input[2]:
            pytest.skip("qonnx 0.3 cannot run a Resize by sizes")
        for position in [position for position, name in enumerate(node.input) if not name]:
            node.input[position] = model.make_new_valueinfo_name()
            model.set_initializer(node.input[position], np.zeros(0, np.float32))
    return model


def assert_outputs(have, want, exact=False):
    """Float32 noise only: a single wrong level is far outside of this."""
    for result, expected in zip(have, want, strict=True):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        noise = 0 if exact else 1e-5 * np.abs(expected.astype(float)).max(initial=0.1)
        np.testing.assert_allclose(result.astype(float), expected.astype(float), rtol=0, atol=noise)


def assert_same_function(before, after, given=None, exact=False):
    for sample in samples(before) if given is None else given:
        assert_outputs(run(after, sample), run(before, sample), exact)
    return after


def is_integer(model, names):
    return all(model.get_tensor_datatype(name).is_integer() for name in names)


def assert_integer_only(model):
    """Every layer, and every node between two layers, reads integers."""
    nodes, after, before = list(model.graph.node), set(), set()
    for node in nodes:
        if node.op_type in LAYERS or after.intersection(node.input):
            after.update(node.output)
    for node in reversed(nodes):
        if node.op_type in LAYERS or before.intersection(node.output):
            before.update(node.input)
    for node in nodes:
        if node.op_type in LAYERS or (after.intersection(node.input) and before.intersection(node.output)):
            has_operands = node.op_type in (*LAYERS, "Add", "Sub", "Mul", "Div", "Concat", "MultiThreshold")
            assert is_integer(model, node.input if has_operands else node.input[:1]), f"{node.name} reads floats"
    return model
