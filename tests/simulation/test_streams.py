"""Numbers as stream words."""

import numpy as np
import pytest
from qonnx.core.datatype import DataType

from qonnx_ext.simulation.streams import from_text, pack, to_text, unpack


@pytest.mark.parametrize(
    ("datatype", "values", "word"),
    [
        ("INT4", [-8, 7], 0x78),
        ("UINT3", [5, 1], 0b001_101),
        ("BIPOLAR", [-1, 1], 0b10),
        ("TERNARY", [-1, 1], 0b01_11),
        ("FIXED<4,2>", [-0.25, 1.5], 0x6F),
        ("INT64", [-2, 2**40], 2**104 + 2**64 - 2),
        ("FLOAT32", [1, -2], 0xC0000000_3F800000),
    ],
)
def test_the_first_value_is_in_the_lowest_bits(datatype, values, word):
    text = to_text(pack(np.array(values), DataType[datatype], 2))
    assert int(text, 2) == word
    assert unpack(from_text(b"000" + text), DataType[datatype], 2).tolist() == values


def test_an_empty_file_has_no_words():
    assert len(from_text(b"")) == 0
