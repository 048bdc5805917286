"""What the caller asked for."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeAlias, TypeVar

from .._arrays import ArrayLike, PathLike
from .._core import Device, ReadLimits
from .._functions import Model
from .images import ImageOptions

Item: TypeAlias = PathLike | ArrayLike | Mapping[str, Any]
Data: TypeAlias = Item | Iterable[Item] | None
T = TypeVar("T", covariant=True)

BAR_WIDTH = 24
ERASE_LINE = "\r\033[K"


class Counted(Protocol[T]):
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[T]: ...


@dataclass(frozen=True)
class Request:
    model: Path
    data: Data
    to: str
    out: Path
    max_error: float | None
    keep: Sequence[str]
    outputs: Sequence[str]
    measure: bool
    symmetric: bool
    images: ImageOptions
    device: Device
    limits: ReadLimits
    progress: bool

    def load(self, path: Path) -> Model:
        """Each model here runs too few times to repay tuning."""
        return Model(path, device=self.device, precision="f32", tune="off", limits=self.limits)

    def track(self, activity: str, items: Counted[T]) -> Iterator[T]:
        """The items, behind a progress bar like the command's."""
        for done, item in enumerate(items):
            self.show(f"{activity} [{'#' * (BAR_WIDTH * done // len(items)):{BAR_WIDTH}}] {done}/{len(items)}")
            yield item
        self.show("")

    def show(self, line: str) -> None:
        if self.progress and sys.stderr is not None and sys.stderr.isatty():
            print(ERASE_LINE + line, end="", file=sys.stderr, flush=True)
