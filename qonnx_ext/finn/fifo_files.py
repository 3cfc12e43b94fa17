"""The files that know a FIFO by its name, which FINN gives it only after the estimates."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.custom_op.registry import getCustomOp
from qonnx.transformation.general import GiveUniqueNodeNames

from qonnx_ext.errors import ModelError
from qonnx_ext.finn import upstream
from qonnx_ext.graph import build_folder
from qonnx_ext.graph.files import write_atomically
from qonnx_ext.hardware.fifos import LEAST_DEPTH
from qonnx_ext.hardware.nodes import DEFAULT_FIFO_DEPTH
from qonnx_ext.hardware.pipeline import End, Pipeline

_FIFO = "StreamingFIFO_rtl"
_DIGEST_KEY = "digest_as_sized"


@dataclass(frozen=True)
class NamedFifo:
    name: str
    place: str  # between which layers it is, in words
    link: int  # an index into the pipeline's links
    depth: int


def named_fifos(pipeline: Pipeline, depths: list[int], graph: ir.Graph) -> list[NamedFifo]:
    def label(end: End, is_writer: bool) -> str:
        if (layer := pipeline.stages[end.stage].layer) is None:
            return "input" if is_writer else "output"
        has_several = len(layer.outputs if is_writer else layer.streams) > 1
        return (layer.name or "converter") + (f"[{end.position}]" if has_several else "")

    places = [f"{label(link.writer, True)} > {label(link.reader, False)}" for link in pipeline.links]
    numbered = enumerate(_in_finns_order(pipeline, graph))
    return [NamedFifo(f"{_FIFO}_{number}", places[link], link, depths[link]) for number, link in numbered]


def _in_finns_order(pipeline: Pipeline, graph: ir.Graph) -> list[int]:
    """Sort the links as FINN will number their FIFOs. Its own transformations take quadratic time to tell.

    They put converters and then FIFOs right behind their writers, the last output's first, and the FIFOs of the graph's
    inputs and outputs at its two ends. After each, the nodes are sorted by the longest way to them, and ties stay.
    """
    stages, links = pipeline.stages, pipeline.links
    layers_before, stages_before = [0] * len(stages), [0] * len(stages)  # on the longest way to each stage
    rank: dict[int, tuple[int, int, int]] = {}  # among the nodes, when the converters have just been put in
    for link in links:
        writer, reader = link.writer.stage, link.reader.stage
        layers_before[reader] = max(layers_before[reader], layers_before[writer] + (link.writer.port is not None))
        stages_before[reader] = max(stages_before[reader], stages_before[writer] + 1)
        if link.reader.port is not None:
            rank[reader] = layers_before[reader], link.reader.port.layer, 0
        else:
            rank[reader] = rank[writer][0], rank[writer][1], -link.writer.position
    inputs, outputs = [value.name for value in graph.inputs], [value.name for value in graph.outputs]

    def order(index: int) -> tuple[int, ...]:
        writer, reader = links[index].writer, links[index].reader
        source, target = stages[writer.stage].layer, stages[reader.stage].layer
        if source is None and target is not None:
            return 0, -_position(inputs, target.inputs[reader.position].name)
        if target is None and source is not None:
            return stages_before[writer.stage], 1, _position(outputs, source.outputs[writer.position].name)
        return stages_before[writer.stage], 0, *rank[writer.stage], -writer.position

    return sorted(range(len(links)), key=order)


def _position(names: list[str | None], name: str) -> int:
    """A graph that is not partitioned has streams to the host's nodes."""
    return names.index(name) if name in names else len(names)


def require_same_names(model: ModelWrapper, fifos: list[NamedFifo], cfg: Any) -> None:
    """Before hours of synthesis, let FINN insert the FIFOs as the layers ask, and see that the file agrees."""
    model = model.transform(upstream.stock("InsertDWC")())
    model = model.transform(upstream.stock("InsertFIFO")(create_shallow_fifos=True))
    model = model.transform(upstream.stock("SpecializeLayers")(cfg._resolve_fpga_part()))
    model = model.transform(GiveUniqueNodeNames())
    inserted = {node.name: getCustomOp(node).get_nodeattr("depth") for node in model.get_nodes_by_op_type(_FIFO)}
    if inserted != {fifo.name: fifo.depth for fifo in fifos}:
        raise ModelError('this FINN numbers its FIFOs in an unknown way; set "auto_fifo_depths" to true')


class DepthFile:
    """finn-plus's `fifo_config_file`. It is ours to write unless the user has made or edited it."""

    def __init__(self, cfg: Any) -> None:
        default = Path(cfg.output_dir, build_folder.FIFO_DEPTHS).resolve()
        named = Path(cfg.fifo_config_file or default)
        self.path = default if named == Path(default.name) else named.resolve()
        is_default = self.path == default
        self._content = {} if is_default and not self.path.exists() else _read(self.path)
        is_as_sized = self._content.get(_DIGEST_KEY) == _digest(self._content)
        self.is_users = not is_default or (self.path.exists() and not is_as_sized)

    def users_depths(self, fifos: list[NamedFifo]) -> dict[str, int]:
        if not self.is_users:
            return {}
        depths, places = self._content.get("fifo_depths"), {fifo.name: fifo.place for fifo in fifos}
        is_complete = isinstance(depths, dict) and places.keys() <= depths.keys()
        if not is_complete or self._content.get("places", places) != places:
            raise ModelError(
                f"{str(self.path)!r} has depths for other FIFOs than those of this design and folding. To have them "
                f"sized again, let fifo_config_file name {build_folder.FIFO_DEPTHS!r}, and move any such file away"
            )
        return _checked({name: self._content["fifo_depths"][name] for name in places}, self.path)

    def write(self, fifos: list[NamedFifo]) -> None:
        content: dict[str, Any] = {
            # A FIFO of FINN's default depth already holds LEAST_DEPTH words.
            "fifo_depths": {
                fifo.name: fifo.depth if fifo.depth > LEAST_DEPTH else DEFAULT_FIFO_DEPTH for fifo in fifos
            },
            "places": {fifo.name: fifo.place for fifo in fifos},
            "impl_style": {fifo.name: "rtl" for fifo in fifos},
            "ram_style": {fifo.name: "auto" for fifo in fifos},
        }
        content[_DIGEST_KEY] = _digest(content)
        write_atomically(self.path, f"{json.dumps(content, indent=2)}\n".encode())


def depths_in_folding_file(cfg: Any) -> dict[str, int]:
    """Return the depths that a folding file gives to FIFOs by name, as Xilinx FINN's `final_hw_config.json` does."""
    entries = cfg.folding_config_file or {}
    entries = entries if isinstance(entries, dict) else _read(Path(entries))
    depths = {name: entry["depth"] for name, entry in entries.items() if name.startswith(_FIFO) and "depth" in entry}
    return _checked(depths, cfg.folding_config_file)


def _checked(depths: dict[str, Any], path: Path) -> dict[str, int]:
    for name, depth in depths.items():
        if not isinstance(depth, int) or depth < 0:
            raise ModelError(f"{str(path)!r} gives {name} the depth {depth!r}, which is no number of words")
    return depths


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(f"cannot read the FIFO depths in {str(path)!r}: {error}") from error


def _digest(content: dict[str, Any]) -> str:
    without_digest = {key: value for key, value in content.items() if key != _DIGEST_KEY}
    return hashlib.sha256(json.dumps(without_digest, sort_keys=True).encode()).hexdigest()[:16]
