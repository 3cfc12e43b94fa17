"""How a rewrite declines."""


class Refusal(Exception):
    """A rewrite cannot be shown to be right. The message says why, and the node stays as it is."""
