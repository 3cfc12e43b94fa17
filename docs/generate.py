"""Writes the pages that are made from the code: `python -m docs.generate`.

Where finn-plus is installed, it also runs the tutorial's commands and puts their output in.
"""

import dataclasses
import inspect
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import qonnx_ext
import qonnx_ext.finn
from docs.probes import BIT_WIDTHS, FORMATS, OPERATORS, try_out
from qonnx_ext.finn import upstream
from qonnx_ext.targets import FINN_PLUS, MAX_INTEGER_BITS, MAX_WORD_BITS, TARGETS, Fault

DOCS = Path(__file__).parent
SESSION = re.compile(r"```console\n\$ (.*?)\n(.*?)```", re.DOTALL)  # one command, and what it prints
_MADE = "<!-- Made by `python -m docs.generate`. Change the code, not this page. -->"
_ON_CELLS = """\
Each cell is the plan that `qonnx-ext explain --target` makes for a small network with that one feature between two
quantized layers. It names the FINN layers that the feature adds. *Folded* means that it goes into the weights or
thresholds of a neighbour and costs no layer. Other shapes and settings of an operator can differ, so ask `explain`
about your own model. `finn-dev` and `finn-main` are the branches of Xilinx FINN."""
_ON_WIDTHS = f"""\
`--max-bits` raises the width up to which an activation becomes thresholds. On every FINN, a stream or a sum has at
most {MAX_INTEGER_BITS} bits, and a word of a stream at most {MAX_WORD_BITS}."""


def reference() -> str:
    lines = [_MADE, "# Python reference", "", "Every public name, with its docstring."]
    for module in (qonnx_ext, qonnx_ext.finn):
        lines += ["", f"## {module.__name__}", "", inspect.getdoc(module)]
        for name in sorted(module.__all__, key=str.lower):
            lines += ["", f"### {name}", "", *_entry(name, getattr(module, name))]
    return "\n".join(lines) + "\n"


def _entry(name, item):
    if inspect.isclass(item) and dataclasses.is_dataclass(item):
        return [inspect.getdoc(item), "", *_table(["Member", "Meaning"], [*_fields(item), *_methods(item)])]
    if inspect.isclass(item) and issubclass(item, Exception):
        return [f"A kind of `{item.__base__.__name__}`. {inspect.getdoc(item)}"]
    arguments = "(model, cfg)" if name.startswith("step_") else _arguments(item)
    return [f"`{name}{arguments}`", "", inspect.getdoc(item)]


def _arguments(item):
    """Without annotations, which name types that are not public."""
    given = [each for each in inspect.signature(item).parameters.values() if each.name != "self"]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in given]))


def _fields(record):
    """A field's meaning is the comment behind it."""
    comments = dict(re.findall(r"^    (\w+): .*?  # (.*)$", inspect.getsource(record), re.MULTILINE))
    return [[f"`{field.name}: {field.type}`", comments.get(field.name, "")] for field in dataclasses.fields(record)]


def _methods(record):
    public = {name: member for name, member in vars(record).items() if not name.startswith("_")}
    rows = [[f"`{name}`", inspect.getdoc(m) or ""] for name, m in public.items() if isinstance(m, property)]
    return rows + [
        [f"`{n}{_arguments(m)}`", inspect.getdoc(m) or ""] for n, m in public.items() if inspect.isfunction(m)
    ]


def supported() -> str:
    targets = TARGETS.values()

    def tried(title, probes):
        return _table(
            [title, *TARGETS], [[name, *(try_out(make, t) for t in targets)] for name, make in probes.items()]
        )

    def marked(title, rows):
        return _table([title, *TARGETS], [[name, *("yes" if has else "" for has in row)] for name, row in rows])

    layers = sorted({layer for target in targets for layer in target.layers})
    sections = [
        [_MADE, "# What is supported"],
        [_ON_CELLS],
        ["## Operators"],
        tried("Operator", OPERATORS),
        ["An operator marked *no* can still run on the host, before the first layer or behind the last."],
        ["## Formats"],
        tried("Format", FORMATS),
        ["[Transformations](transformations.md#other-formats) tells how each is read."],
        ["## Bit widths"],
        tried("Quantizer", BIT_WIDTHS),
        [_ON_WIDTHS],
        ["## The layers that each FINN offers"],
        marked("Layer", [(layer, [layer in target.layers for target in targets]) for layer in layers]),
        ["## Faults of single FINNs that are worked around"],
        marked("Fault", [(f"I{fault.value[1:]}", [fault in target.faults for target in targets]) for fault in Fault]),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections) + "\n"


def _table(titles, rows):
    escaped = [[" ".join(cell.split()).replace("|", "\\|") for cell in row] for row in (titles, *rows)]
    head, *body = (f"| {' | '.join(row)} |" for row in escaped)
    return [head, "|---" * len(titles) + "|", *body]


def run_in(folder: Path, *arguments: str) -> str:
    """What Python prints, in a folder that has the examples."""
    if not (folder / "examples").exists():
        (folder / "examples").symlink_to(DOCS.parent / "examples")
    paths = os.pathsep.join(filter(None, (str(DOCS.parent), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": paths}
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def tutorial(folder: Path) -> str:
    """With the output that its commands give now, when they are run in this folder."""

    def rerun(session):
        program, *arguments = shlex.split(session[1])
        assert program == "qonnx-ext"
        return f"```console\n$ {session[1]}\n{run_in(folder, '-m', 'qonnx_ext', *arguments).lstrip()}```"

    return SESSION.sub(rerun, (DOCS / "tutorial.md").read_text(encoding="utf-8"))


PAGES = {"reference.md": reference, "supported.md": supported}

if __name__ == "__main__":
    for page, make in PAGES.items():
        (DOCS / page).write_text(make(), encoding="utf-8")
    if upstream.installed_target() == FINN_PLUS:
        with tempfile.TemporaryDirectory() as scratch:
            (DOCS / "tutorial.md").write_text(tutorial(Path(scratch)), encoding="utf-8")
