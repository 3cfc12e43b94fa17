"""Operators that become hardware by a rewrite, as generated code."""

import pytest

import qonnx_ext
from qonnx_ext.finn import upstream
from qonnx_ext.targets import FINN_PLUS
from tests.helpers.operators import case
from tests.helpers.simulation.checks import assert_right_hardware

pytestmark = [pytest.mark.hardware, pytest.mark.finn]

# One for each way in which the rewrites use a layer.
CASES = [
    *("constant_tokens bipolar", "class_token_behind_a_norm", "padding_mask lowest", "norm rms"),
    *("attention_without_a_quantizer", "gated_feed_forward tanh", "reduction mean_of_floats", "padding edge"),
    *("padding of_channels", "volume strided", "recurrent_step"),
]


@pytest.mark.parametrize("name", CASES)
def test_a_rewritten_operator(name, simulator, tmp_path):
    if upstream.installed_target() != FINN_PLUS:
        pytest.skip("most of these need the Reshape layer of finn-plus")
    assert_right_hardware(simulator, qonnx_ext.cleanup_model(case(name)), tmp_path, "default")
