"""Gradients of functions of nested lists, dicts and dataclasses of tensors."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from . import _core
from ._arguments import call_on_copies
from ._arrays import class_of
from ._core import Error, Tensor
from ._trees import Path, Tree, arrays_by_path, dotted, leaves_of, named_arrays


def chosen_positions(argnums: int | Sequence[int], count: int) -> list[int]:
    chosen = [argnums] if isinstance(argnums, int) else list(argnums)
    for i in chosen:
        if not isinstance(i, int) or not -count <= i < count:
            raise TypeError(f"grad: argnums names argument {i!r}, but the call has {count} positional arguments")
    chosen = [i % count for i in chosen]
    if len(set(chosen)) < len(chosen):
        raise TypeError(f"grad: argnums {argnums} names an argument twice")
    return chosen


def is_float(dtype: object) -> bool:
    """By its name, in any library."""
    return any(kind in str(dtype) for kind in ("float", "f16", "f32", "f64"))


def differentiate(
    body: Callable[..., Any],
    arguments: Sequence[Any],
    named: dict[str, Any],
    chosen: list[int],
    cotangents: list[Any] | None,
) -> tuple[Any, list[Any]]:
    """What the body returns, and a tree of gradients for each chosen argument."""
    trees = [Tree(argument) for argument in (*arguments, named)]
    starts = [0, *itertools.accumulate(len(tree.arrays) for tree in trees)]
    for i in chosen:
        if not trees[i].arrays:
            raise TypeError(f"grad: argument {i} is a {class_of(arguments[i])} with no array in it")
        for path, array in named_arrays(arguments[i], str(i)):
            if not is_float(array.dtype):
                raise Error(f"grad: argument {path} holds {array.dtype}, which has no gradient")
    returned: list[Tree] = []

    def of_arrays(arrays: list[Tensor]) -> list[Tensor]:
        rest = iter(arrays)
        *positional, by_name = (tree.of(rest) for tree in trees)
        returned.append(Tree(call_on_copies(body, positional, by_name)))
        return returned[0].arrays

    positions = [place for i in chosen for place in range(starts[i], starts[i + 1])]
    arrays = [array for tree in trees for array in tree.arrays]
    flat = iter(_core.differentiate(of_arrays, arrays, positions, cotangents))
    return returned[0].of(flat), [trees[i].of(flat) for i in chosen]


def value_and_grad(
    body: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that gives the body's result, which is one number, and its gradient by the arguments at `argnums`.

    With `has_aux`, the body returns a pair, of which the first is the number.
    """
    if not callable(body):
        raise TypeError(f"grad needs a function, but got a {class_of(body)}")

    def checked(*arguments: Any, **named: Any) -> Any:
        result = body(*arguments, **named)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if is_pair != has_aux or not isinstance(result[0] if is_pair else result, Tensor):
            expected = "a pair of a tensor and anything else" if has_aux else "a tensor, or a pair under has_aux=True"
            raise TypeError(f"grad: the function must return {expected}, but gave a {class_of(result)}")
        return result

    @functools.wraps(body, updated=())
    def both(*arguments: Any, **named: Any) -> tuple[Any, Any]:
        value, gradients = differentiate(checked, arguments, named, chosen_positions(argnums, len(arguments)), None)
        return value, gradients[0] if isinstance(argnums, int) else tuple(gradients)

    return both


def grad(body: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the gradient alone or, with `has_aux`, that and the second of the body's results."""
    both = value_and_grad(body, argnums, has_aux=has_aux)

    @functools.wraps(body, updated=())
    def gradient(*arguments: Any, **named: Any) -> Any:
        value, gradients = both(*arguments, **named)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def vjp(body: Callable[..., Any], primals: Sequence[Any], cotangents: Any) -> tuple[Any, tuple[Any, ...]]:
    """body(*primals), and the gradient by each primal of the sum of result * cotangent.

    The cotangents are nested as the results are, with None for those that do not count.
    """
    if not isinstance(primals, tuple | list):
        raise TypeError(f"vjp: primals must be a tuple or a list of the arguments, but got a {class_of(primals)}")
    given = arrays_by_path(cotangents)
    left_out = {path for path, leaf in leaves_of(cotangents) if leaf is None}
    returned = []

    def in_order(*arguments: Any) -> dict[Path, Any]:
        returned.append(body(*arguments))
        found = arrays_by_path(returned[0])
        counted = {path for path in found if left_out.isdisjoint(path[:n] for n in range(len(path) + 1))}
        if odd := counted ^ given.keys():
            raise TypeError(
                "vjp: the cotangents must be arrays or None, nested as the results are, but they differ at "
                f"'{min(map(dotted, odd))}'"
            )
        return given | found

    values, gradients = differentiate(in_order, primals, {}, list(range(len(primals))), list(given.values()))
    return Tree(returned[0]).of([values[path] for path in arrays_by_path(returned[0])]), tuple(gradients)
