"""Converts Brevitas's truncating average pool to QuantAvgPool2d, which FINN's own transformations look for."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from qonnx_ext.graph.editor import Editor
from qonnx_ext.graph.refusal import Refusal
from qonnx_ext.graph.values import (
    QONNX_DOMAIN,
    constant_of,
    input_of,
    is_op,
    produced_by,
    set_datatype,
    shape_of,
    static_shape,
)
from qonnx_ext.ops.arrays import shrink, varying_axes
from qonnx_ext.ops.quantizers import Quantizer, is_integer_quantizer, read_quantizer
from qonnx_ext.ops.ranges import Range
from qonnx_ext.ops.windows import Window, pool_sum_bits, zero_padding

_MAX_SUM = 2**18  # each sum is tried, and the operator finds it by rounding a float32 mean


def convert_truncating_pools(editor: Editor) -> None:
    """Convert each pool whose Trunc gives exactly the shifted sum. Any other is left to become thresholds."""
    for node in editor.nodes("Trunc"):
        factor, pool = _pool_before(node)
        if pool is None or not _is_square(pool) or (quantizer := _quantizer_before(pool)) is None:
            continue
        try:
            source, truncation = read_quantizer(quantizer), read_quantizer(node)
        except Refusal:  # the conversion to thresholds meets the same refusal, and notes it
            continue
        count = Window.of(pool).kernel[0] ** 2
        if (shift := _exact_shift(source, truncation, factor / count, count)) is not None:
            editor.cursor = pool
            editor.replace(node.outputs[0], _shifting_pool(editor, pool, source, truncation, shift))


def _pool_before(trunc: ir.Node) -> tuple[float, ir.Node | None]:
    """Return the AveragePool before a Trunc, and the factor between. Older Brevitas multiplies the mean into a sum."""
    mean, factor = input_of(trunc), 1.0
    if (product := produced_by(mean, "Mul")) is not None:
        data = constant_of(input_of(product, 1))
        if data is not None and data.size == 1:
            mean, factor = input_of(product), data.item()
    pool = produced_by(mean, "AveragePool")
    return factor, pool if static_shape(mean) is not None and mean.shape == trunc.outputs[0].shape else None


def _is_square(pool: ir.Node) -> bool:
    window = Window.of(pool)
    if len(window.kernel) != 2 or any(window.pads) or window.dilations != (1, 1):
        return False
    return window.kernel[0] == window.kernel[1] >= window.strides[0] == window.strides[1]


def _quantizer_before(pool: ir.Node) -> ir.Node | None:
    node = input_of(pool).producer()
    while node is not None and (is_op(node, "Identity", "MaxPool") or (is_op(node, "Pad") and zero_padding(node))):
        node = input_of(node).producer()
    return node if node is not None and is_integer_quantizer(node) else None


def _exact_shift(source: Quantizer, truncation: Quantizer, per_level: float, count: int) -> int | None:
    """Return the shift by which each sum of levels gives the Trunc's level, if there is one."""
    if source.range is None or source.range.bipolar or source.zero_point.any() or truncation.zero_point.any():
        return None
    if (source.scale <= 0).any() or (source.step <= 0).any() or not varying_axes(source.scale, 4) <= {1}:
        return None
    bounds = source.range.with_zero()
    shifts = shrink(np.rint(np.log2(np.abs(truncation.step / (source.scale * (per_level or 1))))))
    if shifts.ndim or shifts < 0 or (bounds.max - bounds.min) * count * source.scale.size > _MAX_SUM:
        return None
    sums = np.arange(bounds.min * count, bounds.max * count + 1).reshape(-1, 1, 1, 1, 1)
    for noise in (-0.25, 0.25):  # the float mean is not exact
        levels = truncation.level(((sums + noise) * source.scale * per_level).astype(np.float32))
        if (levels != sums >> int(shifts)).any():
            return None
    return int(shifts)


def _shifting_pool(editor: Editor, pool: ir.Node, source: Quantizer, truncation: Quantizer, shift: int) -> ir.Value:
    """Add the QuantAvgPool2d. It has no attribute for its shift, which is the bits of its sums less `obits`."""
    window, inputs = Window.of(pool), source.bounds
    count, input_bits, is_signed = window.kernel[0] ** 2, inputs.bits, inputs.min < 0
    sum_bits = max(Range.between(inputs.min * count, inputs.max * count).bits, shift + 2)
    while pool_sum_bits(input_bits, count) < sum_bits:
        input_bits += 1
    output_bits = pool_sum_bits(input_bits, count) - shift
    levels = editor.add(
        "QuantAvgPool2d",
        [editor.add("Div", [input_of(pool), editor.constant(source.scale)])],
        shape_of(pool.outputs[0]),
        domain=QONNX_DOMAIN,
        kernel=window.kernel[0],
        stride=window.strides[0],
        ibits=input_bits,
        obits=output_bits,
        signed=int(is_signed),
        data_layout="NCHW",
    )
    set_datatype(levels, f"INT{output_bits}" if is_signed else f"UINT{output_bits}")
    return editor.add("Mul", [levels, editor.constant(truncation.scale)])
