"""Networks through which float noise travels far, since no quantizer lies on their main path."""

import functools

import numpy as np

from tests.helpers.builder import Graph

WIDTH = 32


def dense(g, x, width):
    """With 8-bit weights that keep the size of the signal."""
    rows = g.shape(x)[-1]
    weights = g.normal(rows, width, size=np.sqrt(2 / rows))
    return g.op("MatMul", x, g.quant(weights, np.abs(weights).max() / 127, bits=8, narrow=1))


def chain(layers, seed=0):
    g = Graph(seed=seed)
    x = g.input(1, WIDTH)
    for _ in range(layers):
        x = g.op("Relu", dense(g, x, WIDTH))
    return g.model(x)


def spelled_out_norm(g, x):
    centered = g.op("Sub", x, g.op("ReduceMean", x, axes=[-1]))
    variance = g.op("ReduceMean", g.op("Mul", centered, centered), axes=[-1])
    return g.op("Div", centered, g.op("Sqrt", g.op("Add", variance, 1e-5)))


def blocks(count, quantized=False, spelled_out=False, seed=0):
    """A transformer's feed-forward blocks, each with a LayerNorm behind its residual sum."""
    g = Graph(opset=17, seed=seed)
    x = g.input(1, 4, WIDTH)
    for _ in range(count):
        hidden = g.op("Relu", dense(g, g.quant(x, 0.031, bits=8) if quantized else x, 2 * WIDTH))
        x = g.op("Add", x, dense(g, g.quant(hidden, 0.023, bits=8, signed=0) if quantized else hidden, WIDTH))
        if spelled_out:
            x = spelled_out_norm(g, x)
        else:
            x = g.op("LayerNormalization", x, g.random.uniform(0.8, 1.2, WIDTH), g.normal(WIDTH, size=0.1))
    return g.model(x)


DEEP_NETWORKS = {
    "chain of 22": functools.partial(chain, 22),
    "chain of 40": functools.partial(chain, 40),
    "8 blocks": functools.partial(blocks, 8),
    "12 blocks with spelled-out norms": functools.partial(blocks, 12, spelled_out=True),
    "12 quantized blocks": functools.partial(blocks, 12, quantized=True),
    "24 quantized blocks": functools.partial(blocks, 24, quantized=True),
}
