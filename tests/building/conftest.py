import json

import pytest
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.building import process
from qonnx_ext.cli import main
from qonnx_ext.finn import upstream


@pytest.fixture
def build(tmp_path, capsys, monkeypatch, configuration):
    """Builds into tmp_path/out, or builds that folder if the model is None.

    Returns the exit status and what was printed, which is parsed if it is JSON. The child is forked in spite of
    pytest's threads, so that it has FINN imported and sees what a test has patched.
    """
    upstream.builder_module("build_dataflow")
    monkeypatch.setattr(process, "_can_fork", lambda: True)

    def run_command(model, *options):
        if isinstance(model, ModelWrapper):
            model.save(str(tmp_path / "net.onnx"))
            model = tmp_path / "net.onnx"
        source = [tmp_path / "out"] if model is None else [model, "-o", tmp_path / "out"]
        status = main(["build", *map(str, source), "--samples", "2", *map(str, options)])
        printed = capsys.readouterr()
        return status, json.loads(printed.out) if "--json" in options and printed.out else printed.err + printed.out

    return run_command
