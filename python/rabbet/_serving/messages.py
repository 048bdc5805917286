"""What passes between the HTTP side and a replica."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any, Protocol

from .._loading import Array

Feed = dict[str, Array]


class Refusal(Exception):
    """Ends one request with an HTTP status, and a message for its client."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status, self.message = status, message

    def __str__(self) -> str:
        return self.message


Tokens = list[int | Refusal]


class ReplicaLost(Refusal):
    """Another replica may do better."""


@dataclass
class Outcome:
    answers: list[list[Array] | Refusal]  # for each request
    calls: int  # of the model


@dataclass
class Prompt:
    ids: Array
    options: dict[str, Any]  # of `Model.generate_stream`


class Backend(Protocol):
    async def infer(self, feeds: list[Feed], wanted: tuple[int, ...]) -> Outcome:
        """The outputs at these positions, for feeds of one `kind_of`."""

    def generate(self, prompt: Prompt) -> AsyncGenerator[Tokens, None]:
        """Some tokens at a time. Closing it stops the generation. A refusal comes last."""


def rows_of(feed: Feed) -> int:
    """The size of the first axis that all inputs share, or 0."""
    sizes = {x.shape[0] if x.ndim else 0 for x in feed.values()}
    return sizes.pop() if len(sizes) == 1 else 0


def kind_of(feed: Feed) -> tuple[object, ...]:
    """Equal for feeds that differ only in their rows."""
    return tuple(sorted((name, x.shape[1:]) for name, x in feed.items()))
