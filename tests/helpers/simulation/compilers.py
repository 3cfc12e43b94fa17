"""Generated code as programs: one for all HLS layers of a network and one for all RTL layers, which saves start-ups."""

import contextlib
import fcntl
import hashlib
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.helpers.simulation.units import finn_folder

BENCH, STAND_IN = Path(__file__).parent / "bench", Path(__file__).parent / "hlslib"
CXX = ["g++", "-std=c++17", "-O0", "-w", "-pipe"]
VERILATE = ["--cc", "--no-timing", "-Wno-fatal", "-Wno-lint", "-Wno-style", "-DFINN_SIMULATION"]
SECONDS = 900

# Generated code includes these. What it needs of them is in vitis.h and in the stand-in's bnn-library.h.
EMPTY_HEADERS = [
    *("ap_axi_sdata.h", "ap_float.h", "hls_math.h", "hls_stream.h", "hls_vector.h", "maxpool.h", "streamtools.h"),
    *("activations.hpp", "concat.hpp", "crop.hpp", "dup.hpp", "eltwise.hpp", "flatten.hpp", "input_gen.hpp"),
    *("interpret.hpp", "layernorm.hpp", "mvau.hpp", "pool.hpp", "softmax.hpp", "split.hpp", "upsample.hpp"),
    *("utils.hpp", "weights.hpp"),
]

# What finn-rtllib writes for Vivado and verilator refuses, with a spelling of the same meaning.
RESPELLINGS = [
    # skid.sv: a format without its argument
    (r'(\$error\("[^"]*)%0d([^"]*"\))', r"\1\2"),
    # fifo.sv: a constant unpacked struct
    (r"typedef struct (\{[^}]*\} abits_t;)", r"typedef struct packed \1"),
    # add_multi.sv: a constant function inside a generate block, and side effects in its loop conditions
    (r"(uwire \[SUM_WIDTH-1:0\]  sum0;.*?)(typedef int unsigned  leaf_load_t.*?endfunction : \w+)", r"\2\n\1"),
    (r"for\(int unsigned  i = +(\S+); i-- > +(\S+);\)", r"for(int i = \1 - 1; i >= int'(\2); i--)"),
    # inner_shuffle.sv: casts between packed and unpacked arrays
    (r"packed_rotidx_vec_t'\(RdPat\)", "rd_packed"),
    (r"(rotidx_vec_t RdPat = RD_INIT_PAT;)", r"\1 packed_rotidx_vec_t rd_packed; assign rd_packed = {>>{RdPat}};"),
    (r"= *rotidx_vec_t'\((\w+)\)", r"= {>>{\1}}"),
]


def call(*command, cwd=None):
    words = list(map(str, command))
    done = subprocess.run(words, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=SECONDS)
    if done.returncode:
        output = "\n".join((done.stderr + done.stdout).splitlines()[:60])
        raise RuntimeError(f"{' '.join(words)} exits with {done.returncode}:\n{output}")
    return done.stdout


class HlsCompiler:
    """g++, with a precompiled header of the library and the bench."""

    def __init__(self, cache, ap_types, library):
        folders = [BENCH, library, finn_folder("custom_hls")]
        headers = [path.read_bytes() for folder in (*folders, ap_types) for path in sorted(folder.glob("*.h*"))]
        self.folder = cache / f"hls-{_digest(headers, folders, EMPTY_HEADERS, CXX, call(*CXX, '--version'))}"
        # The empty headers yield to a real library's, and hide those that come with ap_int.h.
        self.command = [*CXX, *(f"-I{folder}" for folder in (*folders, self.folder, ap_types))]
        with _locked(self.folder):
            if not (self.folder / "all.h.gch").exists():
                for name in EMPTY_HEADERS:
                    (self.folder / name).touch()
                (self.folder / "all.h").write_text(_includes(["vitis.h", "bnn-library.h", "hls_bench.h"]))
                call(*self.command, "all.h", "-o", "all.h.gch", cwd=self.folder)

    def compile(self, units):
        """Each top file goes into a namespace of its own, with the library's headers outside."""
        headers, bodies, calls = {}, [], []
        for unit in units:
            text = unit.sources[0].read_text()
            for line, name in re.findall(r'^\s*(#include [<"](.*)[>"])', text, re.MULTILINE):
                if (unit.folder / name).exists():
                    # FINN main's Concat orders its streams the other way round outside of synthesis.
                    own = (unit.folder / name).read_text().replace("#ifdef __SYNTHESIS__", "#if 1")
                    text = text.replace(line, _with_plain_table(own))
                else:
                    text, headers[line] = text.replace(line, ""), None
            macros = [f"#undef {name}" for name in re.findall(r"#define\s+(\w+)", text)]
            bodies += [f"namespace of_{unit.top} {{", text, "}", *macros]
            calls += [f'if (argv[1] == std::string("{unit.top}")) bench::run(of_{unit.top}::{unit.top}, argv + 2);']
        source = "\n".join([*headers, *bodies, "int main(int, char **argv) {", *calls, "}"])
        return _cached(self.folder, {"all.cc": source}, self._build)

    def _build(self, work):
        call(*self.command, "-include", self.folder / "all.h", "all.cc", "-o", "bench", cwd=work)

    @staticmethod
    def arguments(unit, frames):
        ports = [(f"{port.name}.txt", port.role, frames * port.words_a_frame) for port in unit.ports]
        return [unit.top, *(word for port in ports for word in port)]


class RtlCompiler:
    """verilator and g++, with verilator's runtime compiled once."""

    def __init__(self, cache, verilator):
        include = Path(call(verilator, "--getenv", "VERILATOR_ROOT").strip(), "include")
        self.verilator = verilator
        versions = call(verilator, "--version"), call(*CXX, "--version")
        self.folder = cache / f"rtl-{_digest(include, versions, CXX, VERILATE)}"
        self.command = [*CXX, f"-I{include}", f"-I{include / 'vltstd'}", "-DVL_TIME_CONTEXT"]
        with _locked(self.folder):
            if not (self.folder / "all.h.gch").exists():
                (self.folder / "runtime.cpp").write_text(_includes(["verilated.cpp", "verilated_threads.cpp"]))
                call(*self.command, "-O1", "-c", "runtime.cpp", cwd=self.folder)
                (self.folder / "all.h").write_text(_includes(["verilated.h"]))
                call(*self.command, "all.h", "-o", "all.h.gch", cwd=self.folder)

    def compile(self, units):
        files = {name: (BENCH / name).read_text() for name in ("rtl_bench.sv", "rtl_main.cpp")}
        for unit in units:
            for path in unit.sources:  # with memory files named relative to the folder, so that the cache has hits
                files[path.name] = _for_verilator(path.read_text().replace(f"{unit.folder}/", "./"))
        instances = [f"around_{unit.top} bench{index}(clk);" for index, unit in enumerate(units)]
        files["top.sv"] = "\n".join([*map(_module_around, units), "module bench(input clk);", *instances, "endmodule"])
        return _cached(self.folder, files, self._build)

    def _build(self, work):
        packages_first = sorted((path.name for path in work.glob("*.*v")), key=lambda name: ("pkg" not in name, name))
        call(self.verilator, *VERILATE, "--top-module", "bench", "--Mdir", ".", *packages_first, cwd=work)
        (work / "all.cc").write_text(_includes([*sorted(work.glob("Vbench*.cpp")), "rtl_main.cpp"]))
        runtime = ["-include", self.folder / "all.h", self.folder / "runtime.o", "-pthread"]
        call(*self.command, "all.cc", *runtime, "-o", "bench", cwd=work)

    @staticmethod
    def arguments(unit, frames):
        return [f"+top={unit.top}", *(f"+{port.name}={frames * port.words_a_frame}" for port in unit.outputs)]


def _module_around(unit):
    """Wires the unit to the parts in rtl_bench.sv."""
    lines, wiring = [f"module around_{unit.top}(input any_clk);", "wire clk, rst_n;"], []
    for port in unit.ports:
        name = port.name
        lines.append(f"wire [{port.bits - 1}:0] {name}_data; wire {name}_valid, {name}_ready, {name}_done;")
        parameters = f'"{name}", {port.bits}'
        stream = f".clk, .rst_n, .data({name}_data), .valid({name}_valid), .ready({name}_ready)"
        if port.role == "output":
            lines.append(f"bench_sink #({parameters}) {name}({stream}, .is_done({name}_done));")
        else:
            lines.append(f"bench_source #({parameters}, {int(port.role == 'memory')}) {name}({stream});")
        wiring.append(f".{name}_TDATA({name}_data), .{name}_TVALID({name}_valid), .{name}_TREADY({name}_ready)")
    has_output = " || ".join(f"{port.name}_valid" for port in unit.outputs)
    is_done = " && ".join(f"{port.name}_done" for port in unit.outputs)
    lines += [
        f"{unit.top} layer(.ap_clk(clk), .ap_rst_n(rst_n), {', '.join(wiring)});",
        f'bench_control #("{unit.top}", {unit.patience}) control(any_clk, {has_output}, {is_done}, clk, rst_n);',
        "endmodule",
    ]
    return "\n".join(lines)


def _with_plain_table(header):
    """g++ needs minutes for ten thousand ap_int constructors. The same numbers go into the same array by a loop."""
    found = re.fullmatch(r"\s*(static ThresholdsActivation<.*> threshs)\s*=([-{},\s\d]*);\s*", header, re.DOTALL)
    if not found:
        return header
    numbers = ",".join(re.findall(r"-?\d+", found[2]))
    fill = "std::copy(std::begin(table), std::end(table), &threshs.m_thresholds[0][0][0])"
    return f"{found[1]};\nstatic long long const table[] = {{{numbers}}};\nstatic auto const filled = {fill};\n"


def _for_verilator(text):
    for pattern, replacement in RESPELLINGS:
        text = re.sub(pattern, replacement, text, flags=re.DOTALL)
    return text


def _cached(folder, files, build):
    """The program that `build` makes of these files."""
    program = folder / _digest(files)
    if not program.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            for name, text in files.items():
                Path(scratch, name).write_text(text)
            build(Path(scratch))
            shutil.move(Path(scratch, "bench"), program)
    return program


@contextlib.contextmanager
def _locked(folder):
    """Against the other workers of pytest-xdist."""
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _includes(names):
    return "".join(f'#include "{name}"\n' for name in names)


def _digest(*things):
    return hashlib.sha256(repr(things).encode()).hexdigest()[:20]
