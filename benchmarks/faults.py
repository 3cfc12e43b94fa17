"""How often `verify` finds and locates one small fault in a converted network.

python -m benchmarks.faults [TRIALS_PER_NETWORK_AND_KIND]
"""

from __future__ import annotations

import copy
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from qonnx.core.modelwrapper import ModelWrapper

import qonnx_ext
from qonnx_ext.verification.program import Program

NETWORKS = Path(__file__).parents[1] / "tests" / "models"
JUDGING_SAMPLES = 100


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
    traces = [program.run(program.start(sample)) for sample in samples]
    return [np.stack([trace[value] for trace in traces]) for value in program.outputs]


def judging_samples(path: Path, model: ModelWrapper, random: np.random.Generator) -> list[list[np.ndarray]]:
    """Drawn like the inputs that the network was calibrated on, and independent of those that `verify` makes."""
    stored = [data for name, data in np.load(path.with_suffix(".npz")).items() if name.startswith("in/")]
    shapes = [model.get_tensor_shape(value.name) for value in model.graph.input]

    def draw(data: np.ndarray, shape: list[int]) -> np.ndarray:
        return (
            random.normal(0, data.std(), shape) if data.dtype.kind == "f" else random.choice(data.ravel(), shape)
        ).astype(data.dtype)

    return [list(map(draw, stored, shapes)) for _ in range(JUDGING_SAMPLES)]


def main(trials: int) -> None:
    warnings.simplefilter("ignore")
    random, counts = np.random.default_rng(0), Counter()
    for path in sorted(NETWORKS.glob("*.onnx")):
        converted = ModelWrapper(str(path)).transform(qonnx_ext.ConvertQONNXtoFINN())
        for model in (converted, converted.transform(qonnx_ext.Streamline())):
            samples = judging_samples(path, model, random)
            right = outputs(model, samples)
            for fault in list(FAULTS) * trials:
                if (plant := planted(model, fault, random)) is None:
                    continue
                faulty, node = plant
                if all(map(np.array_equal, right, outputs(faulty, samples))):
                    continue
                divergence = qonnx_ext.verify(path, faulty).divergence
                counts[fault, "trials"] += 1
                counts[fault, "found"] += divergence is not None
                counts[fault, "named"] += divergence is not None and divergence.node == node.name
                counts[fault, "listed"] += divergence is not None and node.name in divergence.suspects
                if divergence is None or divergence.node != node.name:
                    print(f"{path.stem}: {fault} in {node.name}: {divergence}", file=sys.stderr)
    print(
        "| Fault | Trials that change the function | Found | Exact node named | Among the listed nodes |\n"
        + "|---" * 5
        + "|"
    )
    for fault in FAULTS:
        print(
            f"| {fault} | {' | '.join(str(counts[fault, what]) for what in ('trials', 'found', 'named', 'listed'))} |"
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2)
