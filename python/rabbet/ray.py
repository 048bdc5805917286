"""Batch scoring on Ray Data, with `dataset.map_batches(Predictor, ...)`, and data-parallel training on Ray Train."""

import os
import sys
from collections.abc import Mapping

import numpy as np

from ._core import Device, TensorSpec
from ._functions import read_graph
from ._launcher import Run, train
from ._loading import Array, Source, load_source, positions, run_on_arrays

__all__ = ["Predictor", "Run", "train"]


class Predictor:
    """Adds a model's outputs to each batch as new columns, on the device that Ray gave this actor.

    `model` is a path that every node can read, or the model's bytes. `inputs` and `outputs` map the model's names to
    those of columns. An input that is left out reads its initializer, or else the column of its own name. With
    `outputs`, only those are kept. Each row gets the result that it would get alone: rows share a call only where
    that is proven.
    """

    def __init__(
        self,
        model: Source,
        *,
        inputs: Mapping[str, str] | None = None,
        outputs: Mapping[str, str] | None = None,
        batch_size: int | None = None,
        precision: str | None = None,
        tune: str | None = None,
    ) -> None:
        graph = read_graph(model, None)
        self.device = assigned_device()
        self.model = load_source(graph, self.device, precision, tune)

        inputs = inputs or {}
        positions(list(inputs), [port.name for port in (*self.model.inputs, *self.model.optional_inputs)], "input")
        self._sources = {port.name: port.name for port in self.model.inputs} | dict(inputs)
        if not self._sources:
            raise ValueError("the model has no input to read a column")

        names = [port.name for port in self.model.outputs]
        outputs = outputs or {name: name for name in names}
        self._wanted = positions(list(outputs), names, "output")
        self._new_columns = list(outputs.values())
        if len(set(self._new_columns)) < len(outputs):
            raise ValueError(f"two outputs have the same column: {dict(outputs)}")

        if batch_size is not None and batch_size < 1:
            raise ValueError(f"batch_size must be positive, not {batch_size}")
        declared = [port.shape[0] for port in self.model.inputs if port.shape]
        self._fixed_rows = next((size for size in declared if isinstance(size, int)), None)
        self._batch_size = batch_size
        self._most_rows = 1

    def __call__(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        if taken := [column for column in self._new_columns if column in batch]:
            raise ValueError(f"the batch already has a column {taken[0]!r}; name another with outputs={{...}}")
        feed = {name: _argument(batch, column, name) for name, column in self._sources.items()}
        count = len(next(iter(feed.values())))
        if count == 0:
            return {}
        # Every call has as many rows, so that a short batch needs no plan of its own.
        self._most_rows = max(self._most_rows, count)
        rows = step = self._fixed_rows or self._batch_size or self._most_rows
        specs = {name: TensorSpec((rows, *x.shape[1:])) for name, x in feed.items()}
        function, arguments = self.model._resolve((), specs)
        if not function._compiled.can_batch(arguments, self._fixed_rows or 1, self._wanted):
            rows, step = self._fixed_rows or 1, 1
        starts = range(0, count, step)
        pieces = [self._score({name: x[start : start + step] for name, x in feed.items()}, rows) for start in starts]
        scores = [np.concatenate(parts) if len(parts) > 1 else parts[0] for parts in zip(*pieces, strict=True)]
        return {**batch, **dict(zip(self._new_columns, scores, strict=True))}

    def _score(self, feed: dict[str, Array], rows: int) -> list[Array]:
        count = len(next(iter(feed.values())))
        if count < rows:
            # Copies of a real row are valid input, which zeros may not be.
            feed = {name: x[np.minimum(np.arange(rows), count - 1)] for name, x in feed.items()}
        results = run_on_arrays(self.model, feed, self._wanted)
        for column, result in zip(self._new_columns, results, strict=True):
            if result.shape[:1] != (rows,):
                raise ValueError(
                    f"the output for column {column!r} has shape {list(result.shape)}, not a row for each of "
                    f"{rows} rows; leave it out with outputs={{...}}"
                )
        return [result[:count] for result in results]


def assigned_device() -> Device:
    """Outside Ray, the best one. The CPU's share needs nothing here: Ray sets OMP_NUM_THREADS to it."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return Device("auto")
    gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
    if not gpus:
        return Device("cpu")
    # Ray narrows this variable to the actor's GPUs, unless it is told not to.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    index = visible.split(",").index(gpus[0]) if visible else gpus[0]
    return Device(f"cuda:{index}")


def _argument(batch: Mapping[str, Array], column: str, name: str) -> Array:
    if column not in batch:
        raise ValueError(f"input {name!r} needs a column {column!r}, but the batch has {list(batch)}")
    values = np.asarray(batch[column])
    if values.dtype == object and len(values):  # as Ray gives a column of lists
        if len(shapes := {np.shape(row) for row in values}) > 1:
            raise ValueError(f"the rows of column {column!r} differ in shape: {sorted(shapes)[:4]}")
        values = np.array(values.tolist())
    return values
