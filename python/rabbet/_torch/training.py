"""Prepares the joint graph of a forward and a backward pass, and cuts it in two."""

import operator
from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from .table import RANDOM, TABLE, is_view, name_of, objection, value_of

ATTENTION = "rabbet::scaled_dot_product_attention"
MASK, CAUSAL = 5, 7  # among the arguments of attention's twins


def cut(joint: GraphModule, inputs: Any, **facts: Any) -> Any:
    """What is cheap to compute again is not saved."""
    drop_aliases(joint)
    drop_causal_masks(joint)
    read_before_writes(joint)
    save_narrow_floats(joint)
    forward, backward = min_cut_rematerialization_partition(joint, inputs, **facts)
    save_channels_last(forward, backward, facts["num_fwd_outputs"])
    return forward, backward


def drop_aliases(joint: GraphModule) -> None:
    """Autograd takes one of each result that it saves, and a twin clones what it saves."""
    written = written_inputs(joint)
    for node in reversed(list(joint.graph.nodes)):
        is_alias = name_of(node.target) in ("alias", "detach") and all(user.op != "output" for user in node.users)
        is_saved = name_of(node.target) == "clone" and all(map(is_twins_gradient, node.users))
        if is_alias or (is_saved and node.args[0] not in written):
            node.replace_all_uses_with(node.args[0])
            joint.graph.erase_node(node)


def is_twins_gradient(node: Node) -> bool:
    return name_of(node.target).startswith("rabbet::") and name_of(node.target).endswith("_backward")


def written_inputs(joint: GraphModule) -> list[Node]:
    """Those that the forward pass writes, and their views."""
    results = tree_leaves(joint.graph.output_node().meta["desc"])
    written = [result.mutated_input for result in results if isinstance(result, InputMutationAOTOutput)]
    found = [node for node in joint.graph.find_nodes(op="placeholder") if node.meta["desc"] in written]
    for node in found:
        found += [user for user in node.users if is_view(user) or user.target is operator.getitem]
    return found


def read_before_writes(joint: GraphModule) -> None:
    """An input that the forward pass writes has changed by the backward pass, which must compute nothing from it."""
    written = written_inputs(joint)
    for node in written:
        for user in list(node.users):
            if user in written or user.meta.get("partitioner_tag") != "is_forward":
                continue
            if isinstance(value_of(user), torch.Tensor):
                user.meta["recompute"] = CheckpointPolicy.MUST_SAVE
            elif isinstance(value_of(user), tuple | list) and "recompute" in user.meta:  # a checkpointed batch norm
                with joint.graph.inserting_before(user):
                    kept = joint.graph.call_function(torch.ops.aten.clone.default, (node,))
                kept.meta = user.meta | {"val": value_of(node).clone(), "recompute": CheckpointPolicy.MUST_SAVE}
                user.replace_input_with(node, kept)


def save_narrow_floats(joint: GraphModule) -> None:
    """The cut would save the wider copy that a norm or a loss reads, since it expects no cast to fuse into those."""
    for node in joint.graph.find_nodes(op="call_function", target=torch.ops.aten._to_copy.default):
        source, result = value_of(node.args[0]), value_of(node)
        pending = [node] if source.itemsize < result.itemsize and source.device == result.device else []
        while pending and node.meta.get("partitioner_tag") == "is_forward":
            wide = pending.pop()
            wide.meta = {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0} | wide.meta
            pending += filter(is_view, wide.users)


def save_channels_last(forward: GraphModule, backward: GraphModule, first_saved: int) -> None:
    """As convolutions write and read images. PyTorch's views rely on strides, so it must read none of these."""
    convolutions = forward.graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default)
    shapes = {str(value_of(image).shape) for node in convolutions for image in (node, node.args[0])}
    results = forward.graph.output_node().args[0]
    given = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    for node in set(results[first_saved:]) - set(results[:first_saved]):
        is_image = isinstance(fake := value_of(node), torch.Tensor) and str(fake.shape) in shapes
        if is_image and node.name in given and all(map(is_read_by_rabbet, (node, given[node.name]))):
            node.meta["order"] = [0, *range(2, fake.ndim), 1]


def is_read_by_rabbet(node: Node) -> bool:
    """By it alone, and through no view."""
    return all(user.op == "output" or not (is_view(user) or objection(user)) for user in node.users)


def drop_causal_masks(joint: GraphModule) -> None:
    """Under torch.compile, transformers spells out a mask where it would otherwise say `is_causal`."""
    verdicts: dict[Node, bool] = {}
    for node in joint.graph.nodes:
        if name_of(node.target).startswith(ATTENTION) and (mask := node.args[MASK]) is not None:
            if mask not in verdicts:
                verdicts[mask] = is_causal(constant_value(joint, mask))
            lengths = [value_of(x).shape[-2] for x in node.args[2:4]]
            if verdicts[mask] and list(value_of(mask).shape[-2:]) == lengths:
                node.update_arg(MASK, None)
                node.update_arg(CAUSAL, True)


def constant_value(module: GraphModule, result: Node) -> Any:
    """None if it depends on an input, or on chance."""
    needed, pending = {result}, [result]
    while pending:
        node = pending.pop()
        if node.op == "placeholder" or RANDOM in getattr(node.target, "tags", ()):
            return None
        if node.op == "call_function" and node.target is not operator.getitem and name_of(node.target) not in TABLE:
            return None
        pending += set(node.all_input_nodes) - needed
        needed.update(node.all_input_nodes)
    values: dict[Node, Any] = {}
    with torch.utils._python_dispatch._disable_current_modes():
        for node in filter(needed.__contains__, module.graph.nodes):
            if node.op == "get_attr":
                values[node] = getattr(module, node.target)
            else:
                values[node] = node.target(*map_arg(node.args, values.get), **map_arg(node.kwargs, values.get))
    return values[result]


def is_causal(mask: Any) -> bool:
    if mask is None or mask.ndim < 2:
        return False
    with torch.utils._python_dispatch._disable_current_modes():
        past = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril()
        return bool((mask == (past if mask.dtype == torch.bool else torch.where(past, 0.0, -torch.inf))).all())
