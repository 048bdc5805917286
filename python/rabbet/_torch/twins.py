"""Keeps attention, norms, pools, resizes and cross-entropy whole in a graph with gradients.

Autograd would take them apart, and differently on each device. So while it traces, each is replaced by a twin in the
namespace `rabbet`, whose gradient is one more operator. That saves only the operands, and reaches Rabbet's own rule.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .. import _core as rb
from .._core import Tensor
from .attention import is_plain_attention, trained_attention
from .backward import gradients
from .piece import memory_order
from .sizes import shape_of
from .table import TABLE, Lowering, overload

COMPOSITE = DispatchKey.CompositeImplicitAutograd
NONE, MEAN = 0, 1  # of the reductions of a loss
library = torch.library.Library("rabbet", "FRAGMENT")


def cross_entropy(logits: Tensor, labels: Tensor, _: None, reduction: int, ignored: Any, smoothing: float) -> Tensor:
    if logits.ndim > 2:
        logits = rb.permute(logits, [0, *range(2, logits.ndim), 1])
    counts = labels != rb.tensor_of(ignored)
    # Rabbet would leave out any negative label, where PyTorch refuses it.
    labels = rb.where(counts, rb.where(labels < 0, rb.tensor_of(shape_of(logits)[-1]), labels), -1)
    rows = rb.where(counts, rb.cross_entropy(logits, labels, smoothing=smoothing, keep_rows=True), 0)
    if reduction == NONE:
        return rows
    return rb.sum(rows) / rb.sum(rb.cast(counts, rows.dtype)) if reduction == MEAN else rb.sum(rows)


def has_plain_labels(logits: Any, labels: Any, weight: Any, *_: Any) -> bool:
    return bool(labels.dtype == torch.int64 and weight is None and labels.ndim == logits.ndim - 1)


def blank(like: Any, order: list[int] | None, dtype: Any) -> Callable[[], Any]:
    """Makes an empty tensor, and does not keep `like` alive."""
    order = order or [*range(like.ndim)]
    return functools.partial(torch.empty_permuted, like.shape, order, dtype=dtype, device=like.device)


class Twin:
    """Its operators take the original's arguments, and then say what the original would have given.

    They also run in PyTorch, where the partition leaves them to it.
    """

    def __init__(self, name: str, lowering: Lowering) -> None:
        self.original, self._takes, self.is_linear = overload(name), lowering.takes, lowering.linear
        self._spelled_out = self.original.py_kernels.get(COMPOSITE, functools.partial(self.original._op_dk, COMPOSITE))
        self._declared = self.original._schema.arguments
        # With no defaults and no keywords, all arguments come in their places.
        listed = re.sub(r"^.*?\(|\) ->.*|\*, |=(\[.*?\]|[^,)]*)", "", str(self.original._schema))
        name = name.partition(".")[0]

        def row(function: Callable[..., Any]) -> Lowering:
            return Lowering(function, takes=lambda _, __, *given: self._is_taken(given))

        self.forward = define(
            name,
            f"(int[]? order, ScalarType dtype, {listed}) -> Tensor",
            lambda order, dtype, *given: blank(y := self._call(self.original, given), order, dtype)().copy_(y),
            lambda order, dtype, *given: blank(self._call(self._spelled_out, given), order, dtype)(),
            row(lambda _, __, *given: lowering.function(*given)),
        )
        self.backward = define(
            f"{name}_backward",
            f"(Tensor gradient, int[] places, {listed}) -> Tensor[]",
            self._gradients_in_pytorch,
            lambda _, places, *given: [torch.empty_like(given[place]) for place in places],
            row(lambda dy, places, *given: gradients(lowering.function, given, places, dy)),
        )

    def __call__(self, *positional: Any, **named: Any) -> Any:
        given = [*positional, *(named.get(one.name, one.default_value) for one in self._declared[len(positional) :])]
        # torch.func and tensor subclasses have rules for the original alone.
        is_foreign = torch._C._are_functorch_transforms_active() or any(map(is_traceable_wrapper_subclass, given))
        # A resize that Rabbet leaves stays whole too, since torch's spelling of it differs from its kernel.
        if is_foreign or not (self.is_linear or self._is_taken(given)):
            return self._spelled_out(*positional, **named)
        with disable_proxy_modes_tracing():  # autocast and the need for gradients have a say in these
            expected = self._spelled_out(*positional, **named)
        return Whole.apply(self, memory_order(expected), expected.dtype, *given)

    def _is_taken(self, given: Any) -> bool:
        return self._takes is None or self._takes(*given)

    def _call(self, function: Callable[..., Any], given: Any) -> Any:
        named = {one.name: value for one, value in zip(self._declared, given, strict=True) if one.kwarg_only}
        return function(*given[: len(given) - len(named)], **named)

    def _gradients_in_pytorch(self, dy: Any, places: list[int], *given: Any) -> list[Any]:
        def of_primals(*primals: Any) -> Any:
            chosen = dict(zip(places, primals, strict=True))
            return self._call(self.original, [chosen.get(place, x) for place, x in enumerate(given)]).to(dy.dtype)

        primals = [given[place] for place in places]
        found = torch.func.vjp(of_primals, *primals)[1](dy)
        return [torch.empty_like(x).copy_(gradient) for x, gradient in zip(primals, found, strict=True)]


def define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any], ours: Lowering) -> Any:
    library.define(name + schema)
    library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"rabbet::{name}", fake, lib=library)
    TABLE[f"rabbet::{name}"] = ours
    return getattr(torch.ops.rabbet, name).default


class Whole(torch.autograd.Function):
    """The caller may go on to write an operand that eager mode would not have saved.

    So a linear operator saves none, and the others save clones, which `drop_aliases` takes out again.
    """

    @staticmethod
    def forward(context: Any, twin: Twin, order: list[int] | None, dtype: Any, *given: Any) -> Any:
        context.blank = blank(given[0], memory_order(given[0]), given[0].dtype) if twin.is_linear else None
        context.save_for_backward(
            *(x.clone() if isinstance(x, torch.Tensor) and not twin.is_linear else None for x in given)
        )
        context.twin, context.others = twin, [None if isinstance(x, torch.Tensor) else x for x in given]
        return twin.forward(order, dtype, *given)

    @staticmethod
    def backward(context: Any, dy: Any) -> tuple[Any, ...]:
        given = [other if x is None else x for x, other in zip(context.saved_tensors, context.others, strict=True)]
        if context.blank:
            given[0] = context.blank()
        places = [place for place, is_wanted in enumerate(context.needs_input_grad[3:]) if is_wanted]
        found = dict(zip(places, context.twin.backward(dy, places, *given), strict=True))
        return None, None, None, *map(found.get, range(len(given)))


@functools.cache
def twins() -> list[Twin]:
    # A product's gradients are products, and autograd saves only the factors that they need.
    chosen = {name: row for name, row in TABLE.items() if row.whole and name not in ("linear", "matmul")}
    chosen["scaled_dot_product_attention"] = Lowering(trained_attention, takes=is_plain_attention)
    chosen["cross_entropy_loss"] = Lowering(cross_entropy, takes=has_plain_labels)
    return [Twin(name, lowering) for name, lowering in chosen.items()]


@contextlib.contextmanager
def twinned() -> Iterator[None]:
    """Only torch's tracing consults these kernels."""

    def install(kernels: dict[Any, dict[Any, Any]]) -> None:
        for original, by_key in kernels.items():
            original.py_kernels.clear()
            original.py_kernels.update(by_key)
            original._dispatch_cache.clear()

    before = {twin.original: dict(twin.original.py_kernels) for twin in twins()}
    install({twin.original: before[twin.original] | {COMPOSITE: twin, DispatchKey.Autograd: twin} for twin in twins()})
    try:
        yield
    finally:
        install(before)
