"""The user's folding and specialization files: which design they were written for, and never writing over them.

These files know a layer only by its kind and number. Our savings split, drop and rename layers, so a file that was
written for stock FINN needs them left out, while a file that one of our builds wrote needs them kept.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import json
import warnings
from pathlib import Path
from typing import Any

import onnx
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.custom_op.registry import getCustomOp
from qonnx.util.basic import remove_by_name

from qonnx_ext import pipelines
from qonnx_ext.errors import ModelError
from qonnx_ext.finn import upstream
from qonnx_ext.finn.configuration import options_like_stock, options_of
from qonnx_ext.finn.journal import warn
from qonnx_ext.finn.partition import numbered, specialized, split_off_layers
from qonnx_ext.graph import build_folder
from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.exchange import close_model, open_model
from qonnx_ext.graph.files import write_atomically
from qonnx_ext.hardware.folding import hold_to_constraints
from qonnx_ext.hardware.record import Folding
from qonnx_ext.hardware.requantization import approximate_tables
from qonnx_ext.targets import Options

_FOLDINGS = ("PE", "SIMD", "parallel_window")
_FOLDING_ATTRIBUTES = [
    *(*_FOLDINGS, "ram_style", "ram_style_thresholds", "resType", "mem_mode"),
    *("runtime_writeable_weights", "depth_trigger_uram", "depth_trigger_bram", "EmbFold", "SeqFold"),
]
_ADDED_LATER = ("Defaults", "StreamingFIFO", "StreamingDataWidthConverter", "IODMA", "InnerShuffle", "OuterShuffle")
_NAMES_SHOWN = 40


@dataclasses.dataclass(frozen=True, order=True)
class _Misfit:
    """How badly the files suit a design. The fields count in this order."""

    unmatched: list[int]  # for each file, the folding file first: its entries that match no layer
    leaves_layers_out: bool
    is_reordered: bool  # only of files that leave no layer out
    has_impossible_folding: bool
    options: Options = dataclasses.field(compare=False)

    @property
    def is_perfect(self) -> bool:
        return not any([*self.unmatched, self.leaves_layers_out, self.is_reordered, self.has_impossible_folding])


def options_for_files(editor: Editor, cfg: Any, approximate: bool) -> Options:
    """Choose the options that turn a streamlined graph into the layers that the user's files were written for."""
    ours = options_of(cfg)
    if cfg.folding_config_file is None and cfg.specialize_layers_config_file is None:
        return ours
    misfit = functools.partial(_misfit, editor, cfg, approximate)
    own = misfit(ours)
    if own.is_perfect:
        return ours
    if (earlier := misfit(dataclasses.replace(ours, chooses_by_bits=True))).is_perfect:
        return earlier.options
    stock = misfit(options_like_stock(cfg))
    if ours.target.has_floats and any(stock.unmatched):
        # Stock FINN quantizes a float input in hardware, which numbers all other Thresholding layers one higher.
        quantizing = misfit(dataclasses.replace(stock.options, quantizes_input=True))
        stock = quantizing if quantizing.unmatched < stock.unmatched else stock
    # A few entries that suit both designs were most likely written by hand, for the layers of stock FINN.
    in_order_of_preference = (stock, own) if own.leaves_layers_out else (own, stock)
    return min(*in_order_of_preference, earlier).options


def _misfit(editor: Editor, cfg: Any, approximate: bool, options: Options) -> _Misfit:
    """Make the layers in a copy of the graph, and hold the files against them."""
    trial, _ = editor.fork()
    pipelines.convert_to_hardware(trial, options)
    if approximate:
        approximate_tables(trial, options)
    _, partition = split_off_layers(close_model(trial))

    pairs = []  # for each file, its entries and the layers that it should name
    if (styles := cfg.specialize_layers_config_file) is not None:
        pairs.append((_layers_named(styles), [node.name for node in numbered(partition).graph.node]))
    is_possible = True
    if (folding := cfg.folding_config_file) is not None:
        entries = _layers_named(folding)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # FINN's, of entries that do not suit this design
            partition = specialized(partition, cfg, entries)
            is_possible = _takes_folding(partition, folding, options)
        pairs.insert(0, (entries, [node.name for node in partition.graph.node if _has_folding_entry(node)]))

    unmatched = [len({*entries} - {*names}) for entries, names in pairs]
    complete = [(entries, names) for entries, names in pairs if len(entries) >= len(names)]
    is_reordered = any(_in_common(entries, names) != _in_common(names, entries) for entries, names in complete)
    return _Misfit(unmatched, not complete, is_reordered, not is_possible, options)


def _has_folding_entry(node: onnx.NodeProto) -> bool:
    return not getCustomOp(node).get_nodeattr_types().keys().isdisjoint(_FOLDING_ATTRIBUTES)


def _takes_folding(partition: ModelWrapper, path: str | Path, options: Options) -> bool:
    """Tell whether the file's PE and SIMD divide the channels, in which layers of the same names may differ."""
    folded = partition.transform(upstream.stock("ApplyConfig")(path))
    try:
        hold_to_constraints(open_model(folded), options.target)
    except ModelError:
        return False
    return True


def _in_common(names: list[str], others: list[str]) -> list[str]:
    return list(filter(set(others).__contains__, names))


def _layers_named(path: str | Path | dict[str, Any]) -> list[str]:
    """List a file's entries, without those for layers that only later steps add."""
    try:
        entries = path if isinstance(path, dict) else json.loads(Path(path).read_bytes())
        return [name for name in entries if not name.startswith(_ADDED_LATER)]
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise ModelError(f"cannot read the configuration {str(path)!r}: {error}") from error


def folding_entries(cfg: Any) -> list[str]:
    """List the layers that the folding file names, if there is one."""
    return [] if cfg.folding_config_file is None else _layers_named(cfg.folding_config_file)


def with_folding_file(model: ModelWrapper, cfg: Any) -> tuple[ModelWrapper, dict[str, Folding]]:
    """Return the model with all of the folding file's settings but the foldings, and those by the layer's name."""
    if cfg.folding_config_file is None:
        return model, {}

    def take_folding(node: onnx.NodeProto) -> Folding:
        folding = {found.name: found.i for found in node.attribute if found.name in _FOLDINGS}
        for name in folding:
            remove_by_name(node.attribute, name)
        return folding

    bare = numbered(copy.deepcopy(model))
    present = list(map(take_folding, bare.graph.node))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # FINN's, which the next step gives
        result = bare.transform(upstream.stock("ApplyConfig")(cfg.folding_config_file), cleanup=False)
    in_file = {node.name: take_folding(node) for node in result.graph.node}
    for node, folding in zip(result.graph.node, present):
        node.attribute.extend(onnx.helper.make_attribute(name, number) for name, number in folding.items())
    return result, in_file


def report_unmatched_entries(path: str | Path | None, model: ModelWrapper) -> None:
    """Warn of the entries of a folding or specialization file that match no layer."""
    if path is None:
        return
    names = [node.name for node in model.graph.node]
    loops = tuple(f"{node.name}_" for node in model.get_nodes_by_op_type("FINNLoop"))
    if unmatched := [name for name in _layers_named(path) if name not in names and not name.startswith(loops)]:
        shown = ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
        warn(f"{str(path)!r} has entries that match no layer: {', '.join(unmatched)}. The layers are: {shown}")


def write_specialization_template(partition: ModelWrapper, cfg: Any) -> None:
    path = Path(cfg.output_dir, build_folder.SPECIALIZATION_TEMPLATE)
    _write_template(partition, path, ["preferred_impl_style"], cfg)


def write_folding_template(partition: ModelWrapper, cfg: Any) -> None:
    folder = cfg.get_report_directory() if hasattr(cfg, "get_report_directory") else cfg.output_dir
    _write_template(partition, Path(folder, build_folder.AUTO_FOLDING), _FOLDING_ATTRIBUTES, cfg)


def write_folding_with_depths(partition: ModelWrapper, cfg: Any) -> None:
    attributes = [*_FOLDING_ATTRIBUTES, "inFIFODepths", "outFIFODepths"]
    _write_template(partition, Path(cfg.output_dir, build_folder.FOLDING_WITH_DEPTHS), attributes, cfg)


def _write_template(partition: ModelWrapper, path: Path, attributes: list[str], cfg: Any) -> None:
    """Write these attributes of all layers for the user to edit, unless the build reads this very file."""
    if not (path.exists() and any(map(path.samefile, _files_read(cfg)))):
        upstream.stock("extract_model_config_to_json")(partition, path, attributes)


def run_stock_step(name: str, model: ModelWrapper, cfg: Any) -> ModelWrapper:
    """Run a stock step that writes a template, and put the user's file back if the template has replaced it."""
    contents = {path: path.read_bytes() for path in _files_read(cfg)}
    try:
        return upstream.stock(name)(model, cfg)
    finally:
        for path, content in contents.items():
            if path.read_bytes() != content:
                write_atomically(path, content)


def _files_read(cfg: Any) -> list[Path]:
    named = (cfg.folding_config_file, cfg.specialize_layers_config_file)
    return [Path(path) for path in named if isinstance(path, (str, Path)) and Path(path).is_file()]
