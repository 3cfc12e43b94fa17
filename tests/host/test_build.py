"""host.py as a build writes it, around the partition."""

import runpy

import numpy as np
import pytest
from onnx import TensorProto, helper
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.building import build, process
from qonnx_ext.graph import build_folder
from tests.helpers.builder import Graph
from tests.helpers.builds import NEEDS_FINN
from tests.helpers.checks import assert_outputs, run, samples

pytestmark = NEEDS_FINN


@pytest.fixture
def run_built(tmp_path, monkeypatch, configuration):
    """Builds a model, and runs its host.py on the joined samples."""
    monkeypatch.setattr(process, "_can_fork", lambda: True)

    def run_host(model, given):
        model.save(str(tmp_path / "net.onnx"))
        result = build(str(tmp_path / "net.onnx"), output=str(tmp_path / "out"), samples=2)
        assert result, result.failure
        partition = ModelWrapper(str(tmp_path / "out" / build_folder.PARTITION))

        def execute(streams):
            frames = [run(partition, [np.float32(stream[None]) for stream in frame]) for frame in zip(*streams)]
            assert len(frames) == len(given)
            return list(map(np.concatenate, zip(*frames)))

        return runpy.run_path(str(tmp_path / "out" / "host.py"))["run"](execute, *map(np.concatenate, zip(*given)))

    return run_host


def test_a_mask_a_batch_that_stays_and_a_zipmap(run_built):
    g = Graph()
    x, mask = g.input(3, 8), g.input(3, 2, dtype=bool)
    scores = g.op("Softmax", g.op("Where", mask, g.op("MatMul", g.quant(x), g.quant(g.normal(8, 2))), -9), axis=0)
    model = g.model(scores)
    given = samples(model)
    wanted = np.concatenate([run(model, sample)[0] for sample in given])
    zipmap = helper.make_node("ZipMap", [scores], ["map"], domain="ai.onnx.ml", classlabels_strings=["b", "a"])
    pairs = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    model.graph.node.append(zipmap)
    model.graph.output.append(helper.make_value_info("map", helper.make_sequence_type_proto(pairs)))
    model.model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    found, dicts = run_built(model, given)
    assert_outputs([found, np.float32([[row["b"], row["a"]] for row in dicts])], [wanted, wanted])
