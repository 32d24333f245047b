"""Fully sharded data parallelism: the parameters are stored split, and gathered for each use."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

import shardplug
from shardplug import ChunkShardingSpec, Group, Sharder, ShardingPlan, layout_of
from shardplug_parallel.data import sum_in_buckets
from shardplug_parallel.inputs import cut_inputs
from shardplug_parallel.stored import calls
from shardplug_parallel.stored.schedule import Layer, Schedule

_LISTS = nn.ModuleList, nn.ModuleDict, nn.Sequential
_NESTED_LAYER = 2**22  # elements, from which an entry of a list is a layer even inside another
_UNEVEN = 1.125  # how much more than its share the fullest rank may hold, to cut an earlier dim


class FullySharded(Sharder):
    """Cuts a root's inputs on dim 0, and stores its parameters split over the same ranks.

    They are gathered a layer at a time. With `gather_dtype`, the module computes as it would with
    `p.to(gather_dtype)` in place of each floating-point parameter `p`.
    """

    name = "fully-sharded"

    def __init__(
        self,
        process_group: ProcessGroup | None = None,
        src_rank: int | None = 0,
        gather_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(process_group, src_rank)
        self.gather_dtype = gather_dtype

    def shard(self, module: nn.Module) -> nn.Module:
        group, dtype = shardplug.group_of(self.process_group), self.gather_dtype
        with group.agreeing("FullySharded") as facts:
            facts["gather_dtype"] = dtype
            _check(module, dtype)
            stored = {path: x for path, x in module.named_parameters() if _can_store(x, group)}
            plan = {
                path: ChunkShardingSpec(_dim(x, group), group.ranks) for path, x in stored.items()
            }
        shardplug.shard_module(module, ShardingPlan(plan), self.src_rank, group)
        for path, x in module.named_parameters():
            if path in plan and isinstance(x, shardplug.ShardedTensor):
                shardplug.set_role(x, group, "storage")
        cut_inputs(module, 0, group)
        sum_in_buckets(module)  # for the parameters that stay whole
        _gather_by_layer(module, group, dtype)
        return module


def _check(root: nn.Module, dtype: object) -> None:
    if not isinstance(root, nn.Module):
        raise TypeError(f"expected an nn.Module to shard, not a {type(root).__name__}")
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"gather_dtype must be a floating-point dtype or None, not {dtype!r}")
    for path, module in root.named_modules():
        if calls.is_watched(module):
            raise ValueError(f"{repr(path) if path else 'the module'} is already fully sharded")
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError(f"cannot fully shard {path!r}, since it is a TorchScript module")


def _can_store(x: Tensor, group: Group) -> bool:
    """Whether a parameter can take a cut by `group`. Experts, for example, already have one."""
    layout = layout_of(x)
    if layout and (group in layout.groups or not layout.cuts):
        return False
    is_lazy = nn.parameter.is_lazy(x)  # which shard_module explains
    return not is_lazy and x.ndim > 0 and x.numel() > 0 and not shardplug.special_kind(x)


def _dim(x: Tensor, group: Group) -> int:
    """The first dim that the ranks share about evenly. Gathering dim 0 takes no further copy."""
    sizes = list(x.shape)
    for dim, split in layout.cuts if (layout := layout_of(x)) else ():
        sizes[dim] = math.ceil(sizes[dim] / split.group.size)
    excess = [math.ceil(size / group.size) * group.size / size for size in sizes]
    return min(range(x.ndim), key=lambda dim: max(excess[dim], _UNEVEN))


def _gather_by_layer(root: nn.Module, group: Group, dtype: torch.dtype | None) -> None:
    """Give the root's modules the hooks and the `_parameters` that the gathering needs."""
    for module in root.modules():
        module._parameters = holder = calls.Parameters(module._parameters)
        holder.dtype = dtype
    members: dict[nn.Module, dict[nn.Module, None]] = {}
    for head, module in _members(root, None, is_entry=False, in_entry=False):
        members.setdefault(head, {})[module] = None
    layers = {
        head: Layer([each._parameters for each in modules], type(head) is not nn.Embedding)
        for head, modules in members.items()
    }
    overlaps = any(group.exchange(group.transport.overlaps))
    schedule = Schedule(group, dtype, list(layers.values()), overlaps)
    for module in root.modules():
        if module is root or any(each in layers for each in module.modules()):
            calls.watch(module, schedule, layers.get(module))


def _members(
    module: nn.Module, head: nn.Module | None, is_entry: bool, in_entry: bool
) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Yield each module that has parameters, after the layer whose calls gather them.

    A layer is an entry of a list, such as a transformer's block. Outside those, it is any module
    that has parameters of its own, such as an embedding.
    """
    size = sum(x.numel() for x in module.parameters())
    children = [each for each in module.children() if any(True for _ in each.parameters())]
    owns = any(True for _ in module.parameters(recurse=False))
    owns |= any(isinstance(each, nn.ParameterList | nn.ParameterDict) for each in children)
    # A wrapper passes its turn on, since it may start a checkpoint around what it wraps.
    wraps = is_entry and not owns and len(children) == 1 and _is_called(children[0])
    if _is_called(module) and not wraps:
        if is_entry and (not in_entry or size >= _NESTED_LAYER):
            head, in_entry = module, True
        elif owns and head is None:
            head = module
    if head is not None and any(True for _ in module.parameters(recurse=False)):
        yield head, module
    for child in children:
        yield from _members(child, head, wraps or isinstance(module, _LISTS), in_entry)


def _is_called(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward
