"""Our versions of FINN's build steps, under FINN's names and in its order."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

from qonnx.core.modelwrapper import ModelWrapper
from qonnx.transformation.infer_datatypes import InferDataTypes

from qonnx_ext import pipelines
from qonnx_ext.errors import ModelError
from qonnx_ext.finn import upstream, user_files
from qonnx_ext.finn.boards import fpga_of_configuration
from qonnx_ext.finn.checking import (
    ExtraOptions,
    Step,
    build_step,
    check_on_reference_data,
    report_approximation,
    require_equivalent,
)
from qonnx_ext.finn.configuration import WARNED_ABOUT, options_of
from qonnx_ext.finn.floorplan import floorplan_without_cycles
from qonnx_ext.finn.journal import Topic, tell, warn
from qonnx_ext.finn.partition import has_foreign_layers, is_placed_by_hand, numbered, specialized, write_partition
from qonnx_ext.finn.searching import with_searched_design
from qonnx_ext.graph.editor import Editor, Fact
from qonnx_ext.graph.exchange import open_model
from qonnx_ext.graph.runner import rewrite
from qonnx_ext.graph.wrapper import LinearModelWrapper
from qonnx_ext.hardware.datatypes import set_datatypes
from qonnx_ext.hardware.design import Design
from qonnx_ext.hardware.folding import hold_to_constraints
from qonnx_ext.hardware.pipeline import Pipeline, UnknownSchedule
from qonnx_ext.hardware.record import record_for
from qonnx_ext.hardware.requantization import Replacement, approximate_tables
from qonnx_ext.hardware.selection.obstacles import describe_obstacles
from qonnx_ext.passes.cleanup.outputs import remove_constant_outputs
from qonnx_ext.targets import Fault
from qonnx_ext.transformations import cleanup_model


@build_step
def step_qonnx_to_finn(model: ModelWrapper, cfg: Any, extra: ExtraOptions) -> ModelWrapper:
    """Drop constant outputs, which hardware cannot have, and convert the quantizers."""

    def drop_constant_outputs(editor: Editor) -> None:
        names = [value.name for value in editor.graph.outputs]
        remove_constant_outputs(editor)
        kept = {value.name for value in editor.graph.outputs}
        if dropped := [name for name in names if name not in kept]:
            tell(f"dropped the constant outputs {dropped}")

    convert = partial(pipelines.convert, max_bits=cfg.max_multithreshold_bit_width)
    passes = pipelines.require_buildable, pipelines.make_static, drop_constant_outputs, convert
    result = rewrite(model, *passes, readable_names=True)
    require_equivalent("step_qonnx_to_finn", model, result, extra.samples)
    check_on_reference_data(result, cfg, "QONNX_TO_FINN_PYTHON")
    return result


@build_step
def step_tidy_up(model: ModelWrapper, cfg: Any, extra: ExtraOptions) -> ModelWrapper:
    """Apply `cleanup_model`."""
    result = cleanup_model(model)
    require_equivalent("step_tidy_up", model, result, extra.samples)
    check_on_reference_data(result, cfg, "TIDY_UP_PYTHON")
    return result


@build_step
def step_streamline(model: ModelWrapper, cfg: Any, extra: ExtraOptions) -> ModelWrapper:
    """Propagate the scales, then lower to channels-last streams."""

    def lower(editor: Editor) -> None:
        options = user_files.options_for_files(editor, cfg, extra.approximate)
        if options.keeps_stock_layers:
            tell("the layers stay as your configuration file knows them, without the savings that would rename them")
        pipelines.lower(editor, options)

    result = rewrite(model, pipelines.streamline, lower, readable_names=True)
    require_equivalent("step_streamline", model, result, extra.samples)
    check_on_reference_data(result, cfg, "STREAMLINED_PYTHON")
    return result


@build_step
def step_convert_to_hw(model: ModelWrapper, cfg: Any, extra: ExtraOptions) -> ModelWrapper:
    """Make the hardware layers. What blocks them stays, with its reason, since a user's step may yet convert it."""
    options = options_of(cfg)
    approximations: list[Replacement] = []

    def make_layers(editor: Editor) -> None:
        nonlocal options
        options = user_files.options_for_files(editor, cfg, extra.approximate)
        pipelines.convert_to_hardware(editor, options)
        editor.facts |= Fact.TYPED

    def approximate(editor: Editor) -> None:
        approximations.extend(approximate_tables(editor, options))

    exact = rewrite(model, pipelines.make_static, make_layers, readable_names=True)
    require_equivalent("step_convert_to_hw", model, exact, extra.samples)
    if not extra.approximate:
        return exact
    result = rewrite(exact, approximate, readable_names=True)
    report_approximation(approximations, exact, result, cfg, extra.samples)
    return result


@build_step
def step_minimize_bit_width_initial(model: ModelWrapper, cfg: Any, extra: ExtraOptions) -> ModelWrapper:
    """Set the datatypes of all layers from the exact ranges of their streams."""
    return _with_datatypes(model, cfg)


@build_step
def step_minimize_bit_width_datatype_only(model: ModelWrapper, cfg: Any, extra: ExtraOptions) -> ModelWrapper:
    """Do the same, under the name that the step has in the phases of Xilinx dev."""
    return _with_datatypes(model, cfg)


@build_step
def step_create_dataflow_partition(model: ModelWrapper, cfg: Any, extra: ExtraOptions) -> ModelWrapper:
    """Split the hardware layers off, or say what is in the way where FINN would fail an assertion."""
    obstacles = describe_obstacles(model)
    if obstacles.stop_the_build:
        raise upstream.user_error(obstacles.text)
    if obstacles.text:
        warn(obstacles.text, Topic.PLACEMENT)
    if is_placed_by_hand(model):
        return user_files.run_stock_step("step_create_dataflow_partition", model, cfg)
    partition = write_partition(model, Path(cfg.output_dir), cfg.save_intermediate_models)
    user_files.write_specialization_template(partition, cfg)
    return partition


@build_step
def step_specialize_layers(model: ModelWrapper, cfg: Any, extra: ExtraOptions) -> ModelWrapper:
    """Let FINN choose HLS or RTL, and warn of entries that match no layer and of RTL that this FINN gets wrong."""
    result = specialized(model, cfg, user_files.folding_entries(cfg))
    user_files.report_unmatched_entries(cfg.specialize_layers_config_file, numbered(model))
    in_rtl = [node for node in result.graph.node if node.op_type.endswith("_rtl")]
    for fault in (fault for fault in Fault if fault in options_of(cfg).target.faults):
        if names := ", ".join(node.name for node in in_rtl if record_for(node.op_type).rtl_fault is fault):
            warn(f"{names} may compute wrongly on this FINN: {fault.value}. Prefer the style 'hls'", Topic.FAULTY_RTL)
    return result


@build_step
def step_target_fps_parallelization(model: ModelWrapper, cfg: Any, extra: ExtraOptions) -> ModelWrapper:
    """Search for the design that meets `target_fps` and strains the part least, or for the fastest that fits."""
    if cfg.target_fps is None and not extra.fastest:
        return model
    if has_foreign_layers(model):
        if extra.fastest:
            raise ModelError("the fastest design cannot be found with layers that only FINN knows; give a frame rate")
        model = user_files.run_stock_step("step_target_fps_parallelization", model, cfg)
    result = with_searched_design(model, cfg, extra.fastest)
    user_files.write_folding_template(result, cfg)
    return result


@build_step
def step_apply_folding_config(model: ModelWrapper, cfg: Any, extra: ExtraOptions) -> ModelWrapper:
    """Run FINN's step, then check every layer against the constraints of its generator."""
    if cfg.folding_config_file is not None:
        model = user_files.run_stock_step("step_apply_folding_config", model, cfg)
        user_files.report_unmatched_entries(cfg.folding_config_file, model)
    return _with_checked_folding(numbered(model), cfg)


@build_step
def step_minimize_bit_width(model: ModelWrapper, cfg: Any, extra: ExtraOptions) -> ModelWrapper:
    """Set the datatypes once more, since the folding file may have made weights writeable, and check the folding."""
    result = _with_checked_folding(_with_datatypes(model, cfg), cfg)
    if result.get_nodes_by_op_type("FINNLoop"):
        for name in (name for name in WARNED_ABOUT if getattr(cfg, name)):
            warn(f"with our steps, {name} {WARNED_ABOUT[name]}")
    check_on_reference_data(result, cfg, "FOLDED_HLS_CPPSIM")
    return result


@build_step
def step_generate_estimate_reports(model: ModelWrapper, cfg: Any, extra: ExtraOptions) -> ModelWrapper:
    """Run FINN's step with the cycles of all layers counted, and warn of a missed rate and of unsafe foldings."""
    write_reports = upstream.stock("step_generate_estimate_reports")
    if any(record_for(node.op_type).is_decomposed_by_finn for node in model.graph.node):
        # FINN reports only on the layers that it later makes of these.
        reported = write_reports(upstream.stock("step_transpose_decomposition")(model, cfg), cfg)
    else:
        reported = model = write_reports(model, cfg)
    design = Design.of(open_model(reported).graph)
    _warn_of_missed_rate(design, cfg)
    fabric = fpga_of_configuration(cfg).fabric
    for layer in design.layers:
        if hazard := layer.hazard(fabric):
            warn(f"{layer.name} may compute wrongly: {hazard}", Topic.FAULTY_RTL)
    return model


@build_step
def step_prepare_synthesis(model: ModelWrapper, cfg: Any, extra: ExtraOptions) -> ModelWrapper:
    """Run finn-plus's step, which makes an Alveo's floorplan, without cycles in that."""
    with floorplan_without_cycles():
        return upstream.stock("step_prepare_synthesis")(model, cfg)


@build_step
def step_synthesize_bitfile(model: ModelWrapper, cfg: Any, extra: ExtraOptions) -> ModelWrapper:
    """Run FINN's step on a floorplan without cycles."""
    with floorplan_without_cycles():
        return upstream.stock("step_synthesize_bitfile")(model, cfg)


STEPS: dict[str, Step] = {name: step for name, step in globals().items() if name.startswith("step_")}


def _still_holds(fact: Fact, model: ModelWrapper) -> bool:
    """Tell whether an earlier step of ours has ensured this, and nobody has changed the model since."""
    return isinstance(model, LinearModelWrapper) and fact in (model.recall() or Fact.NONE)


def _with_datatypes(model: ModelWrapper, cfg: Any) -> ModelWrapper:
    """Set the datatypes of our layers from their ranges, and let FINN infer those of others."""
    if not _still_holds(Fact.TYPED, model):
        model = rewrite(model, partial(set_datatypes, options=options_of(cfg)))
    return model.transform(InferDataTypes()) if has_foreign_layers(model) else model


def _with_checked_folding(model: ModelWrapper, cfg: Any) -> ModelWrapper:
    """Mend each folding that its generator would get wrong, and say so."""

    def check_folding(editor: Editor) -> None:
        for change in hold_to_constraints(editor, options_of(cfg).target):
            (warn if cfg.folding_config_file else tell)(change)

    return model if _still_holds(Fact.FOLDED, model) else rewrite(model, check_folding)


def _warn_of_missed_rate(design: Design, cfg: Any) -> None:
    """Go by the timing model or, if a layer has no schedule, by the cycles that FINN has noted in the layers."""
    if cfg.target_fps is None:
        return
    try:
        slowest, cycles = Pipeline.of(design).slowest
    except UnknownSchedule:
        noted = ((layer, layer.attributes.get("cycles_estimate", 0)) for layer in design.layers)
        slowest, cycles = max(noted, key=lambda pair: pair[1])
    if cycles > cfg._resolve_cycles_per_frame():
        reached = f"{1e9 / cfg.synth_clk_period_ns / cycles:,.0f} frames a second, not {cfg.target_fps:,}"
        name = slowest.name or slowest.kind  # a width converter has none yet
        warn(f"the slowest layer, {name} (from {slowest.origin!r}), allows {reached}", Topic.SPEED)
