"""Finds the sources and ports of a layer's generated code."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.simulation.tools import CannotSimulate, finn_folder

FinnLayer = Any  # FINN's HWCustomOp


@dataclass(frozen=True)
class AxiStream:
    """An AXI stream of a module. Its words go through the file `NAME.txt` in the module's folder."""

    name: str
    role: Literal["input", "output", "memory"]  # a memory holds weights, which repeat
    bits: int
    words_per_frame: int = 0  # of an output
    memory: str = ""  # a word a line, in binary


@dataclass(frozen=True, eq=False)
class TopModule:
    """A generated top function or module. The ports of a function are in the order of its arguments."""

    top: str
    folder: Path
    sources: list[Path]
    ports: list[AxiStream]
    patience: int  # the cycles without output that count as a deadlock

    @property
    def is_hls(self) -> bool:
        return self.sources[0].suffix == ".cpp"

    @property
    def outputs(self) -> list[AxiStream]:
        return [port for port in self.ports if port.role == "output"]


def at_port(method: Callable[..., Any], index: int) -> Any:
    """Ask a layer about one of its ports. Some layers of FINN main take no index."""
    return method(index) if index else method()


def modules_of(model: ModelWrapper, layer: FinnLayer) -> list[TopModule]:
    """Return the layer's module and, for an MVAU of two activations, the buffer before its weight port."""
    node, folder = layer.onnx_node, Path(layer.get_nodeattr("code_gen_dir_ipgen"))
    if _is_set(layer, "pumpedCompute"):
        raise CannotSimulate("pumpedCompute needs a second clock, which the bench lacks")
    if node.op_type.endswith("_hls"):
        top, sources = node.name, [folder / f"top_{node.name}.cpp"]
        signature = re.search(rf"void\s+{top}\s*\((.*?)\)\s*\{{", sources[0].read_text(), re.DOTALL)
        names = re.findall(r"&\s*(\w+)", signature[1] if signature else "")
    else:
        top, sources = layer.get_nodeattr("gen_top_module") or node.name, _rtl_sources(layer, folder)
        verilog = next((text for text in map(Path.read_text, sources) if re.search(rf"module\s+{top}\b", text)), "")
        names = sorted(set(re.findall(r"\b((?:in\d+|out\d*|weights)_V)_TDATA", verilog)))
    # A round number, since it is compiled in and programs are cached.
    patience = 10 ** math.ceil(math.log10(2 * layer.get_exp_cycles() + 10_000))
    module = TopModule(top, folder, sources, list(_ports(model, layer, names, folder / "memblock.dat")), patience)
    if len(module.outputs) != len(node.output):
        raise CannotSimulate("its ports are not named as those of FINN's streams")
    loader = folder / f"{node.name}_dynamic_load_wrapper.v"
    return [module, _loader(layer, module, loader)] if loader.exists() else [module]


def _loader(layer: FinnLayer, module: TopModule, wrapper: Path) -> TopModule:
    library = [path for path in finn_folder("finn-rtllib").rglob("*.sv") if path.stem in ("dynamic_load", "ram_p_c")]
    tiles = module.outputs[0].words_per_frame * layer.get_nodeattr("MW") // layer.get_nodeattr("SIMD")
    ports = [
        AxiStream("s_axis_0", "input", _whole_bytes(layer.get_instream_width(1))),
        AxiStream("m_axis_0", "output", _whole_bytes(_tile_bits(layer)), tiles),
    ]
    return TopModule(wrapper.stem, module.folder, [wrapper, *sorted(library)], ports, module.patience)


def _ports(model: ModelWrapper, layer: FinnLayer, names: list[str], memory_file: Path) -> Iterator[AxiStream]:
    node = layer.onnx_node
    streamed = {f"in{index}_V": index for index, name in enumerate(node.input) if model.get_initializer(name) is None}
    outputs = [name for name in names if name.startswith("out")]
    for name in names:
        if name in outputs:
            index = outputs.index(name)
            words = math.prod(map(int, at_port(layer.get_folded_output_shape, index)[:-1]))
            yield AxiStream(name, "output", _whole_bytes(at_port(layer.get_outstream_width, index)), words)
        elif name in streamed:
            is_loaded = node.op_type.startswith("MVAU") and streamed[name] == 1
            bits = _tile_bits(layer) if is_loaded else at_port(layer.get_instream_width, streamed[name])
            yield AxiStream(name, "input", _whole_bytes(bits))
        elif memory_file.exists():  # otherwise it is the unused port that selects a set of thresholds
            lines = memory_file.read_text().split()
            if _is_set(layer, "pumpedMemory"):  # it holds the halves of each word in turn
                lines = [high + low for low, high in zip(lines[::2], lines[1::2])]
            yield AxiStream(name, "memory", 4 * len(lines[0]), memory="".join(f"{int(line, 16):b}\n" for line in lines))


def _rtl_sources(layer: FinnLayer, folder: Path) -> list[Path]:
    if hasattr(layer, "get_rtl_file_list") and "abspath" in inspect.signature(layer.get_rtl_file_list).parameters:
        return [Path(path) for path in layer.get_rtl_file_list(abspath=True)]
    # FINN main copies what a layer needs into its folder, but for the MVU.
    sources = [path for path in sorted(folder.iterdir()) if path.suffix in (".v", ".sv") and "_sim." not in path.name]
    if layer.onnx_node.op_type in ("MVAU_rtl", "VVAU_rtl"):
        sources += sorted(finn_folder("finn-rtllib").glob("mvu/*.sv"))
    return sources


def _is_set(layer: FinnLayer, attribute: str) -> bool:
    return attribute in layer.get_nodeattr_types() and bool(layer.get_nodeattr(attribute))


def _tile_bits(layer: FinnLayer) -> int:
    return layer.get_nodeattr("SIMD") * layer.get_nodeattr("PE") * layer.get_input_datatype(1).bitwidth()


def _whole_bytes(bits: int) -> int:
    return 8 * math.ceil(bits / 8)
