"""Parent models in which the Neg nodes stand for the hardware."""

import copy

from onnx import helper

from qonnx_ext.graph.values import HARDWARE_DOMAIN
from qonnx_ext.host.program import DriverPort, HostProgram


def program_of(model, names=None, datatype="FLOAT32"):
    """The driver numbers the outputs the other way round."""
    parent = copy.deepcopy(model)
    layers = parent.get_nodes_by_op_type("Neg")
    inputs, outputs = [node.input[0] for node in layers], [node.output[0] for node in layers]
    for node in layers:
        parent.graph.node.remove(node)
    parent.graph.node.append(helper.make_node("StreamingDataflowPartition", inputs, outputs, domain=HARDWARE_DOMAIN))
    shapes = list(enumerate(tuple(model.get_tensor_shape(name)) for name in inputs))
    ports = [DriverPort(index, True, datatype, shape, 1) for index, shape in shapes]
    ports += [DriverPort(len(shapes) - 1 - index, False, datatype, shape, 1) for index, shape in shapes]
    return HostProgram(parent, ports, names or [], names or [])
