"""Holds parameters and buffers as constants, and notices when one changes.

A tensor's `_version` misses writes through `.data`, to inference tensors, and to batch norm's statistics. So its
storage is marked copy-on-write instead, with no second owner. torch clears that mark, and copies nothing, whenever it
hands out a pointer that could be written through. Only then are the values compared.
"""

import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import torch

from .. import _core as rb
from .._core import Error, Tensor
from .._functions import Function

MOST_INSTANCES = 256
# A weight that is disturbed again and again, each time after few calls, costs more as a constant than it saves.
# A cleared mark counts 1, for the comparison, and a change counts more, for the new plan.
CHANGE, MOST_UNREST, FEW_CALLS = 16, 48, 16

is_marked = torch._C._is_cow_tensor
storage_id = torch._C._storage_id  # on a GPU, in half the time that asking for the storage takes
storage_of, offset_of = torch.Tensor.untyped_storage, torch.Tensor.storage_offset


def has_same_bits(weight: Any, values: Tensor) -> bool:
    """As numbers, -0 would equal 0, and a NaN would differ from itself."""
    kept = torch.from_dlpack(rb.tensor(values))  # a copy, since lending a constant out discards its plans
    integer = getattr(torch, f"int{8 * weight.itemsize}")
    return bool(torch.equal(weight.view(integer), kept.view(integer)))


@dataclass(eq=False)
class Snapshot:
    values: Tensor  # on the host, as an ONNX file's weights are, where the passes can read them
    checked_at: int


@dataclass
class Watch:
    """Of one storage. Every graph that reads it shares this, since they share its mark."""

    marked_at: int
    snapshots: weakref.WeakValueDictionary[Any, Snapshot] = field(default_factory=weakref.WeakValueDictionary)


class Watches:
    def __init__(self) -> None:
        self.clock = 0  # goes up whenever a cleared mark is set again, which hides the write from other graphs
        self.lock = threading.RLock()
        self._by_storage: weakref.WeakKeyDictionary[Any, Watch] = weakref.WeakKeyDictionary()

    def snapshot(self, weight: Any) -> Snapshot | None:
        """The same one for as long as the values stay. None for memory that others may write unseen."""
        storage = storage_of(weight)
        if not storage.resizable() or storage.nbytes() == 0:  # NumPy or another library has it
            return None
        watch = self._by_storage.get(storage)
        if watch is None or not is_marked(weight):
            self.clock += watch is not None  # first, since another thread may see the mark at once
            try:
                torch._lazy_clone(weight.detach())
            except RuntimeError:  # shared between processes, or a mapped file
                self._by_storage.pop(storage, None)
                return None
            watch = self._by_storage.setdefault(storage, Watch(self.clock))
            watch.marked_at = self.clock
        view = (offset_of(weight), weight.shape, weight.stride(), weight.dtype)
        snapshot = watch.snapshots.get(view)
        if snapshot is None or snapshot.checked_at < watch.marked_at:
            if weight.is_cuda and torch.cuda.is_current_stream_capturing():
                raise Error("a parameter is new or may have changed: call the compiled module again before the capture")
            on_host = weight.detach().to("cpu", copy=True)
            torch._lazy_clone(weight.detach())  # the copy may have cleared the mark
            if snapshot is None or not has_same_bits(on_host, snapshot.values):
                snapshot = watch.snapshots[view] = Snapshot(rb.tensor(on_host), self.clock)
            snapshot.checked_at = self.clock
        return snapshot


watches = Watches()


@dataclass
class Frozen:
    """A function for one module's weights."""

    function: Function
    snapshots: list[Snapshot | None]
    is_constant: list[bool]
    passed: list[int]
    storages: dict[int, Any]  # weakly, by place: it is dropped with the first of them
    checked_at: int = -1
    calls: int = 0  # since its weights were last looked at


class Freezer:
    """Dynamo gives one graph the weights of any instance of a class, so each has its own function."""

    def __init__(self, count: int, compile_for: Callable[[Sequence[Tensor | None]], Function]) -> None:
        self._compile_for = compile_for
        self._known: dict[tuple[int, ...], Frozen] = {}
        self._dropped: dict[int, Any] = {}  # the storages of the last function to go, if it went early
        self._unrest = [0] * count
        self._is_steady = [True] * count
        self._can_move = [False] * count  # within its storage. Asking for the others' offsets would only cost time

    def function_for(self, weights: list[Any]) -> tuple[Function, list[Any]]:
        """Also gives the weights that it takes as arguments."""
        frozen = self._known.get(self._key(weights))
        if (
            frozen is None
            or not all(map(is_marked, compress(weights, frozen.is_constant)))
            or frozen.checked_at != watches.clock
        ):
            with watches.lock:
                frozen = self._refresh(weights)
        frozen.calls += 1
        return frozen.function, [weights[place] for place in frozen.passed]

    def _key(self, weights: list[Any]) -> tuple[int, ...]:
        """Dynamo's guards see to the shapes, strides, dtypes and devices."""
        storages = map(storage_id, compress(weights, self._is_steady))
        return (*storages, *map(offset_of, compress(weights, self._can_move)))

    def _refresh(self, weights: list[Any]) -> Frozen:
        can_move = [
            steady and (could or storage_of(x).nbytes() != x.nbytes or not x.is_contiguous())
            for x, steady, could in zip(weights, self._is_steady, self._can_move, strict=True)
        ]
        if can_move != self._can_move:
            self._can_move = can_move
            self._known.clear()
        frozen, marks = self._known.get(self._key(weights)), list(map(is_marked, weights))
        snapshots = [watches.snapshot(x) if self._is_steady[place] else None for place, x in enumerate(weights)]
        dropped, self._dropped = self._dropped, {}
        for place, storage in dropped.items():
            self._unrest[place] += CHANGE * (storage() is None)
        if frozen is not None:
            for place, old in compress(enumerate(frozen.snapshots), frozen.is_constant):
                unrest = CHANGE if snapshots[place] is not old else not marks[place]
                self._unrest[place] = self._unrest[place] + unrest if frozen.calls < FEW_CALLS else 0
        if (is_steady := [unrest < MOST_UNREST for unrest in self._unrest]) != self._is_steady:
            message = f"{is_steady.count(False)} parameters or buffers keep changing, so rabbet reads them on each call"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            self._is_steady = is_steady
            self._known.clear()
            return self._refresh(weights)
        if frozen is None or frozen.snapshots != snapshots:
            frozen = self._freeze(weights, snapshots)
        frozen.checked_at, frozen.calls = watches.clock, 0
        return frozen

    def _freeze(self, weights: list[Any], snapshots: list[Snapshot | None]) -> Frozen:
        key = self._key(weights)

        def forget(_: object) -> None:
            if (gone := self._known.pop(key, None)) is not None and gone.calls < FEW_CALLS:
                self._dropped = gone.storages

        self._known[key] = frozen = Frozen(
            self._compile_for([None if snapshot is None else snapshot.values for snapshot in snapshots]),
            snapshots,
            [snapshot is not None for snapshot in snapshots],
            [place for place, snapshot in enumerate(snapshots) if snapshot is None],
            {place: weakref.ref(storage_of(x), forget) for place, x in compress(enumerate(weights), self._is_steady)},
        )
        if len(self._known) > MOST_INSTANCES:
            self._known.pop(next(iter(self._known)), None)
        return frozen
