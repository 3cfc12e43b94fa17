"""The `qonnx-ext` command. This module imports nothing heavy, so that `--help` answers at once."""

from __future__ import annotations

import argparse
import atexit
import gc
import json
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import NoReturn

from qonnx_ext import __version__, spellings
from qonnx_ext.building import build
from qonnx_ext.building.process import OBJECTS_PER_COLLECTION
from qonnx_ext.building.request import DEFAULT_BOARD, DEFAULT_CLOCK_NS, DEFAULT_FPS, PRODUCTS
from qonnx_ext.cli.terminal import say
from qonnx_ext.errors import InternalError, ModelError, ModelWarning, printable
from qonnx_ext.targets import DEFAULT_MAX_BITS, TARGETS

_EXIT_CODES = "exit status: 0 on success, 1 if verification or a build fails, 2 on bad input, 3 on a bug in qonnx_ext"
_STOPPED_BY_SIGINT, _STOPPED_BY_SIGPIPE = 130, 141  # as a shell reports them


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # the process is the command's own
        gc.set_threshold(OBJECTS_PER_COLLECTION)
        atexit.register(gc.freeze)  # or Python scans all objects once more as it exits
    try:
        try:
            return _run(_parser().parse_args(argv))
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # as with `| head`. Python flushes once more at exit, which must not fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _STOPPED_BY_SIGPIPE


def _run(arguments: argparse.Namespace) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("default", ModelWarning)
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}", sys.stderr)
        try:
            if arguments.command == "build":
                return _build(arguments)
            if arguments.command == "simulate":
                from qonnx_ext.cli.simulate import simulate

                return simulate(arguments)
            from qonnx_ext.cli import commands

            return getattr(commands, arguments.command)(arguments)
        except ModelError as error:
            say(f"qonnx-ext: error: {error}", sys.stderr)
        except MemoryError:
            say("qonnx-ext: error: the model does not fit in memory", sys.stderr)
        except InternalError as error:
            say("".join(traceback.format_exception(error.__cause__)), sys.stderr)
            say(f"qonnx-ext: {error}; please report it with the traceback above", sys.stderr)
            return 3
        except KeyboardInterrupt:
            return _STOPPED_BY_SIGINT
    return 2


def _build(arguments: argparse.Namespace) -> int:
    """The options have the names of the function's arguments. Its child process does all the heavy importing."""
    options = {name: given for name, given in vars(arguments).items() if name not in ("command", "model", "json")}
    result = build(arguments.model, **options, progress=lambda line: say(f"{line} ...", sys.stderr))
    say(json.dumps(result.report, indent=2) if arguments.json else f"\n{result.summary}")
    return int(not result)


def _option(read: Callable[[str], object]) -> Callable[[str], object]:
    """Make argparse print the reader's own message."""

    def read_option(text: str) -> object:
        try:
            return read(text)
        except ModelError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return read_option


_positive, _positive_number = _option(spellings.positive_whole_number), _option(spellings.positive_number)


def _parser() -> argparse.ArgumentParser:
    description = "Turn quantized ONNX models into verified integer graphs that FINN builds."
    parser = _Parser(prog="qonnx-ext", description=description, epilog=_EXIT_CODES)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", epilog=_EXIT_CODES
        )

    cleanup = command("cleanup", "infer shapes, fold constants and give readable names")
    convert = command("convert", "convert a model to an integer graph in FINN's dialect")
    verify = command("verify", "check that two models compute the same, and find where they part")
    explain = command("explain", "tell what will not become hardware, why, and what to change")
    build = command("build", "make FINN hardware of a model: does it fit, how fast is it, is it still right")
    simulate = command("simulate", "run the C++ and Verilog that FINN generates for a build, without Vivado")

    for sub in (cleanup, convert, explain):
        sub.add_argument("model", metavar="MODEL", help="an ONNX file; it is never overwritten")
    build.add_argument(
        "model", metavar="MODEL", help="an ONNX file, or a folder with model.onnx and dataflow_build_config.json"
    )
    _add_build_options(build)
    for sub in (cleanup, convert, explain, build):
        sub.add_argument(
            "--input-shape",
            metavar="SHAPE",
            type=spellings.input_size,
            help="a batch size, or the first input's shape, as 1,3,32,32",
        )
    for sub, tag in ((cleanup, "clean"), (convert, "finn")):
        sub.add_argument("-o", "--output", metavar="OUT", help=f"the file to write (default: MODEL_{tag}.onnx)")
        sub.add_argument(
            "--keep-output", metavar="NAME", action="append", help="keep only this output; may be repeated"
        )
        sub.add_argument(
            "--no-verify", action="store_true", help="write the result without comparing it with the original"
        )
    for sub in (convert, explain, build):
        sub.add_argument(
            "--max-bits",
            metavar="N",
            type=_positive,
            default=None if sub is build else DEFAULT_MAX_BITS,  # a folder has its own
            help=f"the widest activation to turn into thresholds (default: {DEFAULT_MAX_BITS})",
        )
        sub.add_argument(
            "--input-quant",
            metavar="GRID",
            action="append",
            help=f"quantize an input, as {spellings.INPUT_QUANT}: UINT8:1/255 is 8-bit pixels over 255; "
            "may be repeated",
        )
        sub.add_argument(
            "--weight-quant", metavar="TYPE", help="round the float weights that are left to this type, as INT8"
        )
    for sub in (convert, explain):
        sub.add_argument(
            "--target", choices=TARGETS, help="the FINN to plan for (default: the installed one, else finn-plus)"
        )
    convert.add_argument("--no-streamline", action="store_true", help="stop before the scales are propagated")

    verify.add_argument("before", metavar="A", help="the reference model")
    verify.add_argument("after", metavar="B", help="the model to check, or the output folder of a FINN build")
    for sub in (verify, build):
        sub.add_argument(
            "--inputs", metavar="FILE", help="your own samples as .npy or .npz, which may hold the labels too"
        )
        sub.add_argument("--labels", metavar="FILE", help="their classes or one-hot labels, for the accuracy")
    verify.add_argument(
        "--samples", metavar="N", type=_positive, help="how many to run (default: 4 to 256, by model size)"
    )
    verify.add_argument("--seed", metavar="N", type=int, default=0, help="for the made samples (default: 0)")
    verify.add_argument("--save-failing", metavar="FILE", help="write a sample on which the models differ, as .npz")
    explain.add_argument(
        "--svg", metavar="FILE", nargs="?", const="", help="draw the graph (default: MODEL_explain.svg)"
    )
    explain.add_argument(
        "--html", metavar="FILE", nargs="?", const="", help="write it all as a page (default: MODEL_explain.html)"
    )
    simulate.add_argument("folder", metavar="DIR", help="the folder of a build, by this command or by FINN")
    simulate.add_argument(
        "--inputs", metavar="FILE", help="an .npy or .npz file of one or many samples (default: made ones)"
    )
    for sub in (verify, explain, build, simulate):
        sub.add_argument("--json", action="store_true", help="print the report as JSON")
    return parser


def _add_build_options(build: argparse.ArgumentParser) -> None:
    """The defaults are filled in later, since a folder takes none of those options."""
    build.add_argument("-o", "--output", metavar="DIR", help="the folder to build in (default: MODEL_build)")
    build.add_argument("--to", choices=PRODUCTS, help="how far to go; ip and bitfile need Vivado (default: estimates)")
    fpga = build.add_mutually_exclusive_group()
    fpga.add_argument("--board", metavar="NAME", help=f"a board that FINN knows (default: {DEFAULT_BOARD})")
    fpga.add_argument("--part", metavar="NAME", help="an FPGA, as xczu3eg-sbva484-1-e")
    build.add_argument(
        "--fps",
        metavar="N",
        type=_option(spellings.frame_rate),
        help=f"frames a second to reach, or max for the fastest design that fits (default: {DEFAULT_FPS})",
    )
    build.add_argument(
        "--clock-ns", metavar="NS", type=_positive_number, help=f"the clock's period (default: {DEFAULT_CLOCK_NS:g})"
    )
    build.add_argument(
        "--approximate", action="store_true", help="allow quantizers to be off by one step where that saves memory"
    )
    build.add_argument(
        "--samples",
        metavar="N",
        type=_positive,
        help="how many made samples to verify on (default: 2 to 32, by model size)",
    )
    build.add_argument("--strict", action="store_true", help="fail if any layer stays on the host")
