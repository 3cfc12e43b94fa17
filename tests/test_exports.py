"""Real exports, against the outputs of the PyTorch modules and of onnxruntime."""

import numpy as np
import pytest
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.custom_op import general

import qonnx_ext
from tests.helpers.checks import LAYERS, assert_integer_only, is_integer, run, streamline
from tests.helpers.paths import MODELS

EXPORTS = sorted((MODELS).glob("*.onnx"))


@pytest.mark.parametrize("path", EXPORTS, ids=lambda path: path.stem)
def test_an_export_becomes_integer_and_keeps_its_outputs(path):
    if path.stem == "minifloat" and not hasattr(general, "floatquant"):
        pytest.skip("this qonnx cannot run FloatQuant")
    model, data = ModelWrapper(str(path)), np.load(path.with_suffix(".npz"))
    inputs = [data[f"in/{value.name}"] for value in model.graph.input if f"in/{value.name}" in data]
    result = streamline(qonnx_ext.cleanup_model(model, override_inpsize=inputs[0].shape[1]))
    if path.stem in ("mha", "vit_feedback"):
        assert all(is_integer(result, node.input) for node in result.graph.node if node.op_type in LAYERS)
    elif path.stem != "minifloat":
        assert_integer_only(result)
    for sample, tolerance in enumerate(data["tolerance"][:2]):
        for value, have in zip(model.graph.output, run(result, [x[sample] for x in inputs]), strict=True):
            want = data[f"out/{value.name}"].astype(float)
            assert np.sqrt(np.mean((have - want[sample]) ** 2)) <= tolerance * (np.sqrt(np.mean(want**2)) or 1)
