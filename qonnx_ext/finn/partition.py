"""The dataflow partition: splitting the hardware layers off, specializing them, and naming them as FINN does.

FINN's own partitioning takes cubic time, so its files are written here.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx import helper
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.custom_op.registry import getCustomOp

from qonnx_ext.finn import upstream
from qonnx_ext.graph import build_folder
from qonnx_ext.graph.files import save_model
from qonnx_ext.graph.names import NamePool
from qonnx_ext.graph.regions import cut_out
from qonnx_ext.graph.values import HARDWARE_BACKEND, HARDWARE_DOMAIN, ORIGIN_KEY, PARTITION_NODE, origin_of
from qonnx_ext.graph.wrapper import LinearModelWrapper
from qonnx_ext.hardware.nodes import without_style
from qonnx_ext.hardware.record import UnknownLayer, record_for

_PLACEMENT_ATTRIBUTES = ("partition_id", "slr", "mem_port", "burstMode")


def is_placed_by_hand(model: ModelWrapper) -> bool:
    """Tell whether the user has placed any layer, which leaves the partitioning to FINN."""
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
    node.op_type, node.domain, node.name = PARTITION_NODE, HARDWARE_DOMAIN, "GenericPartition_0"
    settings = {"model": str(path), "partition_id": 0, "slr": -1, "mem_port": ""}
    node.attribute.extend(helper.make_attribute(name, setting) for name, setting in settings.items())
    if saves_parent:
        save_model(LinearModelWrapper.around(parent).cleanup(), folder / build_folder.PARENT_MODEL)
    return partition


def specialized(partition: ModelWrapper, cfg: Any, folding_entries: Sequence[str] = ()) -> ModelWrapper:
    """Let FINN choose HLS or RTL for each layer. `folding_entries` are the layers that a folding file names.

    Each layer keeps its name in the user's model, and a style that was asked for, which binds the search too.
    """
    if (styles := cfg.specialize_layers_config_file) is not None:
        partition = numbered(partition).transform(upstream.stock("ApplyConfig")(styles))
    before = {node.output[0]: node for node in partition.graph.node}
    if folding_entries:
        partition = _with_styles_of(folding_entries, partition)
    if has_foreign_layers(partition):
        result = upstream.stock("step_specialize_layers")(partition, cfg)
    else:  # that step also infers shapes and datatypes, which takes quadratic time and adds nothing here
        result = partition.transform(upstream.stock("SpecializeLayers")(cfg._resolve_fpga_part()))
    for node in (node for node in result.graph.node if node.output[0] in before):
        if not node.metadata_props:
            node.metadata_props.add(key=ORIGIN_KEY, value=origin_of(before[node.output[0]]))
        if not _preferred_style(node) and (style := _preferred_style(before[node.output[0]])):
            getCustomOp(node).set_nodeattr("preferred_impl_style", style)
    return numbered(result)


def _with_styles_of(entries: Sequence[str], partition: ModelWrapper) -> ModelWrapper:
    """Ask for the styles that a search has chosen. Its folding file names them, in the order of the layers."""
    op_types = [entry.rpartition("_")[0] for entry in entries]
    kinds, names = list(map(without_style, op_types)), NamePool(())
    result = copy.deepcopy(partition)
    listed = set(kinds)
    nodes = [node for node in result.graph.node if node.op_type in listed]
    if kinds == [node.op_type for node in nodes] and list(entries) == list(map(names.fresh, op_types)):
        for node, op_type in zip(nodes, op_types):
            if record_for(op_type).has_choice_of_style and op_type != node.op_type and not _preferred_style(node):
                getCustomOp(node).set_nodeattr("preferred_impl_style", op_type.rpartition("_")[2])
    return result


def _preferred_style(node: onnx.NodeProto) -> str:
    return next((found.s.decode() for found in node.attribute if found.name == "preferred_impl_style"), "")


def has_foreign_layers(model: ModelWrapper) -> bool:
    """Tell whether there are layers whose rules only FINN knows, such as attention, loops or the user's own."""
    return any("finn" in node.domain and record_for(node.op_type) is UnknownLayer for node in model.graph.node)


def numbered(model: ModelWrapper) -> ModelWrapper:
    """Give the layers, in place, the names by which FINN's configuration files know them."""
    names = NamePool(())
    for node in model.graph.node:
        node.name = names.fresh(node.op_type)
    return model


def _is_layer(node: onnx.NodeProto) -> bool:
    return any(found.name == "backend" and found.s == HARDWARE_BACKEND.encode() for found in node.attribute)
