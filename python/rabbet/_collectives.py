"""Work that several processes do together. docs/distributed.md is the guide."""

from typing import Any, Literal

from . import _core
from ._arrays import PathLike, class_of
from ._core import Device
from ._trees import Tree, named_arrays


class Communicator:
    """One process's place in a group. Every rank makes the same calls in the same order.

    The ranks find each other through `folder`, which all of them can write to. `timeout` is the longest wait for
    another rank, in seconds. Ranks on several machines need another network `interface` than loopback.
    """

    def __init__(
        self,
        rank: int = 0,
        size: int = 1,
        folder: PathLike = "",
        device: Device | str = "auto",
        *,
        timeout: float = 300,
        interface: str = "lo",
    ) -> None:
        self._ranks = _core.Communicator.join(rank, size, folder, device, timeout, interface)

    @property
    def rank(self) -> int:
        return self._ranks.rank

    @property
    def size(self) -> int:
        return self._ranks.size

    @property
    def device(self) -> Device:
        return self._ranks.device

    def all_reduce(self, tree: Any, combine: Literal["sum", "mean"] = "sum") -> Any:
        """A tree of each array's sum or mean over the ranks. Its other leaves stay this rank's own."""
        if combine not in ("sum", "mean"):
            raise ValueError(f"all_reduce: combine must be 'sum' or 'mean', not {combine!r}")
        parts = taken_apart("all_reduce", tree)
        return parts.of(self._ranks.all_reduce(parts.arrays, combine == "mean", paths_of(tree)))

    def broadcast(self, tree: Any, root: int = 0) -> Any:
        """A tree of new arrays, with the values that rank `root` passed. Its other leaves stay this rank's own."""
        parts = taken_apart("broadcast", tree)
        return parts.of(self._ranks.broadcast(parts.arrays, root, paths_of(tree)))

    def barrier(self) -> None:
        """Returns when every rank has called it, and has finished the work on its current stream."""
        self._ranks.barrier()

    def __repr__(self) -> str:
        return f"Communicator(rank={self.rank}, size={self.size}, device='{self.device}')"


def paths_of(tree: Any) -> str:
    """The ranks compare these, or dicts in different orders would mix up arrays of one shape."""
    return repr([path for path, _ in named_arrays(tree)])


def taken_apart(operation: str, tree: Any) -> Tree:
    parts = Tree(tree)
    if not parts.arrays:
        raise TypeError(f"{operation}: it takes arrays, but got a {class_of(tree)} with none in it")
    return parts
