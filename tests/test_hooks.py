import subprocess
import sys

import pytest
import qonnx.util.cleanup
from qonnx.util.cleanup import cleanup_model

import qonnx_ext
from qonnx_ext import finn
from tests.helpers.builder import Graph
from tests.helpers.checks import assert_same_function

pytestmark = pytest.mark.also_with_finn


def test_install_reaches_names_imported_before_it_and_can_be_undone():
    g = Graph()
    x = g.quant(g.input(1, 8))
    model, stock = g.model(g.op("Mul", x, x)), [cleanup_model, qonnx.util.cleanup.cleanup]
    with qonnx_ext.install():
        qonnx_ext.install().uninstall()
        assert_same_function(model, cleanup_model(model))  # stock disconnects the second operand
        assert qonnx.util.cleanup.cleanup is not stock[1]
    assert [cleanup_model, qonnx.util.cleanup.cleanup] == stock


def test_importing_patches_nothing_and_leaves_finn_alone():
    script = """
import sys, qonnx.util.cleanup as stock
before = dict(vars(stock))
from qonnx_ext import *
import qonnx_ext.finn
assert vars(stock) == before and "finn" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_replace_steps_keeps_names_order_and_the_users_own_steps():
    def step_streamline(model, cfg):
        return model

    listed = [
        "step_qonnx_to_finn",
        "mine.step_tidy_up",
        step_streamline,
        "step_convert_to_hw",
        "step_hw_codegen",
    ]
    replaced = finn.replace_steps(listed)
    assert replaced == [finn.step_qonnx_to_finn, listed[1], step_streamline, finn.step_convert_to_hw, listed[4]]
    assert finn.replace_steps(replaced) == replaced
    assert (replaced[0].__name__, listed[0]) == ("step_qonnx_to_finn", "step_qonnx_to_finn")


@pytest.mark.parametrize("listed", [[], ["step_hw_codegen", "mine.step_streamline", "phase_of_the_future"]])
def test_a_list_in_which_nothing_can_be_replaced_is_an_error(listed):
    with pytest.raises(qonnx_ext.ModelError, match="replaces none of the steps"):
        finn.replace_steps(listed)
