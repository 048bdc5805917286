"""The bodies of the Open Inference Protocol, and of Triton's routes for generation."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._functions import Model
from .._loading import Array
from . import tensors
from .messages import Feed, Prompt, Refusal
from .tensors import brief

VERSION = "1"
JSON_LENGTH = "inference-header-content-length"

# JSON costs many times its length in memory, and holds up other requests while it is parsed.
JSON_SHARE = 4
BYTES_A_JSON_VALUE = 16
LONGEST_ID = 1024  # each event of a stream repeats it
MOST_STOP_TOKENS = 1024  # other requests wait while a replica reads them

KINDS = {
    dict: "an object",
    list: "a list",
    str: "a string",
    bool: "true or false",
    int: "an integer",
    float: "a number",
}
SAMPLING = {"max_new_tokens": int, "temperature": float, "top_k": int, "top_p": float, "seed": int, "stop_tokens": list}
UNSUPPORTED = ("classification", "shared_memory_region")


@dataclass
class Request:
    id: str | None
    feed: Feed
    wanted: tuple[int, ...]  # positions among the model's outputs
    binary: list[bool]  # for each of those


def field(owner: dict[str, Any], name: str, kind: type, default: Any = None) -> Any:
    value = owner.get(name)
    if value is None:
        return default
    if type(value) is not kind and (type(value), kind) != (int, float):
        raise Refusal(400, f"'{name}' must be {KINDS[kind]}, but got {brief(value)}")
    return value


def id_of(document: dict[str, Any]) -> str | None:
    given: str | None = field(document, "id", str)
    if given and len(given) > LONGEST_ID:
        raise Refusal(400, f"'id' has {len(given)} characters, past the limit of {LONGEST_ID}")
    return given


def sampling_option(given: dict[str, Any], name: str) -> Any:
    if name not in SAMPLING:
        raise Refusal(400, f"unknown parameter {brief(name)}: expected one of {', '.join(SAMPLING)}")
    value = field(given, name, kind := SAMPLING[name])
    if value is None or kind is int:
        return value
    if kind is list:
        if len(value) > MOST_STOP_TOKENS:
            raise Refusal(400, f"'{name}' has {len(value)} tokens, past the limit of {MOST_STOP_TOKENS}")
        return tensors.from_json(value, [len(value)], name, np.dtype(np.int64))
    return float(tensors.from_json([value], [], name, np.dtype(np.float64)))


def parameters_of(owner: dict[str, Any]) -> dict[str, Any]:
    parameters: dict[str, Any] = field(owner, "parameters", dict, {})
    for name in UNSUPPORTED:
        if parameters.get(name):
            raise Refusal(400, f"the parameter '{name}' is not supported")
    return parameters


def entries_of(document: dict[str, Any], kind: str, known: Sequence[str]) -> dict[str, dict[str, Any]]:
    """A request's inputs or outputs, by name."""
    entries: dict[str, dict[str, Any]] = {}
    for entry in field(document, f"{kind}s", list, []):
        if not isinstance(entry, dict):
            raise Refusal(400, f"each {kind} must be an object, but got {brief(entry)}")
        name = entry.get("name")
        if not isinstance(name, str) or name not in known:
            raise Refusal(400, f"the model has no {kind} {brief(name)}; its {kind}s are {', '.join(known)}")
        if name in entries:
            raise Refusal(400, f"{kind} '{name}' is given twice")
        entries[name] = entry
    return entries


class Protocol:
    """Reads requests for one model, and writes its answers. It keeps only the model's ports."""

    def __init__(self, name: str, model: Model, most_bytes: int) -> None:
        self.name, self.most_bytes = name, most_bytes
        self.inputs, self.outputs = model.inputs, model.outputs
        self._ports = {port.name: port for port in (*model.inputs, *model.optional_inputs)}
        self.metadata = {"name": name, "versions": [VERSION], "platform": "onnx_onnxv1"} | {
            side: [
                {"name": p.name, "datatype": tensors.datatype_of(p), "shape": tensors.declared_shape(p)} for p in ports
            ]
            for side, ports in (("inputs", self.inputs), ("outputs", self.outputs))
        }

    def json_length(self, header: str | None) -> tuple[int | None, int]:
        """How much of a body is JSON, if not all, and the most bytes that such a body may have."""
        most = self.most_bytes // JSON_SHARE
        if header is None:
            return None, most
        if not (header.isascii() and header.isdigit() and len(header) < 20):
            raise Refusal(400, f"Inference-Header-Content-Length must be a count of bytes, but is {brief(header)}")
        if int(header) > most:
            raise Refusal(413, f"the body's JSON is past the limit of {most} bytes")
        return int(header), self.most_bytes

    def read_request(self, body: bytes | bytearray, json_length: int | None) -> Request:
        document, rest = split(body, json_length)
        feed = self._read_inputs(document, rest)
        if missing := [port.name for port in self.inputs if port.name not in feed]:
            raise Refusal(400, f"input '{missing[0]}' is missing")
        names = [port.name for port in self.outputs]
        outputs = entries_of(document, "output", names) or {name: {} for name in names}
        usual = field(parameters_of(document), "binary_data_output", bool, False)
        binary = [field(parameters_of(entry), "binary_data", bool, usual) for entry in outputs.values()]
        return Request(id_of(document), feed, tuple(map(names.index, outputs)), binary)

    def read_prompt(self, body: bytes | bytearray, json_length: int | None) -> tuple[str | None, Prompt]:
        """With the request's id. Options may stand beside the tokens or under "parameters", as in Triton."""
        document, rest = split(body, json_length)
        ids = field(document, "input_ids", list)
        if not ids:
            raise Refusal(400, "'input_ids' must list the prompt's token ids: the server has no tokenizer")
        given = {k: v for k, v in document.items() if k not in ("id", "input_ids", "inputs", "parameters")}
        given |= field(document, "parameters", dict, {})
        given.pop("stream", None)  # the route decides
        if "max_tokens" in given:
            given.setdefault("max_new_tokens", given.pop("max_tokens"))
        options = {name: sampling_option(given, name) for name in given}
        options["inputs"] = self._read_inputs(document, rest)
        prompt = Prompt(tensors.from_json(ids, [1, len(ids)], "input_ids", np.dtype(np.int64)), options)
        return id_of(document), prompt

    def _read_inputs(self, document: dict[str, Any], rest: memoryview) -> Feed:
        feed = {}
        for name, entry in entries_of(document, "input", list(self._ports)).items():
            port = self._ports[name]
            if entry.get("datatype") != (datatype := tensors.DATATYPES.get(port.dtype.name, port.dtype.name)):
                raise Refusal(
                    400, f"input '{name}' expects datatype {datatype}, but got {brief(entry.get('datatype'))}"
                )
            shape = tensors.checked_shape(entry.get("shape"), port, self.most_bytes)
            size = field(parameters_of(entry), "binary_data_size", int)
            if size is None:
                feed[name] = tensors.from_json(entry.get("data"), shape, name, np.dtype(port.dtype))
            elif "data" in entry:
                raise Refusal(400, f"input '{name}' has both data and a binary_data_size")
            elif not 0 <= size <= len(rest):
                raise Refusal(400, f"input '{name}' has binary_data_size {brief(size)}, but {len(rest)} bytes are left")
            else:
                feed[name], rest = tensors.from_binary(rest[:size], shape, port), rest[size:]
        if rest:
            raise Refusal(400, f"the body ends with {len(rest)} bytes that belong to no input")
        return feed

    def heading(self, request_id: str | None) -> dict[str, Any]:
        return {"model_name": self.name, "model_version": VERSION} | ({} if request_id is None else {"id": request_id})

    def write_response(self, request: Request, results: Sequence[Array]) -> tuple[bytes, list[memoryview]]:
        """The JSON, and the raw tensors that follow it."""
        values = sum(x.size for x, binary in zip(results, request.binary, strict=True) if not binary)
        if values > (most := self.most_bytes // BYTES_A_JSON_VALUE):
            raise Refusal(
                413, f"the outputs have {values} values, past the limit of {most} in JSON: ask for binary data"
            )
        entries, raw = [], []
        for position, binary, result in zip(request.wanted, request.binary, results, strict=True):
            port = self.outputs[position]
            entry = {"name": port.name, "datatype": tensors.datatype_of(port), "shape": result.shape}
            if binary:
                raw.append(tensors.to_binary(result))
                entries.append(json.dumps(entry | {"parameters": {"binary_data_size": result.nbytes}}))
            else:
                entries.append(with_list(entry, "data", "".join(tensors.to_json(result))))
        return with_list(self.heading(request.id), "outputs", ", ".join(entries)).encode(), raw


def with_list(fields: dict[str, Any], name: str, items: str) -> str:
    """An object whose last field is a list that is JSON already."""
    return f'{json.dumps(fields)[:-1]}, "{name}": [{items}]}}'


def split(body: bytes | bytearray, json_length: int | None) -> tuple[dict[str, Any], memoryview]:
    """The JSON object at the start of a body, and the bytes after it."""
    length = len(body) if json_length is None else json_length
    if length > len(body):
        raise Refusal(400, f"Inference-Header-Content-Length is {length}, but the body has {len(body)} bytes")
    try:
        document = json.loads(body[:length])
    except RecursionError:
        raise Refusal(400, "the body's JSON is nested too deeply") from None
    except ValueError as error:
        raise Refusal(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise Refusal(400, f"the body must be a JSON object, but is {brief(document)}")
    return document, memoryview(body)[length:]
