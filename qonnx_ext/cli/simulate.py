"""`qonnx-ext simulate`."""

from __future__ import annotations

import contextlib
import json
import sys
from argparse import Namespace

from qonnx_ext.cli.terminal import say
from qonnx_ext.simulation.command import simulate_build


def simulate(arguments: Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # FINN talks
        report = simulate_build(arguments.folder, arguments.inputs, lambda line: say(f"{line} ...", sys.stderr))
    say(json.dumps(report.to_dict(), indent=2) if arguments.json else report)
    return int(not report)
