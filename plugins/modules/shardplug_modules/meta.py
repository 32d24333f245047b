"""Parameters and buffers that were built on the meta device, and so have no values."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from shardplug._collectives.group import Group
from shardplug._layout.layout import Layout
from shardplug.errors import MismatchError
from shardplug_modules import paths


def survey(
    tensors: Mapping[str, Tensor], group: Group, src_rank: int | None
) -> tuple[set[str], set[str]]:
    """The paths that have values on no rank, and those that have them on some but not all."""
    lacking = [set(each) for each in group.exchange([p for p, x in tensors.items() if x.is_meta])]
    nowhere, somewhere = set.intersection(*lacking), set.union(*lacking)
    if stuck := (somewhere if src_rank is None else lacking[src_rank]) - nowhere:
        path = min(stuck)
        holders = [rank for rank, each in enumerate(lacking) if path not in each]
        raise MismatchError(
            f"{path!r} has values on rank {holders[0]}, but is on the meta device elsewhere, and "
            f"src_rank is {src_rank}. Pass src_rank={holders[0]}"
        )
    return nowhere, somewhere - nowhere


def blank(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Memory with no values yet. It holds NaN, so that a result shows if it is never filled."""
    value = torch.nan if dtype.is_floating_point or dtype.is_complex else 0
    return torch.full(shape, value, dtype=dtype, device=device)


def device_for(layouts: Iterable[Layout], tensors: Iterable[Tensor] = ()) -> torch.device:
    """Where this rank keeps the module: as its placements say, or with the tensors it has."""
    devices = [*(x.device for x in tensors), torch.get_default_device(), torch.device("cpu")]
    device = next(device for device in devices if device.type != "meta")
    placed = (x for x in layouts if any(shard.placement.device() for shard in x.shards))
    return next((layout.local_device(device) for layout in placed), device)


def initialise(roots: Sequence[nn.Module], blanks: Iterable[Tensor]) -> None:
    """Fill `blanks` by `reset_parameters`, from the leaves up, which is how constructors run.

    `roots` are the modules of nested calls, the outermost first. The modules above a sharder's
    have their say too, as they would if the plan had named the tensor itself.
    """
    if not (pending := set(map(id, blanks))):
        return
    visited: set[nn.Module] = set()

    def visit(module: nn.Module, prefix: str, first: dict[int, str]) -> None:
        if module in visited:
            return
        visited.add(module)
        for name, child in module.named_children():
            visit(child, f"{prefix}{name}.", first)
        # A tied tensor is initialised by its first owner.
        _reset(module, lambda x: id(x) in pending and first[id(x)].startswith(prefix))

    with torch.no_grad():
        for root in reversed(roots):
            tensors = paths.distinct(paths.tensors_of(root))
            visit(root, "", {id(x): path for path, x in tensors.items()})


def _reset(module: nn.Module, is_wanted: Callable[[Tensor], bool]) -> None:
    """Run the module's `reset_parameters` on the wanted tensors. Dummies stand in for the rest."""
    # MultiheadAttention and Transformer have only the second name.
    reset = getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))
    tensors = paths.tensors_of(module) if reset else {}
    if reset is None or not any(map(is_wanted, tensors.values())):
        return
    kept = {paths.owner_of(module, path): x for path, x in tensors.items() if not is_wanted(x)}
    try:
        for (owner, name), x in kept.items():
            dummy = torch.empty(x.shape, dtype=x.dtype, device="meta")
            is_parameter = isinstance(x, nn.Parameter)
            setattr(owner, name, nn.Parameter(dummy, False) if is_parameter else dummy)
        reset()
    finally:
        for (owner, name), x in kept.items():
            setattr(owner, name, x)
