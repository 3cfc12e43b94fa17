"""Reading and writing model files."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import onnx
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError, EncodeError
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.errors import ModelError
from qonnx_ext.graph import limits
from qonnx_ext.graph.structure import all_messages
from qonnx_ext.graph.wrapper import LinearModelWrapper

PathLike = str | os.PathLike[str]

_MODEL_SUFFIXES = (".onnx", ".qonnx", ".data", ".pt", ".pth", ".ckpt", ".safetensors")
_MISTAKEN_FOR_MODELS = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the model with `git lfs pull`",
    b"PK\x03\x04": "a zip archive such as a PyTorch checkpoint; export the network to ONNX",
    b"\x80\x02": "a pickle such as a PyTorch checkpoint; export the network to ONNX",
}


def load_model(source: ModelWrapper | PathLike) -> ModelWrapper:
    """The model in a file, with its external data. A ModelWrapper is passed through."""
    if isinstance(source, ModelWrapper):
        return source
    path = Path(source)
    try:
        proto = _parse(_read(path), path)
    except OSError as error:
        raise ModelError(f"cannot read {str(path)!r}: {error.strerror}") from error
    try:
        onnx.load_external_data_for_model(proto, str(path.parent))
    except (OSError, ValueError, TypeError, onnx.checker.ValidationError) as error:
        raise ModelError(f"cannot load the external data of {str(path)!r}: {error}") from error
    return LinearModelWrapper.around(proto)


def output_path(source: PathLike, target: PathLike | None, tag: str, suffix: str = ".onnx") -> Path:
    """Where the result for `source` goes: `target`, or NAME_tag.onnx beside it. Never a file of the source."""
    source = Path(source)
    stem = source.stem if source.suffix.lower() == ".onnx" else source.name
    target = source.parent / f"{stem}_{tag}{suffix}" if target is None else Path(target)
    if _is_same_file(target, source):
        raise ModelError(f"the output {str(target)!r} is the input file; choose another name")
    require_no_weights_file(source, target)
    if suffix not in (".onnx", "") and _holds_a_model(target):
        raise ModelError(f"the {suffix} output {str(target)!r} would replace a model; name the model before the option")
    return target


def _holds_a_model(path: Path) -> bool:
    """Tell an existing model or checkpoint by its name or its content."""
    if not os.path.isfile(path):  # noqa: PTH113, Path.is_file may raise
        return False
    if path.suffix.lower() in _MODEL_SUFFIXES:
        return True
    with contextlib.suppress(OSError, ModelError):
        return _parse(_read(path), path).HasField("graph")
    return False


def require_no_weights_file(source: PathLike, target: PathLike) -> None:
    """Raise ModelError if the model in `source` keeps external data in `target`."""
    try:
        Path(target).stat()
        proto = _parse(_read(Path(source)), Path(source))
    except (OSError, ModelError):  # nothing is overwritten, or the source is no model
        return
    if any(_is_same_file(Path(target), Path(source).parent / name) for name in _external_locations(proto)):
        raise ModelError(f"the output {os.fspath(target)!r} holds the weights of the input; choose another name")


def save_model(model: ModelWrapper, path: PathLike) -> None:
    try:
        data = model.model.SerializeToString()
    except (ValueError, EncodeError) as error:
        raise ModelError(f"cannot write {os.fspath(path)!r}: the model exceeds ONNX's 2 GB limit") from error
    write_atomically(path, data)


def write_atomically(path: PathLike, data: bytes) -> None:
    """An existing file is either replaced whole or left as it was, and keeps its mode."""
    target = Path(path).resolve()
    try:
        if target.exists() and not target.is_file():
            raise ModelError(f"cannot write {os.fspath(path)!r}: it is not a regular file")
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".qonnx_ext") as folder:
            draft = Path(folder, target.name)
            draft.write_bytes(data)
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise ModelError(f"cannot write {os.fspath(path)!r}: {error.strerror}") from error


def _is_same_file(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except (OSError, ValueError):  # a file that is missing or out of reach is reported when it is opened
        return False


def _external_locations(model: onnx.ModelProto) -> set[str]:
    """Of the tensors anywhere in the model: initializers, attributes, bodies and functions."""
    tensors = (message for message in all_messages(model) if isinstance(message, onnx.TensorProto))
    return {os.fsdecode(entry.value) for tensor in tensors for entry in tensor.external_data if entry.key == "location"}


def _read(path: Path) -> bytes:
    """A checkpoint may be larger than the memory, so it is told by its first bytes."""
    with path.open("rb") as file:
        for magic, what in _MISTAKEN_FOR_MODELS.items():
            if file.peek().startswith(magic):
                raise ModelError(f"{str(path)!r} is {what}")
        if os.fstat(file.fileno()).st_size > onnx.checker.MAXIMUM_PROTOBUF:
            raise ModelError(f"{str(path)!r} is not an ONNX model, since it exceeds ONNX's 2 GB limit")
        return file.read()


def _parse(data: bytes, path: Path) -> onnx.ModelProto:
    fault = "truncated, or not an ONNX model" if data else "empty"
    with contextlib.suppress(DecodeError):
        if (proto := onnx.ModelProto.FromString(data)).HasField("graph"):
            return proto
        raise ModelError(f"{str(path)!r} is {fault}")
    with contextlib.suppress(DecodeError):
        Empty.FromString(data)  # passes if the outermost message is whole; protobuf gives up on deep nesting
        fault = f"damaged, or nests subgraphs more than {limits.MAX_SUBGRAPH_DEPTH} deep"
    raise ModelError(f"{str(path)!r} is {fault}")
