"""Running FINN's builder on a folder, and watching its steps for the report.

The design is verified and the page written as soon as the estimates are there. So a wrong design costs no synthesis.
"""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.building import checks
from qonnx_ext.building import folder as files
from qonnx_ext.building.checks import BuildFailure
from qonnx_ext.building.folder import Folder
from qonnx_ext.building.preparation import Source
from qonnx_ext.building.request import Request
from qonnx_ext.errors import InternalError, ModelError
from qonnx_ext.finn import upstream
from qonnx_ext.finn.boards import fpga_of_configuration
from qonnx_ext.finn.fifos import STEPS_THAT_INSERT_FIFOS, step_size_fifos
from qonnx_ext.finn.journal import Journal, Topic, keep_journal
from qonnx_ext.finn.step_lists import ESTIMATE_STEP, step_names, wrap_steps
from qonnx_ext.finn.toolchain import needs_vivado
from qonnx_ext.graph import build_folder
from qonnx_ext.graph.files import load_model, save_model, write_atomically
from qonnx_ext.graph.values import PARTITION_NODE
from qonnx_ext.report.evidence import Evidence
from qonnx_ext.report.forecast import forecast_of_built, outline
from qonnx_ext.report.outcome import Goal, Outcome, read_hardware
from qonnx_ext.report.page import render_page
from qonnx_ext.verification.builds import load_step

Step = Callable[[ModelWrapper, Any], ModelWrapper]

_FIRST_STEP, _PARTITION_STEP = "step_qonnx_to_finn", "step_create_dataflow_partition"
_AFTER_FOLDING = (ESTIMATE_STEP, *STEPS_THAT_INSERT_FIFOS)  # their order differs between the FINNs
_QUADRATIC_CHECK = "check_all_tensor_shapes_specified"  # qonnx runs it on every model that FINN loads
_STAGES = {  # by the step with which each begins
    _FIRST_STEP: "Turning quantizers into thresholds",
    "step_streamline": "Streamlining to integers",
    "step_convert_to_hw": "Making hardware layers",
    "step_specialize_layers": "Folding for the frame rate",
    ESTIMATE_STEP: "Estimating resources and speed",
}
_WRITES_FOR_EDITING = {
    _PARTITION_STEP: [build_folder.SPECIALIZATION_TEMPLATE],
    "step_target_fps_parallelization": files.FOLDING_FILES,
}
_PRODUCT_OF_OUTPUT = {"stitched_ip": build_folder.STITCHED_IP, "deployment_package": build_folder.DEPLOYMENT}


@dataclass
class Build:
    """One run of FINN's builder in a locked folder."""

    request: Request
    folder: Folder
    cfg: Any
    model_path: Path
    source: Source
    progress: Callable[[str], None]
    _outcome: Outcome = field(init=False)
    _journal: Journal = field(init=False)
    _needs_vivado: bool = field(init=False)
    _loading: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # open until the first step
    _folded: ModelWrapper | None = None  # the partition, before FINN inserts FIFOs and renames its tensors
    _error: tuple[str, BaseException] | None = None  # FINN's builder only prints what a step raises

    def run(self, notes: list[str]) -> Outcome:
        """Build, and write the page. Only bad input and our own bugs raise; other failures are in the outcome."""
        cfg, target = self.cfg, upstream.installed_target()
        assert target is not None
        goal = Goal(target, fpga_of_configuration(cfg), cfg.target_fps, cfg.synth_clk_period_ns)
        self._outcome = outcome = Outcome(
            self.source.name, outline(self.source.model, target), goal, self.folder.as_typed, notes
        )
        self._needs_vivado = needs_vivado(cfg)
        products = files.PRODUCTS if self._needs_vivado else ()
        with self.folder.writing((*files.RESULTS, *products)), keep_journal(self.request.samples) as journal:
            self._journal = journal
            outcome.evidence = Evidence(self.source.changes.assumptions, journal.verifications)
            try:
                self._run_finn()
                outcome.products = self._products()
            except BuildFailure as stop:
                outcome.failure = str(stop)
            self._write_page()
        return outcome

    def _run_finn(self) -> None:
        with (self.folder.path / build_folder.CONSOLE_LOG).open("wb") as log:
            os.dup2(log.fileno(), 1)  # also for the programs that FINN starts
        if self.cfg.start_step is not None:
            self._catch_up()
        wrap_steps(self.cfg, self._watched)
        try:
            with self._loading:
                if step_names(self.cfg)[1][0] == _FIRST_STEP:  # which is ours, and checks the model in linear time
                    unchecked = upstream.method_replaced(ModelWrapper, _QUADRATIC_CHECK, lambda *_, **__: True)
                    self._loading.enter_context(unchecked)
                status = upstream.builder_module("build_dataflow").build_dataflow_cfg(str(self.model_path), self.cfg)
        except Exception as error:  # FINN's builder may fail in any way
            status, self._error = 1, self._error or ("FINN's builder", error)
        if self._error is not None:
            step, raised = self._error
            if isinstance(raised, (BuildFailure, KeyboardInterrupt, InternalError, MemoryError)):
                raise raised
            cause = f"{step} failed with {type(raised).__name__}: {raised}"
            raise BuildFailure(f"{cause}\nFINN's traceback, if any, is in {build_folder.CONSOLE_LOG}.")
        if status != 0:
            raise BuildFailure(f"FINN's builder failed outside of its steps:\n{self._last_complaint()}")

    def _watched(self, step: Step) -> Step:
        name = step.__name__

        @functools.wraps(step)
        def run_watched(model: ModelWrapper, cfg: Any) -> ModelWrapper:
            self._loading.close()
            if name in _STAGES or self._outcome.hardware is not None:
                self.progress(_STAGES.get(name, f"Running step: {name}"))
            try:
                if name == _PARTITION_STEP:
                    self._judge_placement(model)
                if name in _AFTER_FOLDING and self._folded is None:
                    model = self._folded = self._with_fifo_depths(model)
                with self._writing_for_editing(_WRITES_FOR_EDITING.get(name, ())):
                    result = step(model, cfg)
                if name == ESTIMATE_STEP:
                    self._report()
                if name == "step_deployment_package":
                    self._deploy_host()
            except BaseException as error:
                self._error = name, error
                raise
            return result

        return run_watched

    def _with_fifo_depths(self, model: ModelWrapper) -> ModelWrapper:
        """Size the FIFOs, unless the configuration leaves that to FINN."""
        if self.cfg.auto_fifo_depths:
            return model
        self.progress("Sizing the FIFOs")
        with self._writing_for_editing(files.FIFO_FILES):
            return step_size_fifos(model, self.cfg)

    def _writing_for_editing(self, names: Collection[str]) -> contextlib.AbstractContextManager[None]:
        """Count these files as the build's own, except those that the user has edited."""
        folder = self.folder
        own = [name for name in names if not (folder.path / name).exists() or folder.is_untouched(name)]
        return folder.writing(own) if own else contextlib.nullcontext()

    def _judge_placement(self, model: ModelWrapper) -> None:
        """Take what has become hardware into the report, and stop if that is too little."""
        self._outcome.forecast = found = forecast_of_built(self._outcome.forecast, model)
        if found.blocking:
            raise BuildFailure("No single hardware partition is possible.")
        if not any(node.layers for node in found.user_nodes):
            raise BuildFailure(found.headline)
        if self.request.strict and found.host_layers:
            raise BuildFailure(f"--strict allows no layer on the host. {found.headline}")

    def _report(self) -> None:
        """Read the estimates and the streams of the folded design, and hold it to the user's model."""
        outcome, folder = self._outcome, self.folder.path
        if self._folded is None or not (folder / build_folder.PARENT_MODEL).exists():
            return  # the user's own steps have not partitioned
        assert outcome.goal is not None
        outcome.hardware = read_hardware(folder, self._folded, outcome.forecast, outcome.goal)
        self.progress("Verifying against your model")
        built, verifier = load_step(folder), self._journal.verifier  # which has run the model already
        checks.check_on_made_samples(outcome.evidence, self.source, built, verifier, self.request, folder)
        if self.request.inputs is not None:
            self.progress("Running your data through your model and the hardware")
            checks.check_on_data(outcome.evidence, self.source, built, self.request)
        checks.write_and_check_host(outcome, outcome.hardware.program, built, folder)
        if self._needs_vivado:  # the user should not learn of a risk only after the hours to come
            self._write_page()
            for warning in outcome.warnings:
                self.progress(f"Warning: {warning}")

    def _deploy_host(self) -> None:
        """Put host.py beside the driver, if FINN has made a deployment package."""
        driver = self.folder.path / build_folder.DEPLOYMENT / "driver"
        for name in self.folder.find(build_folder.HOST_FILES) if driver.is_dir() else ():
            shutil.copyfile(self.folder.path / name, driver / name)

    def _catch_up(self) -> None:
        """For a `start_step`: take what the earlier steps have left into the report, also after a move."""
        done, _ = step_names(self.cfg)
        if not done:
            raise ModelError(f"{self.cfg.start_step} is the first step; delete the configuration's start_step")

        def model_before(*steps: str) -> ModelWrapper:
            previous = done[min(done.index(step) for step in steps if step in done) - 1]
            return load_model(self.folder.path / build_folder.model_after(previous))

        if _PARTITION_STEP in done[1:]:
            self._judge_placement(model_before(_PARTITION_STEP))
            parent = load_model(self.folder.path / build_folder.PARENT_MODEL)
            for node in parent.get_nodes_by_op_type(PARTITION_NODE):
                recorded = next(attribute for attribute in node.attribute if attribute.name == "model")
                recorded.s = bytes(self.folder.path / build_folder.PARTITIONS / Path(recorded.s.decode()).name)
            save_model(parent, self.folder.path / build_folder.PARENT_MODEL)
        if ESTIMATE_STEP in done:
            self._folded = self._with_fifo_depths(model_before(*_AFTER_FOLDING))
            self._report()

    def _products(self) -> list[str]:
        """Name the folders that the steps after the estimates have filled."""
        if not self._needs_vivado:
            return []
        wanted = [_PRODUCT_OF_OUTPUT.get(output.value) for output in self.cfg.generate_outputs]
        return self.folder.find([name for name in wanted if name])

    def _last_complaint(self) -> str:
        console = (self.folder.path / build_folder.CONSOLE_LOG).read_text(encoding="utf-8", errors="replace")
        return "\n".join(line.strip() for line in console.splitlines()[-3:])

    def _take_messages(self) -> None:
        """Move what the steps have said so far into the outcome."""
        outcome, messages = self._outcome, self._journal.messages
        for message in (message for message in messages if not message.topic.has_own_section):
            (outcome.warnings if message.is_warning else outcome.notes).append(message.text)
            outcome.has_shallow_fifos |= message.topic is Topic.SHALLOW_FIFOS
            outcome.evidence.has_faulty_rtl |= message.topic is Topic.FAULTY_RTL
        messages.clear()

    def _write_page(self) -> None:
        self._take_messages()
        write_atomically(self.folder.path / build_folder.PAGE, render_page(self._outcome))
