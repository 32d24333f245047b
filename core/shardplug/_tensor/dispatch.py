"""From a torch call on sharded or partial tensors to the implementation that serves it."""

import functools
from typing import Any

import torch
from torch import Tensor

from shardplug import _torch
from shardplug._collectives.group import Group
from shardplug._plugins.registry import registry
from shardplug._plugins.spellings import op_name
from shardplug._tensor import attributes, autograd, guards, replays
from shardplug._tensor.calls import Args, Kwargs, digest, map_tensors, tensors_in, written
from shardplug._tensor.guards import GuardedTensor
from shardplug._tensor.out import into
from shardplug._tensor.partial import PartialTensor, keep_pending
from shardplug._tensor.sharded import ShardedTensor, full_tensor, group_in, mixed_groups
from shardplug._torch import as_local
from shardplug.errors import UnsupportedOpError

_KNOWN = frozenset({Tensor, ShardedTensor, GuardedTensor, PartialTensor})
_FLAT = _KNOWN | {torch.nn.Parameter, int, float, torch.dtype}
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim", "x2": "other"}
_NUMPY_NAMES |= dict.fromkeys(("x", "a", "x1"), "input")
# Methods that models call all the time, with the op that each stands for.
_FREQUENT = {name: name for name in ("view", "reshape", "transpose", "contiguous", "__getitem__")}
_FREQUENT |= {f"__{name}__": name for name in ("add", "mul", "neg")}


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


_route = functools.cache(_Route)


def _sharded(cls: type, func: Any, types: Args, args: Args = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    result = replays.replay(func, args, kwargs)
    return _decide(func, types, args, kwargs) if result is NotImplemented else result


def _shortcut(method: Any, func: Any) -> Any:
    """`method`, which reaches dispatch as `func`, replayed without the way through torch."""

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = replays.replay(func, args, kwargs)
        return method(*args, **kwargs) if result is NotImplemented else result

    return call


_grad = property(
    lambda x: (autograd.get_grad if _torch.dispatching() else _torch.TensorBase.grad.__get__)(x),
    _torch.TensorBase.grad.__set__,
    _torch.TensorBase.grad.__delete__,
)


def _decide(func: Any, types: Args, args: Args, kwargs: Kwargs) -> Any:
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
            return NotImplemented
        if PartialTensor in types:
            return _take_sums(func, types, args, kwargs)
    if kwargs and route.is_torch:
        if not route.renames.keys().isdisjoint(kwargs):
            kwargs = {route.renames.get(name, name): value for name, value in kwargs.items()}
        if "out" in kwargs:
            kwargs = dict(kwargs)
            if (out := kwargs.pop("out")) is not None:
                return into(out, func, args, kwargs)
    group = group_in(args, None)
    if kwargs:
        group = group_in(kwargs.values(), group)
    if group is None:
        raise UnsupportedOpError(f"{op_name(func)} takes its sharded tensors in an unknown form")
    try:
        if group.checking:
            _check_plain_inputs(func, args, kwargs, group)
        elif route.replayer and kwargs is given and GuardedTensor not in types:
            replays.learn(func, route.replayer, args, kwargs)
        for implementation in route.implementations:
            if implementation.spec is None or _has_spec(implementation.spec, args, kwargs):
                result = implementation.call(types, args, kwargs, group.process_group)
                if result is not NotImplemented:
                    break
        else:
            result = _last_resort(route, func, args, kwargs, group)
    except Exception as error:
        group.health.record(error)
        raise
    if guards.watching:
        guards.note_writes(written(func, args, kwargs))
    return result


def runner_for(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """The Runner that would repeat a call which has just been made, if there is one."""
    route = _route(func)
    changed = func in _torch.DROPPED or not kwargs.keys().isdisjoint({"out", *route.renames})
    return route.replayer.replay(args, kwargs) if route.replayer and not changed else None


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
        return NotImplemented
    result = keep_pending(func, args, kwargs)
    return _take_sums(func, types, args, kwargs) if result is NotImplemented else result


def _residual(x: PartialTensor, other: Any) -> Any:
    """`other + x`, without the way through torch. It is how nearly every pending sum ends."""
    if type(other) is not Tensor:
        return Tensor.__radd__(x, other)
    traced = vars(PartialTensor)["__torch_function__"].__func__ is not _partial
    if traced or _torch.has_modes() or not _torch.dispatching():
        return Tensor.__add__(other, x)
    with as_local():
        x._sum.take()
        return Tensor.add(other, x)


def _take_sums(func: Any, types: Args, args: Args, kwargs: Kwargs) -> Any:
    """Call again with plain values in place of the partial ones."""
    sums = [x._sum for x in args if type(x) is PartialTensor]
    mixed = ShardedTensor in types or GuardedTensor in types
    if kwargs or not _FLAT.issuperset(map(type, args)):
        sums = []
        for x in tensors_in((args, kwargs)):
            if type(x) is PartialTensor:
                sums.append(x._sum)
            elif isinstance(x, ShardedTensor):
                mixed = True  # a Python function does not show all of its arguments' types
        mixed = mixed or any(map(callable, (*args, *kwargs.values())))  # a callback may use shards
    group = group_in((args, kwargs), None) if mixed else None
    for state in sums:
        group = group or state.group
        if state.pending and state.group is not group:
            raise mixed_groups(f"call {op_name(func)}", group, state.group)
    if not mixed:
        with as_local():
            for state in sums:
                state.take()
            return func(*args, **kwargs)
    originals: dict[int, Tensor] = {}

    def plain(x: Tensor) -> Tensor:
        value = full_tensor(x) if type(x) is PartialTensor else x
        originals[id(value)] = x
        return value

    args, kwargs = map_tensors(plain, (args, kwargs))
    return map_tensors(lambda out: originals.get(id(out), out), func(*args, **kwargs))


def _has_spec(spec: type, args: Args, kwargs: Kwargs) -> bool:
    sharded = (x for x in tensors_in((args, kwargs)) if isinstance(x, ShardedTensor))
    return any(isinstance(x._layout.sharding_spec, spec) for x in sharded)


def _last_resort(route: _Route, func: Any, args: Args, kwargs: Kwargs, group: Group) -> Any:
    if route.attribute:
        return route.attribute(*args, **kwargs)
    if fallback := registry.fallback():
        return fallback(func, args, kwargs, group.process_group)
    raise UnsupportedOpError(
        f"no plugin implements {op_name(func)} for these tensors, and none provides a fallback. "
        "`shardplug list-plugins` shows what is installed"
    )


def _check_plain_inputs(func: Any, args: Args, kwargs: Kwargs, group: Group) -> None:
    outputs = {id(x) for x in written(func, args, kwargs)}
    digests = {
        f"plain operand {index}": digest(x)
        for index, x in enumerate(tensors_in((args, kwargs)))
        if not isinstance(x, ShardedTensor) and id(x) not in outputs and not x.is_meta
    }
    if digests:
        hint = "plain tensors must be the same on every rank; for data that differs, use from_local"
        with group.agreeing(f"{op_name(func)} ({hint})") as facts:
            facts.update(digests)


def install() -> None:
    """Give the tensor classes their dispatch."""
    hooks: dict[Any, Any] = {
        ShardedTensor: _sharded,
        GuardedTensor: _guarded,
        PartialTensor: _partial,
    }
    for kind, hook in hooks.items():
        kind.__torch_function__ = classmethod(hook)
    for name, op in _FREQUENT.items():
        setattr(ShardedTensor, name, _shortcut(getattr(Tensor, name), getattr(Tensor, op)))
    PartialTensor.__radd__ = _residual  # type: ignore[assignment]
    # Optimizers read it several times for each parameter.
    ShardedTensor.grad = _grad  # type: ignore[assignment]
    registry.on_change(_route.cache_clear)
    registry.on_change(replays.forget)
