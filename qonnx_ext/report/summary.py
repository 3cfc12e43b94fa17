"""What `qonnx-ext build` prints at its end. However large the network, it fits one screen."""

from __future__ import annotations

import shlex
import textwrap
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from qonnx_ext.errors import printable
from qonnx_ext.graph import build_folder
from qonnx_ext.hardware.selection.reasons import Reason, listed
from qonnx_ext.report import wording
from qonnx_ext.report.estimates import Estimates
from qonnx_ext.report.outcome import Goal, Hardware, Outcome

MAX_LINES = 49  # with the lines of progress before it, under 60
_WIDTH, _NAMES_SHOWN, _DETAILS_SHOWN, _MAX_ENTRY_LINES = 110, 3, 6, 10


@dataclass
class _Section:
    """A block of the summary. Where there is no room, entries are dropped whole, so that no recipe is cut short."""

    heading: list[str]
    entries: list[list[str]]
    dropped: int = 0

    @property
    def lines(self) -> list[str]:
        more = [f"  ... and {self.dropped} more in {build_folder.PAGE}"] if self.dropped else []
        return [*self.heading, *(line for entry in self.entries for line in entry), *more]


def summarize_build(outcome: Outcome, approximate: bool, typed_folder: str) -> str:
    """Write the summary. The commands that it suggests have the folder as the user typed it, and `--approximate`."""
    assert outcome.goal is not None and outcome.folder is not None
    goal, hardware = outcome.goal, outcome.hardware
    if outcome.failure is None:
        heading = [f"Built {outcome.model} for {goal}.", outcome.headline]
    else:
        heading = [f"The build of {outcome.model} failed.", *_entry(outcome.failure)]
    sections = [_Section(heading, [])]
    if hardware is not None:
        sections += [_figures(outcome, goal, hardware.estimates), _host(hardware)]
    sections += [
        _reasons("Blocking: between hardware layers, but without a layer in FINN", outcome.forecast.blocking),
        _reasons("Layers that stay on the host", outcome.forecast.host_layers),
    ]
    if hardware is not None:
        sections.append(_routes(hardware))
    sections.append(_Section([], [_entry(note, indent="") for note in outcome.remarks]))
    argument = shlex.quote(f"./{typed_folder}" if typed_folder.startswith("-") else typed_folder)
    sections.append(_Section(_ending(outcome, goal, outcome.folder, argument, approximate), []))
    return "\n".join(map(printable, _fitted(sections)))


def _ending(outcome: Outcome, goal: Goal, folder: Path, argument: str, approximate: bool) -> list[str]:
    """Say where the results are and, as the last line, give the command that goes on from here."""
    page = str(folder / build_folder.PAGE)
    lines = [f"The whole report is {page!r}, and FINN's log is {build_folder.FINN_LOG} beside it."]
    if outcome.failure is None and outcome.hardware and outcome.hardware.program.obstacle is None:
        lines.append(wording.ON_HOST_CODE)
    if outcome.failure is None and outcome.hardware:
        lines.append(f"To check the C++ and Verilog that FINN generates, without Vivado: qonnx-ext simulate {argument}")
    command = f"qonnx-ext build {argument} --approximate" if approximate else f"qonnx-ext build {argument}"
    if build_folder.STITCHED_IP in outcome.products:
        lines.append(f"The IP block is in {str(folder / build_folder.STITCHED_IP)!r}.")
    if build_folder.DEPLOYMENT in outcome.products:
        lines.append(f"The bitfile and its driver are in {str(folder / build_folder.DEPLOYMENT)!r}.")
    elif outcome.failure is None and goal.fpga.shell_flow:
        lines += ["For a bitfile, run this where Vivado is installed:", f"  {command} --to bitfile"]
    elif outcome.failure is None and not outcome.products:
        lines += ["For an IP block, run this where Vivado is installed:", f"  {command} --to ip"]
    return lines


def _fitted(sections: list[_Section]) -> list[str]:
    """Join the sections, and shorten the longest until they fit. One with a single entry is shortened last."""
    while True:
        lines = [line for section in sections if section.lines for line in ("", *section.lines)][1:]
        if len(lines) <= MAX_LINES or not any(section.entries for section in sections):
            return lines
        longest = max(sections, key=lambda section: (len(section.entries) > 1, sum(map(len, section.entries))))
        longest.entries.pop()
        longest.dropped += 1


def _figures(outcome: Outcome, goal: Goal, estimates: Estimates) -> _Section:
    capacity, amounts = goal.fpga.capacity, []
    for name, used in estimates.resources.items():
        if used or name != "URAM":
            total = f"{capacity[name]:,}" if capacity else "unknown"
            share = f" ({used / capacity[name]:.0%})" if capacity and capacity[name] else ""
            amounts.append(f"{name} {used:,} of {total}{share}")
    slowest, latency = estimates.slowest, wording.duration(estimates.latency_ns)
    aim = " with your FIFO depths, which may make it hang" if outcome.has_shallow_fifos else ""
    if outcome.reaches_fps is not None:
        aim = f", which {'meets' if outcome.reaches_fps else 'MISSES'} the target of {goal.fps:,.10g}"
    verdict, *details = outcome.evidence.verdict
    lines = [
        *_labelled("Fits:", outcome.fit_text),
        f"          {', '.join(amounts)}",
        f"Speed:    {outcome.rate_text} fps{aim}; latency {latency}",
        f"          the slowest layer is {slowest.node!r} ({slowest.name}), with {slowest.cycles:,} cycles",
        *_labelled("Limit:", outcome.advice),
        f"Verified: {verdict}",
        *(f"          {detail}" for detail in details[:_DETAILS_SHOWN]),
        *textwrap.wrap(estimates.caveat, _WIDTH),
    ]
    return _Section(lines, [])


def _labelled(label: str, text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent=f"{label:10}", subsequent_indent=" " * 10, break_on_hyphens=False)


def _host(hardware: Hardware) -> _Section:
    op_types: dict[tuple[str, str], list[str]] = defaultdict(list)  # by side and reason
    for node in sorted(hardware.host, key=lambda node: not node.is_before):
        op_types["before:" if node.is_before else "after:", node.why].append(node.op_type)
    entries = [_entry(f"{side:8}{wording.counted(group)}: {why}") for (side, why), group in op_types.items()]
    return _Section(["On the host, before and after the hardware" if entries else "Nothing runs on the host."], entries)


def _reasons(heading: str, reasons: list[Reason]) -> _Section:
    groups: dict[str, list[Reason]] = defaultdict(list)
    for reason in reasons:
        groups[reason.cause].append(reason)
    entries = []
    for group in groups.values():
        others = [f"  {len(group) - _NAMES_SHOWN} more nodes, and"] if len(group) > _NAMES_SHOWN else []
        entries.append([*others, *listed(group[:_NAMES_SHOWN])])
    return _Section([heading] if entries else [], entries)


def _routes(hardware: Hardware) -> _Section:
    entries = [
        [f"  {route.headline}", f"      # {route.meaning_text}", *(f"      {line}" for line in route.recipe)]
        for route in hardware.routes
    ]
    return _Section([f"Feeding and reading the hardware, {wording.recipe_premise(hardware)}"], entries)


def _entry(text: str, indent: str = "  ") -> list[str]:
    wrapper = textwrap.TextWrapper(_WIDTH, indent, indent + "    ", break_long_words=False, break_on_hyphens=False)
    lines = [line for paragraph in text.splitlines() for line in wrapper.wrap(paragraph)]
    return lines if len(lines) <= _MAX_ENTRY_LINES else [*lines[: _MAX_ENTRY_LINES - 1], f"{indent}..."]
