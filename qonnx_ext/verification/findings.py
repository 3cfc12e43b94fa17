"""Collects what the passing runs show, and says where the samples have left a model unexercised."""

from __future__ import annotations

from collections import Counter

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.values import input_of
from qonnx_ext.verification.comparison import Run
from qonnx_ext.verification.program import Program
from qonnx_ext.verification.roles import describe_tensor

_RUNS_TO_JUDGE_A_TENSOR = 4
_RUNS_TO_JUDGE_AN_ELEMENT = 32
_MOST_RUNS_COUNTED = 1024


class Findings:
    """What the runs with right outputs have shown so far."""

    def __init__(self) -> None:
        self.first_runs: list[Run] = []
        self.hidden_fault: Run | None = None  # a run with wrong levels, but right outputs
        self._outputs_seen: Counter[int] = Counter()
        # In the first model: the quantized tensors and conditions that no sample has changed, and
        # for the first quantizers, the elements that none has.
        self._unchanged: list[ir.Value] = []
        self._unchanged_elements: dict[ir.Value, np.ndarray] = {}

    def add(self, run: Run, runs_to_keep: int) -> None:
        """Take in a run whose outputs are right."""
        trace, program = run.before, run.before.program
        if not self.first_runs:
            self._unchanged = [value for value in _deciding_tensors(program) if trace[value].size]
            self._unchanged_elements = {value: np.ones(trace[value].shape, bool) for value in _first_quantized(program)}
        if len(self.first_runs) < max(1, runs_to_keep):
            self.first_runs.append(run)
        self.hidden_fault = self.hidden_fault or (run if run.wrong_levels else None)
        if self._outputs_seen.total() < _MOST_RUNS_COUNTED:
            numbers = (data.flat[:4096].tolist() for data in trace.outputs if data.dtype.kind != "O")
            self._outputs_seen[hash(tuple(map(tuple, numbers)))] += 1
        first = self.first_runs[0].before
        self._unchanged = [value for value in self._unchanged if np.array_equal(trace[value], first[value])]
        for value, is_unchanged in self._unchanged_elements.items():
            is_unchanged &= trace[value] == first[value] if trace[value].shape == is_unchanged.shape else False

    def blind_spots(self, real_inputs: bool) -> list[str]:
        """Word a warning for each way in which the samples show little."""
        runs, warnings = self._outputs_seen.total(), list[str]()
        advice = "" if real_inputs else "; give real inputs"
        if runs < _RUNS_TO_JUDGE_A_TENSOR:
            return warnings
        if max(self._outputs_seen.values()) > 0.9 * runs:
            warnings.append(f"the outputs hardly depend on the samples, so this shows little{advice}")
        places = [describe_tensor(value) for value in self._unchanged]
        if runs >= _RUNS_TO_JUDGE_AN_ELEMENT and not real_inputs:  # in real data, a corner pixel may never change
            for value, is_unchanged in self._unchanged_elements.items():
                if is_unchanged.any() and value not in self._unchanged:
                    places.append(f"{is_unchanged.sum()} of {is_unchanged.size} values in {describe_tensor(value)}")
        if places:
            listed = ", ".join(places[:2]) + (f" and {len(places) - 2} more tensors" if places[2:] else "")
            warnings.append(f"no sample changes {listed}, so that part of the model is not exercised{advice}")
        return warnings


def _deciding_tensors(program: Program) -> list[ir.Value]:
    """List the quantized tensors, and the conditions that choose between two branches."""
    conditions = [input_of(node) for node in program.nodes if node.op_type in ("If", "Where")]
    quantized = [node.outputs[0] for node in program.nodes if node.outputs[0] in program.quantized]
    return [*quantized, *filter(program.varying.__contains__, conditions)]


def _first_quantized(program: Program) -> list[ir.Value]:
    """List the quantized tensors that have no other upstream."""
    first, behind_one = [], set(program.quantized)
    for node in program.nodes:
        if not behind_one.isdisjoint(program.reads[node]):
            behind_one.update(program.writes[node])
        elif node.outputs[0] in program.quantized:
            first.append(node.outputs[0])
    return first
