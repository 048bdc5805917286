"""Runs a group of requests on one model, in as few calls as give each request the result that it would get alone."""

import re

import numpy as np

from .._core import Error, OutOfMemory, TensorSpec
from .._functions import Model
from .._loading import Array
from .messages import Feed, Outcome, Refusal, rows_of

Answer = list[Array] | Refusal
# Error has one class for all causes. These are the words of a failure to build or to launch a kernel.
ENGINE_FAILURE = re.compile(
    r"nothing on \S+ can run it|was lost before|CUDA source does not compile"
    r"|(^|: )(cu[A-Z]|cu(dnn|blas|fft|solver)|libcu|NVRTC|oneDNN)"
)


def refusal_for(error: Exception, path: str) -> Refusal:
    """A new one, since a traceback would keep the tensors alive. The model's path is not for clients to see."""
    message = str(error).replace(f"{path}: ", "")
    if isinstance(error, Refusal):
        return Refusal(error.status, message)
    if isinstance(error, OutOfMemory | MemoryError):
        return Refusal(413, f"the request needs too much memory: {message}")
    if isinstance(error, Error) and not ENGINE_FAILURE.search(message):
        return Refusal(400, message)
    return Refusal(500, f"{type(error).__name__}: {message}")


def call_sizes(rows: int, most: int) -> list[int]:
    """Calls that cover so many rows. Each has `most` or a power of two, so few plans serve all counts of rows."""
    sizes = []
    while rows > 0:
        size = min(1 << (rows - 1).bit_length(), most)
        if 4 * rows < 3 * size:  # too much would be padding
            size = 1 << (rows.bit_length() - 1)
        sizes.append(size)
        rows -= size
    return sizes


class Runner:
    """For one thread."""

    def __init__(self, model: Model, path: str, max_batch: int, most_bytes: int) -> None:
        self._model, self._path, self._max_batch, self._most_bytes = model, path, max_batch, most_bytes
        self._calls = 0

    def warm_up(self, feed: Feed) -> None:
        """Builds the plans for such a request, alone and with others."""
        rows, outputs = rows_of(feed), tuple(range(len(self._model.outputs)))
        sizes = {size for count in range(self._max_batch + 1) for size in call_sizes(count, self._max_batch)}
        self._model.warm_up(**feed)
        if not (0 < rows <= self._max_batch and self._keeps_rows_apart(feed, rows, outputs)):
            return
        for size in sorted(sizes):
            try:
                if self._keeps_rows_apart(feed, size, outputs):
                    self._model.warm_up(**padded(feed, 0, size))
            except OutOfMemory:
                return  # a group of this size will be halved

    def run(self, feeds: list[Feed], wanted: tuple[int, ...]) -> Outcome:
        self._calls = 0
        answers = self._answer(feeds, wanted)
        return Outcome(answers, self._calls)

    def _answer(self, feeds: list[Feed], wanted: tuple[int, ...]) -> list[Answer]:
        try:
            shared = self._together(feeds, wanted)
        except Exception:
            if half := len(feeds) // 2:  # until the request at fault is alone
                return self._answer(feeds[:half], wanted) + self._answer(feeds[half:], wanted)
            shared = None
        return shared or [self._alone(feed, wanted) for feed in feeds]

    def _alone(self, feed: Feed, wanted: tuple[int, ...]) -> Answer:
        try:
            return self._call(feed, wanted)
        except Exception as error:
            self._model.device.synchronize()  # raises if the GPU is lost, which is no fault of the request
            return refusal_for(error, self._path)

    def _together(self, feeds: list[Feed], wanted: tuple[int, ...]) -> list[Answer] | None:
        """None without a proof. If a request and a call each keep their rows apart, any cut between rows is right."""
        counts = [rows_of(feed) for feed in feeds]
        if not all(0 < count <= self._max_batch for count in counts):
            return None
        sizes = call_sizes(sum(counts), self._max_batch)
        if len(feeds) == 1 and sizes == counts:
            return None
        if not all(self._keeps_rows_apart(feeds[0], rows, wanted) for rows in sorted({*counts, *sizes})):
            return None
        joined = {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
        pieces = [self._call(padded(joined, sum(sizes[:i]), size), wanted) for i, size in enumerate(sizes)]
        outputs = [np.concatenate(parts) if len(parts) > 1 else parts[0] for parts in zip(*pieces, strict=True)]
        ends = np.cumsum(counts)
        answers = [[output[end - count : end] for output in outputs] for count, end in zip(counts, ends, strict=True)]
        self._check_size(max(sum(x.nbytes for x in answer) for answer in answers))
        return list(answers)

    def _keeps_rows_apart(self, feed: Feed, rows: int, wanted: tuple[int, ...]) -> bool:
        specs = {name: TensorSpec((rows, *x.shape[1:])) for name, x in feed.items()}
        function, arguments = self._model._resolve((), specs)
        return function._compiled.can_batch(arguments, 1, wanted)

    def _call(self, feed: Feed, wanted: tuple[int, ...]) -> list[Array]:
        self._calls += 1
        results = self._model(**feed)
        self._model.device.synchronize()  # a GPU reports a bad index at the next wait, which must be this call's
        outputs = [(results if isinstance(results, tuple) else (results,))[position] for position in wanted]
        self._check_size(sum(x.size * np.dtype(x.dtype).itemsize for x in outputs))
        return [np.asarray(x).copy() for x in outputs]

    def _check_size(self, size: int) -> None:
        if size > self._most_bytes:
            raise Refusal(413, f"the outputs take {size} bytes, past the limit of {self._most_bytes}")


def padded(feed: Feed, start: int, rows: int) -> Feed:
    """So many rows from `start` on. Copies of the last one fill up: they are valid input, which zeros may not be."""
    if start + rows <= rows_of(feed):
        return {name: x[start : start + rows] for name, x in feed.items()}
    return {name: x.take(range(start, start + rows), axis=0, mode="clip") for name, x in feed.items()}
