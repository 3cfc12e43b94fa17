"""CPU time and peak memory of cleanup, conversion and streamlining: ours and stock's, each in a process of its own.

python -m benchmarks.speed [--no-stock] [--plot FILE]
"""

from __future__ import annotations

import argparse
import json
import logging
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import onnx

from benchmarks import synth

# Kind, sizes, and how many times faster than stock ours has to be. None: stock is not run. 0: no target.
MODELS = [
    ("mlp", (20,), 0),
    ("transformer", (2, 16), 0),
    ("resnet", (3, 16), 0),
    ("resnet", (9, 16), 60),
    ("resnet", (27, 16), 200),
    ("resnet", (16, 296), 30),
    ("resnet", (90, 8), None),
    ("resnet", (300, 8), None),
    ("resnet", (900, 8), None),
]
MAX_MEGABYTES, MAX_GROWTH = 650, 13


def measure(side: str, source: str, target: str) -> None:
    """Runs in the child. Imports and loading are not timed, but count toward the memory."""
    from qonnx.core.modelwrapper import ModelWrapper

    warnings.simplefilter("ignore")
    logging.disable()
    if side == "command":
        from qonnx_ext.cli import main as command

        assert command(["convert", source, "-o", target]) == 0
        seconds = time.process_time()
    else:
        if side == "ours":
            from qonnx_ext import ConvertQONNXtoFINN, Streamline, cleanup_model
        else:
            from finn.transformation.qonnx.convert_qonnx_to_finn import ConvertQONNXtoFINN
            from finn.transformation.streamline import Streamline
            from qonnx.util.cleanup import cleanup_model
        model = ModelWrapper(source, fix_missing_initializer_valueinfo=side == "stock")
        start = time.process_time()
        model = cleanup_model(model)
        model = model.transform(ConvertQONNXtoFINN())
        model = model.transform(Streamline())
        seconds = time.process_time() - start
    # Unlike ru_maxrss, this does not start from the parent's peak.
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    if side != "command":
        model.save(target)
    print(json.dumps({"seconds": seconds, "megabytes": int(peak.split()[1]) / 1024}))


def in_child(side: str, source: Path) -> dict:
    import qonnx_ext

    target = source.with_suffix(f".{side}.onnx")
    command = [sys.executable, "-m", "benchmarks.speed", "--measure", side, source, target]
    *printed, figures = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    agrees = side == "command" or bool(qonnx_ext.verify(source, target, samples=4))
    return json.loads(figures) | {"agrees": agrees, "printed": printed}


def plot(rows: list[dict], path: str) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(6, 3.6), layout="constrained")
    for side, label in (("stock", "stock"), ("ours", "qonnx_ext")):
        points = [(row["nodes"], row[side]["seconds"]) for row in rows if row["is_narrow_resnet"] and side in row]
        axes.loglog(*zip(*points), "o-", label=label)
    axes.set(xlabel="nodes", ylabel="CPU seconds", title="Cleanup, conversion and streamlining of ResNets")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def missed_targets(rows: dict[str, dict]) -> list[str]:
    missed = [f"{name}: our result differs" for name, row in rows.items() if not row["ours"]["agrees"]]
    for name, row in rows.items():
        if "stock" in row and row["stock"]["seconds"] < row["target"] * row["ours"]["seconds"]:
            missed.append(f"{name}: not {row['target']} times faster")
    if rows["resnet 16 296"]["ours"]["megabytes"] > MAX_MEGABYTES:
        missed.append(f"resnet 16 296: over {MAX_MEGABYTES} MB")
    growth = rows["resnet 900 8"]["ours"]["seconds"] / rows["resnet 90 8"]["ours"]["seconds"]
    print(f"\nTen times the nodes take {growth:.1f} times as long (at most {MAX_GROWTH}).")
    return missed + ["growth"] * (growth > MAX_GROWTH)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-stock", action="store_true", help="skip stock, which takes about ten minutes")
    parser.add_argument("--plot", metavar="FILE", help="draw time against nodes; needs matplotlib")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        measure(*arguments.measure)
        return 0
    from benchmarks import resnet18

    rows = {}
    print(
        "| Model | Nodes | Ours | Stock | Ratio | Our peak | Stock's peak | Agrees with the original |\n"
        + "|---" * 8
        + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        for kind, sizes, target in MODELS:
            name, model = " ".join(map(str, (kind, *sizes))), getattr(synth, kind)(*sizes)
            onnx.save(model, source := Path(folder, "model.onnx"))
            row = {
                "nodes": len(model.graph.node),
                "target": target,
                "is_narrow_resnet": kind == "resnet" and sizes[1] <= 16,
            }
            ours = row["ours"] = in_child("ours", source)
            cells = [
                f"{ours['seconds']:.2f} s",
                "",
                "",
                f"{ours['megabytes']:.0f} MB",
                "",
                "ours" if ours["agrees"] else "NOT ours",
            ]
            if target is not None and not arguments.no_stock:
                stock = row["stock"] = in_child("stock", source)
                cells[1:3] = f"{stock['seconds']:.1f} s", f"{stock['seconds'] / ours['seconds']:.0f}"
                cells[4:] = f"{stock['megabytes']:.0f} MB", cells[5] + (", stock" if stock["agrees"] else ", not stock")
            rows[name] = row
            print(f"| `{name}` | {row['nodes']} | {' | '.join(cells)} |", flush=True)
        missed = missed_targets(rows)
        logging.disable()
        resnet18.write(source)
        whole = in_child("command", source)
    print(f"ResNet-18, from file to verified output: {whole['seconds']:.1f} s, {whole['megabytes']:.0f} MB")
    print("\n".join(whole["printed"][:-1]))
    if arguments.plot:
        plot(list(rows.values()), arguments.plot)
    print("Missed: " + "; ".join(missed) if missed else "All targets are met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
