"""What a call of a compiled module did."""

from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from .._core import Explanation


@dataclass(frozen=True)
class Fallback:
    """An operator that ran in PyTorch."""

    operator: str
    reason: str

    def __str__(self) -> str:
        return f"{self.operator} ({self.reason})"


MASKS = Fallback("native_dropout", "it draws only the mask, from PyTorch's generator")  # which splits no plan


@dataclass(repr=False)
class Report:
    """Rabbet's plans in the order that they ran, and what PyTorch ran around them."""

    target: str | None = None
    plans: list[Explanation] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    constant_weights: int = 0
    passed_weights: int = 0  # those that are read anew on each call

    def __repr__(self) -> str:
        if not self.plans and not self.fallbacks:
            return "The call reached no work that was compiled with the rabbet back end."
        lines = [f"Plan {number} of {len(self.plans)}\n{plan}\n" for number, plan in enumerate(self.plans, 1)]
        lines.append(f"Weights: {self.constant_weights} constant, {self.passed_weights} read on each call.")
        lines += [f"In PyTorch: {count} x {fallback}" for fallback, count in Counter(self.fallbacks).items()]
        return "\n".join(lines if self.fallbacks else [*lines, "No operator of these graphs ran in PyTorch."])


reporting: ContextVar[Report | None] = ContextVar("reporting", default=None)


def explain(compiled: Callable[..., Any], /, *arguments: Any, target: str | None = None, **named: Any) -> Report:
    """Calls what torch.compile gave, or a training step that uses it, once.

    With a target such as "sm_90", the plans are predicted for that.
    """
    report = Report(target)
    token = reporting.set(report)
    try:
        with torch.autograd.set_multithreading_enabled(False):  # a GPU's own thread would not see the report
            compiled(*arguments, **named)
    finally:
        reporting.reset(token)
    return report
