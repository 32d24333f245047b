"""Parameters and buffers that were built on the meta device, and so have no values."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from shardplug._collectives.group import Group
from shardplug._layout.layout import Layout
from shardplug._sharding import paths
from shardplug._tensor.placing import placed_device
from shardplug.errors import MismatchError


def survey(
    tensors: Mapping[str, Tensor], group: Group, src_rank: int | None
) -> tuple[set[str], set[str]]:
    """The paths that have values on no rank, and those that only some ranks must be sent."""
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
    """Memory that shows in every result if nothing is ever put in it."""
    value = torch.nan if dtype.is_floating_point or dtype.is_complex else 0
    return torch.full(shape, value, dtype=dtype, device=device)


def device_for(layouts: Iterable[Layout], tensors: Iterable[Tensor] = ()) -> torch.device:
    """Where this rank keeps the module: as its placements say, or with the tensors it has."""
    devices = [*(x.device for x in tensors), torch.get_default_device(), torch.device("cpu")]
    device = next(device for device in devices if device.type != "meta")
    placed = (x for x in layouts if any(shard.placement.device() for shard in x.shards))
    return next((placed_device(layout, device) for layout in placed), device)


def initialise(root: nn.Module, blanks: Iterable[Tensor]) -> None:
    """Fill `blanks` by `reset_parameters`, from the leaves up, which is how constructors run."""
    pending = {id(x): x for x in blanks}
    first = {id(x): path for path, x in paths.distinct(paths.tensors_of(root)).items()}

    def visit(module: nn.Module, prefix: str) -> None:
        for name, child in module.named_children():
            visit(child, f"{prefix}{name}.")
        # MultiheadAttention and Transformer have only the second name.
        reset = getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))
        tensors = paths.tensors_of(module) if reset else {}
        # A tied tensor is initialised by its first owner.
        kept = {
            path: x
            for path, x in tensors.items()
            if id(x) not in pending or not first[id(x)].startswith(prefix)
        }
        if reset is None or len(kept) == len(tensors):
            return
        try:
            for path, x in kept.items():
                dummy = torch.empty(x.shape, dtype=x.dtype, device="meta")
                is_parameter = isinstance(x, nn.Parameter)
                paths.assign(module, path, nn.Parameter(dummy, False) if is_parameter else dummy)
            reset()
        finally:
            for path, x in kept.items():
                paths.assign(module, path, x)

    if pending:
        with torch.no_grad():
            visit(root, "")
