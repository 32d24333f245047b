"""From a torch call on sharded or partial tensors to the implementation that serves it.

Torch calls `_sharded`, `_guarded` or `_partial` as the `__torch_function__` of each class.
"""

import functools
from typing import Any

from torch import Tensor

from shardplug import _torch
from shardplug._collectives.group import Group
from shardplug._drift.checks import this_thread
from shardplug._plugins.registry import registry
from shardplug._plugins.spellings import op_name
from shardplug._tensor import attributes, guards, operands, replays
from shardplug._tensor.calls import Args, Kwargs, tensors_in, written
from shardplug._tensor.foreign import with_whole_tensors
from shardplug._tensor.guards import GuardedTensor
from shardplug._tensor.out import into
from shardplug._tensor.partial import PartialTensor, keep_pending
from shardplug._tensor.scalars import with_numbers
from shardplug._tensor.sharded import ShardedTensor, group_in, unwrapped
from shardplug._tensor.sums import with_sums
from shardplug._torch import as_local
from shardplug.errors import UnsupportedOpError

_KNOWN = frozenset({Tensor, ShardedTensor, GuardedTensor, PartialTensor})
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim", "x2": "other"}
_NUMPY_NAMES |= dict.fromkeys(("x", "a", "x1"), "input")


class _Route:
    """All that is decided once for a torch function."""

    def __init__(self, func: Any) -> None:
        self.implementations = registry.implementations(func)
        self.attribute = attributes.handler_for(func)
        self.is_torch = _torch.is_torchs_own(func)
        # NumPy's names are aliases only where the op has no parameter of that name.
        schemas = _torch.schemas(func) if _torch.is_builtin(func) else []
        own = {argument.name for schema in schemas for argument in schema.arguments}
        self.renames = {old: new for old, new in _NUMPY_NAMES.items() if own and old not in own}
        # Only the first implementation is sure to be asked again, and only if it takes any spec.
        first = self.implementations[0] if self.implementations else None
        can_replay = first and first.spec is None and hasattr(first.call, "replay")
        self.replayer: Any = first.call if first and can_replay else None


_route = functools.lru_cache(maxsize=4096)(_Route)  # a program may make new functions for ever


def _sharded(cls: type, func: Any, types: Args, args: Args = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    result = replays.replay(func, args, kwargs)
    return _decide(func, types, args, kwargs) if result is NotImplemented else result


def _guarded(cls: type, func: Any, types: Args, args: Args = (), kwargs: Any = None) -> Any:
    return guards.call_guarded(
        lambda: _sharded(cls, func, types, args, kwargs),
        (args, kwargs),
        _route(func).attribute is not None,
    )


def _partial(cls: type, func: Any, types: Args, args: Args = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    if func in _torch.DROPPED:
        kwargs = _torch.with_dropped(func, kwargs)
    if attribute := _route(func).attribute:
        return attribute(*args, **kwargs)
    if not _KNOWN.issuperset(types):
        return with_whole_tensors(func, types, args, kwargs)
    result = keep_pending(func, args, kwargs)
    return with_sums(func, types, args, kwargs) if result is NotImplemented else result


def _decide(func: Any, types: Args, args: Args, kwargs: Kwargs) -> Any:
    """Serve a call that has no Runner: bring it into one form, and try the implementations."""
    route, given = _route(func), kwargs
    if func in _torch.DROPPED:
        kwargs = _torch.with_dropped(func, kwargs)
    if route.attribute and not route.implementations:
        return route.attribute(*args, **kwargs)
    if not route.is_torch and _torch.is_engines_own(func):
        with as_local():  # the tensors that autograd saved still have their class
            return func(*args, **kwargs)
    if len(types) > 1:
        if not _KNOWN.issuperset(types):
            return with_whole_tensors(func, types, args, kwargs)
        if PartialTensor in types:
            return with_sums(func, types, args, kwargs)
    if kwargs and route.is_torch:
        if not route.renames.keys().isdisjoint(kwargs):
            kwargs = {route.renames.get(name, name): value for name, value in kwargs.items()}
        if "out" in kwargs:
            kwargs = dict(kwargs)
            if (out := kwargs.pop("out")) is not None:
                return into(out, func, args, kwargs)
    if call := with_numbers(func, args, kwargs):
        return func(*call[0], **call[1])
    if (group := group_in((*args, *kwargs.values()), None)) is None:
        raise UnsupportedOpError(f"{op_name(func)} takes its sharded tensors in an unknown form")
    try:
        watch = operands.watcher(func, args, kwargs, group)
        if group.checking:
            operands.compare_exactly(func, args, kwargs, group)
        elif route.replayer and kwargs is given and GuardedTensor not in types:
            replays.learn(func, route.replayer, args, kwargs, watch)
        if watch:
            watch(args, kwargs)
        # The ops that an implementation calls may differ by rank, so spot checks do not count them.
        skip = group.spot_checks.skip if group.spot_checks else [0]
        held, skip[0] = skip[0], 0
        this_thread.depth += 1
        try:
            result = _serve(func, types, args, kwargs, group)
        finally:
            this_thread.depth -= 1
            skip[0] = held
    except Exception as error:
        group.health.record(error)
        raise
    if guards.watching:
        guards.note_writes(written(func, args, kwargs))
    return unwrapped(result, (args, kwargs))


def _serve(func: Any, types: Args, args: Args, kwargs: Kwargs, group: Group) -> Any:
    """The first implementation that does not decline, or else the core's answer or the fallback."""
    route = _route(func)
    # Local ops still work once the process group is destroyed. `group_of` takes either.
    process_group = group._process_group() or group
    for implementation in route.implementations:
        if implementation.spec is None or _has_spec(implementation.spec, args, kwargs):
            result = implementation.call(types, args, kwargs, process_group)
            if result is not NotImplemented:
                return result
    if route.attribute:
        return route.attribute(*args, **kwargs)
    if fallback := registry.table().fallback:
        return fallback(func, args, kwargs, process_group)
    raise UnsupportedOpError(
        f"no plugin implements {op_name(func)} for these tensors, and none provides a fallback. "
        "`shardplug list-plugins` shows what is installed"
    )


def _has_spec(spec: type, args: Args, kwargs: Kwargs) -> bool:
    sharded = (x for x in tensors_in((args, kwargs)) if isinstance(x, ShardedTensor))
    return any(isinstance(x._layout.sharding_spec, spec) for x in sharded)


def runner_for(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """The Runner that would repeat a call which has just been made, if there is one."""
    route = _route(func)
    changed = func in _torch.DROPPED or not kwargs.keys().isdisjoint({"out", *route.renames})
    changed = changed or with_numbers(func, args, kwargs) is not None
    return route.replayer.replay(args, kwargs) if route.replayer and not changed else None


def install() -> None:
    """Give the tensor classes their dispatch."""
    hooks: dict[Any, Any] = {
        ShardedTensor: _sharded,
        GuardedTensor: _guarded,
        PartialTensor: _partial,
    }
    for kind, hook in hooks.items():
        kind.__torch_function__ = classmethod(hook)
    registry.on_change(_route.cache_clear)
    registry.on_change(replays.forget)
