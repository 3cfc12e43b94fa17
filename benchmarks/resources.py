"""The final designs of the stock steps and of ours by the resource model, with our FIFO depths and without the shell.

python -m benchmarks.resources [--approximate] MODEL...

With --approximate, our exact steps are compared with those that may approximate.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import tempfile
from pathlib import Path

from qonnx_ext.finn import replace_steps, upstream
from qonnx_ext.finn.placeholders import put_placeholders
from qonnx_ext.graph.exchange import open_model
from qonnx_ext.graph.files import load_model
from qonnx_ext.hardware.boards import Fpga
from qonnx_ext.hardware.design import Design
from qonnx_ext.hardware.fifos import with_sized_fifos
from qonnx_ext.hardware.pipeline import Pipeline
from qonnx_ext.hardware.resources import usage_of
from qonnx_ext.targets import FINN_PLUS

COLUMNS = ("LUT", "BRAM", "DSP", "Cycles per frame")
PART = "xczu3eg-sbva484-1-e"


def build(model: str, folder: str, variant: str) -> None:
    """Runs in a child, because FINN's builder takes over the standard streams."""
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    configuration = upstream.builder_module("build_dataflow_config")
    steps = configuration.estimate_only_dataflow_steps
    cfg = configuration.DataflowBuildConfig(
        output_dir=folder,
        steps=steps if variant == "stock" else replace_steps(steps, approximate=variant == "approximate"),
        synth_clk_period_ns=10.0,
        target_fps=1000,
        fpga_part=PART,
        generate_outputs=[configuration.DataflowOutputType.ESTIMATE_REPORTS],
        enable_build_pdb_debug=False,
    )
    upstream.builder_module("build_dataflow").build_dataflow_cfg(model, cfg)


def figures(model: str, variant: str) -> list[str] | None:
    """None unless the build reaches the estimates with all layers in hardware."""
    with tempfile.TemporaryDirectory() as folder:
        child = multiprocessing.get_context("fork").Process(target=build, args=(model, folder, variant))
        child.start()
        child.join()
        reports, models = Path(folder, "report"), Path(folder, "intermediate_models")
        if not (reports / "estimate_network_performance.json").exists():
            return None
        if any(
            node.op_type in ("Conv", "MatMul", "Gemm")
            for node in load_model(models / "dataflow_parent.onnx").graph.node
        ):
            return None
        if (reports / "approximation.json").exists():
            found = json.loads((reports / "approximation.json").read_text())
            print(f"<!-- {len(found.pop('layers'))} tables approximated: {found} -->")
        design = Design.of(open_model(load_model(models / "step_generate_estimate_reports.onnx")).graph)
        usage = usage_of(with_sized_fifos(design), Fpga(PART), upstream.installed_target() or FINN_PLUS)
    total = usage.total - usage.shell
    return [f"{count:,.0f}" for count in (total.lut, total.bram, total.dsp, Pipeline.of(design).cycles)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--approximate", action="store_true")
    arguments = parser.parse_args()
    variants = ("exact", "approximate") if arguments.approximate else ("stock", "ours")
    put_placeholders()
    upstream.builder_module("build_dataflow")
    print(f"| Network ({' / '.join(variants)}) | {' | '.join(COLUMNS)} |\n" + "|---" * (len(COLUMNS) + 1) + "|")
    for model in arguments.models:
        if (first := figures(model, variants[0])) and (second := figures(model, variants[1])):
            print(f"| `{Path(model).stem}` | {' | '.join(map(' / '.join, zip(first, second)))} |", flush=True)


if __name__ == "__main__":
    main()
