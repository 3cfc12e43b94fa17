"""CPU time of the search for a design, and how far its balancing is from the optimum that scipy's `milp` proves.

python -m benchmarks.search [--resnet18 FILE]
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import qonnx_ext
from benchmarks import resnet18, synth
from qonnx_ext.finn import steps
from qonnx_ext.finn.upstream import builder_module, method_replaced
from qonnx_ext.graph import build_folder
from qonnx_ext.graph.files import load_model
from qonnx_ext.hardware.balancing import Balance

MAX_SECONDS, MAX_GROWTH = 10, 13
MAX_LAYERS_SOLVED = 200  # for more, the solver finds no bound in its time
EXPORTS = Path(__file__).parent.parent / "tests" / "models"

Problem = tuple[Balance, np.ndarray, np.ndarray, list[int]]  # the arguments of `solve`, and its result


def search(model: Path, folder: Path, board: str, fps: float) -> tuple[int, float, Problem]:
    """Return the number of layers, the seconds of the whole folding step, and its first balancing at that rate."""
    qonnx_ext.build(model, folder, board=board, fps=fps, samples=1)
    layers = load_model(folder / build_folder.model_after("step_specialize_layers"))
    configuration = builder_module("build_dataflow_config")
    cfg = configuration.DataflowBuildConfig(
        output_dir=str(folder),
        board=board,
        target_fps=fps,
        synth_clk_period_ns=10.0,
        mvau_wwidth_max=2**30,
        auto_fifo_depths=False,
        generate_outputs=[configuration.DataflowOutputType.PYNQ_DRIVER],
    )
    solve, problems = Balance.solve, []

    def recorded(balance: Balance, available: np.ndarray, taken: np.ndarray, rounds: int) -> list[int]:
        problems.append((rounds, (balance, available, taken, solve(balance, available, taken, rounds))))
        return problems[-1][1][-1]

    start = time.process_time()
    with method_replaced(Balance, "solve", recorded):
        steps.step_target_fps_parallelization(layers, cfg)
    return len(layers.graph.node), time.process_time() - start, max(problems, key=lambda pair: pair[0])[1]


def gap(balance: Balance, available: np.ndarray, taken: np.ndarray, chosen: list[int]) -> float:
    """Return by how much the scarcest share exceeds the least that any choice can have."""
    from scipy import optimize, sparse

    # The variables: one for each candidate, one for each entry of a joint, and the largest share.
    sizes = [*map(len, balance.costs), *(joint.luts.size for joint in balance.joints), 1]
    variables = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    equations: list[tuple[Any, Any, int]] = [(own, [], 1) for own in variables[: len(balance.costs)]]
    for joint, own in zip(balance.joints, variables[len(balance.costs) :]):
        entries = own.reshape(joint.luts.shape)
        for layer, kinds, lines in ((joint.writer, joint.rows, entries), (joint.reader, joint.columns, entries.T)):
            equations += [(variables[layer][kinds == kind], line, 0) for kind, line in enumerate(lines)]
    matrix = sparse.lil_array((len(equations), sum(sizes)))
    for row, (added, subtracted, _) in enumerate(equations):
        matrix[row, added], matrix[row, list(subtracted)] = 1, -1
    luts = np.concatenate([joint.luts.ravel() for joint in balance.joints])
    shares = np.vstack([*balance.costs, np.outer(np.minimum(luts, 1e7), [1, 0, 0, 0]), -available]) / available
    sums, last = [total for *_, total in equations], np.arange(sum(sizes)) == sum(sizes) - 1
    constraints = [(matrix.tocsr(), sums, sums), (shares.T, -np.inf, -taken / available)]
    is_candidate = np.arange(sum(sizes)) < sum(sizes[: len(balance.costs)])
    solved = optimize.milp(last, constraints=constraints, integrality=is_candidate, options={"time_limit": 20})
    return max((taken + balance.total(chosen)) / available) / solved.mip_dual_bound - 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resnet18", type=Path, help="a quantized ResNet-18; by default, one with random weights")
    given = parser.parse_args().resnet18
    qonnx_ext.install()  # for its placeholders
    print("| Model | Board | Frames a second | Layers | Seconds | Above the optimum |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if given is None:
            resnet18.write(given := folder / "resnet18.onnx")
        for blocks in (9, 90):
            onnx.save(synth.resnet(blocks, 8), folder / f"resnet{blocks}.onnx")
        cases = [
            (given, "U250", 100),
            (folder / "resnet9.onnx", "ZCU104", 1000),
            (folder / "resnet90.onnx", "U250", 1000),
        ]
        cases += [(EXPORTS / f"{name}.onnx", "Ultra96", 500_000) for name in ("resnet_down", "unet_deconv", "yolo")]
        seconds = []
        for model, board, fps in cases:
            layers, taken, problem = search(model, folder / model.stem, board, fps)
            seconds.append(taken)
            above = f"{gap(*problem):.1%}" if layers <= MAX_LAYERS_SOLVED else ""
            print(f"| {model.stem} | {board} | {fps:,} | {layers} | {taken:.1f} | {above} |", flush=True)
    return int(seconds[0] > MAX_SECONDS or seconds[2] > MAX_GROWTH * seconds[1])


if __name__ == "__main__":
    sys.exit(main())
