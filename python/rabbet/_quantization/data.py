"""Checks the samples, and cuts or joins them into calls that fit the model. One call is in memory at a time."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from .._core import Error, Port
from .._functions import Model
from .._loading import Array, run_on_arrays
from .images import fixed_sizes
from .request import Request
from .sources import Sample

MOST_ROWS = 4  # in a call, since calibration holds the inputs of all layers at once
Feed = dict[str, Array]


@contextlib.contextmanager
def blaming(title: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(f"{title}: {error}") from None


@dataclass(frozen=True)
class Call:
    title: str
    feed: Feed

    def run(self, model: Model, outputs: Sequence[str] = (), more: Mapping[str, Array] | None = None) -> Feed:
        names = [port.name for port in model.outputs]
        taken = {port.name for port in (*model.inputs, *model.optional_inputs)}
        feed = {name: values for name, values in self.feed.items() if name in taken} | dict(more or {})
        with blaming(self.title):
            results = run_on_arrays(model, feed, [names.index(name) for name in outputs or names])
        return dict(zip(outputs or names, results, strict=True))


def rows_of(feed: Feed) -> int | None:
    """The size of the first axis, if all inputs agree on it."""
    sizes = {values.shape[:1] for values in feed.values()}
    return next(iter(sizes.pop()), None) if len(sizes) == 1 else None


def sliced(feed: Feed, start: int, count: int) -> Feed:
    return {name: values[start : start + count] for name, values in feed.items()}


def converted(title: str, values: Array, port: Port) -> Array:
    """NumPy writes f64 and i64 unless told otherwise. Rounding a float is harmless; changing a number is not."""
    sizes = fixed_sizes(port)
    if sizes is not None and (
        len(sizes) != values.ndim or any(size not in (None, got) for size, got in zip(sizes, values.shape, strict=True))
    ):
        raise Error(f"{title}: the shape {list(values.shape)} does not fit {port}")
    if values.dtype.kind in "OSUcMm" or values.dtype.names:
        raise Error(f"{title}: holds {values.dtype}, not numbers for {port}")
    if not np.isfinite(values).all():
        raise Error(f"{title}: holds NaN or an infinity for input '{port.name}'; calibration needs finite data")
    with np.errstate(all="ignore"):
        result = values.astype(port.dtype, order="C")
    if not (np.array_equal(result, values) if result.dtype.kind in "iub" else np.isfinite(result).all()):
        raise Error(f"{title}: holds {values.dtype} values that do not fit {port}")
    return result


class Calls:
    def __init__(self, samples: Sequence[Sample], model: Model, request: Request) -> None:
        """Reads everything once, so that a bad file shows before any long work."""
        self._samples = samples
        self._model = model
        self._request = request
        self._ports = {port.name: port for port in (*model.inputs, *model.optional_inputs)}
        firsts = {(fixed_sizes(port) or [None])[0] for port in model.inputs}
        self._fixed_rows = firsts.pop() if len(firsts) == 1 else None
        self._proofs: dict[str, bool] = {}  # by the shapes
        self._count = sum(1 for _ in self._calls(request.track("reading", samples)))

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Call]:
        return self._calls(iter(self._samples))

    def few(self, rows: int) -> list[Call]:
        """Calls with about so many rows in all, spread over the data."""
        count = min(len(self), max(1, rows // (rows_of(next(iter(self)).feed) or 1)))
        return list(itertools.islice(itertools.islice(self, 0, None, len(self) // count), count))

    def _calls(self, samples: Iterator[Sample]) -> Iterator[Call]:
        whole = (Call(sample.title, self._feed(sample)) for sample in samples)
        for call in self._joined(whole, self._fixed_rows) if self._fixed_rows else self._cut(whole):
            feed = {name: converted(call.title, values, self._ports[name]) for name, values in call.feed.items()}
            yield Call(call.title, feed)

    def _feed(self, sample: Sample) -> Feed:
        feed = sample.read(self._ports, self._request)
        for name, values in feed.items():
            if (shape := self._ports[name].shape) is not None and len(shape) == values.ndim + 1:
                feed[name] = values[None]
        if not any(values.size for values in feed.values()):
            raise Error(f"{sample.title}: is empty")
        rows = rows_of(feed) or 1
        for port in (port for port in self._model.inputs if port.name not in feed):
            sizes = fixed_sizes(port) or []
            if not port.name.startswith("past") or None not in sizes[1:]:
                raise Error(
                    f"{sample.title}: has nothing for input '{port.name}'; give each input by name, "
                    "as NAME=FILE, in .npz files or in dicts"
                )
            feed[port.name] = np.zeros([rows, *(size or 0 for size in sizes[1:])], port.dtype)  # an empty cache
        return feed

    def _cut(self, calls: Iterator[Call]) -> Iterator[Call]:
        for call in calls:
            rows = rows_of(call.feed) or 0
            if rows > MOST_ROWS and self._keeps_rows_apart(call):
                yield from (Call(call.title, sliced(call.feed, row, MOST_ROWS)) for row in range(0, rows, MOST_ROWS))
            else:
                yield call

    def _keeps_rows_apart(self, call: Call) -> bool:
        """The first axis may as well be time."""
        part = sliced(call.feed, 0, MOST_ROWS)
        if (key := repr({name: values.shape for name, values in part.items()})) not in self._proofs:
            arguments = [converted(call.title, part[port.name], port) for port in self._model.inputs]
            with blaming(call.title):
                self._proofs[key] = len(arguments) == len(part) and self._model.can_batch(*arguments)
        return self._proofs[key]

    def _joined(self, calls: Iterator[Call], size: int) -> Iterator[Call]:
        """For a fixed batch size. The last call repeats its rows to fill up."""
        pending: list[Call] = []

        def batch() -> Call:
            rows = list(itertools.islice(itertools.cycle(pending), size))
            pending.clear()
            title = ", ".join(dict.fromkeys(row.title for row in rows))
            if len({tuple((name, row.feed[name].shape) for name in sorted(row.feed)) for row in rows}) > 1:
                raise Error(f"{title}: differ in shape, so they cannot fill the model's batch of {size}")
            return Call(title, {name: np.concatenate([row.feed[name] for row in rows]) for name in rows[0].feed})

        for call in calls:
            if (count := rows_of(call.feed)) in (None, size):
                yield call
                continue
            for index in range(count or 0):
                pending.append(Call(call.title, sliced(call.feed, index, 1)))
                if len(pending) == size:
                    yield batch()
        if pending:
            yield batch()
