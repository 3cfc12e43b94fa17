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


def test_an_input_quantizer_with_a_name_and_statistics():
    grid = spellings.input_quant("a:b=c=uint8:1/4:3:mean=0.5,1/4:std=2")
    assert grid == ("uint8", 0.25, 3, "a:b=c", [0.5, 0.25], 2)
    assert grid.assumption.startswith("'a:b=c' holds only UINT8 whole numbers minus 3 times 0.25, normalized")
    assert spellings.input_quant("mean=INT4") == ("INT4", 1, 0, "mean", 0, 1)
