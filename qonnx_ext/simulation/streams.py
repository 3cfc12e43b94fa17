"""Numbers as the words of an AXI stream, and words as the text files that the benches read and write."""

from __future__ import annotations

from typing import Any

import numpy as np

Words = np.ndarray  # a row of bits for each word, lowest first. The first value lies in the lowest bits

_FLOATS = {"FLOAT32": ("<f4", "<u4"), "FLOAT16": ("<f2", "<u2")}


def _step(datatype: Any) -> float:
    return 1 if datatype.is_integer() else datatype.scale_factor()


def pack(values: np.ndarray, datatype: Any, values_per_word: int) -> Words:
    """Encode values in one of qonnx's datatypes. Those that do not fit it wrap around."""
    if datatype.name in _FLOATS:
        number, code = _FLOATS[datatype.name]
        codes = values.astype(number).view(code)
    else:
        codes = values > 0 if datatype.name == "BIPOLAR" else values / _step(datatype)
    codes = codes.astype("<i8", order="C").reshape(-1, 1)
    bits = np.unpackbits(codes.view(np.uint8), axis=1, count=datatype.bitwidth(), bitorder="little")
    return bits.reshape(-1, values_per_word * datatype.bitwidth())


def unpack(words: Words, datatype: Any, values_per_word: int) -> np.ndarray:
    """Decode words into a vector of float64. Padding is dropped, and missing bits are 0."""
    width = datatype.bitwidth()
    missing = max(values_per_word * width - words.shape[1], 0)
    bits = np.pad(words, ((0, 0), (0, missing)))[:, : values_per_word * width].reshape(-1, width)
    codes = np.zeros(len(bits), np.int64)
    for position in range(width):
        codes |= bits[:, position].astype(np.int64) << position
    if datatype.name in _FLOATS:
        number, code = _FLOATS[datatype.name]
        return codes.astype(code).view(number).astype(np.float64)
    if datatype.name == "BIPOLAR":
        return 2.0 * codes - 1
    if datatype.signed():
        codes = codes << (64 - width) >> (64 - width)
    return codes * float(_step(datatype))


def to_text(words: Words) -> bytes:
    """Write a word a line, in binary."""
    return np.pad(words[:, ::-1] + ord("0"), ((0, 0), (0, 1)), constant_values=ord("\n")).tobytes()


def from_text(text: bytes) -> Words:
    lines = np.frombuffer(text, np.uint8).reshape(-1, text.find(b"\n") + 1 or 1)
    return lines[:, -2::-1] - ord("0")
