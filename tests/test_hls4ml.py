"""Cleaned and QDQ-imported models through hls4ml's C simulation. Optional: it needs hls4ml and g++."""

import numpy as np
import pytest
from qonnx.transformation.channels_last import ConvertToChannelsLastAndClean
from qonnx.transformation.gemm_to_matmul import GemmToMatMul

import qonnx_ext
from tests.helpers.builder import Graph
from tests.helpers.checks import assert_outputs, run, samples

hls4ml = pytest.importorskip("hls4ml")


def mlp(g):
    hidden = g.op(
        "Gemm",
        g.quant(g.input(1, 8), 1 / 32, bits=8),
        g.weights(6, 8, scale=1 / 8),
        g.weights(6, scale=1 / 16),
        transB=1,
    )
    return g.model(g.op("MatMul", g.act(hidden), g.op("Transpose", g.weights(3, 6, scale=1 / 8))))


def qdq_cnn(g):
    def stored(*shape):
        return g.op("DequantizeLinear", g.random.integers(-20, 20, shape).astype(np.int8), 1 / 32, np.int8(0))

    window = {"kernel_shape": [3, 3], "strides": [1, 1], "dilations": [1, 1], "pads": [0] * 4, "group": 1}
    x = g.op("Conv", g.qdq(g.input(1, 2, 5, 5), 1 / 32, np.int8(0)), stored(4, 2, 3, 3), **window)
    x = g.op("Conv", g.qdq(g.op("Relu", x), 1 / 16, np.uint8(0)), stored(3, 4, 3, 3), **window)
    return g.model(g.op("MatMul", g.op("Flatten", g.qdq(x, 1 / 8, np.int8(0))), stored(3, 2)))


@pytest.mark.parametrize("make", [mlp, qdq_cnn])
def test_the_c_simulation_gives_the_outputs_of_the_original(make, tmp_path):
    original = make(Graph())
    model = qonnx_ext.cleanup_model(original.transform(qonnx_ext.ConvertQDQToQuant()))
    model = model.transform(GemmToMatMul()).transform(ConvertToChannelsLastAndClean(make_input_channels_last=True))
    model = qonnx_ext.cleanup_model(model)
    config = hls4ml.utils.config_from_onnx_model(
        model, granularity="name", backend="Vitis", default_precision="fixed<32,12>"
    )
    project = hls4ml.converters.convert_from_onnx_model(
        model, hls_config=config, backend="Vitis", io_type="io_stream", output_dir=str(tmp_path)
    )
    project.compile()
    for (x,) in samples(original, grid=1 / 64):
        (expected,) = run(original, [x])
        simulated = project.predict(np.ascontiguousarray(np.moveaxis(x, 1, -1)))
        assert_outputs([np.float32(simulated).reshape(expected.shape)], [expected])
