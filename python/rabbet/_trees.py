"""Arrays in nested lists, tuples, dicts and dataclasses, such as a model's parameters."""

import dataclasses
import enum
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from ._arrays import class_of
from ._core import Device, Tensor, TensorSpec

Path: TypeAlias = tuple[Any, ...]  # the keys, names and positions that lead to a leaf

ARRAY = object()  # stands for one in a structure
array_types: set[type] = {Tensor, TensorSpec, np.ndarray}  # those seen so far, for the fast path of a call


def is_array(value: object) -> bool:
    kind = type(value)
    if kind not in array_types and hasattr(kind, "__dlpack__") and not isinstance(value, np.generic):
        array_types.add(kind)
    return kind in array_types


def key_of(value: object) -> Hashable:
    """Tells apart what == does not, such as 1 and 1.0, or 0.0 and -0.0."""
    if isinstance(value, float):
        return isinstance(value, np.generic), value.hex()
    if isinstance(value, np.generic):
        return value.dtype, value.tobytes()
    if value is None or isinstance(value, int | str | enum.Enum | Device | type | np.dtype):
        return type(value), value
    raise TypeError(
        "a compiled function takes arrays, numbers, strings, dtypes, devices, None, and lists, tuples, dicts and "
        f"dataclasses of those, but got a {class_of(value)}: capture it instead"
    )


def children_of(tree: Any) -> tuple[tuple[Any, ...] | None, Any] | None:
    """The names, if it has any, and the values of a branch. None for a leaf."""
    if isinstance(tree, dict):
        return tuple(tree), tree.values()
    if isinstance(tree, list | tuple):
        return None, tree
    if hasattr(type(tree), "__dataclass_fields__"):
        names = tuple(field.name for field in dataclasses.fields(tree))
        for name in getattr(tree, "__dict__", ()):  # such as those that __post_init__ sets
            if name not in names and not isinstance(getattr(type(tree), name, None), functools.cached_property):
                names += (name,)
        return names, [getattr(tree, name) for name in names]
    return None


def flatten(tree: Any, arrays: list[Any], other: Callable[[Any], Any]) -> Any:
    """Appends a tree's arrays, and returns its structure, with `other` of each leaf that is no array."""
    if type(tree) in array_types or ((children := children_of(tree)) is None and is_array(tree)):
        arrays.append(tree)
        return ARRAY
    if children is None:
        return (other(tree),)
    return type(tree), children[0], tuple([flatten(child, arrays, other) for child in children[1]])


def rebuild(structure: Any, arrays: Iterator[Any]) -> Any:
    if structure is ARRAY:
        return next(arrays)
    if len(structure) == 1:
        return structure[0]
    kind, names, parts = structure
    values = [rebuild(part, arrays) for part in parts]
    if names is None:
        return kind(*values) if hasattr(kind, "_fields") else kind(values)
    made = kind.__new__(kind)  # its constructor may take anything
    for name, value in zip(names, values, strict=True):
        made.__setitem__(name, value) if issubclass(kind, dict) else object.__setattr__(made, name, value)
    return made


class Tree:
    """A tree taken apart: its arrays, and a way to put others in their places."""

    def __init__(self, tree: Any) -> None:
        self.arrays: list[Any] = []
        self.structure = flatten(tree, self.arrays, lambda leaf: leaf)

    def of(self, arrays: Sequence[Any] | Iterator[Any]) -> Any:
        return rebuild(self.structure, iter(arrays))


def leaves_of(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if type(tree) in array_types or (children := children_of(tree)) is None:
        yield path, tree
    else:
        for name, child in zip(children[0] or range(len(children[1])), children[1], strict=True):
            yield from leaves_of(child, (*path, name))


def settings_in(tree: Any) -> Iterator[Callable[[], Any]]:
    """A reader of each place that holds a plain value or a dataclass, such as an optimiser's rate."""
    names, values = children_of(tree) or ((), ())
    read = operator.getitem if isinstance(tree, dict | list | tuple) else getattr
    for name, child in zip(names or range(len(values)), values, strict=True):
        if not is_array(child):
            if not isinstance(child, dict | list):
                yield functools.partial(read, tree, name)
            yield from settings_in(child)


def arrays_by_path(tree: Any) -> dict[Path, Any]:
    return {path: leaf for path, leaf in leaves_of(tree) if is_array(leaf)}


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def named_arrays(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each array in a tree after its path, such as "layers.0.weight"."""
    return ((dotted(path), leaf) for path, leaf in leaves_of(tree, (prefix,) if prefix else ()) if is_array(leaf))


def map_arrays(function: Callable[..., Any], tree: Any, /, *others: Any) -> Any:
    """A tree of `function` of each array, and of those at the same place in the other trees."""
    own, *rest = map(arrays_by_path, (tree, *others))
    for other in rest:
        if odd := own.keys() ^ other.keys():
            raise ValueError(f"the trees differ: only one of them has an array at '{min(map(dotted, odd))}'")
    return Tree(tree).of([function(array, *(other[path] for other in rest)) for path, array in own.items()])
