"""CPU time and peak memory of verified estimate builds, each in a process of its own.

python -m benchmarks.builds [--resnet18 FILE]
"""

from __future__ import annotations

import argparse
import functools
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx

from benchmarks import resnet18, synth

MAX_GROWTH, MAX_MEGABYTES = 13, 1200
REPOSITORY = Path(__file__).parent.parent


def measure(model: str, folder: str) -> None:
    """Runs in the child. Imports are not timed."""
    import qonnx_ext
    from qonnx_ext.finn import replace_steps, upstream

    qonnx_ext.install()  # for its placeholders
    configuration, builder = map(upstream.builder_module, ("build_dataflow_config", "build_dataflow"))
    in_our_steps = 0.0

    def timed(step):
        @functools.wraps(step)
        def run(model, cfg):
            nonlocal in_our_steps
            in_our_steps -= time.process_time()
            result = step(model, cfg)
            in_our_steps += time.process_time()
            return result

        return run

    steps = replace_steps(configuration.estimate_only_dataflow_steps)
    cfg = configuration.DataflowBuildConfig(
        output_dir=folder,
        steps=[timed(step) if callable(step) else step for step in steps],
        synth_clk_period_ns=10.0,
        target_fps=1000,
        fpga_part="xczu3eg-sbva484-1-e",
        generate_outputs=[configuration.DataflowOutputType.ESTIMATE_REPORTS],
        enable_build_pdb_debug=False,
    )
    start = time.process_time()
    assert builder.build_dataflow_cfg(model, cfg) == 0
    # Unlike ru_maxrss, this does not start from the parent's peak.
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    figures = {"whole": time.process_time() - start, "ours": in_our_steps, "megabytes": int(peak.split()[1]) / 1024}
    Path(folder, "figures.json").write_text(json.dumps(figures))


def in_child(name: str, model: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.builds", "--measure", model, folder]
        path = {"PYTHONPATH": str(REPOSITORY), "OMP_NUM_THREADS": "1"}
        subprocess.run(command, check=True, capture_output=True, cwd=folder, env=os.environ | path)
        figures = json.loads(Path(folder, "figures.json").read_text())
    print(
        f"| {name} | {figures['whole']:.1f} s | {figures['ours']:.1f} s | {figures['megabytes']:.0f} MB |", flush=True
    )
    return figures


def command_seconds(*arguments: object) -> float:
    """CPU time of the whole command, with its imports and its child process."""
    before = os.times()
    command = [sys.executable, "-m", "qonnx_ext", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resnet18", type=Path, help="a quantized ResNet-18 (default: one with random weights)")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        measure(*arguments.measure)
        return 0
    print("| Model | Whole build | Our steps | Peak |\n" + "|---" * 4 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        model, grown = Path(scratch, "model.onnx"), []
        for blocks in (4, 40):
            onnx.save(synth.resnet(blocks, 8), model)
            grown.append(in_child(f"`resnet {blocks} 8`", model))
        if arguments.resnet18 is None:
            logging.disable()
            resnet18.write(model, per_channel=False)
        model = (arguments.resnet18 or model).resolve()
        now = in_child("ResNet-18", model)
        model = Path(scratch, "model.onnx")
        onnx.save(synth.resnet(90, 8), model)
        explaining, building = (command_seconds(command, model) for command in ("explain", "build"))
    print(f"\nOn `resnet 90 8`, `qonnx-ext explain` takes {explaining:.1f} s and `qonnx-ext build` {building:.1f} s.")
    time_growth, memory_growth = (grown[1][figure] / grown[0][figure] for figure in ("ours", "megabytes"))
    print(
        f"\nTen times the layers: {time_growth:.1f} times the time in our steps, {memory_growth:.1f} times the memory."
    )
    targets = {
        f"growth of at most {MAX_GROWTH}": max(time_growth, memory_growth) <= MAX_GROWTH,
        f"ResNet-18 in {MAX_MEGABYTES} MB": now["megabytes"] <= MAX_MEGABYTES,
    }
    missed = [target for target, is_met in targets.items() if not is_met]
    print("Missed: " + "; ".join(missed) if missed else "All targets are met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
