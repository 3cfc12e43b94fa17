"""host.py around the planned layers of random graphs, without FINN."""

import functools
import tempfile
from pathlib import Path

import pytest
from hypothesis import assume, given

from qonnx_ext import pipelines
from qonnx_ext.finn.partition import write_partition
from qonnx_ext.graph import build_folder
from qonnx_ext.graph.files import load_model
from qonnx_ext.hardware.selection.obstacles import describe_obstacles
from qonnx_ext.host.check import verify_host
from qonnx_ext.host.files import host_files
from qonnx_ext.host.program import DriverPort, HostProgram
from qonnx_ext.targets import Options
from tests.helpers.random_graphs import graphs

pytestmark = pytest.mark.filterwarnings("ignore::qonnx_ext.ModelWarning")


def ports_of(partition):
    return [
        DriverPort(
            index, is_input, partition.get_tensor_datatype(name).name, tuple(partition.get_tensor_shape(name)), 1
        )
        for is_input, values in ((True, partition.graph.input), (False, partition.graph.output))
        for index, name in enumerate(value.name for value in values)
    ]


@given(graphs(exact=False))
def test_the_written_file_computes_what_the_hosts_nodes_do(model):
    make_layers = functools.partial(pipelines.convert_to_hardware, options=Options())
    network = pipelines.rewrite(model, pipelines.convert, pipelines.streamline, make_layers)
    assume(not describe_obstacles(network).stop_the_build)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        partition = write_partition(network, folder, saves_parent=True)
        program = HostProgram(load_model(folder / build_folder.PARENT_MODEL), ports_of(partition), [], [])
        for name, data in host_files(program).items():
            (folder / name).write_bytes(data)
        report = verify_host(folder, program, network)
    assert report, report
