"""From the graph that Dynamo captured to a graph of ATen operators, and on to what runs it."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.export.exported_program import _override_composite_implicit_decomp
from torch.utils._pytree import tree_leaves

from .._core import Error
from .._functions import Function, Options
from .backward import BATCH_NORM_TRAINING
from .dropout import draw_masks_apart
from .partition import Partition
from .report import MASKS, Fallback, reporting
from .table import RANDOM, TABLE, name_of, overload
from .training import cut
from .twins import twinned

# Core ATen has these whole, or leaves them out, and torch can spell them in operators that the table has.
SPELLED_OUT = """grid_sampler_2d _native_batch_norm_legit _native_batch_norm_legit_functional native_batch_norm
    _batch_norm_no_update addmv dist"""
# A backward pass reads results of these that their rows lack.
PARTLY_LOWERED = ["_native_batch_norm_legit_no_training", "_batch_norm_no_update"]


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are those of `rabbet.compile`, and `freeze`."""
    freeze, settings = checked(options or {}, mode)
    # Where DistributedDataParallel has split a graph, what passes between the parts has no such record.
    records = [node.meta.get("grapharg") for node in graph.graph.find_nodes(op="placeholder")]
    numbers = [record is not None and record.pass_arg_as_tensor for record in records]

    def with_numbers_marked(aten: torch.fx.GraphModule) -> torch.fx.GraphModule:
        for node, was_number in zip(aten.graph.find_nodes(op="placeholder"), numbers, strict=False):
            node.meta["was_number"] = was_number
        return aten

    def compile_aten(aten: torch.fx.GraphModule, _: Sequence[Any]) -> Any:
        facts = torch._guards.TracingContext.get().fw_metadata
        weights = set(facts.static_input_indices) - set(facts.mutated_inp_runtime_indices) if freeze else set()
        return runner(Partition(with_numbers_marked(aten), weights, settings))

    def compile_pass(aten: torch.fx.GraphModule, _: Sequence[Any]) -> Any:
        draw_masks_apart(aten)
        return runner(Partition(aten, set(), settings, first_stage=2))

    if needs_gradients(graph):
        with twinned():
            compiler = aot_autograd(
                fw_compiler=compile_pass,
                bw_compiler=refusing_f16 if settings.get("precision") == "f16" else compile_pass,
                inference_compiler=lambda aten, inputs: compile_pass(with_numbers_marked(aten), inputs),
                partition_fn=lambda joint, inputs, **facts: cut(with_numbers_marked(joint), inputs, **facts),
                decompositions=decompositions(trains=True),
            )
            return cast(Callable[..., Any], compiler(graph, example_inputs))

    # As torch.export does: autograd would take these apart, and differently on each device.
    whole = {overload(name): lambda *_, **__: NotImplemented for name, lowering in TABLE.items() if lowering.whole}
    with _override_composite_implicit_decomp(whole):
        compiler = aot_autograd(fw_compiler=compile_aten, decompositions=decompositions())
        return cast(Callable[..., Any], compiler(graph, example_inputs))


def refusing_f16(*_: Any) -> Any:
    """Only once a backward pass runs, since a module may be called for inference with gradients on."""

    def refuse(*_: Any) -> None:
        raise Error("under precision f16 small gradients would become zero: use bf16")

    return make_boxed_func(refuse)


def checked(options: Mapping[str, Any], mode: str | None) -> tuple[bool, Options]:
    if mode is not None:
        raise Error(f"the rabbet back end has no mode {mode!r}: use options, such as {{'tune': 'full'}}")
    if "device" in options:
        raise Error("the rabbet back end takes no device: it runs where the module's tensors are")
    if not isinstance(freeze := options.get("freeze", True), bool):
        raise TypeError(f"freeze must be True or False, but got {freeze!r}")
    settings = cast(Options, {name: value for name, value in options.items() if name != "freeze"})
    Function(lambda: None, **settings)  # checks them now, and not in the first call
    return freeze, settings


def needs_gradients(graph: torch.fx.GraphModule) -> bool:
    """A graph may turn gradients on or off itself, so its values are asked."""
    return any(
        isinstance(value, torch.Tensor) and value.grad_fn is not None
        for node in graph.graph.nodes
        if node.op != "placeholder" or torch.is_grad_enabled()
        for value in tree_leaves(node.meta.get("example_value"))
    )


@functools.cache
def decompositions(trains: bool = False) -> dict[Any, Any]:
    """A random operator stays as it is, to draw the numbers that it draws in eager mode."""
    names = SPELLED_OUT.split() + (PARTLY_LOWERED if trains else [])
    more = [overload(name) if "." in name else getattr(torch.ops.aten, name) for name in names]
    known = {**core_aten_decompositions(), **get_decompositions(more)}
    kept = TABLE.keys() - (PARTLY_LOWERED if trains else [BATCH_NORM_TRAINING])
    return {op: rule for op, rule in known.items() if name_of(op) not in kept and RANDOM not in op.tags}


def runner(partition: Partition) -> Any:
    return make_boxed_func(announced(partition.module.forward, partition.fallbacks))


def announced(run: Callable[..., Any], fallbacks: Sequence[Fallback]) -> Callable[..., Any]:
    """Warns now of what PyTorch will run, and tells `explain` on each call."""
    if not fallbacks:
        return run
    if listed := "; ".join(dict.fromkeys(str(fallback) for fallback in fallbacks if fallback != MASKS)):
        warnings.warn(f"rabbet leaves to PyTorch: {listed}", RuntimeWarning, stacklevel=2)

    def call(*arguments: Any) -> Any:
        if (report := reporting.get()) is not None:
            report.fallbacks.extend(fallbacks)
        return run(*arguments)

    return call
