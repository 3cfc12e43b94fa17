"""What our steps make of FINN's DataflowBuildConfig."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from qonnx_ext.errors import ModelError
from qonnx_ext.finn import upstream
from qonnx_ext.targets import FINN_PLUS, Options

# Every option that a replaced step of any FINN reads. A test holds this against the installed FINN's source.
HONOURED = {
    "max_multithreshold_bit_width": "the widest quantizer that becomes a table",
    "standalone_thresholds": "no table is fused into an MVAU or VVAU",
    "requant_bitwidth_threshold": "if changed, it decides in place of the cost which tables become Requant layers",
    "infer_shuffle_skip_first": "False puts a Transpose before the first layer into hardware",
    "minimize_bit_width": "False keeps the declared types of weights, and accumulators of 32 bits",
    "target_fps": "the frame rate that the search aims at",
    "synth_clk_period_ns": "the clock for that rate",
    "mvau_wwidth_max": "limits an MVAU's SIMD",
    "folding_two_pass_relaxation": "a layer that misses the rate sets it for the others",
    "verify_steps": "FINN's own checks run after the same steps",
    "save_intermediate_models": "decides on dataflow_parent.onnx",
    "output_dir": "where the partition and the configuration templates go",
}
LEFT_TO_FINN = {  # our step calls FINN's, which reads them
    *("specialize_layers_config_file", "folding_config_file", "fpga_part", "board"),
    *("generate_outputs", "multi_dnn_config_path"),
}
WARNED_ABOUT = {"verify_save_full_context": "saves no iteration contexts of FINNLoop nodes"}

_STOCK_REQUANT_BITS = 9


def options_of(cfg: Any) -> Options:
    """Read the options that decide the layers, with all of our savings."""
    requant_bits = _requant_bits(cfg)
    return Options(
        target=upstream.installed_target() or FINN_PLUS,
        standalone_thresholds=cfg.standalone_thresholds,
        shuffles_input=not getattr(cfg, "infer_shuffle_skip_first", True),
        requant_from_bits=None if requant_bits == _STOCK_REQUANT_BITS else requant_bits,
        narrows_datatypes=cfg.minimize_bit_width,
    )


def options_like_stock(cfg: Any) -> Options:
    """Read the same options, without the savings that would rename a layer of stock FINN."""
    return dataclasses.replace(options_of(cfg), keeps_stock_layers=True, requant_from_bits=_requant_bits(cfg))


def _requant_bits(cfg: Any) -> float:
    return getattr(cfg, "requant_bitwidth_threshold", _STOCK_REQUANT_BITS) or math.inf


def check_values(cfg: Any) -> None:
    """FINN takes any value, and fails on it steps later."""
    for name in ("synth_clk_period_ns", "target_fps"):
        number = getattr(cfg, name)
        if number is not None and not (isinstance(number, (int, float)) and 0 < number < math.inf):
            raise ModelError(f"{name} must be a positive number, not {number!r}")
    kinds = upstream.builder_module("build_dataflow_config").VerificationStepType
    known = {spelling: kind for kind in kinds for spelling in (kind.name, kind.value)}
    listed = [cfg.verify_steps] if isinstance(cfg.verify_steps, str) else cfg.verify_steps or []
    if unknown := [step for step in listed if step not in known]:
        raise ModelError(f"verify_steps has {unknown[0]!r}; the known ones are {[kind.value for kind in kinds]}")
    if listed:
        cfg.verify_steps = [known[step] for step in listed]
