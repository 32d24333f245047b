"""Decides which device each of a module's tensors belongs on, in the same way on every rank."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from shardplug import Group, Layout, layout_of
from shardplug_modules import paths
from shardplug_modules.edits import Editor

_CPU = torch.device("cpu")


def in_use(tensors: Mapping[str, Tensor], sent: Mapping[str, str]) -> list[torch.device]:
    """Return the devices of the tensors that have values, or will get them from another rank.

    `sent` has the type of device of the latter.
    """
    found = (
        torch.device(sent.get(path, "meta")) if x.is_meta else x.device
        for path, x in tensors.items()
    )
    return [device for device in dict.fromkeys(found) if device.type != "meta"]


def agree(what: str, tensors: Mapping[str, Tensor], group: Group) -> None:
    """Raise if a tensor's type of device differs by rank, as then its backend would too."""
    with group.agreeing(what) as facts:
        facts.update({f"the type of device of {p!r}": x.device.type for p, x in tensors.items()})


def named(layout: Layout | None, default: torch.device = _CPU) -> torch.device | None:
    """Return the device that a layout's placements name for this rank, if they name any."""
    if layout and layout.spec and any(each.placement.device() for each in layout.shards):
        return layout.local_device(default)
    return None


def chosen(layouts: Iterable[Layout | None], used: list[torch.device]) -> torch.device:
    """Return a device that the placements name, or else one in use. An accelerator comes first."""
    default = accelerator_in(used or [torch.get_default_device()]) or _CPU
    placed = [device for layout in layouts if (device := named(layout, default))]
    return accelerator_in(placed) or next(iter(placed), default)


def accelerator_in(devices: Iterable[torch.device | None]) -> torch.device | None:
    return next((x for x in devices if x and x.type not in ("cpu", "meta")), None)


def follow_placements(editor: Editor) -> None:
    """Move the rest of a model to the accelerator that its placements name, if they name one.

    A module with a tensor that is placed on the host keeps its other tensors there.
    """
    tensors = paths.distinct_tensors(editor.root)
    places = {path: named(layout_of(x)) for path, x in tensors.items()}
    if (device := accelerator_in(places.values())) is None:
        return
    on_host = {
        paths.parent(path) for path, place in places.items() if place and place.type == "cpu"
    }
    for path, x in tensors.items():
        target = _CPU if paths.parent(path) in on_host else device
        if not (places[path] or x.is_meta or x.device.type == target.type):
            editor.replace(x, x.detach().to(target))
