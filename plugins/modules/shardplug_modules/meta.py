"""Gives memory and values to parameters and buffers that were built on the meta device."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardplug import Group, Layout, from_layout
from shardplug.errors import MismatchError
from shardplug_modules import paths

kept = ContextVar("shardplug_keeps_on_meta", default=False)


@contextmanager
def keep_on_meta() -> Iterator[None]:
    """In this context, sharding gives tensors on the meta device their layouts, but no memory.

    So they can be cut over several axes in turn. The next `shard_module` outside the context
    allocates and initialises each rank's final part, unless you have put values in their place.
    If `src_rank` has values, it still sends each rank its part of a tensor that a call cuts.
    """
    token = kept.set(True)
    try:
        yield
    finally:
        kept.reset(token)


def find(
    tensors: Mapping[str, Tensor], group: Group, src_rank: int | None
) -> tuple[set[str], dict[str, str]]:
    """Return the paths that are on the meta device on all ranks, and then on only some.

    Each of the latter comes with the type of device that `src_rank` has it on.
    """
    by_rank = [set(each) for each in group.exchange([p for p, x in tensors.items() if x.is_meta])]
    on_all, on_any = set.intersection(*by_rank), set.union(*by_rank)
    if unsendable := (on_any if src_rank is None else by_rank[src_rank]) - on_all:
        path = min(unsendable)
        holder = next(rank for rank, each in enumerate(by_rank) if path not in each)
        raise MismatchError(
            f"{path!r} has values on rank {holder}, but is on the meta device elsewhere, and "
            f"src_rank is {src_rank}. Pass src_rank={holder}"
        )
    some = sorted(on_any - on_all)
    mine = [tensors[path].device.type for path in some if group.rank == src_rank]
    kinds = group.exchange(mine)[src_rank or 0] if some else []
    return on_all, dict(zip(some, kinds, strict=True))


def blank_like(x: Tensor, layout: Layout | None, device: torch.device) -> Tensor:
    """Allocate memory for `x`. It holds NaN, so that results show it if it is never initialised."""
    value = torch.nan if x.dtype.is_floating_point or x.dtype.is_complex else 0
    shape = layout.local_shape if layout else x.shape
    data = torch.full(shape, value, dtype=x.dtype, device=device)
    return from_layout(data, layout) if layout else data


def initialise(roots: Sequence[nn.Module], blanks: Iterable[Tensor]) -> None:
    """Fill `blanks` by calling `reset_parameters`, on children before parents as constructors do.

    `roots` are the modules of the nested `shard_module` calls, the outermost first. So a tensor is
    initialised in the same way whether a sharder or the outer plan sharded it.
    """
    if not (pending := set(map(id, blanks))):
        return
    visited: set[nn.Module] = set()

    def visit(module: nn.Module, prefix: str, first: dict[int, str], model: Any) -> None:
        if module in visited:
            return
        visited.add(module)
        model = module if hasattr(type(module), "initialize_weights") else model
        for name, child in module.named_children():
            visit(child, f"{prefix}{name}.", first, model)
        # MultiheadAttention and Transformer have only the second name.
        reset = getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))
        # A tied tensor is initialised by its first owner.
        _reset(module, reset, lambda x: id(x) in pending and first[id(x)].startswith(prefix))
        # No checkpoint holds these, such as rotary tables. A Hugging Face model can make them.
        # That is known here, as without its optional plugin the model would be silently wrong.
        unsaved = {id(module._buffers.get(name)) for name in module._non_persistent_buffers_set}
        if (unsaved := unsaved & pending) and hasattr(model, "_init_weights"):
            _reset(module, partial(model._init_weights, module), lambda x: id(x) in unsaved)

    with torch.no_grad():
        for root in reversed(roots):
            first = {id(x): path for path, x in paths.distinct_tensors(root).items()}
            visit(root, "", first, None)


def _reset(
    module: nn.Module, reset: Callable[[], object] | None, is_wanted: Callable[[Tensor], bool]
) -> None:
    """Run `reset` on the module's wanted tensors, with meta tensors in place of the others."""
    tensors = paths.tensors_of(module) if reset else {}
    if reset is None or not any(map(is_wanted, tensors.values())):
        return
    rest = {paths.owner_of(module, path): x for path, x in tensors.items() if not is_wanted(x)}
    try:
        for (owner, name), x in rest.items():
            dummy = torch.empty(x.shape, dtype=x.dtype, device="meta")
            is_parameter = isinstance(x, nn.Parameter)
            setattr(owner, name, nn.Parameter(dummy, False) if is_parameter else dummy)
        reset()
    finally:
        for (owner, name), x in rest.items():
            setattr(owner, name, x)
