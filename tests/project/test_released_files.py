"""Files that release 0.1.0 wrote for `examples/resnet.onnx` still open, whole."""

import pytest
from qonnx.core.modelwrapper import ModelWrapper

import qonnx_ext
from qonnx_ext.graph.values import origin_of
from tests.helpers.paths import ROOT

RELEASED = ROOT / "tests" / "released"
ORIGINAL = ROOT / "examples" / "resnet.onnx"


@pytest.mark.parametrize("name", ["v1_convert.onnx", "v1_step_convert_to_hw.onnx"])
def test_a_stored_model_verifies_on_a_stored_sample(name):
    report = qonnx_ext.verify(ORIGINAL, RELEASED / name, RELEASED / "v1_failing.npz")
    assert report and report.samples == 1


def test_stored_layers_keep_their_origins_through_streamlining():
    def layers(model):
        return {origin_of(node) for node in model.get_nodes_by_op_type("Conv")}

    stored = ModelWrapper(str(RELEASED / "v1_convert.onnx"))
    assert layers(stored.transform(qonnx_ext.Streamline())) == layers(ModelWrapper(str(ORIGINAL)))
