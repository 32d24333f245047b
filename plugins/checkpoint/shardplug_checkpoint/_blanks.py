"""New tensors to load into, where the state has none or only one on the meta device."""

import torch
from torch import Tensor

import shardplug
from shardplug_checkpoint import _tensors
from shardplug_checkpoint._manifest import Stored


def like(x: Tensor, dtype: torch.dtype) -> Tensor:
    """An empty tensor with the shape, layout and device of `x`."""
    layout = shardplug.layout_of(x)
    device = _real_device(layout) if x.is_meta else x.device
    local = torch.empty_like(_tensors.local(x), dtype=dtype, device=device)
    return shardplug.from_layout(local, layout) if layout else local


def optimizer_state(stored: Stored, parameter: Tensor) -> Tensor:
    """An empty tensor for a parameter's optimizer state, laid out like it if the shapes agree."""
    if stored.shape == parameter.shape and (stored.shape or stored.sharded):
        return like(parameter, stored.dtype)
    layout = shardplug.layout_of(parameter)
    device = parameter.device if stored.shape else "cpu"  # step counts are kept on the host
    return spread(stored, layout.groups[0] if layout else None, device)


def spread(
    stored: Stored, group: shardplug.Group | None, device: torch.device | str = "cpu"
) -> Tensor:
    """An empty tensor for a stored one, cut evenly along the dim that was cut most.

    It is plain if it was saved so, or if there is only one rank.
    """
    shape = stored.shape
    if not (stored.sharded and shape and group and group.size > 1):
        return torch.empty(shape, dtype=stored.dtype, device=device)
    cuts = [len({piece.box.offsets[dim] for piece in stored.pieces}) for dim in range(len(shape))]
    spec = shardplug.ChunkShardingSpec(cuts.index(max(cuts)), group.ranks)
    layout = shardplug.Layout.of(spec, shape, group)
    local = torch.empty(layout.local_shape, dtype=stored.dtype, device=device)
    return shardplug.from_layout(local, layout)


def _real_device(layout: shardplug.Layout | None) -> torch.device:
    """The device that this rank's placement names, or else the default, or else the host."""
    devices: list[torch.device | None] = []
    if layout and layout.spec is not None:
        me, places = layout.group.ranks[layout.group.rank], [s.placement for s in layout.shards]
        devices += [place.device() for place in places if place.rank() == me]
        devices += [torch.device(d.type) for place in places if (d := place.device())]
    devices += [torch.get_default_device(), torch.device("cpu")]
    return next(device for device in devices if device and device.type != "meta")
