"""What each command does. Each returns its exit status."""

from __future__ import annotations

import functools
import json
import os
import sys
from argparse import Namespace
from pathlib import Path

from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext import pipelines, verification
from qonnx_ext.building.preparation import Changes, drop_constant_outputs, prepare, source_in_folder
from qonnx_ext.cli.terminal import say
from qonnx_ext.errors import ModelError
from qonnx_ext.finn import upstream
from qonnx_ext.finn.placeholders import put_placeholders
from qonnx_ext.graph import build_folder
from qonnx_ext.graph.exchange import close_model, open_model
from qonnx_ext.graph.files import load_model, output_path, save_model, write_atomically
from qonnx_ext.graph.names import give_readable_names
from qonnx_ext.passes.cleanup.outputs import keep_outputs
from qonnx_ext.report.conversion_summary import summarize
from qonnx_ext.report.forecast import forecast
from qonnx_ext.report.outcome import Outcome
from qonnx_ext.report.page import render_page, render_svg
from qonnx_ext.targets import FINN_PLUS, TARGETS, Options


def cleanup(arguments: Namespace) -> int:
    target, reference = output_path(arguments.model, arguments.output, "clean"), _reference(arguments)
    result = pipelines.rewrite(reference, pipelines.clean)
    return _deliver(arguments, reference, result, target, [f"{len(result.graph.node)} nodes"], [])


def convert(arguments: Namespace) -> int:
    target, reference = output_path(arguments.model, arguments.output, "finn"), _reference(arguments)
    changes = Changes.of(arguments)
    reference = changes.quantized(reference)
    summary: list[str] = []
    if not arguments.keep_output:
        reference = pipelines.rewrite(reference, pipelines.infer_static_shapes)
        editor = open_model(reference)
        pipelines.run(editor, drop_constant_outputs)
        reference, summary = close_model(editor), editor.notes
    passes: list[pipelines.Pass] = [functools.partial(pipelines.convert, max_bits=arguments.max_bits)]
    if not arguments.no_streamline:
        passes.append(pipelines.streamline)
    result = pipelines.rewrite(reference, *passes)
    summary += summarize(result, _options(arguments), not arguments.no_streamline)
    return _deliver(arguments, reference, result, target, summary, _assumed(changes))


def verify(arguments: Namespace) -> int:
    if arguments.save_failing:
        for given in filter(None, (arguments.before, arguments.after, arguments.inputs, arguments.labels)):
            output_path(given, arguments.save_failing, "failing", ".npz")
    reference, remarks = _as_it_was_built(load_model(arguments.before), arguments)
    options = {"labels": arguments.labels, "seed": arguments.seed, "samples": arguments.samples}
    with put_placeholders():
        report = verification.verify(reference, arguments.after, arguments.inputs, **options)
    report.warnings += remarks if arguments.inputs is None or report.problems else []
    say(json.dumps(report.to_dict(), indent=2) if arguments.json else report)
    if arguments.save_failing and report.failing_input is not None:
        report.save_failing_input(arguments.save_failing)
    return int(not report)


def _as_it_was_built(model: ModelWrapper, arguments: Namespace) -> tuple[ModelWrapper, list[str]]:
    """Give the reference for a build folder, and remarks on the build's options.

    The user's data goes through the file as it is. Made samples could not tell what an option costs, so for them the
    model is changed as it was for the build.
    """
    built = Path(arguments.after, build_folder.MODEL)
    if not os.path.isfile(built):  # noqa: PTH113, Path.is_file may raise
        return model, []
    changes = source_in_folder(built).changes
    if arguments.inputs is not None:
        return changes.shaped(model), [f"the build was made with {option}" for option in changes.assumptions]
    return changes.quantized(changes.shaped(model)), _assumed(changes)


def _assumed(changes: Changes) -> list[str]:
    return [
        f"that is behind {option}, which assumes that {why}; `qonnx-ext verify --inputs` measures its effect"
        for option, why in changes.assumptions.items()
    ]


def explain(arguments: Namespace) -> int:
    changes, name = Changes.of(arguments), Path(arguments.model).name
    model = changes.quantized(changes.shaped(load_model(arguments.model)))
    found = forecast(model, prepare, max_bits=arguments.max_bits, options=_options(arguments))
    if arguments.svg is not None:
        _write_beside(arguments.model, arguments.svg, ".svg", render_svg(found, name))
    if arguments.html is not None:
        _write_beside(arguments.model, arguments.html, ".html", render_page(Outcome(name, found)))
    say(json.dumps(found.to_dict(), indent=2) if arguments.json else found)
    return 0


def _write_beside(model: str, wanted: str, suffix: str, data: bytes) -> None:
    target = output_path(model, wanted or None, "explain", suffix)
    write_atomically(target, data)
    say(f"wrote {str(target)!r}", sys.stderr)


def _options(arguments: Namespace) -> Options:
    return Options(TARGETS[arguments.target] if arguments.target else upstream.installed_target() or FINN_PLUS)


def _reference(arguments: Namespace) -> ModelWrapper:
    """The user's model with the outputs and input shape that they asked for, and no other change."""
    model = load_model(arguments.model)
    if not arguments.keep_output and arguments.input_shape is None:
        return model
    pruning = [functools.partial(keep_outputs, names=arguments.keep_output)] if arguments.keep_output else []
    return pipelines.rewrite(
        model, *pruning, functools.partial(pipelines.infer_static_shapes, input_size=arguments.input_shape)
    )


def _deliver(
    arguments: Namespace,
    reference: ModelWrapper,
    result: ModelWrapper,
    target: Path,
    summary: list[str],
    assumed: list[str],
) -> int:
    verdict = "not verified"
    if not arguments.no_verify:
        report = verification.verify_rewrite(reference, result)
        if report.unverified:
            raise ModelError(f"cannot verify (--no-verify skips this): {report.unverified}")
        if not report:
            say(f"qonnx-ext: nothing is written, since the result is {report}", sys.stderr)
            return 1
        report.warnings += assumed
        verdict = f"verified: {report}"
    give_readable_names(result.graph)
    save_model(result, target)
    say("\n".join([*summary, verdict, f"wrote {str(target)!r}"]))
    return 0
