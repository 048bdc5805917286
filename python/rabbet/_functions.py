"""Compiled functions and models."""

import contextlib
import functools
import inspect
import os
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import (
    Any,
    Literal,
    NoReturn,
    Protocol,
    SupportsIndex,
    TypeAlias,
    TypedDict,
    Unpack,
    cast,
    overload,
    runtime_checkable,
)

import numpy as np

from . import _core, _decoding
from ._arguments import Arguments
from ._arrays import ArrayLike, PathLike, class_of, needs_native_copy
from ._core import Candidate, Device, EngineInfo, Error, Explanation, Metadata, Port, ReadLimits, Tensor, tensor
from ._decoding import GenerateOptions
from ._trees import ARRAY, array_types, flatten, is_array, rebuild, settings_in

Body: TypeAlias = Callable[..., Any]
Resolved: TypeAlias = tuple["Function", tuple[Any, ...]]  # what runs a call, and its arrays in order


@runtime_checkable
class Message(Protocol):
    """An onnx.ModelProto, without importing onnx."""

    def SerializeToString(self) -> bytes: ...


Source: TypeAlias = PathLike | bytes | bytearray | memoryview | Message | _core.Graph


class Options(TypedDict, total=False):
    """The keyword arguments of `compile` and `load`."""

    device: Device | str | None
    precision: Literal["f32", "tf32", "f16", "bf16"] | str
    tune: Literal["off", "quick", "full"] | str
    workspace_limit: int | None
    providers: Sequence[str]
    libraries: bool
    keep_f32: Sequence[str]
    on_progress: Callable[[int, int], object] | None


MOST_VARIANTS = 64

DEFAULTS: Options = {
    "device": None,
    "precision": "f32",
    "tune": "quick",
    "workspace_limit": None,
    "providers": (),
    "libraries": True,
    "keep_f32": (),
    "on_progress": None,
}


def check_options(options: Options) -> None:
    """The extension checks the values, but would not say which one has the wrong type."""
    if unknown := sorted(options.keys() - DEFAULTS.keys()):
        raise TypeError(f"unknown option '{unknown[0]}': expected one of {', '.join(DEFAULTS)}")
    for name, value in options.items():
        match name:
            case "precision" | "tune" if not isinstance(value, str):
                expected = f"a string, such as {DEFAULTS.get(name)!r}"
            case "providers" | "keep_f32" if isinstance(value, str) or not isinstance(value, Sequence):
                expected = "a list of names"
            case "workspace_limit" if value is not None and (not isinstance(value, SupportsIndex) or int(value) < 0):
                expected = "a whole number of bytes"
            case "libraries" if not isinstance(value, bool):
                expected = "True or False"
            case "on_progress" if value is not None and not callable(value):
                expected = "a function"
            case _:
                continue
        raise TypeError(f"{name} must be {expected}, but got {value!r}")


def weakly(method: Callable[..., object]) -> Callable[..., object]:
    """For the engine to hold: the collector cannot see its references, so a cycle through one would never go."""
    reference = weakref.WeakMethod(method)

    def call(*arguments: object) -> object:
        if (alive := reference()) is None:
            raise Error("the compiled function was deleted before it ran")
        return alive(*arguments)

    return call


def refuse_result(value: object) -> None:
    if value is not None:
        raise TypeError(f"a compiled function must return tensors, but gave a {class_of(value)}")


def specs_of(arrays: Sequence[Any]) -> list[_core.TensorSpec]:
    return [_core.TensorSpec(tuple(array.shape), array.dtype) for array in arrays]


class Binding:
    """A plan recorded for the caller's own buffers. A call reads the inputs as they are and overwrites the outputs."""

    def __init__(self, function: "Function", inputs: Sequence[Any], outputs: Sequence[ArrayLike]) -> None:
        self._function, self._inputs = function, tuple(inputs)
        self._outputs = tuple(outputs) if isinstance(outputs, list) else outputs
        self._record()

    def _record(self) -> None:
        variant, arrays = self._function._resolve(self._inputs, {})
        if any(isinstance(array, Sequence) or needs_native_copy(array) for array in arrays):
            raise Error("bind: a list, or a misaligned, byte-swapped, bf16 or f8 NumPy array, cannot be read in place")
        self._binding = variant._compiled.bind(arrays, self._outputs)
        self._variant = variant  # the engine holds its body weakly
        # Each call takes these again, to follow their library's stream.
        self._foreign = [array for array in [*arrays, *self._outputs] if not isinstance(array, Tensor)]
        holders = [given for given in self._inputs if not is_array(given)]
        self._settings = [(read, read()) for holder in holders for read in settings_in(holder)]

    def __call__(self) -> None:
        for read, value in self._settings:  # the plan holds these as constants
            if read() is not value:
                self._record()
                break
        self._binding.run(self._foreign)


class Function:
    """The first call with new shapes, layouts or another device builds a plan, and later calls replay that."""

    _compiled: _core.Compiled
    _body: Body
    _count: int | None = None  # of arguments that need no second look
    _gives_tuple: bool | None = None  # even for fewer than two results
    _nesting: Any = None  # of results in dicts, dataclasses or further lists

    def __init__(self, body: Body, **options: Unpack[Options]) -> None:
        if not callable(body):
            raise TypeError(f"compile needs a function, but got a {class_of(body)}")
        functools.update_wrapper(self, body, updated=())
        self._body = body
        self._methods: dict[int, Function] = {}  # by the id of the instance
        self._compiled = _core.Compiled.from_body(weakly(self._trace), self._configure(options))

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        """One result comes alone, and several as a tuple. They are new tensors, which no later call changes."""
        function = self
        if named or len(arguments) != self._count:
            function, arguments = self._resolve(arguments, named)
        return function._packed(function._compiled.run(arguments))

    def __get__(self, instance: object, owner: type | None = None) -> "Function":
        """As a method, it has plans for each instance, whose attributes they capture."""
        if instance is None or not inspect.isfunction(getattr(self, "_body", None)):
            return self
        if id(instance) not in self._methods:
            body, methods, key = self._body, self._methods, id(instance)
            reference = weakref.ref(instance, lambda _: methods.pop(key, None))

            def method(*arguments: Any, **named: Any) -> Any:
                return body(reference(), *arguments, **named)

            functools.update_wrapper(method, body)
            method.__dict__["__signature__"] = inspect.signature(types.MethodType(body, instance))
            methods.setdefault(key, Function(method, **self._options))
        return Method(self._methods[id(instance)], instance)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a model or a compiled function cannot be pickled or copied: make one in each process")

    def warm_up(self, /, *arguments: Any, **named: Any) -> None:
        """Builds and tunes the plan for such arguments."""
        function, arrays = self._resolve(arguments, named)
        function._compiled.warm_up(arrays)

    def explain(self, /, *arguments: Any, **named: Any) -> Explanation:
        """The plan that a call would use."""
        function, arrays = self._resolve(arguments, named)
        return function._compiled.explain(arrays)

    def profile(self, /, *arguments: Any, **named: Any) -> Explanation:
        """The same, with each step timed alone."""
        function, arrays = self._resolve(arguments, named)
        return function._compiled.profile(arrays)

    def predict(self, /, *arguments: Any, target: str) -> Explanation:
        """The likely plan on "cpu" or a GPU such as "sm_90", which need not be present. Takes arrays or TensorSpecs."""
        function, arrays = self._resolve(arguments, {})
        return function._compiled.predict(specs_of(arrays), target)

    def can_batch(self, /, *arguments: Any, rows: int = 1) -> bool:
        """Whether it is proven that any `rows` neighbours along axis 0 get the results which they would get alone."""
        function, arrays = self._resolve(arguments, {})
        return function._compiled.can_batch(specs_of(arrays), rows, [])

    def bind(self, inputs: Sequence[Any], outputs: Sequence[ArrayLike]) -> Binding:
        return Binding(self, inputs, outputs)

    def pin(self, candidate: Candidate) -> None:
        """From now on, uses this candidate from `explain` for its step."""
        self._compiled.pin(candidate)

    def _configure(self, options: Options) -> _core.Options:
        check_options(options)
        settings: dict[str, Any] = {**DEFAULTS, **options}
        self._options = options
        self._variants: dict[Hashable, Function] = {}  # the one used last comes last
        self._variants_lock = threading.Lock()
        self._on_progress = settings.pop("on_progress")
        return _core.Options(weakly(self._report), **settings)

    def _report(self, done: int, total: int) -> None:
        """Running any Python at all lets Ctrl-C end the tuning."""
        if self._on_progress is not None:
            self._on_progress(done, total)

    def _trace(self, arguments: list[Tensor]) -> Sequence[Tensor]:
        returned = self._body(*arguments)
        results: list[Tensor] = []
        structure = flatten(returned, results, refuse_result)
        for result in results:
            if not isinstance(result, Tensor):
                refuse_result(result)
        is_tuple = isinstance(returned, tuple | list)
        is_flat = all(part is ARRAY for part in structure[2]) if is_tuple else returned is None or structure is ARRAY
        nesting = None if is_flat else structure
        if self.__dict__.setdefault("_nesting", nesting) != nesting:
            raise TypeError("a compiled function must nest its results in the same way for every shape")
        if len(results) < 2:
            if self._gives_tuple not in (None, is_tuple):
                raise TypeError("a compiled function must wrap a lone result in a tuple for every shape, or for none")
            self._gives_tuple = is_tuple
        return results

    def _resolve(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> Resolved:
        if named:
            with contextlib.suppress(ValueError):  # Rabbet's own operations have no signature to inspect
                bound = inspect.signature(self._body).bind(*arguments, **named)
                arguments, named = bound.args, bound.kwargs
        if not named and (array_types.issuperset(map(type, arguments)) or all(map(is_array, arguments))):
            return self, arguments
        given = Arguments(arguments, named)

        def make() -> Function:
            variant = Function.__new__(Function)
            variant._body = given.fixed_in(self._body)
            variant._compiled = self._compiled.variant(weakly(variant._trace))
            return variant

        return self._variant(given.key, make), given.arrays

    def _variant(self, key: Hashable, make: Callable[[], "Function"]) -> "Function":
        variant = self._variants.get(key) or make()
        with self._variants_lock:
            variant = self._variants[key] = self._variants.pop(key, variant)
            if len(self._variants) > MOST_VARIANTS:
                del self._variants[next(iter(self._variants))]
        return variant

    def _packed(self, results: list[Tensor]) -> Any:
        if self._nesting is not None:
            return rebuild(self._nesting, iter(results))
        if self._gives_tuple or len(results) > 1:
            return tuple(results)
        return results[0] if results else None


class Method(Function):
    """An instance's function, which shares its state and keeps the instance alive."""

    __slots__ = ("_instance",)

    def __init__(self, function: Function, instance: object) -> None:
        self.__dict__ = function.__dict__
        self._instance = instance

    def __get__(self, instance: object, owner: type | None = None) -> Function:
        return self


def checked_limits(limits: ReadLimits | None) -> ReadLimits:
    if not isinstance(limits, ReadLimits | None):
        raise TypeError(f"limits must be a ReadLimits, but got {limits!r}")
    return limits or ReadLimits()


def read_graph(source: Source, limits: ReadLimits | None) -> _core.Graph:
    """Call it before choosing a device, since an engine file's GPU needs no compiler."""
    limits = checked_limits(limits)
    if isinstance(source, _core.Graph):
        return source
    if isinstance(source, str | os.PathLike):
        return _core.Graph.load(source, limits)
    return _core.Graph.from_bytes(bytes_of_model(source), limits)


def bytes_of_model(source: object) -> bytes:
    if isinstance(source, Message) and type(source).__name__ == "ModelProto":
        source = source.SerializeToString()
    if not isinstance(source, bytes | bytearray | memoryview):
        raise TypeError(f"expected a model's path, its bytes or an onnx.ModelProto, but got a {class_of(source)}")
    return bytes(source)


def with_stored(graph: _core.Graph, options: Options) -> Options:
    """An engine file's options stand for those that are not given."""
    return cast(Options, {**(graph.engine.options if graph.engine else {}), **options})


class Model(Function):
    """An ONNX model, which takes its inputs in order or by name. With no device, it runs where they are."""

    def __init__(self, path: Source, *, limits: ReadLimits | None = None, **options: Unpack[Options]) -> None:
        check_options(options)
        graph = read_graph(path, limits)
        options = with_stored(graph, options)
        place = options.get("device", "auto")
        self._device = options["device"] = None if place is None else Device(place)
        self._settings = self._configure(options)
        self._pins: list[Candidate] = []
        self._decoders: dict[str, _core.Decoder] = {}  # by the names of their ports
        self._compile(graph, self._settings)

    def _compile(self, graph: _core.Graph, settings: _core.Options) -> None:
        self._graph = graph
        self.inputs: tuple[Port, ...] = tuple(graph.inputs)
        self.optional_inputs: tuple[Port, ...] = tuple(graph.optional_inputs)  # an initializer is their default
        self.outputs: tuple[Port, ...] = tuple(graph.outputs)
        self._names = [port.name for port in self.inputs]
        self._optional_names = frozenset(port.name for port in self.optional_inputs)
        self._count = len(self.inputs)
        self._compiled = _core.Compiled.from_graph(graph, settings)

    def pin(self, candidate: Candidate) -> None:
        self._pins.append(candidate)
        for function in [self, *self._variants.values()]:
            function._compiled.pin(candidate)

    def generate(self, ids: Any, **options: Unpack[GenerateOptions]) -> Tensor:
        """The tokens that follow prompts [batch, length], as [batch, new] on the CPU. Greedy unless temperature > 0."""
        steps = [np.asarray(tokens) for tokens in self.generate_stream(ids, **options)]
        return tensor(np.stack(steps, axis=1) if steps else np.empty((*(np.shape(ids)[:-1] or (1,)), 0), np.int64))

    def generate_stream(self, ids: Any, **options: Unpack[GenerateOptions]) -> Iterator[Tensor]:
        """The same, one step at a time: each is [batch]."""
        names = _decoding.checked_names(options.get("names"))
        if repr(names) not in self._decoders:
            self._decoders.setdefault(repr(names), _core.Decoder(self._graph, self._settings, **names))
        return _decoding.start(self._decoders[repr(names)], self, self.inputs, ids, options)

    @property
    def metadata(self) -> Metadata:
        return self._graph.metadata

    @property
    def engine(self) -> EngineInfo | None:
        """What it was built with, if it is from an engine file."""
        return self._graph.engine

    @property
    def device(self) -> Device:
        if self._device is None:
            raise Error("this model was loaded with device=None, and runs wherever its arguments are")
        return self._device

    def __repr__(self) -> str:
        return f"<Model on {self._device or 'any device'}: {list(self.inputs)} -> {list(self.outputs)}>"

    def _resolve(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> Resolved:
        rest = self._names[len(arguments) :]
        if len(arguments) > len(self._names):
            fault = f"{len(arguments)} inputs were given"
        elif extra := [name for name in named if name not in rest and name not in self._optional_names]:
            fault = f"input '{extra[0]}' " + ("was given twice" if extra[0] in self._names else "is unknown")
        elif missing := [name for name in rest if name not in named]:
            fault = f"input '{missing[0]}' is missing"
        elif overridden := self._optional_names.intersection(named):
            variant = cast(Model, self._variant(overridden, lambda: self._with_inputs(overridden)))
            given = dict(zip(self._names, arguments, strict=False)) | named
            return variant, tuple(given[name] for name in variant._names)
        else:
            return self, (*arguments, *[named[name] for name in rest])
        raise Error(f"{fault}: the model takes {', '.join(self._names) or 'none'}")

    def _with_inputs(self, names: frozenset[str]) -> "Model":
        variant = Model.__new__(Model)
        variant._compile(self._graph.with_inputs(list(names)), self._settings)
        for candidate in self._pins:
            variant._compiled.pin(candidate)
        return variant


def load(path: Source, *, limits: ReadLimits | None = None, **options: Unpack[Options]) -> Model:
    """Compiles an ONNX or engine file, its bytes, or an onnx.ModelProto.

    The defaults are device="auto", and an engine file's own options or else precision="f32" and tune="quick".
    """
    return Model(path, limits=limits, **options)


@overload
def compile(body: Body, /, **options: Unpack[Options]) -> Function: ...
@overload
def compile(**options: Unpack[Options]) -> Callable[[Body], Function]: ...
def compile(body: Body | None = None, /, **options: Unpack[Options]) -> Function | Callable[[Body], Function]:
    """Compiles a function of tensors that returns tensors or nothing. Both may be nested. Use it as a decorator."""
    return functools.partial(Function, **options) if body is None else Function(body, **options)


@contextlib.contextmanager
def label(name: str) -> Iterator[None]:
    """Names this thread's operations, for `explain` and `finite_check`."""
    _core.enter_label(name)
    try:
        yield
    finally:
        _core.leave_scope()


@contextlib.contextmanager
def finite_check() -> Iterator[None]:
    """The first operation on this thread that gives NaN or an infinity raises an Error that names it."""
    _core.enter_finite_check()
    try:
        yield
    finally:
        _core.leave_scope()
