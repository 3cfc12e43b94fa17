"""Operators that become hardware by a rewrite, as generated code."""

import pytest

import qonnx_ext
from qonnx_ext.finn import upstream
from qonnx_ext.targets import FINN_PLUS
from tests.helpers.operators import CASES, case
from tests.helpers.simulation.checks import assert_right_hardware

pytestmark = [pytest.mark.hardware, pytest.mark.finn]


@pytest.mark.parametrize("name", CASES)
def test_a_rewritten_operator(name, simulator, tmp_path):
    if upstream.installed_target() != FINN_PLUS:
        pytest.skip("most of these need the Reshape layer of finn-plus")
    assert_right_hardware(simulator, qonnx_ext.cleanup_model(case(name)), tmp_path, "default")
