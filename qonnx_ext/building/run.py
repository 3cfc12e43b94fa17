"""The two ways into a build, from a model and from a folder. Both end in the same `Build`."""

from __future__ import annotations

import json
import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from qonnx_ext.building import folder as files
from qonnx_ext.building.folder import Folder, locked_folder
from qonnx_ext.building.preparation import Changes, source_in_file, source_in_folder
from qonnx_ext.building.request import BuildResult, Request
from qonnx_ext.building.settings import files_named, finns_configuration, read_settings, settings_for
from qonnx_ext.building.supervision import Build
from qonnx_ext.errors import ModelError
from qonnx_ext.finn import upstream
from qonnx_ext.finn.placeholders import put_placeholders
from qonnx_ext.finn.toolchain import needs_vivado, require_toolchain
from qonnx_ext.graph import build_folder
from qonnx_ext.graph.files import load_model, output_path, require_no_weights_file, save_model, write_atomically
from qonnx_ext.report.summary import summarize_build
from qonnx_ext.verification import check_data

_WITHOUT_FINN = """a build needs FINN, which is not installed. Get one by `pip install finn-plus` (Python 3.11 or
newer; estimates need no Vivado), or run this in the container of https://github.com/Xilinx/finn. Without FINN,
`qonnx-ext explain {model}` tells which layers will become hardware, what blocks the others, and what to change"""
_SETTING_OF_EDITED_FILE = {
    **dict.fromkeys(files.FOLDING_FILES, "folding_config_file"),
    build_folder.SPECIALIZATION_TEMPLATE: "specialize_layers_config_file",
}


def run_build(request: Request, progress: Callable[[str], None]) -> BuildResult:
    """Build in this process, which is of no other use afterwards."""
    if upstream.installed_target() is None:
        model = os.path.join(request.source, build_folder.MODEL) if request.is_folder else request.source  # noqa: PTH118
        load_model(model)  # a mistyped name is the more likely fault
        raise ModelError(_WITHOUT_FINN.format(model=shlex.quote(model)))
    put_placeholders()
    return _build_folder(request, progress) if request.is_folder else _build_model(request, progress)


def _build_model(request: Request, progress: Callable[[str], None]) -> BuildResult:
    """Write a folder for the model, in place of the last build's, and build that."""
    file = Path(request.source)
    path = output_path(file, request.output, "build", suffix="")
    progress(f"Reading {file.name!r}")
    source, notes = source_in_file(file, Changes.of(request))
    check_data(source.original, request.inputs, request.labels)
    settings = settings_for(request)
    cfg = finns_configuration(settings, path, request)
    if needs_vivado(cfg):
        require_toolchain(cfg)
    with locked_folder(path) as folder:
        replaced = (*files.SOURCES, *files.EDITABLE, *files.FIFO_FILES, *files.RESULTS)
        if file.resolve() in [(folder.path / name).resolve() for name in folder.find(replaced)]:
            raise ModelError(f"the build would overwrite its input, {request.source!r}; choose another folder with -o")
        require_no_weights_file(file, folder.path / build_folder.LEDGER)
        folder.require_untouched(replaced)
        folder.delete_untouched(replaced)
        notes += _move_products_aside(folder, cfg, spared=set())
        with folder.writing(files.SOURCES):
            if source.changes.assumptions:
                save_model(source.original, folder.path / build_folder.ORIGINAL)
            save_model(source.model, folder.path / build_folder.MODEL)
            write_atomically(folder.path / build_folder.CONFIGURATION, f"{json.dumps(settings, indent=2)}\n".encode())
        build = Build(request, folder, cfg, folder.path / build_folder.MODEL, source, progress)
        return _finish(build, notes, request.output or str(path))


def _build_folder(request: Request, progress: Callable[[str], None]) -> BuildResult:
    """Build a folder by its own configuration, in which paths are relative to the folder."""
    root = Path(request.source)
    sys.path.append(str(root.resolve()))  # for steps of the user's own, as finn-plus's launcher does
    with locked_folder(root / str(read_settings(root).get("output_dir", "finn_build_output"))) as folder:
        settings = read_settings(root)  # anew, since this may have waited for another build
        cfg = finns_configuration(settings, root, request)
        if needs_vivado(cfg):
            require_toolchain(cfg)
        model_path = root / (settings.get("model_path") or build_folder.MODEL)
        source, spared = source_in_folder(model_path), files_named(settings, root)
        check_data(source.original, request.inputs, request.labels)
        folder.require_untouched(files.OUR_RESULTS)
        notes = _apply_edited_files(folder, cfg, root, spared)
        spared |= {folder.path / name for name in folder.find(files.EDITABLE) if not folder.is_untouched(name)}
        if cfg.start_step is None:
            folder.delete_untouched((*files.EDITABLE, *files.FIFO_FILES, *files.RESULTS), spared)
            notes += _move_products_aside(folder, cfg, spared)
        else:
            folder.delete_untouched(files.OUR_RESULTS)
        build = Build(request, folder, cfg, model_path.resolve(), source, progress)
        os.chdir(root)
        return _finish(build, notes, request.source)


def _apply_edited_files(folder: Folder, cfg: Any, root: Path, named: set[Path]) -> list[str]:
    """Make FINN read the files that it wrote for editing, where the user has edited them. Return notes on that."""
    notes = []
    for name in folder.find(files.EDITABLE):
        path, setting = folder.path / name, _SETTING_OF_EDITED_FILE[name]
        if folder.is_untouched(name):
            continue
        if not folder.was_written_by_a_build(name) and path not in named:
            subfolder = folder.move_aside([name])
            notes.append(f"{name} is from another program, and may have been edited, so it is kept in {subfolder}")
            continue
        other = getattr(cfg, setting)
        if other is not None and (root / other).read_bytes() != path.read_bytes():
            raise ModelError(f"{name} was edited, but {setting} names {str(other)!r}; move one of the two away")
        setattr(cfg, setting, path)
        notes.append(f"your {name} is applied, and stays as it is; delete it to let the build choose again")
    return notes


def _move_products_aside(folder: Folder, cfg: Any, spared: set[Path]) -> list[str]:
    """Keep an earlier bitfile or driver, but not beside this build's report. Return a note on that."""
    will_write = needs_vivado(cfg)
    products = [name for name in folder.find(files.PRODUCTS) if will_write or folder.was_written_by_a_build(name)]
    products = [name for name in products if folder.path / name not in spared]
    if not products:
        return []
    subfolder = folder.move_aside(products)
    return [f"what an earlier build made after its estimates, such as {products[0]}, is now in {subfolder}"]


def _finish(build: Build, notes: list[str], typed_folder: str) -> BuildResult:
    outcome = build.run(notes)
    estimates = outcome.hardware.estimates if outcome.hardware else None
    report = outcome.to_dict()
    return BuildResult(
        failure=outcome.failure,
        folder=build.folder.as_typed,
        fits=outcome.fit.fits,
        fps=estimates.fps if estimates else None,
        latency_ns=estimates.latency_ns if estimates else None,
        resources=estimates.resources if estimates else None,
        accuracy=report["accuracy"],
        summary=summarize_build(outcome, build.request.approximate, typed_folder),
        report=report,
    )
