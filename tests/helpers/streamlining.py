"""The start of a network to streamline, and checks of the result."""

import numpy as np

from qonnx_ext import Streamline
from tests.helpers.checks import as_if_from_a_file, assert_integer_only, assert_same_function, streamline


def stem(g, *image, channels=4, scale=0.31):
    return g.act(g.batchnorm(g.conv(g.quant(g.input(1, 3, *image), 0.037, bits=8), channels, scale=0.11)), scale)


def settled(model, given=None, exact=False):
    """The streamlined model, which computes the same, and which a second run leaves alone."""
    result = assert_same_function(model, streamline(model), given, exact)
    again = as_if_from_a_file(result).transform(Streamline())
    assert again.model.SerializeToString() == result.model.SerializeToString()
    return result


def integer_only(model, given=None):
    result = assert_integer_only(settled(model, given))
    for node in result.get_nodes_by_op_type("MultiThreshold"):
        thresholds = result.get_initializer(node.input[1])
        assert thresholds.dtype == np.float32 and len(thresholds) in (1, result.get_tensor_shape(node.input[0])[1])
    return result
