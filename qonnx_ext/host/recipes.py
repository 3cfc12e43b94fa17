"""The host's nodes as lines of numpy: ONNX's simple operators, and all of QONNX's, which onnxruntime lacks."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.refusal import Refusal
from qonnx_ext.graph.values import attribute, constant_of, has_static_shapes, input_of, inputs_of, is_op, shape_of
from qonnx_ext.hardware.nodes import streams_of
from qonnx_ext.host.lines import UNCHANGED, Linear, Names, NumpyLine, Rule
from qonnx_ext.host.quantizer_recipes import QUANTIZER_RULES
from qonnx_ext.ops.arrays import fits, is_whole, shrink
from qonnx_ext.ops.builders import normalized_axes
from qonnx_ext.ops.movement import RESHAPES, permutation
from qonnx_ext.ops.ranges import declared_range
from qonnx_ext.ops.windows import Window, pool_shift

_FUNCTIONS = {"Relu": "np.maximum(x, 0)", "Tanh": "np.tanh(x)", "Sigmoid": "0.5 + 0.5 * np.tanh(x / 2)"}
_SYMBOLS = {"Add": "+", "Sub": "-", "Mul": "*", "Div": "/"}


def source_of(node: ir.Node) -> ir.Value:
    """Return the input that is `x` before the node's first line."""
    return streams_of(node)[0] if node.op_type in (*_SYMBOLS, "Concat") else input_of(node)


def lines_of(node: ir.Node, names: Names) -> list[NumpyLine]:
    """Write a node as numpy. Raise Refusal if that takes more than a few lines, as a convolution does."""
    if not is_op(node, *_RULES) or len(node.outputs) != 1:
        raise Refusal("neither ONNX nor QONNX defines it")
    if not node.domain and not (has_static_shapes(node) and streams_of(node) and shape_of(node.outputs[0])):
        raise Refusal("its result is constant, a scalar, or of no fixed shape")
    lines = _RULES[node.op_type](node, names)
    if node.domain and source_of(node).dtype != ir.DataType.FLOAT:
        lines.insert(0, NumpyLine("x.astype(np.float32)", move=lambda x: x))
    if node.outputs[0].shape == []:  # before version 2, numpy computes scalars in float64
        lines.append(NumpyLine("np.asarray(x, np.float32)", move=lambda x: x))
    return lines


def _require_numpy_type(value: ir.Value) -> str:
    if value.dtype is None or value.dtype.numpy().kind not in "biuf" or value.dtype.numpy().isbuiltin != 1:
        raise Refusal("numpy lacks its type")
    return value.dtype.numpy().name


def _require_float32(node: ir.Node) -> None:
    if any(value.dtype != ir.DataType.FLOAT for value in inputs_of(node)):
        raise Refusal("it does not compute in float32")


def _transposed(*order: int) -> NumpyLine:
    return NumpyLine(f"x.transpose({', '.join(map(str, order))})", move=lambda x: x.transpose(order))


def _transpose(node: ir.Node, _: Names) -> list[NumpyLine]:
    return [_transposed(*permutation(node, len(shape_of(input_of(node)))))]


def _reshape(node: ir.Node, _: Names) -> list[NumpyLine]:
    if streams_of(node) != [input_of(node)]:
        raise Refusal("its shape is computed at run time")
    shape = shape_of(node.outputs[0])
    if shape == shape_of(input_of(node)):
        return []
    return [NumpyLine(f"x.reshape({', '.join(map(str, shape))})", move=lambda x: x.reshape(shape))]


def _cast(node: ir.Node, _: Names) -> list[NumpyLine]:
    _require_numpy_type(input_of(node))
    name = _require_numpy_type(node.outputs[0])
    code = f"x.astype({'bool' if name == 'bool' else f'np.{name}'})"
    return [NumpyLine(code, move=(lambda x: x) if name.startswith("float") else None)]


def _operands(node: ir.Node, names: Names) -> list[str]:
    _require_float32(node)
    return ["x" if value is source_of(node) else names.of(value) for value in inputs_of(node)]


def _concat(node: ir.Node, names: Names) -> list[NumpyLine]:
    return [NumpyLine(f"np.concatenate([{', '.join(_operands(node, names))}], {int(attribute(node, 'axis'))})")]


def _arithmetic(node: ir.Node, names: Names) -> list[NumpyLine]:
    _require_float32(node)
    symbol, source = _SYMBOLS[node.op_type], source_of(node)
    is_first = source is node.inputs[0]
    constant = constant_of(input_of(node, 1 if is_first else 0))
    if constant is None or not fits(constant.shape, shape_of(source)):
        return [NumpyLine(f" {symbol} ".join(_operands(node, names)))]
    data = shrink(constant).astype(np.float64)
    if not is_first and symbol in "-/":
        linear = Linear(-np.ones(()), data) if symbol == "-" else None
        lines = [NumpyLine(f"{names.literal(data, 'constant')} {symbol} x", linear=linear)]
    else:
        lines = names.shifted(data, symbol) if symbol in "+-" else names.scaled(data, symbol)
    if declared_range(node.outputs[0]) and (symbol == "/" or not is_whole(data)):  # as qonnx's executor does
        lines.append(NumpyLine("np.round(x)", linear=UNCHANGED, rounds=True))
    return lines


def _function(node: ir.Node, _: Names) -> list[NumpyLine]:
    return [NumpyLine(_FUNCTIONS[node.op_type])]


def _softmax(node: ir.Node, _: Names) -> list[NumpyLine]:
    axes = normalized_axes(node)
    over = f"{axes[0] if len(axes) == 1 else axes}, keepdims=True"
    if node.op_type == "LogSoftmax":
        return [NumpyLine(f"x - np.logaddexp.reduce(x, {over})")]
    return [NumpyLine(f"np.exp(x - x.max({over}))"), NumpyLine(f"x / x.sum({over})")]


def _xnor_popcount(node: ir.Node, names: Names) -> list[NumpyLine]:
    weights = names.of(input_of(node, 1))
    return [NumpyLine(f"x @ {weights} + (1 - x) @ (1 - {weights})")]


def _window_of(node: ir.Node, kernel: str, strides: str, pads: str) -> Window:
    """Read a window from the attributes of these names."""
    defaults = {kernel: (), strides: (1, 1), "dilations": (1, 1), pads: (0, 0, 0, 0)}
    return Window(*(tuple(attribute(node, name, default)) for name, default in defaults.items()))


def _windows(window: Window, padding: str) -> list[NumpyLine]:
    """Write how a channels-last image gets two more axes, for the pixels of each window."""
    top, left, bottom, right = window.pads
    span = tuple((size - 1) * gap + 1 for size, gap in zip(window.kernel, window.dilations))
    steps = ", ".join(":" if step == 1 else f"::{step}" for step in (1, *window.strides, 1, *window.dilations))
    padded = f"np.pad(x, {((0, 0), (top, bottom), (left, right), (0, 0))}, constant_values={padding})"
    slid = f"np.lib.stride_tricks.sliding_window_view(x, {span}, (1, 2))[{steps}]"
    return [NumpyLine(code) for code in ([padded, slid] if any(window.pads) else [slid])]


def _im2col(node: ir.Node, _: Names) -> list[NumpyLine]:
    window = _window_of(node, "kernel_size", "stride", "pad_amount")
    windows = _windows(window, str(int(attribute(node, "pad_value", 0))))
    return [*windows, NumpyLine(f"x.transpose(0, 1, 2, 4, 5, 3).reshape{shape_of(node.outputs[0])}")]


def _max_pool(node: ir.Node, _: Names) -> list[NumpyLine]:
    window = _window_of(node, "kernel_shape", "strides", "pads")
    height, width = shape_of(node.outputs[0])[1:3]
    if attribute(node, "ceil_mode"):
        ends = [pad + stride for pad, stride in zip(window.pads[2:], window.strides)]
        window = replace(window, pads=(*window.pads[:2], *ends))
    return [*_windows(window, "-np.inf"), NumpyLine(f"x[:, :{height}, :{width}].max((4, 5))")]


def _quant_avg_pool(node: ir.Node, _: Names) -> list[NumpyLine]:
    size, stride = int(attribute(node, "kernel")), int(attribute(node, "stride"))
    windows = _windows(Window((size, size), (stride, stride), (1, 1), (0, 0, 0, 0)), "0")
    lines = [*windows, NumpyLine(f"np.round(x.sum((4, 5))) // {2 ** pool_shift(node)}")]
    if attribute(node, "data_layout") == "NHWC":
        return lines
    return [_transposed(0, 2, 3, 1), *lines, _transposed(0, 3, 1, 2)]


_RULES: dict[str, Rule] = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(_SYMBOLS, _arithmetic),
    **dict.fromkeys(_FUNCTIONS, _function),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    "Transpose": _transpose,
    "Cast": _cast,
    "Concat": _concat,
    **QUANTIZER_RULES,
    "DebugMarker": lambda node, names: [],
    "XnorPopcountMatMul": _xnor_popcount,
    "Im2Col": _im2col,
    "MaxPoolNHWC": _max_pool,
    "QuantAvgPool2d": _quant_avg_pool,
}
