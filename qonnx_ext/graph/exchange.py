"""From a ModelWrapper to an Editor and back. The source model is never written to."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass
from qonnx.core.modelwrapper import ModelWrapper

from qonnx_ext.errors import ModelError
from qonnx_ext.graph import limits
from qonnx_ext.graph.editor import Editor, Fact
from qonnx_ext.graph.names import give_readable_names
from qonnx_ext.graph.opsets import adapt_to_opset
from qonnx_ext.graph.serialization import read_proto, root_cause, write_proto
from qonnx_ext.graph.structure import all_names
from qonnx_ext.graph.validate import validate
from qonnx_ext.graph.values import (
    CHANNELS_LAST_DOMAIN,
    FORMER_QONNX_DOMAINS,
    HARDWARE_DOMAIN,
    QONNX_DOMAIN,
    QONNX_DOMAINS,
    all_values,
    annotations_of,
    describe,
    is_finn_layer,
)
from qonnx_ext.graph.wrapper import LinearModelWrapper


def open_model(model: ModelWrapper) -> Editor:
    """Check the model's structure, and return an editor of its live nodes in order.

    A model that `close_model` made, and that nobody has changed since, is not checked again and keeps its
    facts.
    """
    proto = model.model
    facts = model.recall() if isinstance(model, LinearModelWrapper) else None
    order = validate(proto) if facts is None else range(len(proto.graph.node))
    opened = read_proto(proto, order)
    graph = opened.graph
    _inline_functions(opened)
    editor = Editor(opened, all_names(proto.graph) | {value.name or "" for value in all_values(graph)})
    editor.facts = facts or Fact.NONE
    editor.prune()
    _normalize_domains(graph)
    adapt_to_opset(editor)
    _give_outputs_producers(editor)
    opened.ir_version = max(opened.ir_version, 4)  # before that, initializers had to be graph inputs
    return editor


def close_model(editor: Editor, readable_names: bool = False) -> LinearModelWrapper:
    """Return the graph as a new model. `readable_names` names its nodes and tensors as qonnx's cleanup does."""
    model = LinearModelWrapper.around(write_proto(editor.model)).cleanup()
    if readable_names:
        give_readable_names(model.graph)
    model.remember(editor.facts)
    return model


def _inline_functions(model: ir.Model) -> None:
    """Inline local functions, which qonnx cannot execute. Those that merely declare a QONNX operator are dropped."""
    for identifier in [key for key in model.functions if key[0] in QONNX_DOMAINS]:
        del model.functions[identifier]
    if model.functions:
        try:
            InlinePass()(model)
        except (ir.passes.PassError, ir.passes.InvariantError, ValueError, RecursionError) as error:
            raise ModelError(f"the model's local functions cannot be inlined: {root_cause(error)}") from error


def _normalize_domains(graph: ir.Graph) -> None:
    """Give QONNX's operators their current names and domains, and import each domain that is used."""
    declared = {name: version for name, version in graph.opset_imports.items() if version > 0}
    opset = declared.get("", declared.get("ai.onnx", 0))
    if opset < limits.MIN_OPSET:
        found = f"opset {opset}" if opset else "no default opset"
        raise ModelError(f"the model imports {found}; opset {limits.MIN_OPSET} or newer is needed")
    imports = {"": opset}  # qonnx takes the first entry for the default opset
    imports |= {name: declared[name] for name in declared if name not in ("", "ai.onnx", *FORMER_QONNX_DOMAINS)}
    trunc_versions = set()
    for node in ir.traversal.RecursiveGraphIterator(graph):
        if not any(value.name for value in node.outputs):
            raise ModelError(f"{describe(node)} has no output")
        version = declared.get(node.domain, 1)
        if node.domain in FORMER_QONNX_DOMAINS or node.op_type in ("Quant", "IntQuant", "BipolarQuant", "Trunc"):
            node.domain = HARDWARE_DOMAIN if is_finn_layer(node) else QONNX_DOMAIN
        if node.domain == "finn.custom_op.channels_last":
            node.domain = CHANNELS_LAST_DOMAIN
        if node.op_type == "IntQuant":
            node.op_type = "Quant"
        if node.op_type == "Trunc":
            trunc_versions.add(2 if len(node.inputs) == 6 else 1)
        counts_omitted_inputs = node.domain == "com.microsoft"
        while node.inputs and node.inputs[-1] is None and not counts_omitted_inputs:
            node.resize_inputs(len(node.inputs) - 1)
        imports.setdefault(node.domain, version)
    if trunc_versions:  # qonnx picks Trunc's version by the import, which exporters get wrong or leave out
        imports[QONNX_DOMAIN] = max(trunc_versions)
    graph.opset_imports.clear()
    graph.opset_imports.update(imports)


def _give_outputs_producers(editor: Editor) -> None:
    """Put an Identity before each graph output that is an input, an initializer or a repeat, as qonnx needs."""
    seen = set()
    for position, value in enumerate(editor.graph.outputs):
        if value.producer() is None or value in seen:
            editor.graph.outputs[position] = output = editor.add("Identity", [value])
            annotations_of(output).update(annotations_of(value))
            if value.is_initializer():
                value.name, output.name = output.name, value.name
        seen.add(value)
