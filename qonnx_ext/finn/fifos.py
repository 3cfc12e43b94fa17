"""Sizing the FIFOs of a FINN graph, and handing the depths to FINN so that it sizes nothing.

Every FINN makes its FIFOs as deep as the layers' `inFIFODepths` and `outFIFODepths` ask. Beside that, finn-plus wants
a file with all depths, or else it sizes them itself.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import onnx_ir as ir
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.transformation.base import Transformation

from qonnx_ext.finn import upstream
from qonnx_ext.finn.boards import fpga_of_configuration
from qonnx_ext.finn.checking import ExtraOptions, build_step
from qonnx_ext.finn.fifo_files import DepthFile, NamedFifo, depths_in_folding_file, named_fifos, require_same_names
from qonnx_ext.finn.journal import Topic, tell, warn
from qonnx_ext.finn.user_files import write_folding_with_depths
from qonnx_ext.graph import build_folder
from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.runner import rewrite
from qonnx_ext.graph.values import attribute, is_finn_layer, set_attributes, static_shape
from qonnx_ext.hardware.design import Design
from qonnx_ext.hardware.fabric import Fabric, Family
from qonnx_ext.hardware.fifos import LEAST_DEPTH, size_fifos, with_depths
from qonnx_ext.hardware.nodes import DEFAULT_FIFO_DEPTH, streams_of
from qonnx_ext.hardware.pipeline import Pipeline, UnknownSchedule

STEPS_THAT_INSERT_FIFOS = ("step_set_fifo_depths", "step_generate_hardware")

_ATTRIBUTES = ("inFIFODepths", "outFIFODepths")
_SIZED_KEY = "qonnx_ext.fifo_depths"  # a node's metadata: the depths that are ours, to tell them from the user's
_NAMES_SHOWN = 5


class SizeFIFOs(Transformation):
    """Set `inFIFODepths` and `outFIFODepths` so that the design cannot deadlock, and runs at its full rate.

    The layers must be specialized and folded, and have no FIFOs yet. A depth above FINN's default of 2 is kept, unless
    this transformation set it. If the timing of a layer is not known, it warns and changes nothing.
    """

    def apply(self, model: ModelWrapper) -> tuple[ModelWrapper, bool]:
        try:
            any_but_versal = Fabric(Family.ULTRASCALE, has_uram=False)  # the graph does not name its part
            return _sized(model, any_but_versal, lambda _: {})[0], False
        except UnknownSchedule as error:
            warn(f"the FIFOs are not sized, since {error}")
            return model, False


def fifo_settings() -> dict[str, Any]:
    """Return the settings of a build configuration with which the installed FINN takes our depths."""
    if upstream.is_finn_plus():
        return {"auto_fifo_depths": False, "fifo_config_file": build_folder.FIFO_DEPTHS}
    return {"auto_fifo_depths": False, "split_large_fifos": True}  # or even the deepest are made of LUTs


@build_step
def step_size_fifos(model: ModelWrapper, cfg: Any, extra: ExtraOptions) -> ModelWrapper:
    """`SizeFIFOs`, and change `cfg` so that FINN keeps these depths. It goes before the estimates."""
    if model.get_nodes_by_op_type("Shuffle"):
        model = upstream.stock("step_transpose_decomposition")(model, cfg)
    file = DepthFile(cfg) if upstream.is_finn_plus() else None
    depths_in_files = file.users_depths if file else lambda _: depths_in_folding_file(cfg)
    try:
        result, fifos = _sized(model, fpga_of_configuration(cfg).fabric, depths_in_files)
    except UnknownSchedule as error:
        has_own = file.is_users if file else _has_users_depths(model, cfg)
        cfg.auto_fifo_depths = cfg.auto_fifo_depths or not has_own
        unchecked = "your FIFO depths are not checked, and a FIFO without one stays at FINN's default"
        warn(f"{error}, so {'FINN sizes the FIFOs' if cfg.auto_fifo_depths else unchecked}")
        return model
    cfg.auto_fifo_depths = False
    if file is None:
        write_folding_with_depths(result, cfg)
        return result
    cfg.fifo_config_file = file.path
    if file.is_users:
        tell(f"your FIFO depths in {file.path.name} are kept; delete the file to have them sized again")
    else:
        file.write(fifos)
        steps = upstream.builder_module("build_dataflow").resolve_build_steps(cfg)
        if any(step.__name__ in STEPS_THAT_INSERT_FIFOS for step in steps):
            require_same_names(result, fifos, cfg)
    return result


def _sized(
    model: ModelWrapper, fabric: Fabric, depths_in_files: Callable[[list[NamedFifo]], dict[str, int]]
) -> tuple[ModelWrapper, list[NamedFifo]]:
    """Return the model with depths at its layers, and its FIFOs. The user's files give depths by the FIFOs' names."""
    fifos: list[NamedFifo] = []

    def size(editor: Editor) -> None:
        nodes = [node for node in editor.graph if is_finn_layer(node)]
        _require_sizable(nodes)
        for node in nodes:
            _forget_our_depths(node)
        design = Design.of(nodes)
        pipeline = Pipeline.of(design)
        if unsound := next((layer for layer in design.layers if layer.hazard(fabric)), None):
            raise UnknownSchedule(f"shallow FIFOs hold layers up, which makes {unsound.name!r} lose results")
        ours = named_fifos(pipeline, size_fifos(pipeline), editor.graph)
        in_files = depths_in_files(ours)
        at_layers = {index: link.depth for index, link in enumerate(pipeline.links) if link.depth > DEFAULT_FIFO_DEPTH}
        kept = at_layers | {fifo.link: in_files[fifo.name] for fifo in ours if fifo.name in in_files}
        _warn_of_shallow_fifos(ours, kept)
        # A file has the last word in FINN. Here its default depth must not look like a FIFO that is not yet sized.
        kept |= {fifo.link: max(kept[fifo.link], LEAST_DEPTH) for fifo in ours if fifo.name in in_files}
        fifos.extend(replace(fifo, depth=kept.get(fifo.link, fifo.depth)) for fifo in ours)
        new = {fifo.link: fifo.depth for fifo in fifos if fifo.depth != at_layers.get(fifo.link)}
        for node, layer in zip(nodes, with_depths(design, pipeline, new).layers):
            _set_our_depths(node, {name: layer.attributes[name] for name in _ATTRIBUTES})

    return rewrite(model, size), fifos


def _warn_of_shallow_fifos(ours: list[NamedFifo], kept: dict[int, int]) -> None:
    least = LEAST_DEPTH if upstream.is_finn_plus() else 0
    shallow = [fifo for fifo in ours if fifo.link in kept and max(kept[fifo.link], least) < fifo.depth]
    if shallow:
        shallow.sort(key=lambda fifo: kept[fifo.link] - fifo.depth)
        named = [f"{fifo.place} has {kept[fifo.link]}, not {fifo.depth}" for fifo in shallow[:_NAMES_SHOWN]]
        more = f"; and {len(shallow) - _NAMES_SHOWN} more" if len(shallow) > _NAMES_SHOWN else ""
        risk = f"the hardware may be slow or hang: {'; '.join(named)}{more}"
        warn(f"your FIFO depths are kept, but {risk}", Topic.SHALLOW_FIFOS)


def _set_our_depths(node: ir.Node, attributes: dict[str, list[int]]) -> None:
    """Set a node's depths, and note those that this changes as ours."""
    ours = [
        (name, port, depth)
        for name, depths in attributes.items()
        for port, depth in enumerate(depths)
        if depth > DEFAULT_FIFO_DEPTH and list(attribute(node, name, []))[port : port + 1] != [depth]
    ]
    node.metadata_props[_SIZED_KEY] = json.dumps(ours)
    set_attributes(node, attributes)


def _forget_our_depths(node: ir.Node) -> None:
    """Put the default in place of each depth that is still as we set it."""
    for name, port, ours in json.loads(node.metadata_props.get(_SIZED_KEY, "[]")):
        depths = list(attribute(node, name, []))
        if depths[port : port + 1] == [ours]:
            depths[port] = DEFAULT_FIFO_DEPTH
            set_attributes(node, {name: depths})


def _require_sizable(nodes: list[ir.Node]) -> None:
    if not nodes:
        raise UnknownSchedule("the graph has no hardware layer")
    for node in nodes:
        if node.op_type.startswith("StreamingFIFO"):
            raise UnknownSchedule(f"the graph already has FIFOs, such as {node.name!r}")
        if any(static_shape(value) is None for value in (*streams_of(node), *node.outputs)):
            raise UnknownSchedule(f"a stream of layer {node.name!r} has no shape")


def _has_users_depths(model: ModelWrapper, cfg: Any) -> bool:
    attributes = (found for node in model.graph.node for found in node.attribute if found.name in _ATTRIBUTES)
    deepest = max((depth for found in attributes for depth in found.ints), default=0)
    return deepest > DEFAULT_FIFO_DEPTH or bool(depths_in_folding_file(cfg))
