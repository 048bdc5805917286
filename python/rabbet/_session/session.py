"""InferenceSession."""

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _core
from .._arrays import class_of, exact_array
from .._core import Device, Error, Port, ReadLimits, Stream, Tensor
from .._functions import read_graph
from .._loading import Array, Source, load_source, positions
from .._warnings import warn
from .binding import IOBinding
from .options import NO_CPU, NO_WAIT, SHRINK, RunOptions, SessionOptions
from .providers import CPU, Provider, ProviderOptions, choose
from .streams import ordered, running_on
from .values import TYPE_NAMES, InvalidArgument, OrtValue, checked


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. A free size is its name, or None."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """An ONNX model, from a path or from bytes, on the first of `providers` that works."""

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[ProviderOptions] | None = None,
        *,
        precision: str | None = None,
        tune: str | None = None,
        limits: ReadLimits | None = None,
        disabled_optimizers: Iterable[str] | None = None,  # onnxruntime's, of which Rabbet runs none
        enable_fallback: bool = True,
        read_config_from_model: bool = False,  # options of onnxruntime's engine
    ) -> None:
        if isinstance(sess_options, Sequence):
            raise TypeError(f"the second argument is sess_options: write providers={sess_options!r}")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options must be Rabbet's SessionOptions, but got a {class_of(sess_options)}")
        self._options = copy.deepcopy(sess_options) or SessionOptions()
        if self._options.use_deterministic_compute:  # timings would choose the kernels, whose sums round differently
            if tune not in (None, "off"):
                raise ValueError(f"tune={tune!r} contradicts use_deterministic_compute")
            tune = "off"
        # Libraries read `_model_path`, as onnxruntime names it.
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._source, self._precision, self._tune, self._limits = path_or_bytes, precision, tune, limits
        self.set_providers(providers, provider_options)

    def set_providers(
        self, providers: Sequence[Provider] | None = None, provider_options: Sequence[ProviderOptions] | None = None
    ) -> None:
        """Loads the model again. If that fails, the session stays as it was."""
        graph = read_graph(self._source, self._limits)
        choice = choose(providers, provider_options)
        device, handle = choice.device, choice.user_stream()
        if device.kind == "cpu":
            _check_cpu_options(self._options)
        user_stream = Stream.wrap(handle, device) if handle else None
        precision = choice.precision(self._precision)
        self._model = load_source(graph, device, precision, self._tune)
        self._user_stream = user_stream
        self._provider_options = choice.report(self._model._options.get("precision"))
        ports = (*self._model.inputs, *self._model.optional_inputs)
        self._input_names = [port.name for port in self._model.inputs]
        self._feedable_names = dict.fromkeys(port.name for port in ports)
        self._scalar_names = [port.name for port in ports if port.shape is not None and not port.shape]
        self._output_names = [port.name for port in self._model.outputs]
        self._fixed_sizes = [
            (port.name, axis, self._options._sizes[size])
            for port in ports
            for axis, size in enumerate(port.shape or ())
            if size in self._options._sizes
        ]

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Array]:
        """The named outputs, or all of them. The arrays are the caller's."""
        feed = self._feed(
            input_feed, lambda value: value._tensor if isinstance(value, OrtValue) else exact_array(value)
        )
        with self._running(feed, run_options):
            return [np.asarray(result).copy() for result in self._compute(feed, output_names)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Array], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs on another thread, and then calls `callback(results, user_data, error)`. Success has the error ""."""
        feed = self._feed(input_feed, lambda value: value.numpy() if isinstance(value, OrtValue) else value)
        self._check_feed(feed)

        def finish(run: Future[list[Array]]) -> None:
            error = run.exception()
            callback([] if error else run.result(), user_data, str(error or ""))

        _background(os.getpid()).submit(self.run, output_names, feed, run_options).add_done_callback(finish)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """As in onnxruntime, the results are on the CPU."""
        feed = self._feed(input_dict_ort_values, lambda value: checked(value)._tensor)
        with self._running(feed, run_options):
            return [OrtValue(_core.contiguous(result).to("cpu")) for result in self._compute(feed, output_names)]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if iobinding._session is not self:
            raise InvalidArgument("this IOBinding belongs to another session")
        iobinding._run(run_options)

    def get_inputs(self) -> list[NodeArg]:
        return self._describe(self._model.inputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that a feed may leave out."""
        return self._describe(self._model.optional_inputs)

    def get_outputs(self) -> list[NodeArg]:
        return self._describe(self._model.outputs)

    def get_modelmeta(self) -> ModelMetadata:
        facts = self._model.metadata
        return ModelMetadata(
            facts.producer_name,
            facts.graph_name,
            facts.domain,
            facts.description,
            facts.graph_description,
            2**63 - 1 if facts.version is None else facts.version,  # onnxruntime's mark for none
            dict(facts.properties),
        )

    def get_providers(self) -> list[str]:
        """The whole model runs on the first. As in onnxruntime, the CPU's is always listed."""
        return list(self._provider_options)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return copy.deepcopy(self._provider_options)

    def get_session_options(self) -> SessionOptions:
        return copy.deepcopy(self._options)

    def disable_fallback(self) -> None:
        """Changes nothing: a run that fails is never tried again on another provider."""

    def enable_fallback(self) -> None:
        """The same."""

    def _describe(self, ports: Iterable[Port]) -> list[NodeArg]:
        sizes: Mapping[Any, int] = self._options._sizes
        return [
            NodeArg(port.name, TYPE_NAMES[port.dtype], [sizes.get(size, size) for size in port.shape or ()])
            for port in ports
        ]

    def _feed(self, given: Mapping[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
        if not isinstance(given, Mapping):
            raise TypeError(f"the feed must be a dict of {self._input_names}, but got a {class_of(given)}")
        return {name: convert(value) for name, value in given.items()}

    def _check_inputs(self, names: Iterable[str]) -> None:
        if unknown := [name for name in names if name not in self._feedable_names]:
            raise InvalidArgument(f"the model has no input {unknown[0]!r}; its inputs are {self._input_names}")

    def _check_feed(self, feed: Mapping[str, Any]) -> None:
        if missing := [name for name in self._input_names if name not in feed]:
            raise InvalidArgument(f"the feed lacks the inputs {missing}; it has {list(feed)}")
        self._check_inputs(feed)
        for name, axis, size in self._fixed_sizes:
            if name in feed and (shape := np.shape(feed[name]))[axis : axis + 1] != (size,):
                raise InvalidArgument(f"input {name!r} is {list(shape)}, but the options fix axis {axis} at {size}")

    def _positions(self, output_names: Sequence[str] | None) -> list[int]:
        if isinstance(output_names, str):
            raise TypeError(f"output_names must be a list, such as [{output_names!r}]")
        try:
            return positions(output_names or self._output_names, self._output_names, "output")
        except ValueError as error:
            raise InvalidArgument(str(error)) from None

    @contextlib.contextmanager
    def _running(
        self, feed: Mapping[str, Any], options: RunOptions | None, written: Iterable[Device] = ()
    ) -> Iterator[None]:
        """Encloses each kind of run."""
        if not isinstance(options, RunOptions | None):
            raise TypeError(f"run_options must be Rabbet's RunOptions, but got a {class_of(options)}")
        if options and options.terminate:
            raise Error("the run was refused, since its RunOptions have terminate set")
        self._check_feed(feed)
        entries, device = options._entries if options else {}, self._model.device
        touched = {*written, *(value.device for value in feed.values() if isinstance(value, Tensor))}
        # A feed of NumPy arrays has nothing to do with the caller's streams.
        order = ordered({device, *touched}, self._user_stream, wait=entries.get(NO_WAIT) != "1") if touched else None
        with order or contextlib.nullcontext(), running_on(device):
            yield
        if ("cpu:0" if device.kind == "cpu" else f"gpu:{device.index}") in entries.get(SHRINK, "").split(";"):
            device.trim_memory()

    def _compute(self, feed: Mapping[str, Any], output_names: Sequence[str] | None) -> list[Tensor]:
        wanted = self._positions(output_names)
        # onnxruntime takes any shape for a scalar, and callers often give it one axis.
        scalars = {name: _as_scalar(feed[name]) for name in self._scalar_names if name in feed}
        results = self._model(**{**feed, **scalars})
        outputs = results if isinstance(results, tuple) else (results,)
        return [outputs[index] for index in wanted]


@functools.cache  # for each process, since a fork leaves the threads behind
def _background(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="rabbet")


def _as_scalar(value: Any) -> Any:
    if not isinstance(value, Tensor | np.ndarray) or value.size != 1:
        return value
    return _core.reshape(value, []) if isinstance(value, Tensor) else value.reshape(())


def _check_cpu_options(options: SessionOptions) -> None:
    if options._entries.get(NO_CPU) == "1":
        raise Error(f"the model would run on the {CPU}, which {NO_CPU} forbids")
    asked, used = options.intra_op_num_threads, Device("cpu").properties.processors
    if asked not in (0, used):
        warn(f"intra_op_num_threads={asked} has no effect: Rabbet uses {used}, which OMP_NUM_THREADS sets".encode())
