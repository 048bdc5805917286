"""Rates that follow the number of updates so far. The device computes them, so a compiled step is built once."""

import abc
import math
from dataclasses import dataclass

from .. import _core
from .._core import DType, Tensor
from ._checks import check_count, check_number


class Schedule(abc.ABC):
    """Your own is a frozen dataclass that derives from this one."""

    def __call__(self, step: Tensor | int) -> Tensor:
        """The rate of the update that follows `step` others."""
        return self.at(_core.cast(step if isinstance(step, Tensor) else _core.tensor(step), DType.f32))

    @abc.abstractmethod
    def at(self, step: Tensor) -> Tensor:
        """The same, of a float."""


@dataclass(frozen=True)
class Ramp(Schedule):
    start: float
    steps: int
    end: float = 0.0

    def __post_init__(self) -> None:
        check_number(type(self).__name__, "start", self.start)
        check_count(type(self).__name__, "steps", self.steps)
        check_number(type(self).__name__, "end", self.end)

    def remaining(self, step: Tensor) -> Tensor:
        return _core.maximum(self.steps - step, 0) / self.steps


class Linear(Ramp):
    """From `start` to `end` in `steps`, and then stays there."""

    def at(self, step: Tensor) -> Tensor:
        return self.end + (self.start - self.end) * self.remaining(step)


class Cosine(Ramp):
    """From `start` to `end` in `steps` along half a cosine, and then stays there."""

    def at(self, step: Tensor) -> Tensor:
        # 1 + cos would cancel near the end.
        return self.end + (self.start - self.end) * _core.square(_core.sin(self.remaining(step) * (math.pi / 2)))


def power(factor: float, exponent: Tensor) -> Tensor:
    """By a logarithm that the host takes, since rounding a factor near 1 to f32 would lose most of its digits."""
    return _core.exp(exponent * math.log(factor)) if factor else _core.cast(exponent == 0, exponent.dtype)


@dataclass(frozen=True)
class Step(Schedule):
    """Multiplies the rate by `factor` after each `every` updates."""

    start: float
    every: int
    factor: float = 0.1

    def __post_init__(self) -> None:
        check_number("Step", "start", self.start)
        check_count("Step", "every", self.every)
        check_number("Step", "factor", self.factor)

    def at(self, step: Tensor) -> Tensor:
        return self.start * power(self.factor, step // self.every)


@dataclass(frozen=True)
class Exponential(Schedule):
    """Multiplies the rate by `factor` after each update."""

    start: float
    factor: float

    def __post_init__(self) -> None:
        check_number("Exponential", "start", self.start)
        check_number("Exponential", "factor", self.factor)

    def at(self, step: Tensor) -> Tensor:
        return self.start * power(self.factor, step)


@dataclass(frozen=True)
class WarmUp(Schedule):
    """Rises in `steps` equal parts to the first rate of `then`, which starts after that."""

    steps: int
    then: float | Schedule

    def __post_init__(self) -> None:
        check_count("WarmUp", "steps", self.steps, least=0)
        if not isinstance(self.then, Schedule):
            check_number("WarmUp", "then", self.then)

    def at(self, step: Tensor) -> Tensor:
        rate = self.then.at(_core.maximum(step - self.steps, 0)) if isinstance(self.then, Schedule) else self.then
        return _core.minimum((step + 1) / max(self.steps, 1), 1) * rate
