"""Running passes: their names, the trace of the graph after each, and whose fault an exception is."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.errors import InternalError, ModelError, ModelWarning
from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.exchange import close_model, open_model
from qonnx_ext.graph.files import save_model
from qonnx_ext.graph.labels import describe
from qonnx_ext.graph.refusal import Refusal
from qonnx_ext.graph.serialization import write_proto
from qonnx_ext.graph.wrapper import LinearModelWrapper

Pass = Callable[[Editor], object]

TRACE_VARIABLE = "QONNX_EXT_TRACE"
_NOTES_SHOWN = 5
# What a slip in a pass raises. Errors of the system, and warnings that the user has made fatal, are not among them.
_SLIPS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, AssertionError, Refusal)


def rewrite(model: ModelWrapper, *passes: Pass) -> ModelWrapper:
    """A new model with the passes applied. What they left alone is reported as a ModelWarning."""
    with _collector_paused():
        editor = open_model(model)
        run(editor, *passes)
        result, notes = close_model(editor), list(dict.fromkeys(editor.notes))
        del editor
    if len(notes) > _NOTES_SHOWN + 1:
        notes[_NOTES_SHOWN:] = [f"{len(notes) - _NOTES_SHOWN} more nodes are left as they are"]
    for note in notes:
        warnings.warn(note, ModelWarning, stacklevel=4)
    result.fix_float64 = model.fix_float64
    return result


def run(editor: Editor, *passes: Pass) -> bool:
    """Prune and trace after each pass. Returns whether any of them has reported a change."""
    has_changed = False
    for apply in passes:
        try:
            has_changed |= bool(apply(editor))
        except ModelError:
            raise
        except _SLIPS as error:
            place = "" if editor.cursor is None else f" at {describe(editor.cursor)}"
            raise InternalError(f"a bug in qonnx_ext: pass {name_of(apply)} failed{place}: {error!r}") from error
        editor.prune()
        trace(editor, name_of(apply))
    return has_changed


def name_of(apply: Pass) -> str:
    """That of its function. Give options by `functools.partial`, since a lambda has no name."""
    while isinstance(apply, functools.partial):
        apply = apply.func
    return getattr(apply, "__name__", type(apply).__name__).strip("_<>")


def trace(editor: Editor, name: str) -> None:
    """Write the graph, if QONNX_EXT_TRACE names a folder. Numbers go on from its files, to make one series."""
    if not os.environ.get(TRACE_VARIABLE):
        return
    folder = Path(os.environ[TRACE_VARIABLE])
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ModelError(f"cannot make the folder {str(folder)!r} for {TRACE_VARIABLE}: {error.strerror}") from error
    prefixes = [path.name.partition("_")[0] for path in folder.glob("*_*.onnx")]
    number = 1 + max((int(prefix) for prefix in prefixes if prefix.isdecimal()), default=0)
    save_model(LinearModelWrapper.around(write_proto(editor.model)), folder / f"{number:04}_{name}.onnx")


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """The IR is one big reference cycle. Scanning it as it grows is wasted, and ages it so that it is freed late."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
