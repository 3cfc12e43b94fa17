"""The graph core: files, structure checks, the ModelWrapper exchange and the editor."""
