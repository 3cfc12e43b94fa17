"""The search for a design, between FINN's configuration and its graph."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.errors import ModelError
from qonnx_ext.finn import upstream, user_files
from qonnx_ext.finn.boards import fpga_of_configuration
from qonnx_ext.finn.configuration import options_of
from qonnx_ext.finn.journal import Topic, tell, warn
from qonnx_ext.finn.partition import numbered
from qonnx_ext.graph import build_folder
from qonnx_ext.graph.editor import Editor, Fact
from qonnx_ext.graph.exchange import close_model, open_model
from qonnx_ext.graph.runner import rewrite, run
from qonnx_ext.graph.values import HARDWARE_DOMAIN, is_finn_layer, make_attributes, set_attributes
from qonnx_ext.hardware.candidates import Scope
from qonnx_ext.hardware.datatypes import set_datatypes
from qonnx_ext.hardware.design import Design
from qonnx_ext.hardware.fifos import with_sized_fifos
from qonnx_ext.hardware.folding import hold_to_constraints
from qonnx_ext.hardware.pipeline import UnknownSchedule
from qonnx_ext.hardware.record import Layer, UnknownLayer
from qonnx_ext.hardware.resources import Usage, usage_of
from qonnx_ext.hardware.search import Search, SearchReport
from qonnx_ext.targets import Options


def with_searched_design(model: ModelWrapper, cfg: Any, wants_fastest: bool) -> ModelWrapper:
    """Fold and implement the layers for `target_fps`, or as fast as fits, and write what the search has found."""
    model, fixed = user_files.with_folding_file(model, cfg)
    options = options_of(cfg)
    scope = Scope(
        fpga_of_configuration(cfg),
        options.target,
        max_weight_bits=cfg.mvau_wwidth_max,
        relaxes=cfg.folding_two_pass_relaxation,
        has_driver=any(output.name == "PYNQ_DRIVER" for output in cfg.generate_outputs or ()),
        keeps_styles=cfg.folding_config_file is not None,
        fixed=fixed,
    )
    if wants_fastest and scope.fpga.totals is None:
        raise ModelError(
            f"the totals of {scope.fpga.part} are not known, so neither is what fits it; give a frame rate"
        )
    budget = None if wants_fastest else cfg._resolve_cycles_per_frame()

    def search_and_build(editor: Editor) -> None:
        run(editor, partial(set_datatypes, options=options))  # the widths of the streams decide the costs
        design, cycles_of = Design.of(editor.graph), _cycle_counter(editor)

        def judge(chosen: Design) -> Usage:
            trial, _ = editor.fork()
            _build(trial, design, chosen, cycles_of, options)
            return usage_of(_finished(close_model(trial), cfg), scope.fpga, options.target)

        search = Search(design, scope, cycles_of, judge)
        sketch, findings = search.explore(budget, hertz=1e9 / cfg.synth_clk_period_ns)
        _build(editor, design, search.design_of(sketch), cycles_of, options)
        _report(findings, Path(cfg.output_dir, build_folder.SEARCH))

    return numbered(rewrite(model, search_and_build))


def _report(findings: SearchReport, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(findings.to_dict(), indent=2))
    if findings.advice:
        warn(findings.advice, Topic.SPEED)
    if findings.loaded_by_driver:
        layers = f"{len(findings.loaded_by_driver)} layers" if findings.loaded_by_driver[1:] else "one layer"
        tell(f"BRAM would not do, so the weights of {layers} are in URAM, which FINN's driver must load at each start")


def _cycle_counter(editor: Editor) -> Callable[[Layer], int]:
    """Count a layer's cycles by its schedule, and ask FINN about one that has none."""
    nodes = {node.outputs[0].name: node for node in editor.graph}
    by_finn: dict[str, int] = {}  # it simulates a Shuffle in Python to tell

    def cycles_of(layer: Layer) -> int:
        if cycles := layer.cycles():
            return cycles
        node, key = nodes[layer.outputs[0].name], f"{layer.kind} {layer.style} {layer.attributes}"
        if key not in by_finn:
            attributes = [*node.attributes.values(), *make_attributes(layer.folding)]
            copy = ir.Node(node.domain, node.op_type, [], attributes, num_outputs=0, name=node.name)
            by_finn[key] = upstream.cycles_of(copy)
        return by_finn[key]

    return cycles_of


def _build(editor: Editor, before: Design, after: Design, cycles_of: Callable[[Layer], int], options: Options) -> None:
    """Write the search's choices into the nodes."""
    is_typed = True
    for node, old, new in zip(filter(is_finn_layer, editor.graph), before.layers, after.layers):
        if isinstance(old, UnknownLayer):
            continue
        changed = {name: setting for name, setting in new.attributes.items() if old.attributes.get(name) != setting}
        set_attributes(node, changed | {"cycles_estimate": cycles_of(new)})
        if new.style != old.style:
            node.op_type, node.domain = f"{new.kind}_{new.style}", f"{HARDWARE_DOMAIN}.{new.style}"
            editor.graph.opset_imports.setdefault(node.domain, 1)
        is_typed &= (new.style, new.is_writeable) == (old.style, old.is_writeable)
    if not is_typed:
        run(editor, partial(set_datatypes, options=options))
        hold_to_constraints(editor, options.target)
    editor.facts |= Fact.TYPED | Fact.FOLDED


def _finished(model: ModelWrapper, cfg: Any) -> Design:
    """Return the design that the later steps will make of a folded model, with its FIFOs unless FINN sizes those."""
    if model.get_nodes_by_op_type("Shuffle"):
        model = upstream.stock("step_transpose_decomposition")(model, cfg)
    design = Design.of(open_model(model).graph)
    try:
        return design if cfg.auto_fifo_depths else with_sized_fifos(design)
    except UnknownSchedule:
        return design
