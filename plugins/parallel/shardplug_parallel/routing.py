"""Runs transformers' stacked experts where they are held, and brings the tokens to them."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import shardplug
from shardplug import Group, Layout, PartialTensor, Split, collectives, layout_of, to_local

# What transformers sets on the experts that take `(tokens, expert ids, weights)`.
_INTERFACE = ("num_experts", "has_gate", "is_transposed")


def stacked_weights(module: nn.Module) -> dict[str, Tensor]:
    """The module's own parameters that have a slice for each expert."""
    own = dict(module.named_parameters(recurse=False))
    counts = {len(x) for x in own.values() if x.ndim == 3}
    return {k: x for k, x in own.items() if x.ndim > 1 and {len(x)} == counts}


def can_route(mixture: nn.Module) -> bool:
    """Whether its `forward` is known to work on any subset of its experts, a token at a time."""
    tensors = [*mixture.parameters(), *mixture.buffers()]
    return (
        all(hasattr(mixture, name) for name in _INTERFACE)
        and "forward" not in vars(mixture)
        and len(stacked_weights(mixture)) == len(tensors)
        and len(tensors[0]) == mixture.num_experts
    )


def routed_forward(mixture: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The weighted sum of each token's experts. A rank runs the module's own code on its own."""
    forward = type(mixture).forward
    if kwargs:
        args = inspect.signature(forward).bind(mixture, *args, **kwargs).args[1:]
    weights = {name: getattr(mixture, name) for name in stacked_weights(mixture)}
    dealt = _dealt(weights)
    if dealt is None or not _is_routing(*args):
        return forward(mixture, *args)
    hidden, chosen, gates = args
    group, layout = dealt.group, layout_of(hidden)
    cuts = [cut for cut in layout.cuts if cut[0] == 0] if layout else []
    rows, pairs = Layout.from_cuts(hidden.shape, cuts), Layout.from_cuts(chosen.shape, cuts)
    axes = shardplug.groups_of(*weights.values(), hidden)
    working = [axis for axis in axes if axis is group or (rows and axis in rows.groups)]

    def local(x: Tensor, layout: Layout | None) -> Tensor:
        return to_local(x, layout, sum_gradient_over=working)

    x, ids, gates = local(hidden, rows), local(chosen, pairs).flatten(), local(gates, pairs)
    with collectives.agreeing(working, "the experts' ids"):
        if len(ids) and not 0 <= ids.min() <= ids.max() <= dealt.length:
            raise IndexError(f"a token is routed to none of the {dealt.length} experts")
    run = _own_experts(
        mixture, dealt, {k: local(w, Layout(w.shape, 0, dealt)) for k, w in weights.items()}
    )
    # As in transformers, the id after the last stands for no expert.
    owners = ids.new_tensor([rank for size, rank in dealt.runs() for _ in range(size)] + [-1])[ids]
    if travel := bool(rows and group in rows.groups):
        order = owners.argsort(stable=True)
        dropped, *sizes = torch.bincount(owners + 1, minlength=group.size + 1).tolist()
        order = order[dropped:]
    else:
        order = (owners == group.rank).nonzero().flatten()
    tokens = order // chosen.shape[1]
    work = x[tokens], ids[order], gates.flatten()[order]
    out = _remotely(run, work, sizes, group) if travel else run(*work)
    wide = torch.promote_types(out.dtype, torch.float32)
    out = x.new_zeros(x.shape, dtype=wide).index_add(0, tokens, out.to(wide)).to(out.dtype)
    if rows and travel:
        return shardplug.from_layout(out, rows)
    return PartialTensor.from_local(out, group, rows)


def _dealt(weights: dict[str, Tensor]) -> Split | None:
    """How the experts are dealt, or None if the weights have since been cut in some other way."""
    found = set()
    for layout in map(layout_of, weights.values()):
        cuts = layout.cuts if layout else ()
        found.add(tuple(x for x in cuts if layout and layout.roles.get(x[1].group) != "storage"))
    match list(found):
        case [[(0, Split() as split)]]:
            return split
    return None


def _is_routing(*args: Any) -> bool:
    """Whether these are [tokens, features], and the ids and weights of each token's experts."""
    if len(args) != 3 or not all(isinstance(x, Tensor) and x.ndim == 2 for x in args):
        return False
    hidden, chosen, gates = args
    return len(hidden) == len(chosen) and chosen.shape == gates.shape


def _own_experts(mixture: Any, dealt: Split, weights: dict[str, Tensor]) -> Callable[..., Tensor]:
    """A function that puts each row through one of this rank's experts, and weights the result.

    Zeros stand in for the experts or rows that a rank lacks, so that all build the same graph.
    """
    part = copy.copy(mixture)
    part.num_experts = max(dealt.local_size, 1)
    vars(part).update({name: _or_zeros(w) for name, w in weights.items()})

    def run(rows: Tensor, ids: Tensor, gates: Tensor) -> Tensor:
        ids = dealt.locate(ids)[1]
        inputs = map(_or_zeros, (rows, ids[:, None], gates[:, None]))
        out: Tensor = type(mixture).forward(part, *inputs)
        return out[: len(rows)]

    return run


def _or_zeros(x: Tensor) -> Tensor:
    """`x`, or if it has no slices, one slice of zeros that depends on it."""
    return x if len(x) else x.sum(0, keepdim=True, dtype=x.dtype)


def _remotely(
    run: Callable[..., Tensor], work: tuple[Tensor, ...], sizes: list[int], group: Group
) -> Tensor:
    """Send the next `sizes[i]` rows of each tensor to rank i to be run, and get the results."""
    counts = [each[group.rank] for each in group.exchange(sizes)]

    def send(x: Tensor, sizes: list[int], out_sizes: list[int]) -> Tensor:
        return collectives.all_to_all(x, group, sizes, out_sizes=out_sizes, check=False)[0]

    return send(run(*(send(x, sizes, counts) for x in work)), counts, sizes)
