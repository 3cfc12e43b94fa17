"""The folder of a build. Only what a build wrote there, and nobody has changed since, is ever deleted.

A ledger holds the digest of each such file. Before files are written, it notes their names as unfinished, so that the
next build knows them also after a SIGKILL.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import stat
from collections.abc import Collection, Iterator
from pathlib import Path

import filelock

from qonnx_ext.errors import ModelError
from qonnx_ext.graph import build_folder as names
from qonnx_ext.graph.files import write_atomically

# All that a build writes with any of the three FINNs, as patterns. A test holds them against the installed one.
SOURCES = (names.MODEL, names.CONFIGURATION, names.ORIGINAL)
FOLDING_FILES = (names.AUTO_FOLDING, f"{names.REPORTS}/{names.AUTO_FOLDING}")
EDITABLE = (*FOLDING_FILES, names.SPECIALIZATION_TEMPLATE)  # FINN writes them for the user to edit
FIFO_FILES = (names.FIFO_DEPTHS, names.FOLDING_WITH_DEPTHS)  # the step that writes them minds the user's edits
OUR_RESULTS = (names.PAGE, names.CONSOLE_LOG, *names.HOST_FILES)
RESULTS = (*OUR_RESULTS, *names.UP_TO_ESTIMATES)
PRODUCTS = names.AFTER_ESTIMATES  # they may have taken hours, so they are moved aside and never deleted

_UNFINISHED = "unfinished"  # the ledger's key for the patterns of the files that are being written
_SECONDS_TO_WAIT = 5  # for a build that is just ending


@contextlib.contextmanager
def locked_folder(path: Path) -> Iterator[Folder]:
    """Make the folder if need be, and keep other builds out of it."""
    try:
        str(path.resolve()).encode()
    except UnicodeEncodeError as error:  # the parent model has to hold the path of its partition
        raise ModelError(f"the path of {str(path)!r} is not UTF-8; choose another folder with -o") from error
    try:
        path.mkdir(parents=True, exist_ok=True)
        if (path / names.LOCK).is_symlink():
            raise ModelError(f"{str(path / names.LOCK)!r} is a link; delete it")
        with filelock.FileLock(path.resolve() / names.LOCK, timeout=_SECONDS_TO_WAIT):
            yield Folder(path)
    except filelock.Timeout as error:
        raise ModelError(f"another build is running in {str(path)!r}; wait, or choose another -o") from error
    except OSError as error:
        raise ModelError(f"cannot use {error.filename or str(path)!r}: {error.strerror}") from error


class Folder:
    """A locked build folder and its ledger. Files go by their names relative to it."""

    def __init__(self, path: Path) -> None:
        self.as_typed = path
        self.path = path.resolve()
        self._unfinished: list[str] = []
        self._modes: dict[str, int] = {}  # of the files that were deleted, for those that take their place
        try:
            self._digests = dict(json.loads((self.path / names.LEDGER).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):  # then no file counts as ours
            self._digests = {}
        self._record(self._digests.pop(_UNFINISHED, []))

    def find(self, patterns: Collection[str]) -> list[str]:
        """List the present files that match."""
        found = {path for pattern in patterns for path in self.path.glob(pattern)}
        found |= {self.path / pattern for pattern in patterns if (self.path / pattern).is_symlink()}
        return sorted(path.relative_to(self.path).as_posix() for path in found)

    def was_written_by_a_build(self, name: str) -> bool:
        return name in self._digests

    def is_untouched(self, name: str) -> bool:
        """Tell whether a build wrote this file, and it is as the build left it."""
        return name in self._digests and self._digests[name] == _digest(self.path / name)

    def require_untouched(self, patterns: Collection[str]) -> None:
        """Raise ModelError for the first file that is the user's."""
        for name in self.find(patterns):
            if not self.is_untouched(name):
                fault = "has changed since the last build" if name in self._digests else "is not from `qonnx-ext build`"
                path = str(self.as_typed / name)
                raise ModelError(f"{path!r} would be overwritten, and {fault}; move it, or build in another folder")

    def delete_untouched(self, patterns: Collection[str], spared: Collection[Path] = ()) -> None:
        """Clear the last build's files away, so that none can pass for this one's."""
        for name in self.find(patterns):
            path = self.path / name
            if path not in spared and self.is_untouched(name):
                self._modes[name] = stat.S_IMODE(path.stat().st_mode)
                path.unlink()
                del self._digests[name]

    def move_aside(self, files: Collection[str]) -> str:
        """Move files or folders into a new subfolder, and return its name."""
        subfolders = (f"{names.EARLIER}{number}" for number in itertools.count(1))
        subfolder = next(name for name in subfolders if not (self.path / name).exists())
        for name in files:
            target = self.path / subfolder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).rename(target)
            self._digests.pop(name, None)
        return subfolder

    @contextlib.contextmanager
    def writing(self, patterns: Collection[str]) -> Iterator[None]:
        """Count the files that match as the build's own from now on, and take their digests at the end."""
        outer = self._unfinished
        self._unfinished = [*outer, *patterns]
        self._save_ledger()
        try:
            yield
        finally:
            self._record(patterns)
            self._unfinished = outer
            self._save_ledger()

    def _record(self, patterns: Collection[str]) -> None:
        for name in self.find(patterns):
            if digest := _digest(self.path / name):
                self._digests[name] = digest
                if name in self._modes:
                    (self.path / name).chmod(self._modes.pop(name))

    def _save_ledger(self) -> None:
        ledger = self._digests | ({_UNFINISHED: self._unfinished} if self._unfinished else {})
        write_atomically(self.path / names.LEDGER, json.dumps(ledger, indent=2, sort_keys=True).encode())


def _digest(path: Path) -> str | None:
    """Give None for a link or a device, which no build writes."""
    if path.is_symlink():
        return None
    if path.is_dir():
        return "folder"
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
