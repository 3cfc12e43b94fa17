"""Numbers and shapes as people type them."""

import pytest

from qonnx_ext import ModelError, spellings


@pytest.mark.parametrize("text", ["10000", "1e4", "1E4", "10,000", "10 000", "10_000", "10k", "0.01M", " 10000.0"])
def test_ten_thousand(text):
    assert repr(spellings.positive_whole_number(text)) == "10000"


def test_a_fraction_stays_one():
    assert spellings.positive_number("29.97") == 29.97
    with pytest.raises(ModelError, match="whole"):
        spellings.positive_whole_number("29.97")


@pytest.mark.parametrize("text", ["29,97", "0,125", "1,0000", "", "k", "0", "-1", "nan", "1e999", "fast"])
def test_what_is_no_number_or_ambiguous(text):
    with pytest.raises(ModelError):
        spellings.positive_number(text)


@pytest.mark.parametrize("text", ["1x3x32x32", "1 X 3 X 32 X 32", "1 3 32 32", "1*3*32*32", "1,3,32,32"])
def test_shapes(text):
    assert spellings.input_size(text) == "1,3,32,32"
