"""Engine files: a model with its options and its tuned kernels."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from . import _core
from ._arrays import PathLike, class_of
from ._core import Error, ReadLimits
from ._functions import DEFAULTS, Options, check_options, checked_limits, with_stored


def arguments_of(example: Any, names: Sequence[str]) -> list[_core.Tensor]:
    if isinstance(example, Mapping):
        if example.keys() != set(names):
            raise Error(f"an example has {', '.join(example)}, but the model takes {', '.join(names)}")
        example = tuple(example[name] for name in names)
    return [_core.tensor(array) for array in (example if isinstance(example, tuple) else (example,))]


def build(
    model: PathLike, *examples: Any, out: PathLike, limits: ReadLimits | None = None, **options: Unpack[Options]
) -> None:
    """Tunes a model for calls like the examples, and writes an engine file that `load` takes.

    An example is an array, a tuple of them, or a dict of them by name. With none, an engine file is built again for
    its own shapes.
    """
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"build needs the path of a model, but got a {class_of(model)}")
    check_options(options)
    limits = checked_limits(limits)
    graph = _core.Graph.inspect(model, limits)
    settings: dict[str, Any] = {**DEFAULTS, **with_stored(graph, options)}
    # Running any Python at all lets Ctrl-C end the tuning.
    report = settings.pop("on_progress") or (lambda done, total: None)
    calls = [arguments_of(example, [port.name for port in graph.inputs]) for example in examples]
    if not calls and graph.engine:
        calls = [list(map(_core.ones, shapes, (port.dtype for port in graph.inputs))) for shapes in graph.engine.shapes]
    _core.build_engine(model, out, calls, _core.Options(report, **settings), limits)


def unpack(engine: PathLike, folder: PathLike) -> Path:
    """Writes an engine file's model as it was given into an empty folder, and gives the ONNX file's path."""
    return Path(folder, _core.unpack_engine(engine, folder))
