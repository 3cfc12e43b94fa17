"""How often `verify` finds and locates one small fault: in a converted network, or in the converter.

python -m benchmarks.faults [TRIALS_PER_NETWORK_AND_KIND]
"""

from __future__ import annotations

import copy
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from qonnx.core.modelwrapper import ModelWrapper

import qonnx_ext
from benchmarks.converter_faults import CONVERTER_FAULTS
from qonnx_ext.verification.program import Program
from tests.helpers.builder import Graph
from tests.helpers.deep_networks import DEEP_NETWORKS

NETWORKS = Path(__file__).parents[1] / "tests" / "models"
JUDGING_SAMPLES = 100
POOLING_NETWORKS = 10


def move_threshold(data: np.ndarray, random: np.random.Generator) -> None:
    """By the mean distance between the channel's thresholds, which is one step of the quantizer."""
    row = data[random.integers(len(data))]
    finite = row[np.isfinite(row)]
    step = np.ptp(finite) / (len(finite) - 1) if len(finite) > 1 else 1
    row[random.integers(len(row))] += random.choice([-1, 1]) * (np.ceil(step) if (finite % 1 == 0).all() else step)
    row.sort()


def swap_channels(data: np.ndarray, random: np.random.Generator) -> None:
    view = data.T if data.ndim == 2 else data
    pair = random.choice(len(view), 2, replace=len(view) < 2)
    view[pair] = view[pair[::-1]]


def change_scale(data: np.ndarray, random: np.random.Generator) -> None:
    data *= random.choice([0.99, 1.01])


FAULTS = {
    "threshold moved by a step": (move_threshold, ("MultiThreshold",)),
    "two channels swapped": (swap_channels, ("Conv", "ConvTranspose", "MatMul")),
    "scale off by 1%": (change_scale, ("Mul",)),
}


def planted(model: ModelWrapper, fault: str, random: np.random.Generator) -> tuple[ModelWrapper, onnx.NodeProto] | None:
    """The constant loses its datatype, so that only the numbers can give the fault away."""
    change, op_types = FAULTS[fault]
    nodes = [n for n in model.graph.node if n.op_type in op_types and model.get_initializer(n.input[1]) is not None]
    if change is change_scale:
        nodes = [node for node in nodes if not model.get_tensor_datatype(node.output[0]).is_integer()]
    if not nodes:
        return None
    node, faulty = nodes[random.integers(len(nodes))], copy.deepcopy(model)
    data = model.get_initializer(node.input[1]).copy()
    change(data, random)
    faulty.set_initializer(node.input[1], data)
    faulty.set_tensor_datatype(node.input[1], None)
    return faulty, node


def outputs(model: ModelWrapper, samples: list[list[np.ndarray]]) -> list[np.ndarray]:
    program = Program(model)
    return [np.stack(column) for column in zip(*(program.run(sample).outputs for sample in samples))]


def changes_an_output(faulty: ModelWrapper, samples: list[list[np.ndarray]], right: list[np.ndarray]) -> bool:
    """By more than a rounding of the outputs themselves. `right` is what `outputs` gives for the right model."""
    program, columns = Program(faulty), [column.astype(float) for column in right]
    return any(
        np.abs(column[index] - found).max() > 1e-5 * np.abs(column).max()
        for index, sample in enumerate(samples)
        for column, found in zip(columns, program.run(sample).outputs)
    )


def pooling_network(random: np.random.Generator) -> ModelWrapper:
    """It has what the exports lack: a padded average pool, and exact ties."""
    g = Graph(seed=random.integers(2**32))
    x = g.quant(g.input(1, 3, 6, 6), 0.25, zero_point=int(random.integers(1, 3)), narrow=1)
    x = g.act(g.conv(x, 4, scale=0.125), 0.25)
    x = g.op("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=random.integers(2))
    return g.model(g.dense(g.op("Flatten", g.quant(x, 0.171, signed=0)), 4))


def judging_samples(
    model: ModelWrapper, stored: list[np.ndarray], random: np.random.Generator
) -> list[list[np.ndarray]]:
    """Drawn like the inputs that the network was calibrated on, and independent of those that `verify` makes."""
    shapes = [model.get_tensor_shape(value.name) for value in model.graph.input]

    def draw(data: np.ndarray, shape: list[int]) -> np.ndarray:
        return (
            random.normal(0, data.std(), shape) if data.dtype.kind == "f" else random.choice(data.ravel(), shape)
        ).astype(data.dtype)

    return [list(map(draw, stored, shapes)) for _ in range(JUDGING_SAMPLES)]


def networks(random: np.random.Generator) -> Iterator[tuple[str, str, ModelWrapper, list[np.ndarray]]]:
    """Each with its group, its name and some of its inputs."""
    for path in sorted(NETWORKS.glob("*.onnx")):
        stored = [data for name, data in np.load(path.with_suffix(".npz")).items() if name.startswith("in/")]
        yield "exports", path.stem, ModelWrapper(str(path)), stored
    unit_normal = [np.array([-1, 1], np.float32)]
    for name, build in DEEP_NETWORKS.items():
        yield "deep", name, build(), unit_normal
    for index in range(POOLING_NETWORKS):
        yield "pooling", f"pooling {index}", pooling_network(random), unit_normal


def stages(model: ModelWrapper) -> list[ModelWrapper]:
    converted = model.transform(qonnx_ext.ConvertQONNXtoFINN())
    return [converted, converted.transform(qonnx_ext.Streamline())]


class Tally:
    """A fault counts as found only by the verdict "NOT equivalent", and a wrong number behind it."""

    COLUMNS = ("Trials that change an output", "Found", "Faulty node named", "Among the suspects")

    def __init__(self) -> None:
        self.rows: dict[str, list[int]] = defaultdict(lambda: [0] * len(self.COLUMNS))

    def add(self, row: str, name: str, report: qonnx_ext.Report, node: str | None) -> None:
        found = report.divergence
        named, listed = found and found.node == node, found and node in found.suspects
        self.rows[row] = [count + bool(hit) for count, hit in zip(self.rows[row], (True, found, named, listed))]
        if not found:
            print(f"missed in {name}, {row} ({node}): {report}", file=sys.stderr)

    def __str__(self) -> str:
        lines = [f"| Fault | {' | '.join(self.COLUMNS)} |", "|---" * (1 + len(self.COLUMNS)) + "|"]
        for row, counts in sorted(self.rows.items()):
            cells = [*counts[:2], "", ""] if row.startswith("converter") else counts
            lines.append(f"| {row} | {' | '.join(map(str, cells))} |")
        trials, found = (sum(counts[column] for counts in self.rows.values()) for column in (0, 1))
        return "\n".join([*lines, f"| all | {trials} | {found / trials:.1%} | | |"])


def main(trials: int) -> None:
    warnings.simplefilter("ignore")
    random, tally = np.random.default_rng(0), Tally()
    for group, name, original, stored in networks(random):
        print(f"{name}...", file=sys.stderr)
        for model in stages(original):
            samples = judging_samples(model, stored, random)
            right = outputs(model, samples)
            for fault in list(FAULTS) * trials if group != "pooling" else ():
                if (plant := planted(model, fault, random)) and changes_an_output(plant[0], samples, right):
                    tally.add(f"{group}: {fault}", name, qonnx_ext.verify(original, plant[0]), plant[1].name)
        for fault, in_force in CONVERTER_FAULTS.items():
            with in_force():
                try:
                    faulty = stages(original)[-1]
                except qonnx_ext.ModelError:  # the converter has noticed
                    continue
                if faulty.model != model.model and changes_an_output(faulty, samples, right):
                    tally.add(f"converter {fault}", name, qonnx_ext.verify(original, faulty), None)
    print(tally)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2)
