"""What the session, the ONNX back end and the Ray predictor share: a model from a path or from bytes, on arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._arrays import PathLike
from ._core import Device, Graph
from ._functions import Model, load

Array = NDArray[Any]
Source = PathLike | bytes


def load_source(source: Graph, device: Device, precision: str | None, tune: str | None) -> Model:
    """None leaves an option to an engine file, or at its default."""
    given: dict[str, Any] = {
        name: value for name, value in [("precision", precision), ("tune", tune)] if value is not None
    }
    return load(source, device=device, **given)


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
