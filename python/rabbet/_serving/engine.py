"""What a replica is, apart from Ray: a model on a device, and the thread that calls it."""

import asyncio
import contextlib
import hashlib
import os
import time
from collections.abc import AsyncGenerator, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from .._core import Device, Error, ReadLimits, Stream
from .._functions import Model, load
from .messages import Feed, Outcome, Prompt, Refusal, Tokens
from .runner import Runner, refusal_for

TURN_S = 0.01  # a message through Ray takes longer than a small model's step


@dataclass
class Recipe:
    """How each replica loads and warms up the model."""

    path: str
    max_batch: int
    most_bytes: int
    options: dict[str, Any] = field(default_factory=dict)  # only the user's: an engine file has defaults of its own
    limits: dict[str, int] = field(default_factory=dict)
    shapes: dict[str, tuple[int, ...]] | None = None
    shapes_are_guessed: bool = False
    digests: dict[str, str] = field(default_factory=dict)  # of the model's files, as the command saw them

    def load(self, device: Device | None) -> Model:
        return load(self.path, device=device, limits=ReadLimits(**self.limits), **self.options)

    def note_files(self, model: Model) -> None:
        self.digests = {path: digest_of(path) for path in map(os.fsdecode, model._graph.files)}

    def check_files(self) -> None:
        """All replicas must have the same model, however late they start."""
        for path, digest in self.digests.items():
            if digest_of(path) != digest:
                raise Error(f"{path} is not the file that the server started with: restart the server to use it")


def digest_of(path: str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def take(steps: Iterator[int | Refusal], seconds: float) -> Tokens:
    """What comes within so long, but at least one unless there are no more."""
    tokens, end = [], time.monotonic() + seconds
    for step in steps:
        tokens.append(step)
        if time.monotonic() >= end:
            break
    return tokens


class Engine:
    def __init__(self, recipe: Recipe, device: Device) -> None:
        self._model, self._path = recipe.load(device), recipe.path
        recipe.check_files()
        self._runner = Runner(self._model, recipe.path, recipe.max_batch, recipe.most_bytes)
        self._thread = ThreadPoolExecutor(1)  # the same one throughout, since each has its own stream
        self._streams: list[Stream] = []  # idle ones, which keep their CUDA graphs
        self.warnings: list[str] = []
        self._thread.submit(self._warm_up, recipe).result()

    async def infer(self, feeds: list[Feed], wanted: tuple[int, ...]) -> Outcome:
        return await asyncio.wrap_future(self._thread.submit(self._runner.run, feeds, wanted))

    async def generate(self, prompt: Prompt) -> AsyncGenerator[Tokens, None]:
        """Generations and other requests take turns. The first token goes out at once."""
        steps = self._steps(prompt)
        turn = self._thread.submit(take, steps, 0)
        try:
            while tokens := await asyncio.wrap_future(turn):
                turn = self._thread.submit(take, steps, TURN_S)
                yield tokens
        finally:
            turn.cancel()
            self._thread.submit(steps.close)

    def _steps(self, prompt: Prompt) -> Generator[int | Refusal, None, None]:
        # On a GPU, a bad token id spoils all that is under way on its stream. So no two generations share one.
        stream = self._streams.pop() if self._streams else Stream(self._model.device)
        try:
            with stream:
                tokens = self._model.generate_stream(prompt.ids, **prompt.options)
            while True:
                with stream:
                    step = next(tokens, None)
                if step is None:
                    return
                yield int(step)
        except Exception as error:
            yield refusal_for(error, self._path)
        finally:
            with contextlib.suppress(Error):  # from a step that ran ahead, which nobody waits for
                stream.synchronize()
            self._streams.append(stream)

    def _warm_up(self, recipe: Recipe) -> None:
        list(self._steps(Prompt(np.ones((1, 1), np.int64), {"max_new_tokens": 2})))  # refused unless it is a decoder
        if recipe.shapes is None:
            return
        types = {port.name: np.dtype(port.dtype) for port in self._model.inputs}
        try:
            self._runner.warm_up({name: np.ones(shape, types[name]) for name, shape in recipe.shapes.items()})
        except Error as error:
            if not recipe.shapes_are_guessed:
                raise
            self.warnings.append(f"could not warm up; --shape and --max-batch say what for: {error}")
