"""Makes programs of generated code: one for all HLS layers and one for all RTL layers, which saves start-ups."""

from __future__ import annotations

import hashlib
import re
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import filelock

from qonnx_ext.simulation.tools import CannotSimulate, Tools, call, finn_folder
from qonnx_ext.simulation.top_modules import TopModule

_BENCH = Path(__file__).with_name("bench")
_FLAGS = ["-std=c++17", "-O0", "-w", "-pipe"]
_VERILATOR_FLAGS = ["--cc", "--no-timing", "-Wno-fatal", "-Wno-lint", "-Wno-style", "-DFINN_SIMULATION"]

# Generated code includes these. What it needs of them is in vitis.h and in the stand-in's bnn-library.h.
_EMPTY_HEADERS = [
    *("ap_axi_sdata.h", "ap_float.h", "hls_math.h", "hls_stream.h", "hls_vector.h", "maxpool.h", "streamtools.h"),
    *("activations.hpp", "concat.hpp", "crop.hpp", "dup.hpp", "eltwise.hpp", "flatten.hpp", "input_gen.hpp"),
    *("interpret.hpp", "layernorm.hpp", "mvau.hpp", "pool.hpp", "softmax.hpp", "split.hpp", "upsample.hpp"),
    *("utils.hpp", "weights.hpp", "slidingwindow.h"),
]

# What finn-rtllib writes for Vivado and verilator refuses, with a spelling of the same meaning.
_RESPELLINGS = [
    # skid.sv: a format without its argument
    (r'(\$error\("[^"]*)%0d([^"]*"\))', r"\1\2"),
    # inner_shuffle.sv of Xilinx dev: a percent sign in a message
    (r"Assertion I%SIMD", "Assertion I%%SIMD"),
    # fifo.sv: a constant unpacked struct
    (r"typedef struct (\{[^}]*\} abits_t;)", r"typedef struct packed \1"),
    # add_multi.sv: a constant function inside a generate block, and side effects in its loop conditions
    (r"(uwire \[SUM_WIDTH-1:0\]  sum0;.*?)(typedef int unsigned  leaf_load_t.*?endfunction : \w+)", r"\2\n\1"),
    (r"for\(int unsigned  i = +(\S+); i-- > +(\S+);\)", r"for(int i = \1 - 1; i >= int'(\2); i--)"),
    # the float layers: shortreal
    (r"\$bitstoshortreal", "float32_pkg::from_bits"),
    (r"\$shortrealtobits", "float32_pkg::to_bits"),
    # inner_shuffle.sv: casts between packed and unpacked arrays
    (r"packed_rotidx_vec_t'\(RdPat\)", "rd_packed"),
    (r"(rotidx_vec_t RdPat = RD_INIT_PAT;)", r"\1 packed_rotidx_vec_t rd_packed; assign rd_packed = {>>{RdPat}};"),
    (r"= *rotidx_vec_t'\((\w+)\)", r"= {>>{\1}}"),
]


class HlsCompiler:
    """g++, with a precompiled header of the library and the bench."""

    def __init__(self, tools: Tools) -> None:
        folders = [_BENCH, tools.hlslib, finn_folder("custom_hls")]
        headers = [path.read_bytes() for folder in (*folders, tools.ap_types) for path in sorted(folder.glob("*.h*"))]
        version = call(tools.compiler, "--version")
        self._folder = tools.cache / f"hls-{_digest(headers, folders, _EMPTY_HEADERS, _FLAGS, version)}"
        # The empty headers yield to a real library's, and hide those that come with ap_int.h.
        includes = [f"-I{folder}" for folder in (*folders, self._folder, tools.ap_types)]
        self._command = [str(tools.compiler), *_FLAGS, *includes]

    def compile(self, modules: Sequence[TopModule]) -> Path:
        """Put each top file into a namespace of its own, with the library's headers outside."""
        headers: dict[str, None] = {}
        bodies, calls = [], []
        for module in modules:
            text = module.sources[0].read_text()
            for line, name in re.findall(r'^\s*(#include [<"](.*)[>"])', text, re.MULTILINE):
                if (module.folder / name).exists():
                    # FINN main's Concat orders its streams the other way round outside of synthesis.
                    own = (module.folder / name).read_text().replace("#ifdef __SYNTHESIS__", "#if 1")
                    text = text.replace(line, _with_plain_table(own))
                else:
                    text, headers[line] = text.replace(line, ""), None
            macros = [f"#undef {name}" for name in re.findall(r"#define\s+(\w+)", text)]
            bodies += [f"namespace of_{module.top} {{", text, "}", *macros]
            calls += [
                f'if (argv[1] == std::string("{module.top}")) bench::run(of_{module.top}::{module.top}, argv + 2);'
            ]
        source = "\n".join([*headers, *bodies, "int main(int, char **argv) {", *calls, "}"])
        return _cached(self._folder, {"all.cc": source}, self._prepare, self._build)

    def _prepare(self) -> None:
        for name in _EMPTY_HEADERS:
            (self._folder / name).touch()
        (self._folder / "all.h").write_text(_includes(["vitis.h", "bnn-library.h", "hls_bench.h"]))
        call(*self._command, "all.h", "-o", "all.h.gch", folder=self._folder)

    def _build(self, work: Path) -> None:
        call(*self._command, "-include", self._folder / "all.h", "all.cc", "-o", "bench", folder=work)

    @staticmethod
    def arguments(module: TopModule, frames: int) -> list[str]:
        """Tell the program which module to run, and for how long."""
        ports = [(f"{port.name}.txt", port.role, str(frames * port.words_per_frame)) for port in module.ports]
        return [module.top, *(word for port in ports for word in port)]


class RtlCompiler:
    """verilator and g++, with verilator's runtime compiled once."""

    def __init__(self, tools: Tools) -> None:
        include = Path(call(tools.verilator, "--getenv", "VERILATOR_ROOT").strip(), "include")
        versions = call(tools.verilator, "--version"), call(tools.compiler, "--version")
        self._verilator = tools.verilator
        self._folder = tools.cache / f"rtl-{_digest(include, versions, _FLAGS, _VERILATOR_FLAGS)}"
        self._command = [str(tools.compiler), *_FLAGS, f"-I{include}", f"-I{include / 'vltstd'}", "-DVL_TIME_CONTEXT"]

    def compile(self, modules: Sequence[TopModule]) -> Path:
        """Put a bench around each top module, and all of those into one."""
        files = {"rtl_bench.sv": (_BENCH / "rtl_bench.sv").read_text()}
        for module in modules:
            for path in module.sources:  # with memory files named relative to the folder, so that the cache has hits
                text = path.read_text().replace(f"{module.folder}/", "./")
                if files.setdefault(path.name, text) != text:
                    raise CannotSimulate(f"two of the sources are named {path.name}")
        instances = [f"around_{module.top} bench{index}(clk);" for index, module in enumerate(modules)]
        files["top.sv"] = "\n".join(
            [*map(_module_around, modules), "module bench(input clk);", *instances, "endmodule"]
        )
        return self.compile_sources(files)

    def compile_sources(self, sources: dict[str, str]) -> Path:
        """Make a program that clocks the `module bench(input clk)` in these texts, which go by file name."""
        files = {name: _for_verilator(text) for name, text in sources.items()}
        files |= {name: (_BENCH / name).read_text() for name in ("float32_pkg.sv", "rtl_main.cpp")}
        return _cached(self._folder, files, self._prepare, self._build)

    def _prepare(self) -> None:
        (self._folder / "runtime.cpp").write_text(_includes(["verilated.cpp", "verilated_threads.cpp"]))
        call(*self._command, "-O1", "-c", "runtime.cpp", folder=self._folder)
        (self._folder / "all.h").write_text(_includes(["verilated.h"]))
        call(*self._command, "all.h", "-o", "all.h.gch", folder=self._folder)

    def _build(self, work: Path) -> None:
        packages_first = sorted((path.name for path in work.glob("*.*v")), key=lambda name: ("pkg" not in name, name))
        call(self._verilator, *_VERILATOR_FLAGS, "--top-module", "bench", "--Mdir", ".", *packages_first, folder=work)
        generated = sorted(path.name for path in work.glob("Vbench*.cpp"))
        (work / "all.cc").write_text(_includes([*generated, "rtl_main.cpp"]))
        runtime: list[str | Path] = ["-include", self._folder / "all.h", self._folder / "runtime.o", "-pthread"]
        call(*self._command, "all.cc", *runtime, "-o", "bench", folder=work)

    @staticmethod
    def arguments(module: TopModule, frames: int) -> list[str]:
        """Tell the program which module to run, and for how long."""
        return [f"+top={module.top}", *(f"+{port.name}={frames * port.words_per_frame}" for port in module.outputs)]


def _module_around(module: TopModule) -> str:
    """Wire the module to the parts in rtl_bench.sv."""
    lines, wiring = [f"module around_{module.top}(input any_clk);", "wire clk, rst_n;"], []
    for port in module.ports:
        name = port.name
        lines.append(f"wire [{port.bits - 1}:0] {name}_data; wire {name}_valid, {name}_ready, {name}_done;")
        parameters = f'"{name}", {port.bits}'
        stream = f".clk, .rst_n, .data({name}_data), .valid({name}_valid), .ready({name}_ready)"
        if port.role == "output":
            lines.append(f"bench_sink #({parameters}) {name}({stream}, .is_done({name}_done));")
        else:
            lines.append(f"bench_source #({parameters}, {int(port.role == 'memory')}) {name}({stream});")
        wiring.append(f".{name}_TDATA({name}_data), .{name}_TVALID({name}_valid), .{name}_TREADY({name}_ready)")
    has_output = " || ".join(f"{port.name}_valid" for port in module.outputs)
    is_done = " && ".join(f"{port.name}_done" for port in module.outputs)
    lines += [
        f"{module.top} layer(.ap_clk(clk), .ap_rst_n(rst_n), {', '.join(wiring)});",
        f'bench_control #("{module.top}", {module.patience}) control(any_clk, {has_output}, {is_done}, clk, rst_n);',
        "endmodule",
    ]
    return "\n".join(lines)


def _with_plain_table(header: str) -> str:
    """Fill a table of thresholds by a loop, since g++ needs minutes for ten thousand constructors of ap_int."""
    found = re.fullmatch(r"\s*(static ThresholdsActivation<.*> threshs)\s*=([-{},\s\d]*);\s*", header, re.DOTALL)
    if not found:
        return header
    numbers = ",".join(re.findall(r"-?\d+", found[2]))
    fill = "std::copy(std::begin(table), std::end(table), &threshs.m_thresholds[0][0][0])"
    return f"{found[1]};\nstatic long long const table[] = {{{numbers}}};\nstatic auto const filled = {fill};\n"


def _for_verilator(text: str) -> str:
    for pattern, replacement in _RESPELLINGS:
        text = re.sub(pattern, replacement, text, flags=re.DOTALL)
    return text


def _cached(folder: Path, files: dict[str, str], prepare: Callable[[], None], build: Callable[[Path], None]) -> Path:
    """Return the program that `build` makes of these files. `prepare` runs once for the folder."""
    program = folder / _digest(files)
    if program.exists():
        return program
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # the programs hold the user's thresholds
    folder.mkdir(exist_ok=True)
    with filelock.FileLock(folder / "lock"):
        if not (folder / "prepared").exists():
            prepare()
            (folder / "prepared").touch()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        for name, text in files.items():
            Path(scratch, name).write_text(text)
        build(Path(scratch))
        Path(scratch, "bench").replace(program)
    return program


def _includes(names: Iterable[str]) -> str:
    return "".join(f'#include "{name}"\n' for name in names)


def _digest(*things: object) -> str:
    return hashlib.sha256(repr(things).encode()).hexdigest()[:20]
