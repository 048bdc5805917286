"""The arguments of `Model.generate`."""

import operator
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypedDict

from . import _core
from ._core import Port, Tensor


class DecoderNames(TypedDict, total=False):
    """A decoder's ports, where they do not have the names that exporters give them."""

    ids: str
    mask: str
    positions: str
    logits: str
    cache: Mapping[str, str]  # from each input to the output that is its next value


class GenerateOptions(TypedDict, total=False):
    """The keyword arguments of `generate` and `generate_stream`."""

    max_new_tokens: int
    temperature: float
    top_k: int | None
    top_p: float | None
    seed: int | None
    stop_tokens: Iterable[int] | int | None
    pad_token: int | None
    attention_mask: Any
    inputs: Mapping[str, Any] | None
    names: DecoderNames | None


def whole(name: str, value: Any, otherwise: int | None = None) -> Any:
    if value is None:
        return otherwise
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, but got {value!r}") from None
    if name == "seed":
        return number % 2**64
    return max(min(number, 2**63 - 1), -(2**63))


def real(name: str, value: Any, otherwise: float) -> float:
    if isinstance(value, str | bytes) or not (value is None or hasattr(value, "__float__")):
        raise TypeError(f"{name} must be a number, but got {value!r}")
    return otherwise if value is None else float(value)


def checked_names(names: DecoderNames | None) -> dict[str, Any]:
    given: dict[str, Any] = dict(names or {})
    if unknown := sorted(given.keys() - DecoderNames.__annotations__.keys()):
        raise TypeError(f"unknown name '{unknown[0]}': expected one of {', '.join(DecoderNames.__annotations__)}")
    return given | {"cache": dict(given.get("cache", {}))}


class Steps(Iterator[Tensor]):
    """Unlike a generator, it can go on after an error such as OutOfMemory."""

    def __init__(self, stream: _core.TokenStream, owner: object) -> None:
        self._stream, self._lock = stream, threading.Lock()
        self._owner = owner  # the engine holds the model's callbacks weakly

    def __next__(self) -> Tensor:
        with self._lock:
            tokens = self._stream.next()
        if tokens is None:
            raise StopIteration
        return tokens


def start(decoder: _core.Decoder, owner: object, ports: Iterable[Port], ids: Any, options: GenerateOptions) -> Steps:
    """The model's other inputs may be keyword arguments too."""
    rest: dict[str, Any] = {
        name: value for name, value in options.items() if name not in GenerateOptions.__annotations__
    }
    if unknown := sorted(rest.keys() - {port.name for port in ports}):
        known = ", ".join(GenerateOptions.__annotations__)
        raise TypeError(f"unknown option '{unknown[0]}': expected an input of the model, or one of {known}")
    arrays = {**(options.get("inputs") or {}), **rest}
    if options.get("attention_mask") is not None:
        arrays[""] = options["attention_mask"]
    stops = options.get("stop_tokens")
    listed = stops if isinstance(stops, Iterable) else () if stops is None else (stops,)
    stream = decoder.stream(
        [ids, *arrays.values()],
        list(arrays),
        whole("max_new_tokens", options.get("max_new_tokens"), 128),
        real("temperature", options.get("temperature"), 0),
        whole("top_k", options.get("top_k"), 0),
        real("top_p", options.get("top_p"), 1),
        whole("seed", options.get("seed")),
        [whole("a stop token", token) for token in listed],
        whole("pad_token", options.get("pad_token")),
    )
    return Steps(stream, owner)
