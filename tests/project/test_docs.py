"""The manual's samples run, and its links lead somewhere."""

import re
import subprocess
import sys

import pytest

from qonnx_ext.finn import upstream
from tests.helpers.paths import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SAMPLES = [
    pytest.param(code, id=page.stem, marks=[pytest.mark.finn] * ("finn.builder" in code))
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]


@pytest.mark.parametrize("code", SAMPLES)
def test_a_sample_runs(code, tmp_path):
    if "finn.builder" in code:
        if not upstream.is_installed():
            pytest.skip("FINN is not installed")
        code = f"from qonnx_ext.finn.placeholders import put_placeholders\nput_placeholders()\n{code}"
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_pages_and_headings(page):
    for target, heading in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        assert not heading or f"#-{heading}" in linked.read_text().lower().replace(" ", "-")
