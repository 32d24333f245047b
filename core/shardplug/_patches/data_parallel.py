"""Stops FSDP, ZeRO and DTensor from taking over parameters that are already sharded.

FSDP and DTensor put a tensor of their own in a parameter's place, which would make it whole again.
ZeRO keeps the parameter, but has each rank update different ones. That is safe only if no two of
its ranks hold shards of the same parameter.
"""

import inspect
import sys
from collections.abc import Callable, Iterable
from fnmatch import fnmatch
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from shardplug import _torch
from shardplug._modules import named_tensors
from shardplug._patches.ddp import parallelized_over
from shardplug._patches.wrapping import wrap
from shardplug._tensor import buckets
from shardplug._tensor.partial import reduced
from shardplug._tensor.sharded import layout_of

_PARALLELIZE = "For this job, use shardplug.parallelize(model, data=..., fully_shard=True)"


def _refuse(what: str, tensors: Iterable[Tensor], remedy: str, ranks: Any = None) -> None:
    """Raise if one of the tensors is split between several ranks, or several of `ranks`."""
    for layout in filter(None, map(layout_of, tensors)):
        lines = [list(group.ranks) for group in layout.groups if group.size > 1]
        # With several axes, a rank knows only some of the ranks that hold the other shards.
        if len(lines) > 1 or any(len(set(x).intersection(ranks or x)) > 1 for x in lines):
            owners = " and ".join(map(str, lines))
            raise RuntimeError(
                f"{what} cannot take a tensor that is already split over ranks {owners}. {remedy}"
            )


def _refuse_for_fsdp(what: str, modules: Iterable[nn.Module], taken: set[Any], option: str) -> None:
    _refuse(what, taken, f"List it in {option}. {_PARALLELIZE}")
    # Only the root has the axes, and the parameters of a deep copy have no mark yet.
    if any(map(parallelized_over, modules)) or any(vars(x).get(buckets.MARK) for x in taken):
        raise RuntimeError(f"{what} cannot take a model that is parallelized. {_PARALLELIZE}")


def _check_first(owner: Any, name: str, check: Callable[..., None]) -> None:
    """Have `check` see each call first. It gets the arguments by name."""
    signature = inspect.signature(getattr(owner, name))

    def checking(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        check(**signature.bind(*args, **kwargs).arguments)
        return original(*args, **kwargs)

    wrap(owner, name, checking, everywhere=True)


def _guard_fsdp(fsdp: Any) -> None:
    marks = sys.modules["torch.distributed._composable.contract"]

    def finding(find: Any, roots: Any, ignored_params: Any = None, *args: Any, **kw: Any) -> Any:
        modules = find(roots, ignored_params, *args, **kw)
        taken = {x for each in modules for x in each.parameters(recurse=False)}
        taken -= set(ignored_params or ())
        try:
            _refuse_for_fsdp("fully_shard", modules, taken, "ignored_params")
        except RuntimeError:
            # torch has already marked the modules as done, and would refuse a second try.
            for root in roots:
                for key in (marks.STATE_KEY, marks.REGISTRY_KEY):
                    vars(root)[key].popitem()
                    if not vars(root)[key]:
                        del vars(root)[key]
            raise
        return modules

    def noting(note_ignored: Any, state: Any, module: nn.Module, *args: Any, **kw: Any) -> Any:
        result = note_ignored(state, module, *args, **kw)
        taken = set(module.parameters()) - state._ignored_params
        _refuse_for_fsdp("FullyShardedDataParallel", module.modules(), taken, "ignored_states")
        return result

    second_version = sys.modules[f"{fsdp.__name__}._fully_shard._fsdp_init"]
    wrap(second_version, "_get_managed_modules", finding, everywhere=True)
    wrap(fsdp._init_utils, "_init_ignored_module_states", noting, everywhere=True)


def _guard_zero(module: Any) -> None:
    def check(self: Any, **_: Any) -> None:
        what, remedy = "ZeroRedundancyOptimizer", "Give it to another optimizer, or"
        params = [x for group in self.param_groups for x in group["params"] if x.requires_grad]
        ranks = dist.get_process_group_ranks(self.process_group)
        fix = f"{remedy} give this one a group with one rank from each replica. {_PARALLELIZE}"
        _refuse(f"{what} over ranks {ranks}", params, fix, ranks)
        for option in ("parameters_as_bucket_view", "_overlap_with_ddp"):
            if getattr(self, option, False):  # both work on flat buckets of whole parameters
                _refuse(f"{what} with {option.lstrip('_')}", params, f"{remedy} turn that off")

    # A parameter may also be split after the optimizer has been made.
    for name in ("_partition_parameters", "_local_step"):
        _check_first(module.ZeroRedundancyOptimizer, name, check)


def _guard_dtensor(api: Any) -> None:
    def check_tensor(tensor: Tensor, **_: Any) -> None:
        _refuse("distribute_tensor", [tensor], "Convert it with shardplug.to_dtensor")
        reduced(tensor)  # otherwise the first rank would distribute its own term of the sum

    def check_module(module: nn.Module, **_: Any) -> None:
        _refuse("distribute_module", named_tensors(module).values(), "Leave its module out")

    _check_first(api, "distribute_tensor", check_tensor)
    _check_first(api, "distribute_module", check_module)


def _guard_styles(api: Any) -> None:
    # Each style would raise by itself, but only after the plan's earlier entries had been applied.
    def check(module: nn.Module, parallelize_plan: Any = None, **_: Any) -> None:
        plan = parallelize_plan if isinstance(parallelize_plan, dict) else {"": parallelize_plan}
        for key, style in plan.items():
            if isinstance(style, api.ColwiseParallel | api.RowwiseParallel | api.SequenceParallel):
                for path, x in named_tensors(module).items():
                    parts, wanted = path.split(".")[:-1], key.split(".") if key else []
                    if len(parts) >= len(wanted) and all(map(fnmatch, parts, wanted)):
                        _refuse("parallelize_module", [x], f"Leave {path!r} out of one plan")

    _check_first(api, "parallelize_module", check)


def install() -> None:
    """Guard each of these parts of torch, if the program ever imports it."""
    _torch.when_imported("torch.distributed.fsdp", _guard_fsdp)
    _torch.when_imported("torch.distributed.optim.zero_redundancy_optimizer", _guard_zero)
    _torch.when_imported("torch.distributed.tensor", _guard_dtensor)
    _torch.when_imported("torch.distributed.tensor.parallel", _guard_styles)
