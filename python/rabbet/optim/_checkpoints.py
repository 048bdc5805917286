"""A tree in a safetensors file, with its plain values and checksums. docs/formats.md gives the layout."""

import copy
import json
import os
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import _core
from .._arrays import PathLike, class_of
from .._core import DType, Error, ReadLimits, Tensor
from .._functions import checked_limits
from .._trees import children_of, is_array
from ._checks import bytes_of, check_writable, tensors_by_path
from ._optimizers import Optimizer
from ._schedules import Schedule

VERSION = 1
MANIFEST = "__checkpoint__"
Plain = bool | int | float | str | None


def checksum(tensor: Tensor) -> int:
    """Of its type, its shape and its bytes in row-major order."""
    described = zlib.crc32(f"{tensor.dtype.name}[{','.join(map(str, tensor.shape))}]".encode())
    if not tensor.size:
        return described
    dense = _core.contiguous(tensor.to("cpu"))
    raw = _core.wrap_address(_core.address_of(dense), bytes_of(dense), DType.u8, "cpu", dense, read_only=True)
    return zlib.crc32(raw.numpy().data, described)


def branches(tree: Any, path: str) -> list[tuple[Any, Any, str]]:
    """Each child after its name, and then its path."""
    names, values = children_of(tree) or ((), ())
    named = zip(names or range(len(values)), values, strict=True)
    return [(name, child, f"{path}.{name}" if path else str(name)) for name, child in named]


def nodes(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """All but the arrays."""
    if not is_array(tree):
        yield path, tree
        for _, child, below in branches(tree, path):
            yield from nodes(child, below)


def contents(who: str, tree: Any) -> tuple[dict[str, Tensor], dict[str, Plain], dict[str, str]]:
    """By path: the tensors, the plain values, and the classes that give the values of their fields a meaning."""
    values: dict[str, Plain] = {}
    classes = {}
    for path, node in nodes(tree):
        value = node.item() if isinstance(node, np.generic) else node
        if children_of(node) is not None:
            if isinstance(node, Optimizer | Schedule):
                classes[path] = type(node).__name__
        elif type(value) not in (bool, int, float, str, type(None)):
            raise TypeError(
                f"{who}: '{path}' is a {class_of(node)}: a checkpoint holds arrays, numbers, strings and None"
            )
        elif path in values:
            raise ValueError(f"{who}: two values have the path '{path}'")
        else:
            values[path] = value
    tensors = tensors_by_path(who, tree)
    if not tensors:
        raise ValueError(f"{who}: the tree has no array in it")
    if MANIFEST in tensors:
        raise ValueError(f"{who}: a checkpoint keeps the name {MANIFEST} for itself")
    return tensors, values, classes


def save(path: PathLike, tree: Any) -> None:
    """Writes a tree's arrays, numbers and strings. After a failure or a crash, the old file is whole."""
    tensors, values, classes = contents("save", tree)
    checksums = {name: checksum(tensor) for name, tensor in tensors.items()}
    text = json.dumps({"version": VERSION, "checksums": checksums, "values": values, "classes": classes}).encode()
    manifest = np.frombuffer(text + zlib.crc32(text).to_bytes(4, "little"), np.uint8)
    _core.save_safetensors(path, {**tensors, MANIFEST: manifest})


def read_manifest(where: str, stored: Tensor | None) -> dict[str, Any]:
    if stored is None or stored.dtype is not DType.u8:
        raise Error(f"{where}: is safetensors, but not a checkpoint: read it with load_safetensors")
    raw = stored.numpy().tobytes()
    damaged = Error(f"{where}: is damaged: its list of contents does not match its checksum, or is malformed")
    if zlib.crc32(raw[:-4]).to_bytes(4, "little") != raw[-4:]:
        raise damaged
    try:
        manifest = dict(json.loads(raw[:-4]))
    except (ValueError, TypeError, RecursionError):
        raise damaged from None
    if manifest.get("version") != VERSION:
        raise Error(f"{where}: is a checkpoint of version {manifest.get('version')}, but this Rabbet reads {VERSION}")
    if not all(isinstance(manifest.get(part), dict) for part in ("checksums", "values", "classes")):
        raise damaged
    if not all(isinstance(value, Plain) for value in manifest["values"].values()):
        raise damaged
    return manifest


def with_values(tree: Any, path: str, values: dict[str, Plain], writes: list[tuple[Any, Any, Any]]) -> Any:
    """What its parent should hold: a tuple or a frozen dataclass is made anew, and other changes go to `writes`."""
    if is_array(tree):
        return tree
    if children_of(tree) is None:
        new = type(tree)(values[path]) if isinstance(tree, np.generic) else values[path]
        return tree if repr(new) == repr(tree) else new
    found = [(name, child, with_values(child, below, values, writes)) for name, child, below in branches(tree, path)]
    changes = {name: new for name, child, new in found if new is not child}
    if changes and isinstance(tree, tuple):
        return getattr(type(tree), "_make", type(tree))([new for _, _, new in found])
    if changes and hasattr(tree, "__dataclass_params__") and tree.__dataclass_params__.frozen:
        tree = copy.copy(tree)
    writes.extend((tree, name, new) for name, new in changes.items())
    return tree


def load(path: PathLike, tree: Any, *, partial: bool = False, limits: ReadLimits | None = None) -> None:
    """Gives a tree the saved values in place, hyperparameters too. A file that is refused changes nothing.

    With `partial`, the file may hold more than the tree does.
    """
    where = os.fspath(path)
    tensors, values, classes = contents("load", tree)
    check_writable("load", tensors)
    stored = _core.load_safetensors(path, limits=checked_limits(limits))
    manifest = read_manifest(where, stored.pop(MANIFEST, None))
    if odd := sorted(stored.keys() ^ manifest["checksums"].keys()):
        raise Error(f"{where}: is damaged: its header and its list of contents differ on '{odd[0]}'")

    for name, kind in classes.items():
        if (saved := manifest["classes"].get(name, kind)) != kind:
            raise Error(f"{where}: '{name}' is {saved} in the file, but {kind} in the tree")
    for what, ours, theirs in ("array", tensors, stored), ("value", values, manifest["values"]):
        if odd := sorted(ours.keys() - theirs.keys()):
            raise Error(f"{where}: has no {what} '{odd[0]}', which the tree has")
        if not partial and (odd := sorted(theirs.keys() - ours.keys())):
            raise Error(f"{where}: has the {what} '{odd[0]}', which the tree lacks: pass partial=True to leave it out")
    firsts: dict[Any, str] = {}  # by the memory that they view
    for name, tensor in tensors.items():
        found, wanted = (f"{one.dtype.name}{list(one.shape)}" for one in (stored[name], tensor))
        if found != wanted:
            raise Error(f"{where}: '{name}' is {found} in the file, but {wanted} in the tree")
        if checksum(stored[name]) != manifest["checksums"][name]:
            raise Error(f"{where}: is damaged: '{name}' does not match its checksum")
        first = firsts.setdefault((tensor.device, _core.address_of(tensor), wanted, tuple(tensor.strides)), name)
        if manifest["checksums"][first] != manifest["checksums"][name]:
            raise Error(f"{where}: '{first}' and '{name}' differ in the file, but share memory in the tree: clone one")

    writes: list[tuple[Any, Any, Any]] = []
    if with_values(tree, "", manifest["values"], writes) is not tree:
        raise TypeError(f"load: the values in a {class_of(tree)} cannot change: save and load a dict that holds it")
    for name, tensor in tensors.items():
        tensor[...] = stored[name].to(tensor.device)
    for holder, key, value in writes:
        holder.__setitem__(key, value) if isinstance(holder, dict | list) else object.__setattr__(holder, key, value)
