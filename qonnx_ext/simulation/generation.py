"""Takes a folded design as far as the C++ and Verilog that Vivado would be given."""

from __future__ import annotations

import copy
import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qonnx.core.modelwrapper import ModelWrapper
from qonnx.custom_op.registry import getCustomOp
from qonnx.transformation.general import GiveUniqueNodeNames

from qonnx_ext.finn import upstream
from qonnx_ext.graph.values import HARDWARE_DOMAIN
from qonnx_ext.hardware.nodes import without_style

WIDTH_CONVERTER, _FIFO = "StreamingDataWidthConverter", "StreamingFIFO"


@dataclass(frozen=True)
class GeneratedDesign:
    """The layers with their width converters and without FIFOs. Each names its folder in `code_gen_dir_ipgen`."""

    model: ModelWrapper
    without_code: dict[str, str]  # by layer: why FINN has generated none


def generate_code(folded: ModelWrapper, part: str, clock_ns: float, folder: Path) -> GeneratedDesign:
    """Run FINN's generators, each into a new subfolder."""
    model = _without(folded, _FIFO)
    if model.get_nodes_by_op_type("Shuffle"):
        configuration = upstream.builder_module("build_dataflow_config").DataflowBuildConfig
        cfg = configuration(output_dir=str(folder), synth_clk_period_ns=clock_ns, fpga_part=part, generate_outputs=[])
        model = upstream.stock("step_transpose_decomposition")(model, cfg)
    model = model.transform(_finns("insert_dwc").InsertDWC())
    model = model.transform(_finns("specialize_layers").SpecializeLayers(part)).transform(GiveUniqueNodeNames())
    without_code = {}
    for node in model.graph.node:
        (folder / node.name).mkdir(parents=True)
        try:
            layer = getCustomOp(node)
            layer.set_nodeattr("code_gen_dir_ipgen", str(folder / node.name))
            layer.code_generation_ipgen(model, part, clock_ns)
        except Exception as error:  # FINN's generators check by assertions and bare Exceptions
            without_code[node.name] = f"FINN generates no code: {type(error).__name__}: {' '.join(str(error).split())}"
    return GeneratedDesign(model, without_code)


def plain_layers(design: ModelWrapper) -> ModelWrapper:
    """Return a copy as the verifier runs it: without FIFOs, width converters, and the styles that need Vivado."""
    model = _without(design, _FIFO, WIDTH_CONVERTER)
    for node in model.graph.node:
        if node.domain.startswith(HARDWARE_DOMAIN):
            node.op_type, node.domain = without_style(node.op_type), HARDWARE_DOMAIN
    return model


def _without(design: ModelWrapper, *kinds: str) -> ModelWrapper:
    """Return a copy that lacks these layers, which pass their stream on."""
    model = copy.deepcopy(design)
    graph, sources = model.graph, dict[str, str]()
    for node in graph.node:
        node.input[:] = [sources.get(name, name) for name in node.input]
        if without_style(node.op_type) in kinds:
            sources[node.output[0]] = node.input[0]
    kept = [node for node in graph.node if without_style(node.op_type) not in kinds]
    outputs = {sources[value.name]: value.name for value in graph.output if value.name in sources}
    for node in kept:
        node.output[:] = [outputs.get(name, name) for name in node.output]
    del graph.node[:]
    graph.node.extend(kept)
    return model


def _finns(transformation: str) -> Any:
    return importlib.import_module(f"finn.transformation.fpgadataflow.{transformation}")
