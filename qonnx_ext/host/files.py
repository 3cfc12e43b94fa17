"""Writes the host's program as host.py, with the constants and the ONNX files that it reads."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jinja2
import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from qonnx_ext.graph import build_folder
from qonnx_ext.graph.values import is_constant, shape_of, static_shape, values_read
from qonnx_ext.host.program import HostProgram, OnnxStep, Step
from qonnx_ext.ops.ranges import Range
from qonnx_ext.ops.runtime import ONNXRUNTIME_DOMAINS, newest_runnable_opset

_IR_VERSION = 9  # onnxruntime refuses one that is newer than itself
_BYTES = {"UINT8": "uint8", "INT8": "int8"}  # the driver copies these, whereas Xilinx's packs floats one by one


def host_files(program: HostProgram) -> dict[str, bytes]:
    """Give the files by name. If the program has an obstacle, there are only the constants of the printed recipes."""
    files: dict[str, bytes] = {}
    if program.obstacle is None:
        onnx_steps = [step for step in (*program.before, *program.after) if isinstance(step, OnnxStep)]
        files = {
            build_folder.HOST_MODELS.replace("*", str(number)): _onnx_file(step, program.graph)
            for number, step in enumerate(onnx_steps)
        }
        files[build_folder.HOST_CODE] = _source(program, onnx_steps, list(files)).encode()
    if program.names.constants:
        buffer = io.BytesIO()
        arrays: dict[str, Any] = program.names.constants
        np.savez(buffer, **arrays)
        files[build_folder.HOST_CONSTANTS] = buffer.getvalue()
    return files


def _source(program: HostProgram, onnx_steps: list[OnnxStep], onnx_files: list[str]) -> str:
    graph, names = program.graph, program.names
    for stem, values in (("stream", program.streams_in), ("output", graph.outputs)):
        for index, value in enumerate(values):
            names.variables.setdefault(value, f"{stem}_{index}")

    def listed(values: Iterable[ir.Value]) -> str:
        return ", ".join(map(names.of, values))

    def statements(steps: Sequence[Step], results: Sequence[ir.Value]) -> Iterator[str]:
        """A tensor gets a variable unless only the next step reads it."""
        in_x = None
        for step, following in zip(steps, (*steps[1:], None)):
            if isinstance(step, OnnxStep):
                yield f"[{listed(step.outputs)}] = part_{onnx_steps.index(step)}({listed(step.inputs)})"
                continue
            if step.source is not in_x:
                yield f"x = {names.of(step.source)}"
            yield from (f"x = {line.code}" for line in step.lines)
            in_x = step.result
            is_chained = following is not None and not isinstance(following, OnnxStep) and following.source is in_x
            if not is_chained or in_x in results or readings[in_x] > 1:
                yield f"{names.of(in_x)} = x"

    ports = sorted(program.ports, key=lambda port: (not port.is_input, port.index))
    readings = Counter(value for node in graph for value in values_read(node))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("qonnx_ext.host"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template("host.py.jinja").render(
        # `ascii` makes a name from the model a string literal, whatever it holds.
        inputs=[ascii((program.users_names[value], shape_of(value), _dtype(value))) for value in graph.inputs],
        outputs=[ascii((program.users_names[value], static_shape(value))) for value in graph.outputs],
        results=[ascii((shape_of(value), _dtype(value))) for value in program.streams_out],
        ports=ports,
        stream_forms=[ascii(_stream_form(port.datatype)) for port in ports if port.is_input],
        before_arguments=listed(graph.inputs),
        before=list(statements(program.before, [*program.streams_in, *program.kept])),
        streams=listed(program.streams_in),
        kept=listed(program.kept),
        after_arguments=listed([*program.streams_out, *program.kept]),
        after=list(statements(program.after, graph.outputs)),
        returned=listed(graph.outputs),
        onnx_files=onnx_files,
        constants_file=build_folder.HOST_CONSTANTS if names.constants else None,
    )


def _dtype(value: ir.Value) -> str:
    return value.dtype.numpy().name if value.dtype else "float32"


def _stream_form(datatype: str) -> tuple[str, tuple[int, int] | None]:
    """Give the numpy type in which the driver gets a stream, and the bounds of its integers."""
    bounds = Range.of_datatype(datatype)
    return _BYTES.get(datatype, "float32"), (bounds.min, bounds.max) if bounds else None


def _onnx_file(step: OnnxStep, graph: ir.Graph) -> bytes:
    part = onnx.GraphProto(name="host", node=map(ir.serde.serialize_node, step.nodes))
    part.input.extend(map(ir.serde.serialize_value, step.inputs))
    part.output.extend(onnx.ValueInfoProto(name=value.name) for value in step.outputs)
    for value in filter(is_constant, dict.fromkeys(value for node in step.nodes for value in values_read(node))):
        assert value.const_value is not None
        part.initializer.append(ir.serde.serialize_tensor(value.const_value))
        part.initializer[-1].name = value.name or ""
    opsets = {domain: version for domain, version in graph.opset_imports.items() if domain in ONNXRUNTIME_DOMAINS}
    opsets[""] = min(graph.opset_imports[""], newest_runnable_opset())
    imports = [helper.make_opsetid(domain, version) for domain, version in sorted(opsets.items())]
    return helper.make_model(part, opset_imports=imports, ir_version=_IR_VERSION).SerializeToString()
