"""Where the tests find the project's files."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
MODELS = ROOT / "tests" / "models"
DIGITS = str(ROOT / "examples" / "digits.onnx")
