"""What the session, the ONNX back end and the Ray predictor share: a model from a path or from bytes, on arrays."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._arrays import PathLike
from ._core import Device, Error, ReadLimits
from ._functions import Model, load

Array = NDArray[Any]
Source = PathLike | bytes


def load_source(source: Source, device: Device, precision: str, tune: str, limits: ReadLimits | None = None) -> Model:
    if not isinstance(source, bytes):
        return load(source, device=device, precision=precision, tune=tune, limits=limits)
    # In a folder of its own, the model finds no external data by accident.
    with tempfile.TemporaryDirectory(prefix="rabbet-") as folder:
        path = Path(folder, "model.onnx")
        path.write_bytes(source)
        try:
            return load_source(path, device, precision, tune, limits)
        except Error as error:
            message = str(error).replace(str(path), "the model's bytes").replace(f"{folder}/", "")
            raise type(error)(message) from None


def run_on_arrays(model: Model, feed: Mapping[str, Any], wanted: Sequence[int]) -> list[Array]:
    """The outputs at these positions, as row-major arrays that share memory with nothing."""
    results = model(**feed)
    outputs = results if isinstance(results, tuple) else (results,)
    return [np.asarray(outputs[index]).copy() for index in wanted]


def positions(names: Sequence[str], known: Sequence[str], kind: str) -> list[int]:
    """Where each name stands among the model's inputs or outputs."""
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"the model has no {kind} {unknown[0]!r}; its {kind}s are {list(known)}")
    return [known.index(name) for name in names]
