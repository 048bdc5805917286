"""Which of a compiled function's arguments are traced, and which reach its body as they are."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ._core import Error, Tensor
from ._trees import Tree, flatten, key_of, named_arrays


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
            positional, named = tree.of(arrays)
            before = list(named_arrays((positional, named)))
            result = body(*positional, **named)
            check_not_replaced(before, dict(named_arrays((positional, named))))
            return result

        return of_arrays


def check_not_replaced(before: list[tuple[str, Any]], after: dict[str, Any]) -> None:
    """The body has its own copy of each list and dict, so the caller would never see such a change."""
    for path, array in dict(before).items():
        if after.get(path, array) is not array:
            raise Error(
                f"the function put another tensor in the place of argument {path.partition('.')[2]}, which its caller "
                "would not see: write to the tensor, as with copy_from or -=, or return the new one"
            )
