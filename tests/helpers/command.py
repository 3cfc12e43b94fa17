"""Small models for the build command, and the files that it leaves."""

from tests.helpers.builder import Graph


def small(g=None, between=lambda g, x: x):
    g = g or Graph()
    return g.model(g.dense(g.quant(between(g, g.dense(g.quant(g.input(1, 8)), 4))), 2))


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
