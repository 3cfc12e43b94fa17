"""The answer to "is it still right?": the verifications of a build, and the options that change the function."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from qonnx_ext.verification import Report

APPROXIMATE = "--approximate"


@dataclass
class Evidence:
    changes: dict[str, str] = field(default_factory=dict)  # what each such option assumes, by the option as typed
    steps: dict[str, Report] = field(default_factory=dict)  # each against the model that it was given
    on_made_samples: Report | None = None  # the hardware against the user's model behind those options
    on_data: Report | None = None  # the hardware against the user's file as it is
    host: Report | None = None  # host.py against the host's nodes
    has_faulty_rtl: bool = False  # whether the user's files ask for a layer whose Verilog FINN gets wrong

    @property
    def is_right(self) -> bool | None:
        """Whether the hardware computes what the user's file does. None if that is unknown, or was not asked for."""
        report = self.on_made_samples if self.on_data is None else self.on_data
        if report is None or report.unverified or (self.changes and not self.on_data):
            return None
        return None if report and self.has_faulty_rtl else bool(report)

    @property
    def verdict(self) -> list[str]:
        """The answer in a line, and then its details."""
        answer, *details = self._verdict_of_samples()
        return [f"{answer}, but FINN's RTL MAY DIFFER: see the warning" if self.has_faulty_rtl else answer, *details]

    def _verdict_of_samples(self) -> list[str]:
        made, data, options = self.on_made_samples, self.on_data, " and ".join(self.changes)
        if made is None:
            return ["not run"]
        if made.unverified or (made.problems and APPROXIMATE not in self.changes):
            return [*_lines(made), *(data.figures() if data is not None else ())]
        if data is not None:
            if data.problems and self.changes:
                return [f"CHANGED by {options}, on your {data.samples:,} samples", *data.figures()]
            return [*_lines(data), *([f"{options}: no difference on your data"] if data and self.changes else [])]
        if not self.changes:
            return [*_lines(made), "for the accuracy on your own data, add --inputs and --labels"]
        if APPROXIMATE in self.changes:
            lines = ["approximate, as asked for", *made.figures()]
        else:
            lines = [f"only against your model behind {options}, on {made.samples} made samples"]
            lines += [f"warning: {warning}" for warning in made.warnings]
        lines += [f"assumed: {assumption}" for assumption in self.changes.values()]
        return [*lines, "the accuracy is UNKNOWN until you add --inputs and --labels"]

    @property
    def comparisons(self) -> dict[str, list[str]]:
        """The result of each verification, by what it compared."""
        behind = f" behind {' and '.join(self.changes)}" if self.changes.keys() - {APPROXIMATE} else ""
        reports: dict[str, Report | None] = {f"{step} against its input": found for step, found in self.steps.items()}
        reports[f"the hardware and the host's nodes against your model{behind}"] = self.on_made_samples
        reports["the same against your file as it is, on your data"] = self.on_data
        reports["host.py around the hardware's layers"] = self.host
        return {compared: _lines(report) for compared, report in reports.items() if report is not None}

    def to_dict(self) -> dict[str, Any]:
        data = self.on_data
        verification = _as_dict(self.on_made_samples if data is None else data)
        if verification and self.changes and data is None:
            verification["top1_agreement"] = None  # it would pass for agreement with the user's file
        accuracy = None
        if data is not None:
            accuracy = asdict(data.accuracy) if data.accuracy else {"model": None, "hardware": None}
            accuracy |= {"agreement": data.top1_agreement, "samples": data.samples}
        return {
            "changes": list(self.changes),
            "approximate": APPROXIMATE in self.changes,
            "accuracy": accuracy,
            "verification": verification,
            "host_verification": _as_dict(self.host),
            "step_verifications": {step: report.to_dict() for step, report in self.steps.items()},
        }


def _lines(report: Report) -> list[str]:
    return [line.strip() for line in str(report).splitlines()]


def _as_dict(report: Report | None) -> dict[str, Any] | None:
    return None if report is None else report.to_dict()
