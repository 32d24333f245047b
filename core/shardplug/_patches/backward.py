"""Runs a backward pass on one thread, and tells the other ranks of an error in it.

A loss is a plain tensor, so its `backward` never reaches dispatch.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from shardplug._collectives import ops
from shardplug._collectives.group import Group
from shardplug._patches.wrapping import wrap
from shardplug._tensor.sharded import layout_of


def _run_engine(run: Any, roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    # The engine gives each device a thread, so the collectives of host and device nodes would race.
    # On one thread it takes the nodes in the reverse of their making, which is alike on all ranks.
    has_peers = any(group.size > 1 for group in ops.groups.values())
    try:
        with torch.autograd.set_multithreading_enabled(False) if has_peers else nullcontext():
            return run(roots, *args, **kwargs)
    except Exception as error:
        for group in set(_groups_behind(roots)):
            group.report_error(error)
        raise


def _groups_behind(roots: Sequence[Any]) -> Iterator[Group]:
    """Find the groups that take part in a graph. If there are none, a rank may run it alone."""
    nodes = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
    seen = set()
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        nodes += [following for following, _ in node.next_functions]
        if group := getattr(node, "shardplug_group", None):  # a move between layouts
            yield group
        elif layout := layout_of(getattr(node, "variable", None)):  # a sharded leaf
            yield from layout.groups


def install() -> None:
    """Wrap the function in which `backward` and `autograd.grad` both end."""
    name = "_engine_run_backward"
    setattr(torch.autograd, name, wrap(torch.autograd.graph, name, _run_engine))
