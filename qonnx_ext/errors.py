"""The exceptions and the one warning that users meet."""


def printable(text: str) -> str:
    """Spell control characters out, so that a name from a model cannot steer a terminal or break a page."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


class ModelError(ValueError):
    """A model, file or option is unusable. The message is one line that names the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(" ".join(message.split())))


class InternalError(RuntimeError):
    """A bug in qonnx_ext, and no fault of the model. `__cause__` is the original exception."""


class ModelWarning(UserWarning):
    """Part of a model was left as it is, or something was assumed about it."""
