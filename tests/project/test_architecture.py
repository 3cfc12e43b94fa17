import ast
from pathlib import Path

import pytest

import qonnx_ext

PACKAGE = Path(qonnx_ext.__file__).parent
# Each layer imports only from the layers before its own.
LAYERS = [
    ["errors", "targets"],
    ["graph", "spellings"],
    ["ops"],
    ["scales", "verification"],
    ["lowering"],
    ["passes", "hardware"],
    ["pipelines"],
    ["transformations", "quantization", "host"],
    ["finn"],
    ["hooks", "report", "simulation"],
    ["building"],
    ["cli", "__init__"],
    ["__main__"],
]
STAGES = ["cleanup", "formats", "convert", "streamline"]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names}


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("own", RANK)
def test_layers_import_only_from_below(own):
    paths = list((PACKAGE / own).rglob("*.py")) or [PACKAGE / f"{own}.py"]
    for package, *parts in (module for path in paths for module in imported_modules(path)):
        assert package != "finn"  # it is reached only through finn/upstream.py, when a step runs
        if package == "qonnx_ext" and parts[0] in RANK:
            assert RANK[parts[0]] < RANK[own] or parts[0] == own, f"{own} imports {parts}"


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_imports_no_later_one(stage):
    modules = [module for path in (PACKAGE / "passes" / stage).glob("*.py") for module in imported_modules(path)]
    used = {module[2] for module in modules if module[:2] == ["qonnx_ext", "passes"]}
    assert used <= set(STAGES[: STAGES.index(stage) + 1])


def test_every_module_has_a_layer_and_every_public_name_exists():
    assert {path.stem for path in PACKAGE.iterdir()} - {"py", "__pycache__"} <= set(RANK)
    assert all(getattr(qonnx_ext, name).__doc__ for name in qonnx_ext.__all__)


def test_the_verifier_shares_only_the_reading_of_graphs_with_the_converter():
    """A fault in shared arithmetic would cancel out. `graph/`, which imports nothing above it, computes no tensor."""
    modules = [module for path in (PACKAGE / "verification").rglob("*.py") for module in imported_modules(path)]
    assert {module[1] for module in modules if module[0] == "qonnx_ext"} == {"errors", "graph", "verification"}
