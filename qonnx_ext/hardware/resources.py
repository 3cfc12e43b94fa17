"""The resources of a whole design, and whether it fits its part. docs/resources.md describes the model."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from qonnx_ext.hardware.boards import Fpga
from qonnx_ext.hardware.design import Design, Stream
from qonnx_ext.hardware.fabric import NOTHING, RESOURCES, Fabric, Resources
from qonnx_ext.hardware.layers.converter import converter_resources
from qonnx_ext.hardware.layers.fifo import fifo_resources
from qonnx_ext.hardware.nodes import DEFAULT_FIFO_DEPTH
from qonnx_ext.hardware.record import UnknownLayer
from qonnx_ext.targets import Target

CAVEAT = (
    "Resources are estimated, not synthesized. On public builds that it was not fitted to, the model's LUTs were off "
    "by 7% at the median and at worst 23% too few. Whether the clock is met is not estimated."
)

# The shares of a part up to which a design plainly fits. They leave room for the model's error and for routing.
SAFE_SHARES = dict(zip(RESOURCES, (0.7, 0.8, 0.8, 0.8)))
_REASONED_MARGIN = 0.5  # the share by which the LUTs of a layer without synthesis results may be too few
_UNSIZED_FIFO_MARGINS = (0.5, 0.67)  # FINN's own FIFOs have been a third of all LUTs, and two fifths of all BRAM


@dataclass(frozen=True)
class Fit:
    word: str  # "yes", "no", "tight" or "unknown"
    why: str = ""

    @property
    def fits(self) -> bool | None:
        return {"yes": True, "no": False}.get(self.word)


@dataclass(frozen=True)
class Usage:
    fpga: Fpga
    layers: Mapping[str, Resources]  # by name
    fifos: Resources
    converters: Resources
    shell: Resources  # with its DMAs
    reasoned: tuple[str, ...]  # the layers whose figures rest on no synthesis results
    unknown: tuple[str, ...]  # those of them without a formula, which count with the least that they can take
    has_sized_fifos: bool

    @property
    def total(self) -> Resources:
        return sum(self.layers.values(), self.fifos + self.converters + self.shell)

    @property
    def cautious_total(self) -> Resources:
        """The total, with margins for what is only reasoned and for FIFOs that FINN has yet to size."""
        total = self.total + Resources(lut=_REASONED_MARGIN * sum(self.layers[name].lut for name in self.reasoned))
        if self.has_sized_fifos:
            return total
        inside, (lut_margin, bram_margin) = total - self.shell, _UNSIZED_FIFO_MARGINS
        return total + Resources(lut=inside.lut * lut_margin, bram=inside.bram * bram_margin)

    @property
    def fit(self) -> Fit:
        if self.fpga.totals is None:
            return Fit("unknown", "the totals of this part are not known")
        shares, cautious = shares_of(self.total, self.fpga.totals), shares_of(self.cautious_total, self.fpga.totals)

        def needs(names: list[str]) -> str:
            return "it needs " + " and ".join(f"{shares[name]:.0%} of the {name}" for name in names)

        if exceeded := [name for name in RESOURCES if shares[name] > 1]:
            return Fit("no", needs(exceeded))
        if self.unknown:
            return Fit("unknown", f"there is no formula for {', '.join(self.unknown)}")
        if crowded := [name for name in RESOURCES if shares[name] > SAFE_SHARES[name]]:
            safe = " and ".join(f"{SAFE_SHARES[name]:.0%}" for name in crowded)
            return Fit("tight", f"{needs(crowded)}, and above {safe} the estimate's error or routing may decide")
        if crowded := [name for name in RESOURCES if cautious[name] > SAFE_SHARES[name]]:
            doubt = "some layers' figures are only reasoned" if self.has_sized_fifos else "its FIFOs are not sized yet"
            return Fit("tight", f"{needs(crowded)}, and {doubt}")
        return Fit("yes")


def usage_of(design: Design, fpga: Fpga, target: Target) -> Usage:
    """Estimate a design with the FIFOs and width converters that FINN will insert, and with its shell."""
    fabric, fifos, converters = fpga.fabric, NOTHING, NOTHING
    for stream in design.streams:
        fifos += _fifos(stream, fabric, target)
        if (widths := _converted_widths(stream)) is not None:
            converters += converter_resources(fabric, *widths)
    return Usage(
        fpga,
        layers={layer.name: layer.resources(fabric) for layer in design.layers},
        fifos=fifos,
        converters=converters,
        shell=fpga.shell(design.streams_to_host),
        reasoned=tuple(layer.name for layer in design.layers if not layer.is_measured),
        unknown=tuple(layer.name for layer in design.layers if isinstance(layer, UnknownLayer)),
        has_sized_fifos=any(stream.depth > DEFAULT_FIFO_DEPTH for stream in design.streams),
    )


def shares_of(used: Resources, totals: Resources) -> dict[str, float]:
    """Give each resource's share of a part's totals."""
    pairs = zip(RESOURCES, used.amounts, totals.amounts)
    return {name: amount / total if total else math.inf if amount else 0 for name, amount, total in pairs}


def _converted_widths(stream: Stream) -> tuple[int, int] | None:
    """Return the widths before and behind the stream's converter, if it needs one."""
    written, read = (port and port.width for port in (stream.writer, stream.reader))
    return (written, read) if written and read and written != read else None


def _fifos(stream: Stream, fabric: Fabric, target: Target) -> Resources:
    """A stream has one FIFO, or one on either side of its converter."""
    ports = [port for port in (stream.writer, stream.reader) if port is not None]
    if _converted_widths(stream):
        places = [(port.depth, port.width or 0) for port in ports]
    else:
        places = [(stream.depth, max(port.width or stream.tensor.element_bits for port in ports))]
    return sum((fifo_resources(fabric, *place, target.has_xilinx_fifos) for place in places), NOTHING)
