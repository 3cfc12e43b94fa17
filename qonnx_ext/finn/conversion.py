"""From a streamlined model to FINN's specialized layers, for the steps and for trying out a user's files."""

from __future__ import annotations

import functools
from typing import Any

from qonnx.core.modelwrapper import ModelWrapper
from qonnx.transformation.infer_datatypes import InferDataTypes

from qonnx_ext import pipelines
from qonnx_ext.finn import upstream
from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.labels import ORIGIN_KEY, origin_of
from qonnx_ext.graph.names import NamePool
from qonnx_ext.graph.runner import Pass
from qonnx_ext.hardware.datatypes import set_datatypes
from qonnx_ext.hardware.layers import LAYERS, without_style
from qonnx_ext.hardware.selection.obstacles import record_reasons
from qonnx_ext.targets import Options


def with_layers(model: ModelWrapper, options: Options) -> ModelWrapper:
    """Plan the hardware layers and make them. A node that stays keeps the reason."""

    def convert_to_hardware(editor: Editor) -> None:
        plan = pipelines.plan_for(editor, options)
        record_reasons(editor, plan)
        pipelines.make_layers(editor, plan)

    return pipelines.rewrite(model, pipelines.make_static, convert_to_hardware)


def with_datatypes(model: ModelWrapper, options: Options, *further: Pass) -> ModelWrapper:
    """Set the datatypes of our layers from their ranges, and let FINN infer those of others."""
    result = pipelines.rewrite(model, functools.partial(set_datatypes, options=options), *further)
    return result.transform(InferDataTypes()) if has_foreign_layers(result) else result


def specialized(partition: ModelWrapper, cfg: Any) -> ModelWrapper:
    """Let FINN choose HLS or RTL for each layer. Each keeps the name that it had in the user's model."""
    origins = {node.output[0]: origin_of(node) for node in partition.graph.node}
    if has_foreign_layers(partition):
        result = upstream.stock("step_specialize_layers")(partition, cfg)
    else:  # that step also infers shapes and datatypes, which takes quadratic time and adds nothing here
        if (styles := cfg.specialize_layers_config_file) is not None:
            partition = numbered(partition).transform(upstream.stock("ApplyConfig")(styles))
        result = partition.transform(upstream.stock("SpecializeLayers")(cfg._resolve_fpga_part()))
    for node in result.graph.node:
        if not node.metadata_props and node.output[0] in origins:
            node.metadata_props.add(key=ORIGIN_KEY, value=origins[node.output[0]])
    return numbered(result)


def has_foreign_layers(model: ModelWrapper) -> bool:
    """Tell whether there are layers whose rules only FINN knows, such as attention, loops or the user's own."""
    kinds = {without_style(node.op_type) for node in model.graph.node if "finn" in node.domain}
    return not kinds <= LAYERS.keys()


def numbered(model: ModelWrapper) -> ModelWrapper:
    """Give the layers, in place, the names by which FINN's configuration files know them."""
    names = NamePool(())
    for node in model.graph.node:
        node.name = names.fresh(node.op_type)
    return model
