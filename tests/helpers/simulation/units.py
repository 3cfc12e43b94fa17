"""Finding the sources and ports of a layer's generated code."""

import inspect
import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Port:
    name: str
    role: str  # "input", "output", or "memory" for weights that repeat
    bits: int
    words_a_frame: int = 0  # of an output
    memory: list[int] = field(default_factory=list)


@dataclass
class Unit:
    """A generated top function or module. The ports of a function are in the order of its arguments."""

    top: str
    folder: Path
    sources: list[Path]
    ports: list[Port]
    patience: int  # the cycles without output that count as a deadlock

    @property
    def is_hls(self):
        return self.sources[0].suffix == ".cpp"

    @property
    def outputs(self):
        return [port for port in self.ports if port.role == "output"]


def finn_folder(name):
    """finn-plus has its libraries in the package, and Xilinx FINN beside its sources."""
    import finn.builder

    packaged = Path(finn.builder.__path__[0]).parent / name
    return packaged if packaged.exists() else Path(os.environ["FINN_ROOT"], name)


def at_port(method, index):
    """Some layers of FINN main take no index."""
    return method(index) if index else method()


def unit_of(model, layer):
    node, folder = layer.onnx_node, Path(layer.get_nodeattr("code_gen_dir_ipgen"))
    if node.op_type.endswith("_hls"):
        top, sources = node.name, [folder / f"top_{node.name}.cpp"]
        arguments = re.search(rf"void\s+{top}\s*\((.*?)\)\s*\{{", sources[0].read_text(), re.DOTALL)[1]
        names = re.findall(r"&\s*(\w+)", arguments)
    else:
        top, sources = layer.get_nodeattr("gen_top_module") or node.name, _rtl_sources(layer, folder)
        text = next(text for text in map(Path.read_text, sources) if re.search(rf"module\s+{top}\b", text))
        names = sorted(set(re.findall(r"\b((?:in\d+|out\d*|weights)_V)_TDATA", text)))
    # A round number, since it is compiled in and programs are cached.
    patience = 10 ** math.ceil(math.log10(2 * layer.get_exp_cycles() + 10_000))
    return Unit(top, folder, sources, list(_ports(model, layer, names, folder / "memblock.dat")), patience)


def loader_of(layer, unit):
    """The buffer before the weight port of an MVAU of two activations, or None."""
    wrapper = unit.folder / f"{layer.onnx_node.name}_dynamic_load_wrapper.v"
    if not wrapper.exists():
        return None
    library = [path for path in finn_folder("finn-rtllib").rglob("*.sv") if path.stem in ("dynamic_load", "ram_p_c")]
    tiles = unit.outputs[0].words_a_frame * layer.get_nodeattr("MW") // layer.get_nodeattr("SIMD")
    ports = [
        Port("s_axis_0", "input", _whole_bytes(layer.get_instream_width(1))),
        Port("m_axis_0", "output", _whole_bytes(_tile_bits(layer)), tiles),
    ]
    return Unit(wrapper.stem, unit.folder, [wrapper, *library], ports, unit.patience)


def _ports(model, layer, names, memory_file):
    node = layer.onnx_node
    streamed = {f"in{index}_V": index for index, name in enumerate(node.input) if model.get_initializer(name) is None}
    outputs = [name for name in names if name.startswith("out")]
    for name in names:
        if name in outputs:
            index = outputs.index(name)
            words = math.prod(map(int, at_port(layer.get_folded_output_shape, index)[:-1]))
            yield Port(name, "output", _whole_bytes(at_port(layer.get_outstream_width, index)), words)
        elif name in streamed:
            is_loaded = node.op_type.startswith("MVAU") and streamed[name] == 1
            bits = _tile_bits(layer) if is_loaded else at_port(layer.get_instream_width, streamed[name])
            yield Port(name, "input", _whole_bytes(bits))
        elif memory_file.exists():  # otherwise it is the unused port that selects a set of thresholds
            lines = memory_file.read_text().split()
            yield Port(name, "memory", 4 * len(lines[0]), memory=[int(line, 16) for line in lines])


def _rtl_sources(layer, folder):
    if hasattr(layer, "get_rtl_file_list") and "abspath" in inspect.signature(layer.get_rtl_file_list).parameters:
        return [Path(path) for path in layer.get_rtl_file_list(abspath=True)]
    # FINN main copies what a layer needs into its folder, but for the MVU.
    sources = [path for path in sorted(folder.iterdir()) if path.suffix in (".v", ".sv") and "_sim." not in path.name]
    if layer.onnx_node.op_type in ("MVAU_rtl", "VVAU_rtl"):
        sources += sorted(finn_folder("finn-rtllib/mvu").glob("*.sv"))
    return sources


def _tile_bits(layer):
    return layer.get_nodeattr("SIMD") * layer.get_nodeattr("PE") * layer.get_input_datatype(1).bitwidth()


def _whole_bytes(bits):
    return 8 * math.ceil(bits / 8)
