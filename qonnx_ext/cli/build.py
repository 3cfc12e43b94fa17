"""`qonnx-ext build`: from an exported model to FINN's estimates, or a folder by its own configuration."""

from __future__ import annotations

import io
import json
import shlex
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.cli.defaults import DEFAULT_BOARD, DEFAULT_CLOCK_NS, DEFAULT_FPS
from qonnx_ext.cli.output_folder import claim_folder
from qonnx_ext.cli.preparation import prepare_for_build
from qonnx_ext.errors import InternalError, ModelError
from qonnx_ext.finn import upstream
from qonnx_ext.finn.boards import fpga_of_board, fpga_of_part
from qonnx_ext.finn.checking import Wishes
from qonnx_ext.finn.directory import MODEL_FILE, build_directory, build_quietly, output_to, write_configuration
from qonnx_ext.finn.journal import Topic, keep_journal
from qonnx_ext.finn.placeholders import put_placeholders
from qonnx_ext.graph.files import load_model, output_path, save_model, write_atomically
from qonnx_ext.host.recipes import CONSTANTS_FILE
from qonnx_ext.report.forecast import forecast
from qonnx_ext.report.outcome import CONSOLE_LOG, PAGE_FILE, Goal, Outcome, read_hardware
from qonnx_ext.report.page import render_page
from qonnx_ext.report.summary import summarize_build
from qonnx_ext.targets import DEFAULT_MAX_BITS, Options
from qonnx_ext.verification import verify_step
from qonnx_ext.verification.builds import load_step

_FOR_MODELS_ONLY = "output board part fps clock_ns input_shape input_quant max_bits json strict"
_STAGES = {  # by the step with which each begins
    "step_qonnx_to_finn": "Turning quantizers into thresholds",
    "step_streamline": "Streamlining to integers",
    "step_convert_to_hw": "Making hardware layers",
    "step_specialize_layers": "Folding for the frame rate",
    "step_generate_estimate_reports": "Estimating resources and speed",
}
_WITHOUT_FINN = """a build needs FINN, which is not installed. Get one by `pip install finn-plus` (Python 3.11 or
newer; estimates need no Vivado), or run this in the container of https://github.com/Xilinx/finn. Without FINN,
`qonnx-ext explain {model}` tells which layers will become hardware, what blocks the others, and what to change"""


def build(arguments: Namespace) -> int:
    wishes = Wishes(arguments.approximate, arguments.samples)
    if not Path(arguments.model).is_dir():
        return _build_model(arguments, wishes)
    if given := [name for name in _FOR_MODELS_ONLY.split() if getattr(arguments, name)]:
        option = f"--{given[0].replace('_', '-')}"
        raise ModelError(f"{option} is for a model file; a folder is built by its dataflow_build_config.json")
    return int(build_directory(Path(arguments.model), wishes) != 0)


def _build_model(arguments: Namespace, wishes: Wishes) -> int:
    source, max_bits = Path(arguments.model), arguments.max_bits or DEFAULT_MAX_BITS
    if (target := upstream.installed_target()) is None:
        load_model(source)  # a mistyped name is the more likely fault
        raise ModelError(_WITHOUT_FINN.format(model=shlex.quote(arguments.model)))
    goal, folder = _goal(arguments), output_path(source, arguments.output, "build", suffix="")
    model, messages = prepare_for_build(arguments)
    with claim_folder(folder, source):
        _announce(f"Planning {source.name!r} for {target.name}")
        found = forecast(model, max_bits=max_bits, options=Options(target))
        outcome = Outcome(source.name, found, goal, folder, messages)
        if found.blocking or not any(part.layers for part in found.parts):
            outcome.failure = "No single hardware partition is possible." if found.blocking else found.headline
        elif arguments.strict and found.host_layers:
            outcome.failure = f"--strict allows no layer on the host. {found.headline}"
        else:
            save_model(model, folder / MODEL_FILE)
            write_configuration(folder, goal.fpga, goal.fps, goal.clock_ns, max_bits)
            _run_finn(outcome, folder, model, wishes)
        write_atomically(folder / PAGE_FILE, render_page(outcome))
    if arguments.json:
        print(json.dumps(outcome.to_dict(), indent=2))
    else:
        print(f"\n{summarize_build(outcome, _command_to_go_on(folder, wishes))}")
    return int(outcome.failure is not None)


def _goal(arguments: Namespace) -> Goal:
    with output_to(io.StringIO()):  # FINN talks as it is imported
        put_placeholders()
        fpga = fpga_of_part(arguments.part) if arguments.part else fpga_of_board(arguments.board or DEFAULT_BOARD)
    return Goal(fpga, arguments.fps or DEFAULT_FPS, arguments.clock_ns or DEFAULT_CLOCK_NS)


def _run_finn(outcome: Outcome, folder: Path, model: ModelWrapper, wishes: Wishes) -> None:
    """Fills the outcome in, as far as the build gets."""
    terminal = sys.stderr

    def announce_stage(step: str) -> None:
        if step in _STAGES:
            _announce(_STAGES[step], terminal)

    with (folder / CONSOLE_LOG).open("w", encoding="utf-8", errors="backslashreplace") as log:
        with keep_journal() as journal:
            error = build_quietly(folder, wishes, log, announce_stage)
        outcome.messages += [message for message in journal.messages if message.topic is Topic.OTHER]
        outcome.step_verifications = journal.verifications
        if isinstance(error, (KeyboardInterrupt, InternalError, MemoryError)):
            raise error
        if error is not None:
            outcome.failure = f"{type(error).__name__}: {error}\nFINN's traceback, if any, is in {CONSOLE_LOG}."
            return
        with output_to(log):
            outcome.hardware = read_hardware(folder, model, outcome.forecast)
    if outcome.hardware.constants:
        buffer = io.BytesIO()
        arrays: dict[str, Any] = outcome.hardware.constants
        np.savez(buffer, **arrays)
        write_atomically(folder / CONSTANTS_FILE, buffer.getvalue())
    _verify(outcome, folder, model, wishes)


def _verify(outcome: Outcome, folder: Path, model: ModelWrapper, wishes: Wishes) -> None:
    """Each step was held against the one before it. This holds their sum, with the final datatypes, to the model."""
    _announce("Verifying against your model")
    report = outcome.verification = verify_step(model, load_step(folder / "intermediate_models"), wishes.samples)
    if wishes.approximate:
        outcome.is_approximate = bool(json.loads((folder / "report" / "approximation.json").read_bytes())["layers"])
    if report.problems and not outcome.is_approximate:
        outcome.failure = "The hardware does not compute what your model does."


def _announce(line: str, terminal: TextIO | None = None) -> None:
    print(f"{line} ...", file=terminal or sys.stderr, flush=True)


def _command_to_go_on(folder: Path, wishes: Wishes) -> str:
    return shlex.join(["qonnx-ext", "build", str(folder), *(["--approximate"] if wishes.approximate else [])])
