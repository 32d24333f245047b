"""Resolves the keys of a plan, and checks all of it before anything changes."""

import hashlib
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import shardplug
from shardplug import Budget, Group, Layout, Sharder, ShardingPlan, ShardingSpec, special_kind
from shardplug.errors import MeshError
from shardplug_modules import aliases, axes, local, paths


@dataclass
class ResolvedPlan:
    """A plan with real paths as keys. A shared tensor or module is sharded under only one."""

    layouts: dict[str, Layout] = field(default_factory=dict)
    sharders: dict[str, Sharder] = field(default_factory=dict)
    outputs: dict[str, ShardingSpec | None] = field(default_factory=dict)
    local_outputs: list[str] = field(default_factory=list)

    def facts(self) -> dict[str, Any]:
        """Describe the plan, for the ranks to compare."""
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


def module_facts(root: nn.Module, group: Group) -> dict[str, Any]:
    """Describe the module's structure, for the ranks to compare."""
    per_rank = local.per_rank_paths(root)
    tensors = {
        path: x
        for path, x in paths.tensors_of(root).items()
        if path not in per_rank or isinstance(x, shardplug.ShardedTensor)
    }
    order = hashlib.blake2b(repr(list(tensors)).encode(), digest_size=4).hexdigest()
    return {**tensor_facts(tensors, group), "the order of the parameters, by its digest": order}


def tensor_facts(tensors: Mapping[str, Tensor], group: Group) -> dict[str, str]:
    """Describe each tensor's shape, dtype and ties, for the ranks to compare."""
    facts, first = {}, dict[int, str]()
    for path, x in tensors.items():
        if nn.parameter.is_lazy(x):
            raise ValueError(f"{path!r} has no shape yet: run the module once before sharding it")
        if (kind := special_kind(x)) and x.is_meta:
            raise ValueError(f"{path!r} is {kind}, on the meta device: give it its values first")
        tie = first.setdefault(id(x), path)
        sharded = "sharded " if isinstance(x, shardplug.ShardedTensor) else ""
        frozen = "" if x.requires_grad else "frozen "
        tied = "" if tie == path else f" tied to {tie!r}"
        special = f", {kind}" if kind else ""
        facts[repr(path)] = f"{sharded}{frozen}{x.dtype} {list(x.shape)}{tied}{special}"
        if axes.is_replicated(x, group) and (layout := shardplug.layout_of(x)):
            facts[f"the part of {path!r}"] = f"{list(layout.local_shape)} of {layout}"
    return facts


def agree_across_axes(
    what: str, tensors: Mapping[str, Tensor], cuts: Mapping[str, Layout], group: Group
) -> None:
    """Raise unless the groups that lie side by side on a mesh cut its tensors in the same way."""
    cut = {path: tensors[path] for path in cuts}
    for axis in shardplug.groups_of(cut):
        if axis is not group:
            with axis.agreeing(what) as facts:
                for path, x in cut.items():
                    if (layout := shardplug.layout_of(x)) and axis in layout.groups:
                        runs = [(dim, split.runs()) for dim, split in cuts[path].cuts]
                        facts[f"the cut of {path!r}"] = runs


def resolve(
    root: nn.Module, plan: ShardingPlan, src_rank: int | None, group: Group
) -> ResolvedPlan:
    """Match the plan's keys to paths in `root`. Raise if any part of it cannot be carried out."""
    _check_types(plan)
    for hook in shardplug.op_table().hooks("shardplug_rewrite_plan").values():
        plan = hook(root, plan, group) or plan
    modules, resolved = paths.modules_of(root), ResolvedPlan()
    if src_rank is not None:
        _check_no_flat_shards(modules, group)

    sharders = _sharders(root, plan)
    owned = [path for path, module in modules.items() if id(module) in sharders]
    for module in dict.fromkeys(modules[path] for path in owned):  # in the root's order
        path, sharder = sharders[id(module)]
        _check_unowned(path, owned)
        if isinstance(sharder, str):
            kind = shardplug.op_table().sharder(sharder)
            sharder = kind(process_group=group.process_group, src_rank=src_rank)
        _check_proposal(path, module, sharder, group)
        resolved.sharders[path] = sharder

    resolved.layouts = _layouts(root, plan, owned, group)

    chosen: dict[int, ShardingSpec | None] = {}
    for key, spec in (plan.output_plan or {}).items():
        for path in paths.find_modules(root, key, modules, "reshard the output of"):
            _check_unowned(path, owned)
            if chosen.setdefault(id(modules[path]), spec) != spec:
                raise ValueError(f"output_plan gives the module {path!r} two different specs")
            resolved.outputs[path] = spec
    for key in plan.return_local_tensor or ():
        for path in paths.find_modules(root, key, modules, "return the local output of"):
            _check_unowned(path, owned)
            resolved.local_outputs.append(path)
    resolved.local_outputs.sort()
    return resolved


def _sharders(root: nn.Module, plan: ShardingPlan) -> dict[int, tuple[str, Sharder | str]]:
    """Map the id of each module that has a sharder to the path that named it and the sharder."""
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
        for path in paths.find_modules(root, key, modules, "shard"):
            first, rival = found.setdefault(id(modules[path]), (path, sharder))
            if rival != sharder:
                raise ValueError(f"cannot shard {path!r}: it already has a sharder, as {first!r}")
    return found


def specs_in(root: nn.Module, plan: ShardingPlan) -> Iterator[tuple[str, Tensor, ShardingSpec]]:
    """Yield the path, tensor and spec for each tensor that the plan gives a spec."""
    tensors = paths.tensors_of(root)
    for key, spec in plan.plan.items():
        if isinstance(spec, ShardingSpec):
            yield from ((p, tensors[p], spec) for p in paths.find_tensors(root, key, tensors))


def _layouts(
    root: nn.Module, plan: ShardingPlan, owned: list[str], group: Group
) -> dict[str, Layout]:
    """Return the layout of each tensor that has a spec, under the tensor's first path."""
    found: dict[int, tuple[str, Layout]] = {}
    for path, x, spec in specs_in(root, plan):
        _check_unowned(path, owned)
        layout = layout_for(path, x, spec, group)
        first, other = found.setdefault(id(x), (path, layout))
        if other.bare is not layout.bare:
            raise conflict(path, layout, first, other)
    tensors = paths.distinct_tensors(root)
    targets = {path: x for path, x in tensors.items() if id(x) in found}
    aliases.refuse(aliases.between(targets, tensors))
    return {path: found[id(x)][1] for path, x in targets.items()}


def _check_proposal(path: str, module: nn.Module, sharder: Sharder, group: Group) -> None:
    """Refuse a sharder that would split a special tensor, which it would find out too late."""
    if any(map(special_kind, paths.tensors_of(module).values())) and sharder.accepts(module):
        proposal = sharder.propose(module, Budget(group.ranks, [0] * group.size, tight=True))
        for name, x, _ in specs_in(module, proposal) if proposal else ():
            if special_kind(x):
                shardplug.check_shardable(x, paths.join(path, name), group)


def _check_no_flat_shards(modules: Mapping[str, nn.Module], group: Group) -> None:
    """Refuse to broadcast over FSDP1's flat shards, which look like plain tensors."""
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
    """Refuse a path inside one of the `owned` modules, which the plan gives to sharders."""
    if owner := next((each for each in owned if path.startswith(f"{each}.")), None):
        raise RuntimeError(
            f"the plan names {path!r}, but a sharder owns {owner!r}. A key should not conflict "
            "with the submodule tree that a sharder works on: remove one of the two"
        )


def layout_for(path: str, tensor: Tensor, spec: Any, group: Group) -> Layout:
    """Return the layout that `spec` gives a parameter or buffer, if it can be sharded."""
    shardplug.check_shardable(tensor, path, group)
    try:
        properties = shardplug.TensorProperties.create_from_tensor(tensor)
        layout = Layout.of(spec, tensor.shape, group, properties)
        layout.local_device(torch.device("cpu"))  # raises if the device does not exist
        axes.with_cut(shardplug.layout_of(tensor), layout)  # raises for a grid on a mesh
    except (ValueError, TypeError, MeshError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"cannot shard {path!r}: {error}") from error
    return layout


def conflict(path: str, layout: Layout, first: str, other: Layout) -> ValueError:
    """Return the error for a tensor that is given two layouts."""
    why = "another key gives it" if path == first else f"it is tied to {first!r}, which gets"
    return ValueError(f"cannot shard {path!r} as {layout}: {why} {other}. Give it one spec")


def _check_types(plan: object) -> None:
    if not isinstance(plan, ShardingPlan):
        is_planner = isinstance(plan, shardplug.ShardingPlanner)
        fix = "planner.build_plan(module)" if is_planner else "ShardingPlan({...})"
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
    for key, spec in outputs.items():
        if not isinstance(spec, ShardingSpec | None):
            raise TypeError(f"output_plan needs a ShardingSpec or None for {key!r}, not {spec!r}")


def _spec_fact(spec: ShardingSpec | None) -> str:
    # The repr of a user's spec may hold an address.
    builtin = type(spec).__module__ == ShardingSpec.__module__
    return repr(spec) if builtin else type(spec).__name__
