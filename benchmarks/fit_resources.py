"""Fit the LUT prices of the resource model to Vivado's results in benchmarks/synthesis, and measure its error.

python -m benchmarks.fit_resources [--write]

Each design is estimated twice: with prices fitted to all results, and with prices fitted without its family.
--write stores the former in the package.
"""

from __future__ import annotations

import argparse
import csv
import json
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from qonnx_ext.hardware import lut_prices
from qonnx_ext.hardware.boards import Fpga
from qonnx_ext.hardware.datatypes import range_of_type
from qonnx_ext.hardware.fabric import NOTHING, Fabric, Resources
from qonnx_ext.hardware.nodes import without_style
from qonnx_ext.hardware.record import Layer, Tensor, record_for

DATA = Path(__file__).with_name("synthesis")
USUAL_SHELL = Resources(lut=8500, bram=3)  # where a report does not tell it apart
FLOORS = (100, 10, 10, 10)  # errors are relative to at least so much of each resource
PIECES = list(lut_prices.LUT_PRICES)

Row = dict[str, str]


@dataclass(frozen=True)
class Observation:
    """A layer, all layers of one kind, or a whole design."""

    design: Row
    group: str  # the observations of a design's group share one weight
    fixed: Resources  # what the model counts whatever the prices
    pieces: np.ndarray  # how many of each piece of logic it counts
    real: Resources

    def errors(self, prices: np.ndarray) -> np.ndarray:
        estimate = self.fixed + Resources(lut=self.pieces @ prices)
        return np.array((estimate - self.real).amounts) / np.maximum(self.real.amounts, FLOORS)


def read(name: str) -> list[Row]:
    with (DATA / name).open(newline="") as file:
        return list(csv.DictReader(file))


def layer_of(row: Row) -> Layer:
    """Make a layer with the recorded attributes. Of its constants, the model reads only the shape and the extremes."""
    attributes, record, kind = json.loads(row["attributes"]), record_for(row["op_type"]), without_style(row["op_type"])

    def constant(shape: tuple[int, ...], datatype: str, lowest: int, highest: int) -> Tensor:
        return Tensor("", shape, datatype, ir.tensor([lowest, highest]))

    inputs = [Tensor("", (1,), attributes.get(record.input_types[0], "BINARY"))]
    if kind in ("MVAU", "VVAU"):
        bounds = range_of_type(attributes["weightDataType"])
        inputs.append(constant((1,), attributes["weightDataType"], bounds.min + int(row["narrow"]), bounds.max))
    if steps := int(row["steps"]):
        datatype = attributes.get("accDataType") or attributes["weightDataType"]
        inputs.append(constant((int(row["rows"]), steps), datatype, 0, 2 ** int(row["live_bits"]) - 1))
    output = Tensor("", (1,), attributes.get(record.output_type, inputs[0].datatype))
    outputs = (output,) * attributes.get("NumOutputStreams", 1)
    return record("", "", kind, row["op_type"][-3:], attributes, tuple(inputs), outputs)


def counted(layer: Layer, fabric: Fabric) -> tuple[Resources, np.ndarray]:
    """Take a layer's formula apart. It is linear in the prices."""
    free = dict.fromkeys(PIECES, 0.0)
    fixed = layer.resources(replace(fabric, prices=free))
    each = [layer.resources(replace(fabric, prices=free | {piece: 1})).lut for piece in PIECES]
    return fixed, np.array(each) - fixed.lut


def reported(row: Row, prefix: str = "") -> Resources:
    return Resources(*(float(row.get(prefix + column) or 0) for column in ("lut", "bram18", "uram", "dsp")))


def shell_of(design: Row) -> Resources:
    return reported(design, "shell_") if design["shell_lut"] else USUAL_SHELL


def observations() -> list[Observation]:
    rows_of = defaultdict(list)
    for row in read("layers.csv"):
        rows_of[row["design"]].append(row)
    found = []
    for design in (design for design in read("designs.csv") if design["design"] in rows_of):
        rows, fabric = rows_of[design["design"]], Fpga(design["part"]).fabric
        counts = [counted(layer_of(row), fabric) for row in rows]
        sums = [(row["op_type"], [index], NOTHING, row) for index, row in enumerate(rows) if row["lut"]]
        for kind in (kind for kind in read("kinds.csv") if kind["design"] == design["design"]):
            members = [index for index, row in enumerate(rows) if row["op_type"] == kind["op_type"]]
            sums.append((kind["op_type"], members, NOTHING, kind))
        if design["lut"]:
            sums.append(("whole", list(range(len(rows))), shell_of(design), design))
        for group, members, shell, row in sums:
            fixed, pieces = zip(*(counts[index] for index in members))
            found.append(Observation(design, group, sum(fixed, shell), np.sum(pieces, axis=0), reported(row)))
    return found


def fit(seen: list[Observation]) -> np.ndarray:
    """Find the prices, none negative, with the least relative error.

    A group of n observations weighs sqrt(n), which they share by their size: the large layers decide whether one fits.
    """
    _, groups = np.unique([f"{each.design['family']} {each.group}" for each in seen], return_inverse=True)
    scales = np.array([max(each.real.lut, FLOORS[0]) for each in seen])
    weights = scales * (np.sqrt(np.bincount(groups)) / np.bincount(groups, scales))[groups]
    pieces = np.array([each.pieces for each in seen]) / scales[:, None]
    wanted = np.array([each.real.lut - each.fixed.lut for each in seen]) / scales
    prices, trust = np.zeros(len(PIECES)), weights
    for _ in range(20):  # each round trusts the outliers less, so that errors above 10% count by their size, unsquared
        normal, right = pieces.T @ (pieces * trust[:, None]), pieces.T @ (wanted * trust)
        for piece in np.tile(np.flatnonzero(normal.diagonal()), 50):
            prices[piece] = max(0, prices[piece] + (right[piece] - normal[piece] @ prices) / normal[piece, piece])
        trust = weights / np.maximum(abs(pieces @ prices - wanted), 0.1)
    return prices


def held_out_errors(seen: list[Observation]) -> dict[str, np.ndarray]:
    """Give each whole design's errors, by prices that were fitted without its family."""
    wholes = [each for each in seen if each.group == "whole"]
    families = {each.design["family"] for each in wholes}
    prices = {family: fit([each for each in seen if each.design["family"] != family]) for family in families}
    return {each.design["design"]: each.errors(prices[each.design["family"]]) for each in wholes}


def write(prices: np.ndarray) -> None:
    path = Path(lut_prices.__file__)
    source = path.read_text()
    for piece, price in zip(PIECES, prices):
        source = re.sub(rf'"{piece}": [\d.]+', f'"{piece}": {float(f"{price:.3g}")}', source)
    path.write_text(source)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--write", action="store_true")
    seen = observations()
    prices, held_out = fit(seen), held_out_errors(seen)
    if parser.parse_args().write:
        write(prices)
    print("| Design | Vivado's LUTs | LUT | LUT, left out | BRAM | DSP | FINN's LUT |\n|---|---|---|---|---|---|---|")
    table = []
    for whole in (each for each in seen if each.group == "whole"):
        name, (lut, bram, _, dsp) = whole.design["design"], whole.errors(prices)
        by_finn = (reported(whole.design, "finn_") + shell_of(whole.design)).lut / whole.real.lut - 1
        table.append([lut, held_out[name][0], bram, dsp, by_finn])
        print(f"| {name} | {whole.real.lut:,.0f} | " + " | ".join(f"{error:+.0%}" for error in table[-1]) + " |")
    print("| Median size | | " + " | ".join(f"{error:.0%}" for error in np.median(np.abs(table), axis=0)) + " |")


if __name__ == "__main__":
    main()
