"""Turns the forms that data may take into one list of samples, none of which is read yet."""

import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from .._core import Error, Port, load_image
from .._loading import Array
from .._trees import is_array
from .images import image_argument
from .request import Data, Request

ENDINGS = (".jpg", ".jpeg", ".png", ".npy", ".npz")
UNREADABLE = (ValueError, EOFError, TypeError, DecodeError, zipfile.BadZipFile)


@dataclass(frozen=True)
class Sample:
    title: str
    parts: Path | Mapping[str, Any]  # an archive, or a file or an array for each input

    def files(self) -> list[Path]:
        parts = [self.parts] if isinstance(self.parts, Path) else self.parts.values()
        return [part for part in parts if isinstance(part, Path)]

    def read(self, ports: Mapping[str, Port], request: Request) -> dict[str, Array]:
        try:
            if isinstance(self.parts, Path):
                with np.lib.npyio.NpzFile(self.parts.open("rb"), own_fid=True) as archive:
                    parts = dict(archive)
                parts = dict(zip(ports, parts.values(), strict=False)) if list(parts) == ["arr_0"] else parts
            else:
                parts = dict(self.parts)
            if unknown := [name for name in parts if name not in ports]:
                raise ValueError(f"there is no input '{unknown[0]}': the model takes {', '.join(ports)}")
            return {
                name: read_file(part, ports[name], request) if isinstance(part, Path) else on_host(part)
                for name, part in parts.items()
            }
        except UNREADABLE as error:
            raise Error(f"{self.title}: {error}") from None


def on_host(values: Any) -> Array:
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)


def read_file(path: Path, port: Port, request: Request) -> Array:
    with path.open("rb") as file:
        is_npy = file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX
    if is_npy or path.suffix.lower() == ".npy":
        return np.asarray(np.lib.format.open_memmap(path, "r"))  # one file may hold more than fits in memory
    if path.suffix.lower() == ".pb":
        return onnx.numpy_helper.to_array(onnx.load_tensor(path), str(path.parent))
    return image_argument(load_image(path, limits=request.limits), port, request.images)


def files_at(path: Path, above: Sequence[Path] = ()) -> list[Path]:
    """A file, or those in and below a folder, sorted. Links are followed, unless they lead back up."""
    if not path.is_dir():
        if not path.is_file():
            raise Error(f"{path}: {'is not a regular file' if path.exists() else 'no such file or folder'}")
        return [path]
    if any(path.samefile(folder) for folder in above):
        return []
    entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
    wanted = [entry for entry in entries if entry.is_dir() or entry.suffix.lower() in ENDINGS]
    files = [file for entry in wanted for file in files_at(entry, [*above, path])]
    if not files and not above:
        raise Error(f"{path}: is a folder with no {', '.join(ENDINGS[:-1])} or {ENDINGS[-1]} file in it")
    return files


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def in_step(title: str, named: Mapping[str, Any]) -> list[Sample]:
    """The first file of each input is one sample, and so on. One file or array alone serves every sample."""
    lists = {name: files_at(Path(value)) if is_path(value) else [value] for name, value in named.items()}
    count = max(map(len, lists.values()), default=1)
    if any(len(entries) not in (1, count) for entries in lists.values()):
        counts = ", ".join(f"{len(entries)} for '{name}'" for name, entries in lists.items())
        raise Error(f"the inputs need as many files each, but there are {counts}")
    rows = [{name: entries[index % len(entries)] for name, entries in lists.items()} for index in range(count)]
    return [Sample(", ".join(str(part) for part in row.values() if is_path(part)) or title, row) for row in rows]


def samples_of(title: str, item: Any, inputs: Sequence[str]) -> list[Sample]:
    if isinstance(item, Mapping):
        return in_step(title, item)
    if isinstance(item, tuple) and len(item) == len(inputs):
        return in_step(title, dict(zip(inputs, item, strict=True)))
    if is_path(item):
        files = files_at(Path(item))
        return [Sample(str(file), file if file.suffix.lower() == ".npz" else {inputs[0]: file}) for file in files]
    if is_array(item):
        return [Sample(title, {inputs[0]: item})]
    raise TypeError(f"{title} must be a path, an array, or a dict or tuple with one for each input, not {type(item)}")


def collect(data: Data, inputs: Sequence[str], scratch: Path) -> Iterator[Sample]:
    if data is None:
        return
    if is_path(data) or is_array(data) or isinstance(data, Mapping) or not isinstance(data, Iterable):
        yield from samples_of("data", data, inputs)
        return
    for index, item in enumerate(data):
        for number, sample in enumerate(samples_of(f"data[{index}]", item, inputs)):
            if isinstance(data, list | tuple) or isinstance(sample.parts, Path):
                yield sample
                continue
            # The data is read several times, and an iterator gives it once.
            parts = dict(sample.parts)
            for place, (name, part) in enumerate(sample.parts.items()):
                if not isinstance(part, Path):
                    parts[name] = scratch / f"{index}-{number}-{place}.npy"
                    np.save(parts[name], on_host(part), allow_pickle=False)
            yield Sample(sample.title, parts)
