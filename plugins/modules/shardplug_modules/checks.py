"""Turns a plan into steps, refusing it whole if any part is wrong. Nothing here communicates."""

import hashlib
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardplug import _torch
from shardplug._collectives.group import Group
from shardplug._layout.budget import Budget
from shardplug._layout.layout import Layout
from shardplug._layout.metadata import TensorProperties
from shardplug._layout.specs import ShardingSpec
from shardplug._patches import ddp
from shardplug._plan import Sharder, ShardingPlan, ShardingPlanner
from shardplug._plugins.registry import op_table
from shardplug._tensor.placing import CONVERT, special_kind
from shardplug._tensor.sharded import ShardedTensor, owning_group
from shardplug_modules import aliases, local, paths


@dataclass
class Steps:
    """A plan with its keys resolved. A tensor or module with several paths is under just one."""

    layouts: dict[str, Layout] = field(default_factory=dict)
    sharders: dict[str, Sharder] = field(default_factory=dict)
    outputs: dict[str, ShardingSpec] = field(default_factory=dict)
    local_outputs: list[str] = field(default_factory=list)

    def facts(self) -> dict[str, Any]:
        """What the ranks must agree on."""
        return {
            **{f"the spec of {path!r}": list(x.shards) for path, x in self.layouts.items()},
            **{f"the sharder of {path!r}": type(x).__name__ for path, x in self.sharders.items()},
            **{f"the output of {path!r}": _spec_fact(x) for path, x in self.outputs.items()},
            "return_local_tensor": self.local_outputs,
        }


def check_call(module: object, src_rank: object, group: Group) -> None:
    """Check the arguments that `shard_module` and `shard_parameter` share."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected an nn.Module to shard, not a {type(module).__name__}")
    if src_rank is not None and (type(src_rank) is not int or not 0 <= src_rank < group.size):
        raise ValueError(
            f"src_rank must be None or a rank within the process group, from 0 to "
            f"{group.size - 1}, not {src_rank!r}"
        )


def module_facts(root: nn.Module) -> dict[str, Any]:
    """The module's structure, for the ranks to compare."""
    private = local.private_paths(root)
    tensors = {
        path: x
        for path, x in paths.tensors_of(root).items()
        if path not in private or isinstance(x, ShardedTensor)
    }
    order = hashlib.blake2b(repr(list(tensors)).encode(), digest_size=4).hexdigest()
    return {**tensor_facts(tensors), "the order of the parameters, by its digest": order}


def tensor_facts(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Each tensor's shape, dtype and ties, for the ranks to compare."""
    facts, first = {}, dict[int, str]()
    for path, x in tensors.items():
        if nn.parameter.is_lazy(x):
            raise ValueError(f"{path!r} has no shape yet: run the module once before sharding it")
        if (odd := special_kind(x)) and x.is_meta:
            raise ValueError(f"{path!r} is {odd}, on the meta device: give it its values first")
        tie = first.setdefault(id(x), path)
        sharded = "sharded " if isinstance(x, ShardedTensor) else ""
        frozen = "" if x.requires_grad else "frozen "
        tied = "" if tie == path else f" tied to {tie!r}"
        facts[repr(path)] = f"{sharded}{frozen}{x.dtype} {list(x.shape)}{tied}"
        if odd:
            facts[repr(path)] += f", {odd}"
    return facts


def resolve(root: nn.Module, plan: ShardingPlan, src_rank: int | None, group: Group) -> Steps:
    """The steps that `plan` asks for, or an error if any of them cannot be taken."""
    _check_types(plan)
    modules, steps = paths.modules_of(root), Steps()
    if src_rank is not None:
        _check_no_flat_shards(modules, group)

    sharders = _sharders(root, plan)
    owned = [path for path, module in modules.items() if id(module) in sharders]
    for module in dict.fromkeys(modules[path] for path in owned):  # in the root's order
        path, sharder = sharders[id(module)]
        _check_unowned(path, owned)
        if isinstance(sharder, str):
            kind = op_table().sharder(sharder)
            sharder = kind(process_group=group.process_group, src_rank=src_rank)
        _foresee(path, module, sharder, group)
        steps.sharders[path] = sharder

    steps.layouts = _layouts(root, plan, owned, group)

    chosen: dict[int, ShardingSpec] = {}
    for key, spec in (plan.output_plan or {}).items():
        for path in paths.find(root, key, modules, verb="reshard the output of"):
            _check_unowned(path, owned)
            if chosen.setdefault(id(modules[path]), spec) != spec:
                raise ValueError(f"output_plan gives the module {path!r} two different specs")
            steps.outputs[path] = spec
    for key in plan.return_local_tensor or ():
        for path in paths.find(root, key, modules, verb="return the local output of"):
            _check_unowned(path, owned)
            steps.local_outputs.append(path)
    steps.local_outputs.sort()
    return steps


def _sharders(root: nn.Module, plan: ShardingPlan) -> dict[int, tuple[str, Sharder | str]]:
    """By the id of each module that has a sharder: the path that named it, and the sharder."""
    modules = paths.modules_of(root)
    found: dict[int, tuple[str, Sharder | str]] = {}
    for key, sharder in plan.plan.items():
        if isinstance(sharder, ShardingSpec):
            continue
        if not key:
            raise KeyError(
                "Module path must not be empty for custom sharder! The root cannot be replaced: "
                "name a submodule, or wrap the module in a parent"
            )
        for path in paths.find(root, key, modules):
            first, rival = found.setdefault(id(modules[path]), (path, sharder))
            if rival != sharder:
                raise ValueError(f"cannot shard {path!r}: it already has a sharder, as {first!r}")
    return found


def _layouts(
    root: nn.Module, plan: ShardingPlan, owned: list[str], group: Group
) -> dict[str, Layout]:
    """The layout of each tensor that has a spec, under the tensor's first path."""
    tensors = paths.tensors_of(root)
    found: dict[int, tuple[str, Layout]] = {}
    for key, spec in plan.plan.items():
        if not isinstance(spec, ShardingSpec):
            continue
        for path in paths.find(root, key, tensors, wants_tensor=True):
            _check_unowned(path, owned)
            layout = layout_for(path, tensors[path], spec, group)
            first, other = found.setdefault(id(tensors[path]), (path, layout))
            if other.bare is not layout.bare:
                raise conflict(path, layout, first, other)
    targets = {path: x for path, x in paths.distinct(tensors).items() if id(x) in found}
    aliases.refuse(targets.values(), tensors)
    return {path: found[id(x)][1] for path, x in targets.items()}


def _check_plain(path: str, tensor: Tensor) -> None:
    if odd := special_kind(tensor):
        raise ValueError(
            f"cannot shard {path!r}: it is {odd}, and only dense tensors can be sharded. {CONVERT}"
        )


def _foresee(path: str, module: nn.Module, sharder: Sharder, group: Group) -> None:
    """Refuse a sharder that would cut a tensor that cannot be cut, before anything has changed."""
    tensors = paths.tensors_of(module)
    if any(map(special_kind, tensors.values())) and sharder.accepts(module):
        budget = Budget(group.ranks, [0] * group.size, tight=True)
        for name in cut_by(module, sharder.propose(module, budget)):
            _check_plain(paths.join(path, name), tensors[name])


def cut_by(module: nn.Module, plan: ShardingPlan | None) -> list[str]:
    """The paths of the tensors to which a plan gives specs."""
    tensors = paths.tensors_of(module)
    keys = [key for key, x in plan.plan.items() if isinstance(x, ShardingSpec)] if plan else []
    return [path for key in keys for path in paths.find(module, key, tensors, wants_tensor=True)]


def _check_no_flat_shards(modules: Mapping[str, nn.Module], group: Group) -> None:
    """The first FSDP keeps each rank's piece in a plain tensor, which a broadcast would ruin."""
    fsdp = sys.modules.get("torch.distributed.fsdp")  # it is slow to import
    for path, module in modules.items():
        if fsdp and isinstance(module, fsdp.FullyShardedDataParallel):
            ranks = dist.get_process_group_ranks(module.process_group)
            if module.sharding_strategy.name != "NO_SHARD" and len({*ranks} & {*group.ranks}) > 1:
                raise RuntimeError(
                    f"FullyShardedDataParallel has split the module {path!r} over ranks {ranks}, "
                    "and shard_module would overwrite its pieces. Shard first, then wrap"
                )


def _check_unowned(path: str, owned: list[str]) -> None:
    if owner := next((each for each in owned if paths.is_inside(path, each)), None):
        raise RuntimeError(
            f"the plan names {path!r}, but a sharder owns {owner!r}. A key should not conflict "
            "with the submodule tree that a sharder works on: remove one of the two"
        )


def layout_for(path: str, tensor: Tensor, spec: Any, group: Group) -> Layout:
    """The layout that `spec` gives a parameter or buffer, if it can be sharded."""
    start = f"cannot shard {path!r}"
    if owning_group(tensor) not in (None, group):
        raise ValueError(f"{start}: it is already sharded over another process group")
    _check_plain(path, tensor)
    if _torch.has_hooks(tensor):
        raise ValueError(f"{start}: it would lose its gradient hooks. Register them afterwards")
    if ddp.is_held(tensor):
        raise RuntimeError(f"{start}: DistributedDataParallel holds it. Shard first, then wrap")
    try:
        layout = Layout.of(spec, tensor.shape, group, TensorProperties.create_from_tensor(tensor))
        layout.local_device(torch.device("cpu"))
    except (ValueError, TypeError) as error:
        kind = ValueError if isinstance(error, ValueError) else TypeError
        raise kind(f"{start}: {error}") from error
    return layout


def conflict(path: str, layout: Layout, first: str, other: Layout) -> ValueError:
    """The error for one tensor that is given two layouts."""
    why = "another key gives it" if path == first else f"it is tied to {first!r}, which gets"
    return ValueError(f"cannot shard {path!r} as {layout}: {why} {other}. Give it one spec")


def _check_types(plan: object) -> None:
    if not isinstance(plan, ShardingPlan):
        fix = (
            "planner.build_plan(module)"
            if isinstance(plan, ShardingPlanner)
            else "ShardingPlan({...})"
        )
        raise TypeError(
            f"expected a shardplug.ShardingPlan, not a {type(plan).__name__}: pass {fix}"
        )
    outputs, local_outputs = plan.output_plan or {}, plan.return_local_tensor or ()
    if not isinstance(plan.plan, Mapping) or not isinstance(outputs, Mapping):
        raise TypeError("a ShardingPlan's plan and output_plan must be dicts with paths as keys")
    if isinstance(plan.return_local_tensor, str):
        raise TypeError(f"return_local_tensor must be a list of paths, such as [{local_outputs!r}]")
    if not isinstance(local_outputs, Collection):  # an iterator would be used up by this check
        raise TypeError(f"return_local_tensor must be a list of paths, not {local_outputs!r}")
    for key in (*plan.plan, *outputs, *local_outputs):
        if not isinstance(key, str):
            raise TypeError(f"a key of a plan must be a dotted path, not {key!r}")
    for key, value in plan.plan.items():
        if not isinstance(value, ShardingSpec | Sharder | str):
            raise TypeError(
                f"cannot shard {key!r} with {value!r}: give a ShardingSpec, a Sharder instance or "
                "the name of a registered sharder"
            )
    for key, value in outputs.items():
        if not isinstance(value, ShardingSpec):
            raise TypeError(f"output_plan needs a ShardingSpec for {key!r}, not {value!r}")


def _spec_fact(spec: ShardingSpec) -> str:
    # The repr of a user's spec may hold an address.
    builtin = type(spec).__module__ == ShardingSpec.__module__
    return repr(spec) if builtin else type(spec).__name__
