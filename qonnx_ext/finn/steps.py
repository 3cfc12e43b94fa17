"""Our versions of FINN's build steps, under FINN's names and in its order."""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Any

from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext import pipelines
from qonnx_ext.finn import upstream
from qonnx_ext.finn.checking import (
    Step,
    Wishes,
    build_step,
    check_on_reference_data,
    report_approximation,
    require_equivalent,
)
from qonnx_ext.finn.configuration import WARNED_ABOUT, options_of
from qonnx_ext.finn.conversion import has_foreign_layers, numbered, specialized, with_datatypes, with_layers
from qonnx_ext.finn.floorplan import floorplan_without_cycles
from qonnx_ext.finn.journal import Topic
from qonnx_ext.finn.messages import tell, warn
from qonnx_ext.finn.partition import is_placed_by_hand, write_partition
from qonnx_ext.finn.user_files import (
    FOLDING_ATTRIBUTES,
    options_for_files,
    report_unmatched_entries,
    run_stock_step,
    write_template,
)
from qonnx_ext.graph import build_folder
from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.labels import origin_of
from qonnx_ext.graph.names import give_readable_names
from qonnx_ext.graph.runner import Pass
from qonnx_ext.hardware.datatypes import set_datatypes
from qonnx_ext.hardware.folding import fold_for_cycles, hold_to_constraints
from qonnx_ext.hardware.requantization import Replacement, approximate_tables
from qonnx_ext.hardware.selection.obstacles import describe_obstacles
from qonnx_ext.passes.cleanup.outputs import remove_constant_outputs
from qonnx_ext.targets import Fault
from qonnx_ext.transformations import cleanup_model


@build_step
def step_qonnx_to_finn(model: ModelWrapper, cfg: Any, wishes: Wishes) -> ModelWrapper:
    """Drop constant outputs, which hardware cannot have, and convert the quantizers."""
    convert = functools.partial(pipelines.convert, max_bits=cfg.max_multithreshold_bit_width)
    result = pipelines.rewrite(model, pipelines.make_static, remove_constant_outputs, convert)
    kept = {value.name for value in result.graph.output}
    if len(kept) < len(model.graph.output):
        tell(f"dropped the constant outputs {[v.name for v in model.graph.output if v.name not in kept]}")
    give_readable_names(result.graph)
    require_equivalent("step_qonnx_to_finn", model, result, wishes)
    check_on_reference_data(result, cfg, "QONNX_TO_FINN_PYTHON")
    return result


@build_step
def step_tidy_up(model: ModelWrapper, cfg: Any, wishes: Wishes) -> ModelWrapper:
    """`cleanup_model`."""
    result = cleanup_model(model)
    require_equivalent("step_tidy_up", model, result, wishes)
    check_on_reference_data(result, cfg, "TIDY_UP_PYTHON")
    return result


@build_step
def step_streamline(model: ModelWrapper, cfg: Any, wishes: Wishes) -> ModelWrapper:
    """Propagate the scales, then lower to channels-last streams."""
    result = pipelines.rewrite(model, pipelines.streamline)
    options = options_for_files(result, cfg, wishes.approximate)

    def price_withheld_savings(editor: Editor) -> None:
        if options.keeps_stock_layers and (saving := pipelines.withheld_saving(editor, options)):
            tell(f"the layers stay as your configuration file knows them; without a file, we would save {saving}")

    lower = functools.partial(pipelines.lower, options=options)
    result = pipelines.rewrite(result, pipelines.make_static, price_withheld_savings, lower)
    give_readable_names(result.graph)
    require_equivalent("step_streamline", model, result, wishes)
    check_on_reference_data(result, cfg, "STREAMLINED_PYTHON")
    return result


@build_step
def step_convert_to_hw(model: ModelWrapper, cfg: Any, wishes: Wishes) -> ModelWrapper:
    """Carry the plan out. What blocks it stays, with its reason, since a step of the user's may yet convert that."""
    options = options_for_files(model, cfg, wishes.approximate)
    approximations: list[Replacement] = []

    def approximate(editor: Editor) -> None:
        approximations.extend(approximate_tables(editor, options))

    result = with_layers(model, options)
    give_readable_names(result.graph)
    require_equivalent("step_convert_to_hw", model, result, wishes)
    if wishes.approximate:
        exact, result = result, pipelines.rewrite(result, approximate)
        give_readable_names(result.graph)
        report_approximation(approximations, exact, result, cfg, wishes)
    return result


@build_step
def step_minimize_bit_width_initial(model: ModelWrapper, cfg: Any, wishes: Wishes) -> ModelWrapper:
    """Set the datatypes of all layers from the exact ranges of their streams."""
    return with_datatypes(model, options_of(cfg))


@build_step
def step_minimize_bit_width_datatype_only(model: ModelWrapper, cfg: Any, wishes: Wishes) -> ModelWrapper:
    """The same step, under its name in the phases of Xilinx dev."""
    return with_datatypes(model, options_of(cfg))


@build_step
def step_create_dataflow_partition(model: ModelWrapper, cfg: Any, wishes: Wishes) -> ModelWrapper:
    """Split the hardware layers off, or say what is in the way where FINN would fail an assertion."""
    obstacles = describe_obstacles(model)
    if obstacles.stop_the_build:
        raise upstream.user_error(obstacles.text)
    if obstacles.text:
        warn(obstacles.text, Topic.PLACEMENT)
    if is_placed_by_hand(model):
        return run_stock_step("step_create_dataflow_partition", model, cfg)
    folder = Path(cfg.output_dir)
    partition = write_partition(model, folder, cfg.save_intermediate_models)
    write_template(partition, folder / build_folder.SPECIALIZATION_TEMPLATE, ["preferred_impl_style"], cfg)
    return partition


@build_step
def step_specialize_layers(model: ModelWrapper, cfg: Any, wishes: Wishes) -> ModelWrapper:
    """FINN's step. Each layer keeps its name in the user's file, and entries that match no layer are reported."""
    result = specialized(model, cfg)
    report_unmatched_entries(cfg.specialize_layers_config_file, numbered(model))
    in_rtl = [node.name for node in result.get_nodes_by_op_type("MVAU_rtl")]
    if in_rtl and (fault := Fault.STALLED_MVU_LOSES_INPUT) in options_of(cfg).target.faults:
        warn(f"{', '.join(in_rtl)} may compute wrong sums on this FINN: {fault.value}. Prefer the style 'hls'")
    return result


@build_step
def step_target_fps_parallelization(model: ModelWrapper, cfg: Any, wishes: Wishes) -> ModelWrapper:
    """Give each layer the cheapest folding that works and meets `target_fps`."""
    budget = cfg._resolve_cycles_per_frame()
    if budget is None:
        return model
    if has_foreign_layers(model):
        model = run_stock_step("step_target_fps_parallelization", model, cfg)
    limits = {"budget": budget, "max_weight_bits": cfg.mvau_wwidth_max, "relaxes": cfg.folding_two_pass_relaxation}
    options = options_of(cfg)
    fold = functools.partial(fold_for_cycles, target=options.target, cycles=upstream.cycles_of, **limits)
    result = numbered(pipelines.rewrite(model, functools.partial(set_datatypes, options=options), fold))
    folder = cfg.get_report_directory() if hasattr(cfg, "get_report_directory") else Path(cfg.output_dir)
    write_template(result, folder / build_folder.AUTO_FOLDING, FOLDING_ATTRIBUTES, cfg)
    return result


@build_step
def step_apply_folding_config(model: ModelWrapper, cfg: Any, wishes: Wishes) -> ModelWrapper:
    """FINN's step, then the check of every layer against the constraints of its generator."""
    if cfg.folding_config_file is not None:
        model = run_stock_step("step_apply_folding_config", model, cfg)
        report_unmatched_entries(cfg.folding_config_file, model)
    return pipelines.rewrite(numbered(model), _folding_check(cfg))


@build_step
def step_minimize_bit_width(model: ModelWrapper, cfg: Any, wishes: Wishes) -> ModelWrapper:
    """Set the datatypes once more, since the folding file may have made weights writeable, and check the folding."""
    result = with_datatypes(model, options_of(cfg), _folding_check(cfg))
    if result.get_nodes_by_op_type("FINNLoop"):
        for name in (name for name in WARNED_ABOUT if getattr(cfg, name)):
            warn(f"with our steps, {name} {WARNED_ABOUT[name]}")
    check_on_reference_data(result, cfg, "FOLDED_HLS_CPPSIM")
    return result


@build_step
def step_generate_estimate_reports(model: ModelWrapper, cfg: Any, wishes: Wishes) -> ModelWrapper:
    """FINN's step, with the cycles of Shuffle layers counted, and a warning where `target_fps` is missed."""
    report = upstream.stock("step_generate_estimate_reports")
    if model.get_nodes_by_op_type("Shuffle"):  # FINN reports only on the layers that it later makes of these
        report(upstream.stock("step_transpose_decomposition")(model, cfg), cfg)
    else:
        model = report(model, cfg)
    performance = Path(cfg.output_dir, build_folder.estimate_report("network_performance"))
    if cfg.target_fps is not None and performance.exists():
        figures = json.loads(performance.read_bytes())
        if figures["max_cycles"] > cfg._resolve_cycles_per_frame():
            name = figures["max_cycles_node_name"]
            origin = next((f" (from {origin_of(node)!r})" for node in model.graph.node if node.name == name), "")
            reached = f"{figures['estimated_throughput_fps']:,.0f} frames a second, not {cfg.target_fps:,}"
            warn(f"the slowest layer, {name}{origin}, allows {reached}", Topic.SPEED)
    return model


@build_step
def step_prepare_synthesis(model: ModelWrapper, cfg: Any, wishes: Wishes) -> ModelWrapper:
    """finn-plus's step, which makes an Alveo's floorplan, here without cycles."""
    with floorplan_without_cycles():
        return upstream.stock("step_prepare_synthesis")(model, cfg)


@build_step
def step_synthesize_bitfile(model: ModelWrapper, cfg: Any, wishes: Wishes) -> ModelWrapper:
    """FINN's step, on a floorplan without cycles."""
    with floorplan_without_cycles():
        return upstream.stock("step_synthesize_bitfile")(model, cfg)


def _folding_check(cfg: Any) -> Pass:
    def check_folding(editor: Editor) -> None:
        for change in hold_to_constraints(editor, options_of(cfg).target):
            (warn if cfg.folding_config_file else tell)(change)

    return check_folding


STEPS: dict[str, Step] = {name: step for name, step in globals().items() if name.startswith("step_")}
