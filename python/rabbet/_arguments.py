"""Which of a compiled function's arguments are traced, and which reach its body as they are."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ._core import Error, Tensor
from ._trees import Tree, dotted, flatten, is_array, key_of, leaves_of


class Arguments:
    """Those of one call: its arrays, and a key for the rest."""

    def __init__(self, positional: Sequence[Any], named: Mapping[str, Any]) -> None:
        self._given = tuple(positional), dict(named)
        arrays: list[Any] = []
        self.key = flatten(self._given, arrays, key_of)
        self.arrays = tuple(arrays)

    def fixed_in(self, body: Callable[..., Any]) -> Callable[..., Any]:
        """The body as a function of the arrays alone."""
        tree = Tree(self._given)
        tree.arrays.clear()  # so that the function keeps none alive

        def of_arrays(*arrays: Tensor) -> Any:
            return call_on_copies(body, *tree.of(arrays))

        return of_arrays


def call_on_copies(body: Callable[..., Any], positional: Sequence[Any], named: Mapping[str, Any]) -> Any:
    """The body has its own copy of each list, dict and dataclass. What it puts in one is lost unless returned."""
    before = dict(leaves_of((positional, named)))
    result = body(*positional, **named)
    returned = {id(leaf) for _, leaf in leaves_of(result)}
    for path, leaf in leaves_of((positional, named)):
        if (path in before and before[path] is leaf) or (is_array(leaf) and id(leaf) in returned):
            continue
        raise Error(
            f"the function set argument {dotted(path[1:])}, which its caller would not see: pass a tensor there and "
            "write to it, as with x[...] = y or x -= y, or return the new tensor"
        )
    return result
