"""Finds the first node of the second model that goes wrong."""

from __future__ import annotations

from collections.abc import Container, Sequence

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.values import origin_of
from qonnx_ext.verification.comparison import Comparison, Difference, Run
from qonnx_ext.verification.pairing import layouts, rearranged
from qonnx_ext.verification.program import Trace
from qonnx_ext.verification.roles import WEIGHTED_SUMS, role_of
from qonnx_ext.verification.verdict import Divergence

_NODES_EXAMINED = 64
_EQUAL = 1e-5  # of a tensor's largest value; this only picks the culprit, once noise bounds have found a fault


def locate(comparison: Comparison, failed: Run, other_runs: Sequence[Run]) -> Divergence:
    """Take the first wrong quantized tensor or output, and examine the nodes since the last right ones."""
    before, after, pairings = comparison.before, comparison.after, comparison.pairings
    wrong_levels = {value: found for value, found in failed.wrong_levels.items() if value in pairings}
    differences = failed.wrong_outputs | wrong_levels
    leading_to_fault = after.upstream(failed.wrong_outputs) if failed.wrong_outputs else after.nodes
    wrong_in_order = (value for node in leading_to_fault for value in node.outputs if value in differences)
    first_wrong = next(wrong_in_order, next(iter(differences)))
    right = {value for value, pairing in pairings.items() if not pairing.is_shuffled} - {first_wrong}
    since_right = after.upstream([first_wrong], stop=right)

    # The tensors at the same place in the first model, any of which a suspect may be meant to
    # equal.
    if first_wrong in wrong_levels:
        partner = pairings[first_wrong].partner.value
    else:
        partner = before.outputs[after.outputs.index(first_wrong)]
    nearby = before.upstream([partner], stop={pairings[value].partner.value for value in right} - {partner})
    touched = (value for node in nearby[:_NODES_EXAMINED] for value in (*before.reads[node], *node.outputs))
    counterparts = [value for value in dict.fromkeys(touched) if _holds_varying_numbers(failed.before, value)]

    # A node whose result equals a counterpart is right, and so are all before it.
    suspects = [node for node in since_right if _holds_varying_numbers(failed.after, node.outputs[0])]
    closest = {node: _closest([failed], node.outputs[0], counterparts) for node in suspects[:_NODES_EXAMINED]}
    equal = {node.outputs[0] for node, found in closest.items() if found and not found.share}
    cleared = set(after.upstream(equal - {first_wrong}, stop=right))
    suspects = [node for node in closest if node not in cleared]

    # On another sample an earlier tensor may be wrong, and the suspects would inherit that.
    feeding = {value for node in since_right for value in after.reads[node]}
    runs = list(dict.fromkeys([failed, *(run for run in other_runs if feeding.isdisjoint(run.wrong_levels))]))

    def difference_of(node: ir.Node) -> Difference | None:
        """Find evidence against a suspect."""
        output = node.outputs[0]
        found = None if output is first_wrong and output in wrong_levels else closest[node]
        if role_of(node) in WEIGHTED_SUMS:
            found = None if output in after.quantized else _unexplained_by_scaling(runs, output, counterparts)
            if found and found.share > 0.9 and _is_summand(output, after.varying):
                # A part of a layer that was split by branch resembles nothing in the first model.
                found = None
        elif found is None and role_of(node) in ("Mul", "Div") and len(runs) > 1:
            found = _closest(runs[:2], output, counterparts)
        is_in_order = output in right or (output is first_wrong and output in pairings)
        return differences[first_wrong] if found is None and output in after.quantized and not is_in_order else found

    evidence = ((node, found) for node in suspects if (found := difference_of(node)) and found.share)
    culprit, difference = next(evidence, (first_wrong.producer(), differences[first_wrong]))
    assert culprit is not None
    return Divergence(
        node=culprit.name or origin_of(culprit),
        op_type=culprit.op_type,
        origin=origin_of(culprit),
        tensor=culprit.outputs[0].name or "",
        wrong_share=difference.share,
        largest_error=difference.largest,
        suspects=tuple(node.name or origin_of(node) for node in suspects),
    )


def _holds_varying_numbers(trace: Trace, value: ir.Value) -> bool:
    return value in trace.program.varying and trace[value].dtype.kind != "O"


def _is_summand(value: ir.Value, varying: Container[ir.Value]) -> bool:
    """Tell whether the tensor is added to another branch, as it is or scaled."""
    scaled = [reader.outputs[0] for reader in value.consumers() if role_of(reader) == "Mul"]
    readers = [reader for term in (value, *scaled) for reader in term.consumers()]
    return any(role_of(reader) == "Add" and all(term in varying for term in reader.inputs) for reader in readers)


def _closest(runs: Sequence[Run], value: ir.Value, counterparts: Sequence[ir.Value]) -> Difference | None:
    """Measure a tensor against the counterpart that it is evidently meant to equal, if there is one.

    Given two runs, it compares the change between them, which a bias that is still to come does not affect.
    """

    def observed(traces: Sequence[Trace], tensor: ir.Value) -> np.ndarray:
        return traces[0][tensor].astype(np.float64) - (traces[1][tensor] if len(traces) > 1 else 0)

    found = observed([run.after for run in runs], value)
    magnitude, differences = np.abs(found).max(initial=0), []
    for counterpart in counterparts if magnitude else ():
        wanted = observed([run.before for run in runs], counterpart)
        for layout in layouts(wanted.shape, found.shape):
            errors = np.abs(found.reshape(-1) - rearranged(wanted, layout))
            is_wrong = ~(errors <= _EQUAL * magnitude)
            is_slightly_off = errors.max() <= 0.05 * magnitude
            if is_slightly_off or is_wrong[found.reshape(-1) != 0].mean() <= 0.7:  # or else partly right
                differences.append(Difference.of(errors[is_wrong], errors.size))
    return min(differences, key=lambda difference: (difference.share, difference.largest), default=None)


def _unexplained_by_scaling(
    runs: Sequence[Run], value: ir.Value, counterparts: Sequence[ir.Value]
) -> Difference | None:
    """Measure how far a layer's result is from a linear function of a counterpart, since streamlining rescales it."""
    found = np.stack([run.after[value].reshape(-1) for run in runs]).astype(np.float64)
    found -= found.mean(axis=0)
    differences = []
    for counterpart in counterparts:
        for layout in layouts(runs[0].before[counterpart].shape, runs[0].after[value].shape):
            wanted = np.stack([rearranged(run.before[counterpart], layout) for run in runs]).astype(np.float64)
            wanted -= wanted.mean(axis=0)
            slope = np.nan_to_num((found * wanted).sum(axis=0) / np.square(wanted).sum(axis=0))
            errors = np.abs(found - slope * wanted).max(axis=0)
            is_wrong = errors > 10 * _EQUAL * np.abs(found).max(initial=0)
            differences.append(Difference.of(errors[is_wrong], max(errors.size, 1)))
    best = min(differences, key=lambda difference: difference.share, default=None)
    return best if best and best.share else None
