"""`parallelize`: applies each kind of parallelism over its own axis of a mesh."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

import shardplug
from shardplug import Group, Sharder, ShardingPlan, collectives
from shardplug_parallel import sequence
from shardplug_parallel.axes import Axes, from_all, from_mesh, from_sizes
from shardplug_parallel.context import Context
from shardplug_parallel.data import Data, sum_in_buckets
from shardplug_parallel.experts import Experts
from shardplug_parallel.fully_sharded import FullySharded
from shardplug_parallel.inputs import cutting_groups, name_inputs
from shardplug_parallel.libraries import copies
from shardplug_parallel.tensor import Devices, check_fit, split_weights

_Module = TypeVar("_Module", bound=nn.Module)
_Inputs = Mapping[str, Mapping[str, int] | None]
_ATTRIBUTE = "_shardplug_axes"
_CUTTING = ("data", "context")


def parallelize(
    module: _Module,
    *,
    data: int = 1,
    context: int = 1,
    tensor: int | None = None,
    fully_shard: bool = False,
    sequence_parallel: bool = False,
    expert_parallel: bool = False,
    mesh: DeviceMesh | None = None,
    inputs: _Inputs | None = None,
    gather_dtype: torch.dtype | None = None,
    example_inputs: Any = None,
    speed_per_rank: Sequence[float] | None = None,
    memory_per_rank: int | Sequence[int] | None = None,
) -> _Module:
    """Spread a module's work over the job's ranks, in place, and return it.

    Every rank makes the same call, and then passes the whole batch and gets the dense results. The
    inputs are cut on dim 0 over `data` ranks, and on dim 1 over `context` ranks. The weights are
    split by `auto_plan` over `tensor` ranks, by default all that are left. A `mesh` whose dims have
    these names can take the place of the sizes.

    `inputs` names the arguments that are cut otherwise, as in `{"src": {"data": 1}, "mask": None}`.
    With `fully_shard`, the parameters can be gathered and used in a narrower `gather_dtype`.
    All ranks take the first one's weights, buffers and generator state.

    `example_inputs`, `speed_per_rank` and `memory_per_rank` guide `auto_plan`. A list has a number
    for each of the mesh's ranks, and ranks that hold the same part count as the least of them.
    """
    if mesh is not None and (data, context, tensor) != (1, 1, None):
        raise ValueError("give parallelize either a mesh or the sizes, not both")
    if gather_dtype is not None and not fully_shard:
        raise ValueError("gather_dtype needs fully_shard=True, since nothing else is gathered")
    axes = from_sizes(data, context, tensor) if mesh is None else from_mesh(mesh)
    groups = axes.in_use or [axes.data]
    flags = {
        "fully_shard": fully_shard,
        "sequence_parallel": sequence_parallel,
        "expert_parallel": expert_parallel,
    }
    devices = Devices(speed_per_rank, memory_per_rank)
    _check(module, axes, groups, flags, inputs, devices)

    # `_Together` makes the ranks' values equal, so a sharder needs a source only if some lack them.
    source = 0 if _only_some_have_values(module, groups) else None

    def apply() -> None:
        # The spot checks must follow a call from before its inputs are cut.
        if checks := groups[0].spot_checks:
            checks.watch(module)
        if expert_parallel:
            dealing = axes.tensor if axes.tensor.size > 1 else axes.data
            Experts(dealing.process_group, source).shard(module)
        if axes.tensor.size > 1:
            split_weights(module, axes, source, example_inputs, devices, fully_shard)
            _refuse_rank_local(module, axes)  # a sharder may have made one
        if sequence_parallel:
            sequence.Sequence(axes.tensor.process_group, source).shard(module)
        if axes.context.size > 1:
            Context(axes.context.process_group, source).shard(module)
        if fully_shard and (axes.data.size > 1 or gather_dtype is not None):
            FullySharded(axes.data.process_group, source, gather_dtype).shard(module)
        elif axes.data.size > 1:
            Data(axes.data.process_group, source).shard(module)
        if memory_per_rank is not None:
            check_fit(module, axes, memory_per_rank)
        sum_in_buckets(module)
        for name in _CUTTING:
            if inputs and getattr(axes, name).size > 1:
                dims = {key: (each or {}).get(name) for key, each in inputs.items()}
                name_inputs(module, getattr(axes, name), dims)
        vars(module)[_ATTRIBUTE] = axes

    with shardplug.keep_on_meta():
        _Together(groups, apply).shard(module)
    # This allocates the final parts of meta tensors. It also gives the module a root's hooks, which
    # went to the ModuleDict that `_Together` wrapped it in.
    for group in groups[:1] if source is None else groups:
        shardplug.shard_module(module, ShardingPlan({}), source, group)
    copies.note_groups(axes)
    return module


def axes_of(module: nn.Module) -> Axes:
    """The groups over which `parallelize` spread this module: `data`, `context` and `tensor`."""
    if _ATTRIBUTE not in vars(module):
        raise ValueError(f"this {type(module).__name__} was not given to parallelize")
    axes: Axes = vars(module)[_ATTRIBUTE]
    return axes


def module_groups(module: nn.Module) -> list[Group]:
    """The groups over which a module is spread, however it was sharded. It sends nothing.

    Their ranks must call it together, with the same inputs. Rank-local modules do not count.
    """
    rank_local = set(shardplug.rank_local_modules(module).values())
    groups: list[Group] = []
    for each in (each for each in module.modules() if each not in rank_local):
        for x in (*each.parameters(recurse=False), *each.buffers(recurse=False)):
            groups += shardplug.groups_of(x)
        groups += cutting_groups(each)
        groups += axes_of(each).in_use if _ATTRIBUTE in vars(each) else []
    return list(dict.fromkeys(groups))


class _Together(Sharder):
    """Runs a function inside one call of `shard_module` for each group.

    Those calls first give all ranks the same values. If the function raises, they undo its changes.
    """

    def __init__(self, groups: Sequence[Group], apply: Callable[[], None]) -> None:
        self.groups, self.apply = groups, apply

    def shard(self, module: nn.Module) -> nn.Module:
        if self.groups:
            plan = ShardingPlan({"model": _Together(self.groups[1:], self.apply)})
            shardplug.shard_module(nn.ModuleDict({"model": module}), plan, 0, self.groups[0])
        else:
            self.apply()
        return module


def _tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(), *module.named_buffers()]


def _refuse_rank_local(module: nn.Module, axes: Axes) -> None:
    if axes.data.size * axes.context.size > 1 and (found := shardplug.rank_local_modules(module)):
        raise ValueError(
            f"{min(found)!r} takes a batch of its own on each rank, and parallelize gives all the "
            "same one. Use shard_module and DistributedDataParallel for this model"
        )


def _only_some_have_values(module: nn.Module, groups: Sequence[Group]) -> bool:
    """Whether a tensor is on the meta device on some ranks, and not on others."""
    on_meta = " ".join(path for path, x in _tensors(module) if x.is_meta)
    return len(set(from_all(on_meta, groups))) > 1


def _check(
    module: nn.Module,
    axes: Axes,
    groups: Sequence[Group],
    flags: dict[str, Any],
    inputs: Any,
    devices: Devices,
) -> None:
    """Raise on every rank if the arguments are wrong on any."""
    with collectives.agreeing(groups, "parallelize") as facts:
        if not isinstance(module, nn.Module):
            raise TypeError(f"expected an nn.Module to parallelize, not a {type(module).__name__}")
        for name, value in flags.items():
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        for path, each in module.named_modules():
            if _ATTRIBUTE in vars(each):
                raise ValueError(f"{repr(path) if path else 'the module'} is already parallelized")
        for path, x in _tensors(module):
            for group in set(shardplug.groups_of(x)).difference(axes):
                raise ValueError(
                    f"{path!r} is already sharded over {group}, which is none of the axes. Pass "
                    "the whole model, or a mesh that has that group"
                )
        _refuse_rank_local(module, axes)
        if inputs is not None:
            _check_inputs(module, inputs)
        devices.check(axes)
        facts.update(flags, inputs=inputs)
        facts.update(speed_per_rank=devices.speeds, memory_per_rank=devices.memory)


def _check_inputs(module: nn.Module, inputs: Any) -> None:
    example = '{"src": {"data": 1, "context": 0}, "mask": None}'
    if not isinstance(inputs, Mapping):
        raise TypeError(f"inputs must be a dict such as {example}, not {inputs!r}")
    parameters = inspect.signature(module.forward).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    for name, dims in inputs.items():
        if not isinstance(name, str) or not (takes_any or name in parameters):
            raise ValueError(
                f"inputs names {name!r}, but the arguments of {type(module).__name__}.forward are "
                f"{list(parameters)}"
            )
        if dims is not None and not (
            isinstance(dims, Mapping)
            and all(axis in _CUTTING and type(dim) is int for axis, dim in dims.items())
        ):
            raise ValueError(
                f"inputs gives {name!r} {dims!r}. It takes None, or the dim that 'data' and "
                f"'context' each cut, as in {example}"
            )
