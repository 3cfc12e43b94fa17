"""Doing what `qonnx-ext build` tells its user to do."""

import numpy as np
from qonnx.core.modelwrapper import ModelWrapper

from tests.helpers.checks import run


def follow(recipe, x, constants):
    names = {"np": np, "c": constants, "x": x}
    exec("\n".join(recipe), names)
    return names["x"]


def outputs_by_the_recipes(report, folder, inputs):
    """The user's outputs by name, of their inputs by name. Only the partition is executed, and no node of the host."""
    partition = ModelWrapper(str(folder / "intermediate_models" / "supported_op_partitions" / "partition_0.onnx"))
    constants = dict(np.load(folder / "host_constants.npz")) if (folder / "host_constants.npz").exists() else {}
    fed = [follow(stream["recipe"], inputs[stream["tensor"]], constants) for stream in report["inputs"]]
    assert [list(data.shape) for data in fed] == [stream["shape"] for stream in report["inputs"]]
    results = run(partition, fed)
    ports = list(dict.fromkeys(stream["index"] for stream in report["outputs"]))
    return {
        stream["tensor"]: follow(stream["recipe"], np.float32(results[ports.index(stream["index"])]), constants)
        for stream in report["outputs"]
    }
