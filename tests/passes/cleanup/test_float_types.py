import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from qonnx_ext import ModelError, ModelWarning, QuantizeInput, cleanup_model
from qonnx_ext.graph.wrapper import LinearModelWrapper
from qonnx_ext.transformations import QuantizeWeights
from tests.helpers.builder import Graph, ints
from tests.helpers.checks import (
    as_if_from_a_file,
    assert_integer_only,
    assert_outputs,
    op_types,
    run,
    samples,
    streamline,
)

pytestmark = pytest.mark.filterwarnings("ignore:the model's float")


def in_type(model, dtype):
    """The model as it is exported in another float type. Its numbers must be exact in that."""
    proto, wanted = onnx.ModelProto(), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    proto.CopyFrom(model.model)
    graph = proto.graph
    attributes = [found.t for node in graph.node for found in node.attribute]
    for tensor in (tensor for tensor in (*graph.initializer, *attributes) if tensor.data_type == 1):
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(dtype), tensor.name))
    for value in (*graph.input, *graph.value_info, *graph.output):
        if value.type.tensor_type.elem_type == 1:
            value.type.tensor_type.elem_type = wanted
    for found in (found for node in graph.node for found in node.attribute if found.name == "to"):
        found.i = wanted
    return LinearModelWrapper.around(proto)


def network(g, x):
    half = g.op("ConstantOfShape", ints(3), value=numpy_helper.from_array(np.float32([0.5])))
    hidden = g.op("MatMul", x, g.quant(g.random.integers(-8, 8, (4, 3)) / 8, 1 / 8))
    hidden = g.act(g.op("Add", g.op("Add", hidden, half), g.op("Cast", ints(1, 0, -1), to=1)))
    return g.model(g.op("MatMul", hidden, g.quant(g.random.integers(-8, 8, (3, 2)) / 8, 1 / 8)), hidden)


@pytest.mark.parametrize("has_quantizer", [True, False])
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_it_computes_in_float32_between_inputs_and_outputs_of_its_own_type(dtype, has_quantizer):
    g = Graph()
    single = network(g, g.quant(g.input(1, 4), bits=8) if has_quantizer else g.input(1, 4))
    model = in_type(single, dtype)
    with pytest.warns(ModelWarning, match=f"{dtype.__name__} arithmetic is done in float32"):
        result = streamline(model if has_quantizer else model.transform(QuantizeInput("INT8", 0.25)))
    assert op_types(assert_integer_only(result)).count("Cast") == 3
    assert [value.name for value in result.graph.output] == [value.name for value in model.graph.output]
    assert streamline(as_if_from_a_file(result)).model == result.model
    for (x,) in samples(single, grid=0.25):
        assert_outputs(run(result, [x.astype(dtype)]), [y.astype(dtype) for y in run(single, [x])])


def test_a_model_without_quantizers_keeps_its_precision_until_it_gets_some():
    g = Graph()
    model = in_type(g.model(g.op("MatMul", g.input(1, 4), g.normal(4, 2))), np.float64)
    assert op_types(streamline(model)) == ["MatMul"]
    assert sorted(op_types(model.transform(QuantizeWeights("INT8")))) == ["Cast", "Cast", "MatMul", "Quant"]


def test_bfloat16_is_refused():
    g = Graph()
    model = network(g, g.input(1, 4))
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.BFLOAT16
    with pytest.raises(ModelError, match=r"bfloat16.*export it in float32"):
        cleanup_model(model)
