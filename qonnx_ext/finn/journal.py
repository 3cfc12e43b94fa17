"""What the build steps tell the user: on the console, and as records for the summary of `qonnx-ext build`."""

from __future__ import annotations

import contextlib
import enum
import sys
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from qonnx_ext.errors import ModelWarning
from qonnx_ext.verification import Report, StepVerifier


class Topic(enum.Enum):
    """What a message is about, which decides where the summary has it."""

    OTHER = "other"
    SHALLOW_FIFOS = "shallow FIFOs"  # the user's, which make the frame rate an upper bound
    FAULTY_RTL = "faulty RTL"  # that the user's files ask for, which the verdict does not cover
    VERIFICATION = "verification"
    PLACEMENT = "placement"
    SPEED = "speed"

    @property
    def has_own_section(self) -> bool:
        """Whether the summary says the same in a section, and so leaves the message out."""
        return self in (Topic.VERIFICATION, Topic.PLACEMENT, Topic.SPEED)


@dataclass(frozen=True)
class Message:
    text: str
    is_warning: bool = False
    topic: Topic = Topic.OTHER


@dataclass
class Journal:
    """The records of one build. Its steps share the verifier, which then runs each model only once."""

    verifier: StepVerifier
    messages: list[Message] = field(default_factory=list)
    verifications: dict[str, Report] = field(default_factory=dict)  # by the name of the step


_kept: ContextVar[Journal | None] = ContextVar("journal", default=None)


@contextlib.contextmanager
def keep_journal(samples: int | None = None) -> Iterator[Journal]:
    """Record what the steps inside the block say. Each is verified on this many samples."""
    journal = Journal(StepVerifier(samples))
    token = _kept.set(journal)
    try:
        yield journal
    finally:
        _kept.reset(token)


def current_journal(samples: int | None = None) -> Journal:
    """Return the journal that is being kept, or else one that nobody will read."""
    return _kept.get() or Journal(StepVerifier(samples))


def tell(message: str, topic: Topic = Topic.OTHER) -> None:
    current_journal().messages.append(Message(message, topic=topic))
    print(f"qonnx_ext: {message}")


def warn(message: str, topic: Topic = Topic.OTHER) -> None:
    warnings.warn(message, ModelWarning, stacklevel=3)
    current_journal().messages.append(Message(message, is_warning=True, topic=topic))
    if _kept.get() is None:  # FINN sends a step's warnings to its log, which nobody reads after a good build
        print(f"qonnx_ext: WARNING: {message}", file=sys.__stderr__)
