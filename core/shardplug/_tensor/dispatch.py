"""From a torch call on sharded or partial tensors to the implementation that serves it.

docs/architecture.md follows one call through this file.
"""

import functools
from typing import Any

from torch import Tensor

from shardplug import _torch
from shardplug._collectives.axes import Axes, report_error
from shardplug._collectives.group import Group, observers
from shardplug._drift.checks import this_thread
from shardplug._plugins.registry import registry
from shardplug._plugins.schemas import overloads
from shardplug._plugins.spellings import op_name, packer
from shardplug._plugins.table import Implementation
from shardplug._tensor import attributes, cache, guards, inheritance, nesting, operands, rewrites
from shardplug._tensor.calls import Args, Kwargs, tensors_in
from shardplug._tensor.guards import GuardedTensor
from shardplug._tensor.observers import Call, observed
from shardplug._tensor.one_axis import serve_gathered
from shardplug._tensor.partial import PartialTensor, keep_cut_pending, keep_pending
from shardplug._tensor.runners import Rule
from shardplug._tensor.scalars import with_numbers
from shardplug._tensor.sharded import PendingTensor, ShardedTensor, groups_of, unwrapped
from shardplug._torch import as_local
from shardplug.errors import UnsupportedOpError

_KNOWN = frozenset({Tensor, ShardedTensor, GuardedTensor, PartialTensor, PendingTensor})
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim", "x2": "other"}
_NUMPY_NAMES |= dict.fromkeys(("x", "a", "x1"), "input")


class _Route:
    """What dispatch looks up once for each torch function."""

    def __init__(self, func: Any) -> None:
        self.implementations = registry.table().implementations(func)
        self.attribute = attributes.handler_for(func)
        self.is_torch = _torch.is_torchs_own(func)
        is_builtin = _torch.is_builtin(func)
        self.takes_lists = is_builtin and func.__name__.startswith(("_foreach_", "_fused_"))
        self.pack = packer(func)
        # NumPy's names are aliases only where the op has no parameter of that name.
        schemas = overloads(func) if is_builtin else []
        own = {argument.name for schema in schemas for argument in schema if argument.type}
        self.renames = {old: new for old, new in _NUMPY_NAMES.items() if own and old not in own}


_route = functools.lru_cache(maxsize=4096)(_Route)  # a program may make new functions for ever


def _torch_function(cls: type, func: Any, types: Args, args: Args = (), kwargs: Any = None) -> Any:
    """Torch calls this for any function that is given one of our tensors."""
    kwargs = kwargs or {}
    result = cache.repeat(func, args, kwargs)
    if result is not NotImplemented:
        return result
    route = _route(func)
    implementations = nesting.still_to_try(func, route.implementations)
    call = Call(func, types, args, kwargs, implementations, route.attribute is None)
    return observed(_SERVE[cls], call) if observers else _SERVE[cls](call)


def _serve_guarded(call: Call) -> Any:
    return guards.call_guarded(lambda: _serve_sharded(call), (call.args, call.kwargs), call.is_op)


def _serve_partial(call: Call) -> Any:
    func, types, args, kwargs = call.func, call.types, call.args, call.kwargs
    if func in _torch.DROPPED:
        kwargs = _torch.with_dropped(func, kwargs)
    if attribute := _route(func).attribute:
        return attribute(*args, **kwargs)
    if not _KNOWN.issuperset(types):
        return rewrites.with_whole_tensors(func, types, args, kwargs)
    result = keep_pending(func, args, kwargs)
    return rewrites.with_sums(func, types, args, kwargs) if result is NotImplemented else result


def _serve_pending(call: Call) -> Any:
    func, kwargs = call.func, call.kwargs
    if func in _torch.DROPPED:
        kwargs = _torch.with_dropped(func, kwargs)
    if (attribute := _route(func).attribute) and attributes.needs_no_values(func):
        return attribute(*call.args, **kwargs)
    if (result := keep_cut_pending(func, call.args, kwargs)) is not NotImplemented:
        return result
    return rewrites.with_sums(func, call.types, call.args, kwargs)


def _serve_sharded(call: Call) -> Any:
    """Bring a call into the form that implementations expect. Most changes dispatch it again."""
    func, types, args, kwargs = call.func, call.types, call.args, call.kwargs
    route = _route(func)
    if func in _torch.DROPPED:
        kwargs = _torch.with_dropped(func, kwargs)
    if route.attribute and not call.implementations:
        return route.attribute(*args, **kwargs)
    if not route.is_torch and _torch.is_backward_kernel(func):
        with as_local():  # the tensors that autograd saved still have their class
            return func(*args, **kwargs)
    if route.takes_lists and rewrites.has_mixed_list(args):
        return rewrites.one_kind_at_a_time(func, args, kwargs)
    if len(types) > 1:
        if not _KNOWN.issuperset(types):
            return rewrites.with_whole_tensors(func, types, args, kwargs)
        if PartialTensor in types or PendingTensor in types:
            return rewrites.with_sums(func, types, args, kwargs)
    if kwargs and route.is_torch:
        if not route.renames.keys().isdisjoint(kwargs):
            kwargs = {route.renames.get(name, name): value for name, value in kwargs.items()}
        if "out" in kwargs:
            kwargs = dict(kwargs)
            if (out := kwargs.pop("out")) is not None:
                return rewrites.without_out(out, func, args, kwargs)
    if converted := with_numbers(func, args, kwargs):
        return func(*converted[0], **converted[1])
    if not (axes := groups_of(*args, *kwargs.values())):
        raise UnsupportedOpError(f"{op_name(func)} takes its sharded tensors in an unknown form")
    inherited = inheritance.origins_in(args, kwargs)
    try:
        result = _checked_call(call, route, kwargs, axes)
    except Exception as error:
        report_error(axes, error)
        raise
    guards.note_writes(func, args, kwargs)
    result = unwrapped(result, (args, kwargs))
    return inheritance.pass_on(inherited, result, (args, kwargs)) if inherited else result


def _checked_call(call: Call, route: _Route, kwargs: Kwargs, axes: Axes) -> Any:
    """Compare the plain operands between the ranks, if that is due, and then serve the call."""
    nesting.refuse_endless(call)
    watcher = operands.watchers(call.func, call.args, kwargs, axes)
    if axes[0].checking:
        operands.compare_exactly(call.func, call.args, kwargs, axes)
    elif kwargs is call.kwargs and GuardedTensor not in call.types:
        _prepare_repeats(call, route, watcher, axes)
    if watcher:
        watcher(call.args, kwargs)
    # The ops that an implementation calls may differ by rank, so spot checks do not count them.
    held = [(skip := axis.spot_checks.skip, skip[0]) for axis in axes if axis.spot_checks]
    for skip, _ in held:
        skip[0] = 0
    this_thread.running.append(call)
    try:
        return _try_implementations(call, route, kwargs, axes)
    finally:
        this_thread.running.pop()
        for skip, count in held:
            skip[0] = count


def _prepare_repeats(
    call: Call, route: _Route, watcher: operands.Watchers | None, axes: Axes
) -> None:
    """If a rule is sure to serve all calls like this one, open the fast path to them."""
    first = call.implementations[0] if call.implementations else None
    if not (first and first.spec is None and isinstance(first.call, Rule)):
        return
    if len(axes) > 1 and not first.mesh:
        return
    call.served_by, args = first, route.pack(call.args)  # an error in preparing is its own
    runner = cache.runner_for(first.call, args, call.kwargs)
    # The limit on gathering is read at each call.
    if runner is None or runner._gathered_bytes or runner._dispatches:
        return
    if args is call.args or runner._fixed_args is not None:  # the fast path does not pack them
        call.runner = runner
        if call.implementations is route.implementations:
            if inherited := inheritance.origins_in(call.args, call.kwargs):
                runner = inheritance.PassingOn(runner, inherited)
            cache.allow_repeats(call.func, call.args, call.kwargs, first.call, runner, watcher)


def _try_implementations(call: Call, route: _Route, kwargs: Kwargs, axes: Axes) -> Any:
    """The first implementation that does not decline, or else the core's answer or the fallback."""
    process_group = _process_group(axes[0]) if len(axes) == 1 else tuple(map(_process_group, axes))
    args = route.pack(call.args)
    for implementation in call.implementations:
        if implementation.spec is None or _has_spec(implementation.spec, args, kwargs):
            call.served_by = implementation
            if implementation.mesh or len(axes) == 1:
                result = implementation.call(call.types, args, kwargs, process_group)
            else:
                serve = functools.partial(_serve_one_axis, implementation, call.types)
                result = serve_gathered(call.func, serve, args, kwargs)
            if result is not NotImplemented:
                return result
    call.served_by = None
    if route.attribute:
        return route.attribute(*call.args, **kwargs)
    call.fell_back = True
    if fallback := registry.table().fallback:
        return fallback(call.func, call.args, kwargs, process_group)
    raise UnsupportedOpError(
        f"no plugin implements {op_name(call.func)} for these tensors, and none provides a "
        "fallback. `shardplug list-plugins` shows what is installed"
    )


def _process_group(axis: Group) -> Any:
    # Local ops still work once the process group is destroyed. `group_of` takes either.
    return axis._process_group() or axis


def _serve_one_axis(
    implementation: Implementation, types: Args, args: Args, kwargs: Kwargs, axis: Group
) -> Any:
    if implementation.spec and not _has_spec(implementation.spec, args, kwargs):
        return NotImplemented  # the tensor that had the spec has been gathered
    return implementation.call(types, args, kwargs, _process_group(axis))


def _has_spec(spec: type, args: Args, kwargs: Kwargs) -> bool:
    layouts = (x._layout for x in tensors_in((args, kwargs)) if isinstance(x, ShardedTensor))
    return any(len(x.groups) == 1 and isinstance(x.sharding_spec, spec) for x in layouts)


_SERVE: dict[Any, Any] = {
    ShardedTensor: _serve_sharded,
    GuardedTensor: _serve_guarded,
    PartialTensor: _serve_partial,
    PendingTensor: _serve_pending,
}


def install() -> None:
    """Give the tensor classes their dispatch."""
    for kind in _SERVE:
        kind.__torch_function__ = classmethod(_torch_function)
    registry.on_change(_route.cache_clear)
    registry.on_change(cache.clear)
