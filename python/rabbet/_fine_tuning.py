"""Training the weights of an ONNX model, and saving it with new ones."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from . import _core
from ._arrays import ArrayLike, PathLike, class_of
from ._core import Candidate, Device, Error, Port, ReadLimits, Tensor
from ._functions import Function, Options, Resolved, Source, bytes_of_model, check_options, checked_limits


def names_in(weights: object) -> tuple[str, ...]:
    if not isinstance(weights, Mapping) or not all(isinstance(name, str) for name in weights):
        raise TypeError(f"expected a dict of weights by name, as from weights(), but got a {class_of(weights)}")
    return tuple(weights)


class TrainableModel(Function):
    """An ONNX model that takes a dict of weights, and then its inputs in order or by name.

    A weight that the dict leaves out keeps the file's value. The options are those of `load`.
    """

    def __init__(self, path: Source, *, limits: ReadLimits | None = None, **options: Unpack[Options]) -> None:
        check_options(options)
        if isinstance(path, str | os.PathLike):
            self._graph = _core.TrainableGraph.load(path, checked_limits(limits))
        else:
            self._graph = _core.TrainableGraph.from_bytes(bytes_of_model(path), checked_limits(limits))
        self.device = options["device"] = Device(options.get("device") or "auto")
        self.inputs: tuple[Port, ...] = tuple(self._graph.inputs)
        self.outputs: tuple[Port, ...] = tuple(self._graph.outputs)
        self.trainable: tuple[str, ...] = tuple(self._graph.trainable)  # the weights that look like parameters
        self.frozen: tuple[str, ...] = tuple(self._graph.frozen)  # such as running statistics, masks and scalars
        self._names = [port.name for port in self.inputs]
        self._pins: list[Candidate] = []
        self._settings = self._configure(options)
        self._function_of(())  # refuses unsupported operators now

    def weights(self, names: Iterable[str] | None = None) -> dict[str, Tensor]:
        """Writable copies of the file's values, on the model's device. By default, of those in `trainable`."""
        if isinstance(names, str):
            raise TypeError(f"weights: expected a list of names, but got {names!r}")
        chosen = list(self.trainable if names is None else names)
        return dict(zip(chosen, self._graph.weights(chosen, self.device), strict=True))

    def save(self, path: PathLike, weights: Mapping[str, ArrayLike], *, external_data: bool | None = None) -> None:
        """Writes ONNX with these weights. After a failure or a crash, the old model is whole.

        By default, large tensors go to a file beside it if they came from one, or pass 2 GB.
        """
        self._graph.save(path, names_in(weights), list(weights.values()), external_data)

    def pin(self, candidate: Candidate) -> None:
        self._pins.append(candidate)
        for function in list(self._variants.values()):
            function.pin(candidate)

    def __repr__(self) -> str:
        return f"<TrainableModel on {self.device}: {list(self.inputs)} -> {list(self.outputs)}>"

    def _resolve(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> Resolved:
        weights, *inputs = arguments or (None,)
        function = self._function_of(names_in(weights))
        rest = self._names[len(inputs) :]
        if len(inputs) > len(self._names) or named.keys() != set(rest):
            given = ", ".join([f"{len(inputs)} in order", *named])
            raise Error(f"after its weights the model takes {', '.join(self._names) or 'nothing'}, but got {given}")
        return function, (*weights.values(), *inputs, *[named[name] for name in rest])

    def _function_of(self, names: tuple[str, ...]) -> Function:
        def make() -> Function:
            function = Function.__new__(Function)
            function._compiled = self._graph.compile(names, self._settings)
            for candidate in self._pins:
                function.pin(candidate)
            return function

        return self._variant(names, make)
