"""Planning and making the hardware of a model, without FINN."""

from qonnx_ext import pipelines
from qonnx_ext.graph.exchange import open_model
from qonnx_ext.graph.values import is_finn_layer
from qonnx_ext.hardware.selection.placement import Place
from qonnx_ext.targets import Options
from tests.helpers.checks import streamline


def hardware(model, **options):
    """Return an editor of the model with its layers made. Nothing may block them."""
    editor = open_model(streamline(model))
    plan = pipelines.plan_for(editor, Options(**options))
    assert not plan.placed(Place.BLOCKING), {node.op_type: str(why) for node, why in plan.refusals.items()}
    pipelines.make_layers(editor, plan)
    return editor


def layers(editor, kind=None):
    return [node for node in editor.graph if is_finn_layer(node) and kind in (None, node.op_type)]


def kinds(editor):
    return [node.op_type for node in layers(editor)]
