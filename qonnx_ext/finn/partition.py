"""The hardware layers as a model of their own, in the files that FINN's partitioning takes cubic time to write."""

from __future__ import annotations

from pathlib import Path

import onnx
from onnx import helper
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.finn.conversion import numbered
from qonnx_ext.graph import build_folder
from qonnx_ext.graph.files import save_model
from qonnx_ext.graph.regions import cut_out
from qonnx_ext.graph.values import HARDWARE_BACKEND, HARDWARE_DOMAIN
from qonnx_ext.graph.wrapper import LinearModelWrapper

_PLACEMENT_ATTRIBUTES = ("partition_id", "slr", "mem_port", "burstMode")


def is_placed_by_hand(model: ModelWrapper) -> bool:
    """Such layers are left to FINN's own partitioning."""
    return any(found.name in _PLACEMENT_ATTRIBUTES for node in model.graph.node for found in node.attribute)


def split_off_layers(model: ModelWrapper) -> tuple[onnx.ModelProto, ModelWrapper]:
    """Return the host's model, whose last node stands for the hardware layers, and the model of those layers."""
    parent = onnx.ModelProto()
    parent.CopyFrom(model.model)
    layers = {index for index, node in enumerate(parent.graph.node) if _is_layer(node)}
    child = helper.make_model(cut_out(parent.graph, layers), opset_imports=parent.opset_import)
    child.ir_version = parent.ir_version
    child.metadata_props.extend(parent.metadata_props)
    child.graph.metadata_props.extend(parent.graph.metadata_props)
    return parent, LinearModelWrapper.around(child).cleanup()


def write_partition(model: ModelWrapper, folder: Path, saves_parent: bool) -> ModelWrapper:
    """Write the partition and its parent model into a build folder, and return the partition."""
    parent, partition = split_off_layers(model)
    path = folder / build_folder.PARTITION
    path.parent.mkdir(parents=True, exist_ok=True)
    save_model(numbered(partition), path)
    node = parent.graph.node[-1]
    node.op_type, node.domain, node.name = "StreamingDataflowPartition", HARDWARE_DOMAIN, "GenericPartition_0"
    settings = {"model": str(path), "partition_id": 0, "slr": -1, "mem_port": ""}
    node.attribute.extend(helper.make_attribute(name, setting) for name, setting in settings.items())
    if saves_parent:
        save_model(LinearModelWrapper.around(parent).cleanup(), folder / build_folder.PARENT_MODEL)
    return partition


def _is_layer(node: onnx.NodeProto) -> bool:
    return any(found.name == "backend" and found.s == HARDWARE_BACKEND.encode() for found in node.attribute)
