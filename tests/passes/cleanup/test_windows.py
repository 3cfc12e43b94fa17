"""Windows whose result ONNX's own shape inference gets wrong."""

import itertools

import numpy as np
import pytest
from qonnx.transformation.infer_shapes import InferShapes

from qonnx_ext import cleanup_model
from tests.helpers.builder import Graph
from tests.helpers.checks import assert_outputs, assert_same_function, run, streamline


def pooled(image, kernel, strides, pads, reduce):
    """With ceil_mode, as the specification has it: no window starts behind the image."""
    spans = []
    for size, width, stride, pad in zip(image.shape[2:], kernel, strides, pads):
        starts = range(-pad, min(size, size + pad - width + stride), stride)
        spans.append([slice(max(start, 0), start + width) for start in starts])
    values = [reduce(image[..., rows, columns], axis=(2, 3)) for rows, columns in itertools.product(*spans)]
    return np.stack(values, -1).reshape(*image.shape[:2], *map(len, spans))


@pytest.mark.parametrize(("op_type", "reduce"), [("MaxPool", np.max), ("AveragePool", np.mean)])
@pytest.mark.parametrize(
    ("size", "kernel", "strides", "pads"),
    [
        ((5, 5), (2, 2), (2, 2), (1, 1)),
        ((5, 6), (2, 3), (2, 2), (1, 0)),  # only the second axis is rounded up
        ((6, 5), (1, 1), (4, 3), (0, 0)),
        ((6, 6), (3, 3), (2, 2), (0, 0)),
    ],
)
def test_ceil_mode_counts_no_window_behind_the_image(op_type, reduce, size, kernel, strides, pads):
    g = Graph(opset=17)
    x = g.quant(g.input(1, 2, *size))
    pool = g.op(op_type, x, ceil_mode=1, kernel_shape=kernel, strides=strides, pads=pads * 2)
    model = g.model(pool, g.op("GlobalAveragePool", pool))
    image = np.float32(g.random.integers(-8, 8, (1, 2, *size)) / 4)
    expected = pooled(image, kernel, strides, pads, reduce)
    for result in (cleanup_model(model), streamline(model)):
        assert_outputs(run(result.transform(InferShapes()), [image]), [expected, expected.mean((2, 3), keepdims=True)])


@pytest.mark.parametrize("auto_pad", ["NOTSET", "SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize(("size", "strides"), [((7, 4), (1, 1)), ((3, 10), (1, 2)), ((10, 11), (2, 2))])
def test_the_output_shape_of_a_transposed_convolution_may_crop(size, strides, auto_pad):
    g = Graph()
    x, window = g.quant(g.input(1, 2, 5, 5)), {"output_shape": size, "strides": strides, "auto_pad": auto_pad}
    output = g.op("Relu", g.op("ConvTranspose", x, g.weights(2, 3, 3, 3), shape=(1, 3, *size), **window))
    for transform in (cleanup_model, streamline):
        result = assert_same_function(g.model(output), transform(g.model(output, inner_shapes=False)))
        assert result.get_tensor_shape(result.graph.output[0].name) == [1, 3, *size]
