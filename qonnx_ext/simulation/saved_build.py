"""Reads the design, the part and the reference model from a build folder, ours or stock FINN's."""

from __future__ import annotations

import copy
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.errors import ModelError
from qonnx_ext.finn.boards import fpga_of_board
from qonnx_ext.finn.step_lists import ESTIMATE_STEP
from qonnx_ext.graph import build_folder
from qonnx_ext.graph.files import load_model
from qonnx_ext.graph.regions import splice
from qonnx_ext.graph.values import ORIGIN_KEY, PARTITION_NODE
from qonnx_ext.simulation.generation import plain_layers
from qonnx_ext.verification.builds import load_step

_FOLDED_AFTER = (ESTIMATE_STEP, "step_hw_codegen", "step_minimize_bit_width")  # the first that was saved counts
_FIRST_STEPS = ("step_qonnx_to_finn", "step_tidy_up", "step_streamline")
_USUAL_PART, _USUAL_CLOCK_NS = "xczu3eg-sbva484-1-e", 10.0


class SavedBuild:
    """The files of a build. `source` is its output folder, or the folder of the configuration that names that."""

    def __init__(self, source: Path) -> None:
        self.notes: list[str] = []
        self._source, self._settings = source, _read_json(source / build_folder.CONFIGURATION)
        is_output = (source / build_folder.INTERMEDIATE_MODELS).is_dir()
        self._folder = source if is_output else source / str(self._settings.get("output_dir", ""))
        folded = self._first_saved(_FOLDED_AFTER)
        if folded is None or not (self._folder / build_folder.PARENT_MODEL).is_file():
            missing = f"{build_folder.PARENT_MODEL} and {build_folder.model_after(ESTIMATE_STEP)}"
            raise ModelError(f"{str(source)!r} holds no build that has reached the estimates; it needs {missing}")
        self.folded, self.parent = load_model(folded), load_model(self._folder / build_folder.PARENT_MODEL)
        if len(self.parent.get_nodes_by_op_type(PARTITION_NODE)) != 1:
            raise ModelError(f"the {build_folder.PARENT_MODEL} of {str(source)!r} has not exactly one partition")

    @property
    def is_stock_finns(self) -> bool:
        """Whether none of our steps had a part in it."""
        return not any(entry.key == ORIGIN_KEY for node in self.folded.graph.node for entry in node.metadata_props)

    def _first_saved(self, steps: Sequence[str]) -> Path | None:
        return next(filter(Path.is_file, (self._folder / build_folder.model_after(step) for step in steps)), None)

    def reference(self) -> tuple[ModelWrapper, str]:
        """Return the model to compare with, and what to call it."""
        if _read_json(self._folder / build_folder.APPROXIMATION).get("layers"):
            return load_step(self._folder), "the approximated layers"
        path = self._source / str(self._settings.get("model_path") or build_folder.MODEL)
        if not path.is_file() and (earliest := self._first_saved(_FIRST_STEPS)):
            self.notes.append(f"the folder has no {build_folder.MODEL}; put your model there to compare with it")
            path = earliest
        return load_model(path), path.name

    def target(self) -> tuple[str, float]:
        """Return the part, by which FINN picks its DSPs, and the clock's period."""
        part, board = self._settings.get("fpga_part"), self._settings.get("board")
        if not part and not board:
            self.notes.append(f"no {build_folder.CONFIGURATION} names the part, so the code is for {_USUAL_PART}")
        clock_ns = self._settings.get("synth_clk_period_ns") or _USUAL_CLOCK_NS
        return str(part or (fpga_of_board(str(board)).part if board else _USUAL_PART)), clock_ns

    def network(self) -> ModelWrapper:
        """Return the host's nodes and the folded layers in one graph."""
        network = copy.deepcopy(self.parent)
        index = [node.op_type for node in network.graph.node].index(PARTITION_NODE)
        splice(network.graph, index, plain_layers(self.folded).graph)
        return network


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(f"cannot read {str(path)!r}: {error}") from error
