"""CPU time and memory of timing a design and sizing its FIFOs.

python -m benchmarks.timing [--resnet18 FILE]
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import onnx

import qonnx_ext
from benchmarks import resnet18, synth
from qonnx_ext.graph import build_folder
from qonnx_ext.graph.exchange import open_model
from qonnx_ext.graph.files import load_model
from qonnx_ext.hardware.design import Design
from qonnx_ext.hardware.fifos import with_sized_fifos
from qonnx_ext.hardware.timing import Timing, timing_of

MAX_SECONDS, MAX_MEGABYTES, MAX_GROWTH = 10, 1000, 13
REPEATS = 3


def design_of(model: Path, fps: int) -> Design:
    folder = model.with_suffix("")
    qonnx_ext.build(model, folder, fps=fps, samples=1)
    final = load_model(folder / build_folder.model_after("step_generate_estimate_reports"))
    return Design.of(open_model(final).graph)


def time_and_size(design: Design) -> Timing:
    return timing_of(with_sized_fifos(design))


def measure(name: str, design: Design) -> tuple[float, float]:
    """Print a row, and return the seconds and the megabytes. Tracing memory is slow, so it has a run of its own."""
    tracemalloc.start()
    timing = time_and_size(design)
    megabytes = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    runs = []
    for _ in range(REPEATS):
        start = time.process_time()
        time_and_size(design)
        runs.append(time.process_time() - start)
    seconds, kilobits = statistics.median(runs), sum(fifo.bits for fifo in timing.fifos) / 1000
    print(f"| {name} | {len(timing.fifos)} | {timing.cycles:,} | {kilobits:,.0f} | {seconds:.2f} | {megabytes:.0f} |")
    return seconds, megabytes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resnet18", type=Path, help="a quantized ResNet-18; by default, one with random weights")
    arguments = parser.parse_args()
    print("| Model | FIFOs | Cycles a frame | FIFOs in kbit | Seconds | MB |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "resnet18.onnx")
        if arguments.resnet18:
            path.write_bytes(arguments.resnet18.read_bytes())
        else:
            resnet18.write(path)
        seconds, megabytes = measure("ResNet-18 at 100 fps", design_of(path, fps=100))
        times = []
        for blocks in (9, 90):
            path = Path(folder, f"resnet{blocks}.onnx")
            onnx.save(synth.resnet(blocks, 8), path)
            times.append(measure(f"{blocks} residual blocks at 1,000 fps", design_of(path, fps=1000))[0])
    growth = times[1] / times[0]
    print(f"Ten times the blocks take {growth:.1f} times as long")
    return int(seconds > MAX_SECONDS or megabytes > MAX_MEGABYTES or growth > MAX_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
