"""The folder of a build. Only what an earlier build wrote there, and nobody has changed since, is ever replaced."""

from __future__ import annotations

import contextlib
import fnmatch
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from qonnx_ext.errors import ModelError
from qonnx_ext.finn.directory import CONFIGURATION_FILE, MODEL_FILE
from qonnx_ext.graph.files import require_no_weights_file, write_atomically
from qonnx_ext.host.recipes import CONSTANTS_FILE
from qonnx_ext.report.outcome import CONSOLE_LOG, PAGE_FILE

LEDGER_FILE = ".qonnx_ext_files.json"  # the digests of the files that the last build wrote
# All that a build writes with any of the three FINNs, by subfolder. A test holds this against the installed one.
_WRITTEN = {
    ".": [
        *(MODEL_FILE, CONFIGURATION_FILE, PAGE_FILE, CONSOLE_LOG, CONSTANTS_FILE, "build_dataflow.log"),
        *("auto_folding_config.json", "template_specialize_layers_config.json", "time_per_step.json"),
    ],
    "report": [
        *("estimate_*.json", "op_and_param_counts.json", "approximation.json", "auto_folding_config.json"),
        *("metadata_builder.json", "time_per_step.json"),
    ],
    "intermediate_models": ["step_*.onnx", "dataflow_parent.onnx"],
    "intermediate_models/supported_op_partitions": ["partition_0.onnx"],
}


@contextlib.contextmanager
def claim_folder(folder: Path, source: Path) -> Iterator[None]:
    """Clears the last build away, so that none of its reports can pass for this one's."""
    try:
        str(folder.resolve()).encode()
    except UnicodeEncodeError as error:  # the parent model has to hold the path of its partition
        raise ModelError(f"the path of {str(folder)!r} is not UTF-8; choose another folder with -o") from error
    try:
        folder.mkdir(parents=True, exist_ok=True)
        earlier, found = _read_ledger(folder), _written_files(folder)
        for name, path in found.items():
            if path.exists() and path.samefile(source):
                raise ModelError(f"the build would overwrite its input, {str(path)!r}; choose another folder with -o")
            if path.is_symlink() or not path.is_file() or earlier.get(name) != _digest(path):
                fault = "has changed since the last build" if name in earlier else "is not from `qonnx-ext build MODEL`"
                raise ModelError(f"{str(path)!r} would be overwritten, and {fault}; move it, or choose another -o")
        require_no_weights_file(source, folder / LEDGER_FILE)
        for path in found.values():
            path.unlink()
    except OSError as error:
        raise ModelError(f"cannot use the folder {str(folder)!r}: {error.strerror}") from error
    try:
        yield
    finally:
        digests = {name: _digest(path) for name, path in _written_files(folder).items()}
        write_atomically(folder / LEDGER_FILE, json.dumps(digests, indent=2).encode())


def _written_files(folder: Path) -> dict[str, Path]:
    """Those present whose names a build uses."""
    found = {}
    for subfolder, patterns in _WRITTEN.items():
        with contextlib.suppress(FileNotFoundError):
            for path in sorted((folder / subfolder).iterdir()):
                if any(fnmatch.fnmatch(path.name.lower(), pattern) for pattern in patterns):
                    found[path.relative_to(folder).as_posix()] = path
    return found


def _read_ledger(folder: Path) -> dict[str, str]:
    try:
        return dict(json.loads((folder / LEDGER_FILE).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):  # then no file counts as ours
        return {}


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
