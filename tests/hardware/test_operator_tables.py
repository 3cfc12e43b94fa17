"""Each stage has a table of operators or layers. What one stage hands on, the next must know."""

import ast
from pathlib import Path

import pytest

from qonnx_ext import lowering
from qonnx_ext.hardware import selection
from qonnx_ext.hardware.record import RECORDS
from qonnx_ext.hardware.selection.rules import RULES as SELECTION_RULES
from qonnx_ext.ops.traits import Trait, operators
from qonnx_ext.scales.rules import ACTIVATION_RULES
from qonnx_ext.targets import TARGETS
from qonnx_ext.verification.kernels import finn_layers

LAYERS = frozenset().union(*(target.layers for target in TARGETS.values()))
QONNX_OPERATORS = {"MultiThreshold", "QuantAvgPool2d", "XnorPopcountMatMul", "Im2Col", "MaxPoolNHWC"}


def test_every_rule_is_for_an_operator_with_traits():
    known = {*operators(~Trait(0)), *QONNX_OPERATORS}
    assert {*ACTIVATION_RULES, *lowering.RULES, *SELECTION_RULES} <= known


@pytest.mark.parametrize("trait", [Trait.LAYER, Trait.MOVES, Trait.MOVES_IN_SOME_MODES, Trait.MAXIMUM])
def test_layers_movements_and_maxima_keep_their_integers_and_are_lowered(trait):
    assert set(operators(trait)) <= ACTIVATION_RULES.keys() & lowering.RULES.keys()


def test_what_has_a_layer_is_lowered_or_comes_of_lowering():
    assert SELECTION_RULES.keys() - lowering.RULES.keys() == {"Im2Col", "MaxPoolNHWC", "TopK"}


def test_every_layer_of_a_target_has_a_record():
    assert RECORDS.keys() >= LAYERS


def test_every_layer_of_a_target_is_made_by_a_rule():
    trees = [ast.parse(path.read_text()) for path in Path(selection.__file__).parent.rglob("*.py")]
    named = {node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    assert named | {f"Elementwise{op_type}" for op_type in SELECTION_RULES} >= LAYERS


def test_the_verifier_has_a_kernel_for_every_layer_that_finn_does_not_run_for_it():
    by_operation = {f"Elementwise{name}" for name in finn_layers._OPERATIONS}
    by_function = {"Pool", "ChannelwiseOp", "StreamingEltwise", "AddStreams"}
    left_to_finn = {"ElementwiseDiv"}
    assert LAYERS - finn_layers._BEHAVIOURS.keys() - by_operation - by_function <= left_to_finn
