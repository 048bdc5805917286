"""The optimisers, with PyTorch's formulas and defaults. Each is a tree, to pass to a compiled step as an argument."""

import abc
import math
from collections.abc import Callable
from dataclasses import InitVar, dataclass, field
from typing import Any, TypeAlias

from .. import _core
from .._arrays import class_of
from .._core import DType, Tensor
from ._checks import WIDE, check_apart, check_number, check_writable, tensors_by_path
from ._schedules import Schedule

Rate: TypeAlias = float | Schedule | Tensor
# From a parameter, its gradient and its state to its new value. It replaces the state's entries with their new values.
Rule: TypeAlias = Callable[[Tensor, Tensor, dict[str, Tensor]], Tensor]


def filled_like(param: Tensor, value: float) -> Tensor:
    """With its axes in the parameter's order in memory, so that an update reads all of them in step."""
    order = sorted(range(param.ndim), key=lambda axis: -abs(param.strides[axis]))
    dense = _core.full([param.shape[axis] for axis in order], value, WIDE[param.dtype], param.device)
    return _core.permute(dense, [order.index(axis) for axis in range(param.ndim)])


def decayed(grad: Tensor, param: Tensor, weight_decay: float) -> Tensor:
    return grad + weight_decay * param if weight_decay else grad


@dataclass(eq=False)
class Optimizer(abc.ABC):
    """`rate` is a number, a schedule, or a tensor with no axes that you write to between steps."""

    params: InitVar[Any]
    rate: Rate
    step: Tensor = field(init=False, repr=False)  # the number of updates so far
    state: dict[str, dict[str, Tensor]] = field(init=False, repr=False)  # by slot, and then by the parameter's path

    def __post_init__(self, params: Any) -> None:
        self._check()
        tensors = self._parameters(params)
        check_apart(type(self).__name__, tensors)
        self.step = _core.zeros((), DType.i64, next(iter(tensors.values())).device)
        self.state = {
            slot: {path: filled_like(param, value) for path, param in tensors.items()}
            for slot, value in self._slots().items()
        }
        for path, param in tensors.items():
            if param.dtype is not WIDE[param.dtype]:
                master = self.state.setdefault("master", {})[path] = filled_like(param, 0)
                master[...] = param

    def update(self, params: Any, grads: Any) -> None:
        """One step, in place. The gradients are nested as the parameters are."""
        self._check()
        tensors = self._parameters(params)
        gradients = tensors_by_path(type(self).__name__, grads)
        self._check_match(tensors, gradients)
        rules = {dtype: self._rule_in(dtype) for dtype in dict.fromkeys(WIDE[p.dtype] for p in tensors.values())}
        slots, masters = self._slots(), self.state.get("master", {})
        for path, param in tensors.items():
            wide = WIDE[param.dtype]
            value = _core.cast(param, wide)
            if path in masters:  # unless something else has written to the parameter since
                value = _core.where(_core.cast(masters[path], param.dtype) == param, masters[path], value)
            state = {slot: self.state[slot][path] for slot in slots}
            value = rules[wide](value, _core.cast(gradients[path], wide), state)
            for slot, new in state.items():
                self.state[slot][path][...] = new
            if path in masters:
                masters[path][...] = value
            param[...] = _core.cast(value, param.dtype)
        self.step[...] = self.step + 1

    @abc.abstractmethod
    def _slots(self) -> dict[str, float]:
        """The state that each parameter has, with its first value."""

    @abc.abstractmethod
    def _rule(self, rate: float | Tensor, step: Tensor) -> Rule:
        """Works out the factors that all parameters share. `step` is a float."""

    def _rule_in(self, dtype: DType) -> Rule:
        step = _core.cast(self.step, dtype)
        rate = self.rate.at(step) if isinstance(self.rate, Schedule) else self.rate
        return self._rule(_core.cast(rate, dtype) if isinstance(rate, Tensor) else float(rate), step)

    def _check(self) -> None:
        if isinstance(self.rate, Tensor):
            if self.rate.ndim or self.rate.dtype not in WIDE:
                raise ValueError(f"{type(self).__name__}: a rate that is a tensor must be one float, with no axes")
        elif not isinstance(self.rate, Schedule):
            self._check_numbers("rate")

    def _check_numbers(self, *names: str, below: float = math.inf) -> None:
        for name in names:
            check_number(type(self).__name__, name, getattr(self, name), below)

    def _parameters(self, params: Any) -> dict[str, Tensor]:
        who = type(self).__name__
        tensors = tensors_by_path(who, params)
        if not tensors:
            raise ValueError(f"{who}: the parameters are a {class_of(params)} with no array in it")
        check_writable(who, tensors)
        device = next(iter(tensors.values())).device
        seen: dict[int, str] = {}
        for path, param in tensors.items():
            if param.dtype not in WIDE:
                raise TypeError(
                    f"{who}: '{path}' holds {param.dtype.name}, but a parameter holds f16, bf16, f32 or f64"
                )
            if param.device != device:
                raise ValueError(f"{who}: '{path}' is on {param.device}, but the first parameter is on {device}")
            if seen.setdefault(id(param), path) != path:
                raise ValueError(f"{who}: '{seen[id(param)]}' and '{path}' share memory: list a tied parameter once")
        return tensors

    def _check_match(self, params: dict[str, Tensor], grads: dict[str, Tensor]) -> None:
        """Before the first write, so that a refused update changes nothing."""
        who = type(self).__name__
        narrow = {path: param for path, param in params.items() if param.dtype is not WIDE[param.dtype]}
        compared = [("the gradients", params, grads), ("the master weights", narrow, self.state.get("master", {}))]
        for slot in self._slots():
            if slot not in self.state:
                raise ValueError(f"{who}: it was made without {slot}, so it has no state for that: make a new one")
            compared.append(("the parameters that it was made for", params, self.state[slot]))
        for what, ours, theirs in compared:
            if odd := sorted(ours.keys() ^ theirs.keys()):
                fault = f"lack '{odd[0]}'" if odd[0] in ours else f"have '{odd[0]}', which matches no parameter"
                raise ValueError(f"{who}: {what} {fault}")
            for path, param in ours.items():
                other = theirs[path]
                if other.shape != param.shape or other.device != param.device or other.dtype not in WIDE:
                    raise ValueError(f"{who}: '{path}' is {described(param)}, but {described(other)} in {what}")


def described(tensor: Tensor) -> str:
    return f"{tensor.dtype.name}{list(tensor.shape)} on {tensor.device}"


@dataclass(eq=False)
class SGD(Optimizer):
    rate: Rate = 1e-3
    momentum: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    def _check(self) -> None:
        super()._check()
        self._check_numbers("momentum", "weight_decay")
        if self.nesterov and not self.momentum:
            raise ValueError("SGD: nesterov needs a momentum")

    def _slots(self) -> dict[str, float]:
        return {"momentum": 0} if self.momentum else {}

    def _rule(self, rate: float | Tensor, step: Tensor) -> Rule:
        def rule(param: Tensor, grad: Tensor, state: dict[str, Tensor]) -> Tensor:
            grad = decayed(grad, param, self.weight_decay)
            if self.momentum:
                velocity = state["momentum"] = self.momentum * state["momentum"] + grad
                grad = grad + self.momentum * velocity if self.nesterov else velocity
            return param - rate * grad

        return rule


@dataclass(eq=False)
class AdaGrad(Optimizer):
    rate: Rate = 1e-2
    rate_decay: float = 0.0
    weight_decay: float = 0.0
    initial_sum: float = 0.0
    epsilon: float = 1e-10

    def _check(self) -> None:
        super()._check()
        self._check_numbers("rate_decay", "weight_decay", "initial_sum", "epsilon")

    def _slots(self) -> dict[str, float]:
        return {"sum": self.initial_sum}

    def _rule(self, rate: float | Tensor, step: Tensor) -> Rule:
        size = rate / (1 + step * self.rate_decay) if self.rate_decay else rate

        def rule(param: Tensor, grad: Tensor, state: dict[str, Tensor]) -> Tensor:
            grad = decayed(grad, param, self.weight_decay)
            state["sum"] = state["sum"] + grad * grad
            return param - size * (grad / (_core.sqrt(state["sum"]) + self.epsilon))

        return rule


@dataclass(eq=False)
class RMSProp(Optimizer):
    rate: Rate = 1e-2
    alpha: float = 0.99
    epsilon: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0
    centered: bool = False

    def _check(self) -> None:
        super()._check()
        self._check_numbers("epsilon", "weight_decay", "momentum")
        self._check_numbers("alpha", below=1)

    def _slots(self) -> dict[str, float]:
        return {"square": 0} | ({"mean": 0} if self.centered else {}) | ({"momentum": 0} if self.momentum else {})

    def _rule(self, rate: float | Tensor, step: Tensor) -> Rule:
        def rule(param: Tensor, grad: Tensor, state: dict[str, Tensor]) -> Tensor:
            grad = decayed(grad, param, self.weight_decay)
            spread = state["square"] = averaged(state["square"], grad * grad, self.alpha)
            if self.centered:  # rounding takes a steady gradient's variance below 0
                mean = state["mean"] = averaged(state["mean"], grad, self.alpha)
                spread = _core.maximum(spread - mean * mean, 0)
            change = grad / (_core.sqrt(spread) + self.epsilon)
            if self.momentum:
                change = state["momentum"] = self.momentum * state["momentum"] + change
            return param - rate * change

        return rule


def averaged(old: Tensor, new: Tensor, kept: float) -> Tensor:
    return kept * old + (1 - kept) * new


def bias_correction(beta: float, count: Tensor) -> Tensor:
    """1 - beta ** count, which would cancel as it stands."""
    return -_core.expm1(count * (math.log(beta) if beta else -math.inf))


@dataclass(eq=False)
class Adam(Optimizer):
    rate: Rate = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8
    weight_decay: float = 0.0

    def _check(self) -> None:
        super()._check()
        self._check_numbers("epsilon", "weight_decay")
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise TypeError(f"{type(self).__name__}: betas must be two numbers, but got {self.betas!r}")
        for beta in self.betas:
            check_number(type(self).__name__, "each of betas", beta, below=1)

    def _slots(self) -> dict[str, float]:
        return {"mean": 0, "square": 0}

    def _rule(self, rate: float | Tensor, step: Tensor) -> Rule:
        plain = self._without_decay(rate, step)
        return lambda param, grad, state: plain(param, decayed(grad, param, self.weight_decay), state)

    def _without_decay(self, rate: float | Tensor, step: Tensor) -> Rule:
        first, second = self.betas
        size = rate / bias_correction(first, step + 1)
        unbias = 1 / _core.sqrt(bias_correction(second, step + 1))

        def rule(param: Tensor, grad: Tensor, state: dict[str, Tensor]) -> Tensor:
            mean = state["mean"] = averaged(state["mean"], grad, first)
            square = state["square"] = averaged(state["square"], grad * grad, second)
            return param - size * (mean / (_core.sqrt(square) * unbias + self.epsilon))

        return rule


@dataclass(eq=False)
class AdamW(Adam):
    """Its weight decay shrinks the parameters, and does not pass through the averages."""

    weight_decay: float = 1e-2

    def _rule(self, rate: float | Tensor, step: Tensor) -> Rule:
        plain = self._without_decay(rate, step)
        if not self.weight_decay:
            return plain
        kept = 1 - rate * self.weight_decay
        return lambda param, grad, state: plain(param * kept, grad, state)
