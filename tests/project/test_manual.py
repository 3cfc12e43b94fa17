"""The pages that are made from the code have not drifted from it, and the tutorial works."""

import re

import pytest

from docs import generate
from qonnx_ext.finn import upstream
from qonnx_ext.targets import FINN_PLUS

STALE = "run `python -m docs.generate`"


@pytest.mark.parametrize("page", generate.PAGES)
def test_a_made_page_is_current(page):
    assert (generate.DOCS / page).read_text(encoding="utf-8") == generate.PAGES[page](), STALE


def without_figures(text):
    """They may differ in the last digit between machines."""
    return re.sub(r"-?\d[\d,.]*(e[+-]\d+)?", "0", text)


@pytest.mark.finn
@pytest.mark.skipif(not upstream.is_installed(), reason="FINN is not installed")
def test_the_tutorial(tmp_path):
    written, rerun = (generate.DOCS / "tutorial.md").read_text(encoding="utf-8"), generate.tutorial(tmp_path)
    (code,) = re.findall(r"```py\n(.*?)```", written, re.DOTALL)
    if upstream.installed_target() is FINN_PLUS:
        assert without_figures(written) == without_figures(rerun), f"{STALE} beside finn-plus"
    assert "3 of 3 layers" in rerun and "accuracy: model 92.2%, hardware 92.2%" in rerun
    generate.run_in(tmp_path, "-c", code)
