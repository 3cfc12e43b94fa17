"""CPU time and peak memory of a verified estimate build of an encoder as large as DeiT-tiny, with random weights.

python -m benchmarks.encoder [--write FILE] [--blocks N]
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

from benchmarks.builds import in_child
from tests.helpers.builder import Graph, ints

MAX_SECONDS, MAX_MEGABYTES = 60, 2000
PATCHES, WIDTH, HEADS = 196, 192, 3


def encoder(blocks: int) -> onnx.ModelProto:
    """A vision transformer with a class token and a float residual stream. Weights have 4 bits."""
    g = Graph(opset=17)

    def quant(x: str, scale: float, **options: int) -> str:
        return g.quant(x, scale * g.random.uniform(0.9, 1.1), **options)

    def weights(*shape: int, terms: int) -> str:
        size = terms**-0.5  # so that sums keep the size of their inputs
        return quant(g.normal(*shape, size=size), size / 3, narrow=1)

    def linear(x: str, width: int) -> str:
        terms = g.shape(x)[-1]
        return g.op("Add", g.op("MatMul", x, weights(terms, width, terms=terms)), g.normal(width, size=0.1))

    def normalized(x: str) -> str:
        gain, bias = g.random.uniform(0.8, 1.2, WIDTH), g.normal(WIDTH, size=0.1)
        return quant(g.op("LayerNormalization", x, gain, bias), 0.4)

    def heads(x: str, perm: list[int]) -> str:
        by_token = g.op("Reshape", quant(linear(x, WIDTH), 0.4), ints(1, -1, HEADS, WIDTH // HEADS))
        return g.op("Transpose", by_token, perm=perm)

    def attention(x: str) -> str:
        query, key, value = heads(x, [0, 2, 1, 3]), heads(x, [0, 2, 3, 1]), heads(x, [0, 2, 1, 3])
        scores = g.op("Mul", g.op("MatMul", query, key), (WIDTH // HEADS) ** -0.5)
        mixed = g.op("MatMul", quant(g.op("Softmax", scores), 0.004, signed=0), value)
        merged = g.op("Reshape", g.op("Transpose", mixed, perm=[0, 2, 1, 3]), ints(1, -1, WIDTH))
        return linear(quant(merged, 0.15), WIDTH)

    def feed_forward(x: str) -> str:
        wide = linear(x, 4 * WIDTH)
        gelu = g.op("Mul", g.op("Mul", wide, g.op("Add", g.op("Erf", g.op("Div", wide, np.sqrt(2))), 1)), 0.5)
        return linear(quant(gelu, 0.3), WIDTH)

    image = quant(g.input(1, 3, 224, 224), 0.03, bits=8)
    patches = g.op("Conv", image, weights(WIDTH, 3, 16, 16, terms=768), kernel_shape=[16, 16], strides=[16, 16])
    x = g.op("Transpose", g.op("Reshape", patches, ints(1, WIDTH, PATCHES)), perm=[0, 2, 1])
    x = g.op("Add", g.op("Concat", g.normal(1, 1, WIDTH), x, axis=1), g.normal(1, PATCHES + 1, WIDTH, size=0.2))
    for _ in range(blocks):
        x = g.op("Add", x, attention(normalized(x)))
        x = g.op("Add", x, feed_forward(normalized(x)))
    return g.model(linear(normalized(g.op("Gather", x, np.int64(0), axis=1)), 1000)).model


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", type=Path, help="only write the model to this file")
    parser.add_argument("--blocks", type=int, default=12)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        path = arguments.write or Path(scratch, "encoder.onnx")
        onnx.save(encoder(arguments.blocks), path)
        if arguments.write:
            return 0
        print("| Model | Whole build | Our steps | Peak |\n" + "|---" * 4 + "|")
        figures = in_child(f"Encoder of {arguments.blocks} blocks", path)
    is_met = figures["whole"] <= MAX_SECONDS and figures["megabytes"] <= MAX_MEGABYTES
    print(f"The target of {MAX_SECONDS} s and {MAX_MEGABYTES} MB is {'met' if is_met else 'missed'}.")
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
