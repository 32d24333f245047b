"""Sums the gradients of chosen parameters in buckets, while the backward pass goes on.

Two autograd nodes stand between such a parameter and the ops that use it. The one next to the ops
puts this rank's term of the gradient in a bucket, whose all-reduce starts once it is full. The one
next to the parameter waits for that, and runs only when the engine has nothing else left to do. So
`.grad` and `autograd.grad` only ever get finished sums.

The engine runs the first kind in the reverse order of the forward pass, so all ranks fill the same
buckets. The order of the second kind may differ by rank, so the first of them finishes every sum.
"""

import contextlib
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardplug import _torch
from shardplug._collectives.group import Group
from shardplug._collectives.pending import Pending
from shardplug._tensor import moves

MARK = "_shardplug_bucketed"
"""The attribute that says whether a parameter's gradient is summed in buckets."""
# A gradient of this size is summed where it is. On the CPU, copying it would cost more than
# another collective does.
_CPU_BYTES, _ACCELERATOR_BYTES = 2**19, 2**24
_IN_FLIGHT = 16  # buckets on each axis, beyond which the oldest is awaited and goes on to the next

_Axes = tuple[Group, ...]
_Callback = Callable[[Tensor], None]
_stored_grad = _torch.TensorBase.grad


def bucketed_alias(x: Tensor, group: Group, on_backward: _Callback) -> Tensor | None:
    """An alias whose gradient is summed in a bucket, or None if `x` is not fit for that.

    `x` is a marked parameter, or such an alias for other axes. The result serves those axes too.
    """
    if use := getattr(x.grad_fn, "shardplug_use", None):
        leaf, axes, callbacks = use.leaf, (*use.axes, group), [*use.callbacks, on_backward]
    elif vars(x).get(MARK) and x.is_leaf:
        leaf, axes, callbacks = x, (group,), [on_backward]
    else:
        return None
    # A hook may communicate, so it must run at the same point on all ranks.
    return None if _torch.has_hooks(x) else _Use(leaf, axes, callbacks).alias()


@dataclass(eq=False)
class _Term:
    """This rank's term of one gradient, which becomes the sum."""

    value: Tensor
    sums: "_Sums"


class _Sums:
    """The buckets of one backward pass."""

    def __init__(self) -> None:
        self._open: dict[Any, list[_Term]] = defaultdict(list)
        self._bytes: dict[Any, int] = defaultdict(int)
        #: The started buckets, by the axes that are left. Along any other axis, the ranks may hold
        #: shards of other sizes, and so fill their buckets at other times.
        self._started: dict[_Axes, deque[Pending[Tensor]]] = defaultdict(deque)

    def add(self, value: Tensor, axes: _Axes) -> _Term:
        """Take over a contiguous tensor, and return the term that will hold its sum."""
        term, key = _Term(value, self), (axes, value.dtype, value.device)
        if _is_large(value):
            self._start(value, axes)
            return term
        self._open[key].append(term)
        self._bytes[key] += value.nbytes
        if self._bytes[key] >= _bucket_bytes(value):
            self._close(key)
        return term

    def finish(self) -> None:
        """Wait until every term holds its sum."""
        for key in list(self._open):
            self._close(key)
        while waiting := [axes for axes, started in self._started.items() if started]:
            self._pass_on(max(waiting, key=len))

    def _close(self, key: Any) -> None:
        terms = self._open.pop(key)
        del self._bytes[key]
        flat = torch.cat([term.value.view(-1) for term in terms])
        for term, run in zip(terms, flat.split([t.value.numel() for t in terms]), strict=True):
            term.value = run.view(term.value.shape)
        self._start(flat, key[0])

    def _start(self, flat: Tensor, axes: _Axes) -> None:
        group, started = axes[0], self._started[axes]
        if group.transport.overlaps or not group.transport.accepts(flat):
            pending = group._start(group.all_reduce, flat, in_place=True)
        else:  # it is fastest now, while the gradient is in the cache
            group.all_reduce(flat)
            pending = Pending(lambda: flat)
        started.append(pending)
        if len(started) > _IN_FLIGHT:
            self._pass_on(axes)

    def _pass_on(self, axes: _Axes) -> None:
        flat = self._started[axes].popleft().wait()
        if axes[1:]:
            self._start(flat, axes[1:])


# The terms keep their pass alive, so after an error it goes with the graph.
_passes = weakref.WeakValueDictionary[int, _Sums]()
# For a parameter's id and some axes, the starting nodes that have not run yet, by their use's id.
_Nodes = weakref.WeakValueDictionary[int, Any]
_waiting = weakref.WeakValueDictionary[tuple[int, _Axes], _Nodes]()


class _Use:
    """The nodes behind one alias. A reentrant backward pass may run them inside another pass."""

    def __init__(self, leaf: Tensor, axes: _Axes, callbacks: list[_Callback]) -> None:
        self.leaf, self.axes, self.callbacks = leaf, axes, callbacks
        if (fellows := _waiting.get(key := (id(leaf), axes))) is None:
            fellows = _waiting[key] = weakref.WeakValueDictionary()
        self.fellows = fellows
        self.inherited: dict[int, Tensor] = {}
        """For each backward pass, the terms that the parameter's other uses left to this one."""
        self.terms: dict[int, _Term] = {}

    def alias(self) -> Tensor:
        alias = moves.Move.apply(self.leaf, Tensor.detach, self._wait)
        waits = alias.grad_fn
        waits.set_materialize_grads(False)
        _torch.run_last(waits)
        self.accumulator = waits.next_functions[0][0]
        alias = moves.Move.apply(alias, Tensor.detach, self._start)
        starts = self.fellows[id(self)] = alias.grad_fn
        starts.shardplug_group = self.axes[0]  # so that an error in backward reaches the peers
        if _is_large(self.leaf):
            # The engine keeps a node's gradient while it runs. After this node, it has let go.
            alias = moves.Move.apply(alias, Tensor.detach, _detached)
        starts.shardplug_use = alias.grad_fn.shardplug_use = self
        return alias

    def _start(self, grad: Tensor) -> Tensor | None:
        self.fellows.pop(id(self), None)
        for callback in self.callbacks:
            callback(grad)
        grad = grad if grad.layout is torch.strided else grad.to_dense()
        if torch.is_grad_enabled():  # the sum must be differentiable
            for group in reversed(self.axes):
                grad = moves.all_reduce(grad, group)
            return grad
        now = _torch.backward_id()
        value = self.inherited.pop(now).add_(grad) if now in self.inherited else _owned(grad)
        # A parameter whose uses are too far apart to share an alias is still summed only once.
        if heir := next(filter(_torch.will_run, self.fellows.values()), None):
            inherited = heir.shardplug_use.inherited
            inherited[now] = inherited[now].add_(value) if now in inherited else value
            return None
        if (_held or _deferring) and _torch.accumulates(self.accumulator):
            if (held := _take_held(self)) is not None:
                value = held.add_(value)
            if _deferring and _hold(self, value):
                return None
        sums = _passes.get(now) or _passes.setdefault(now, _Sums())
        self.terms[now] = sums.add(value, self.axes)
        return None

    def _wait(self, grad: Tensor | None) -> Tensor | None:
        if (term := self.terms.pop(_torch.backward_id(), None)) is None:
            return grad
        term.sums.finish()
        return term.value.detach()  # `.grad` takes over a tensor that nothing else refers to


def _bucket_bytes(x: Tensor) -> int:
    return _CPU_BYTES if x.is_cpu else _ACCELERATOR_BYTES


def _is_large(x: Tensor) -> bool:
    return x.nbytes >= _bucket_bytes(x)


def _detached(grad: Tensor) -> Tensor:
    return grad if torch.is_grad_enabled() else grad.detach()


def _owned(grad: Tensor) -> Tensor:
    """A gradient in contiguous memory that may be written. Other nodes may have got it too."""
    plain = grad.is_contiguous() and not (grad.is_conj() or grad.is_neg())
    if plain and _is_large(grad) and _torch.owns_memory(grad):
        return grad
    return torch.empty_like(grad, memory_format=torch.contiguous_format).copy_(grad)


# Putting the sums off. A parameter's terms then wait here, and reading its `.grad` sums them.

_deferring: list[None] = []  # it is not per thread, as a device's backward has its own thread
_held: dict[_Axes, dict[int, tuple[Tensor, Tensor]]] = {}
"""For some axes and a parameter's id: that parameter, and the term that is not in `.grad` yet."""


@contextlib.contextmanager
def no_sync() -> Iterator[None]:
    """In this context, backward passes only add up each rank's terms of the bucketed gradients.

    The next backward pass outside it sums them over the ranks. So does the first use of `.grad`,
    so an optimizer step or clipping never sees a part of a gradient.
    """
    _deferring.append(None)
    try:
        yield
    finally:
        _deferring.pop()


class _HoldingParameter(nn.Parameter):
    """The class of a plain parameter while it has a held term. A sharded one has `get_grad`."""

    def _read(self) -> Tensor | None:
        settle(self)
        _release(self)  # it may be a copy, which has the class and no term
        return _stored_grad.__get__(self)

    def _write(self, grad: Tensor | None = None) -> None:
        settle(self)
        _stored_grad.__set__(self, grad)

    grad = _grad = property(_read, _write, _write)


def _hold(use: _Use, value: Tensor) -> bool:
    """Keep a term for later. False if a hook needs the sum, or a use of `.grad` could be missed."""
    if _torch.has_hooks(use.leaf):
        return False
    if type(use.leaf) in (nn.Parameter, _HoldingParameter):
        use.leaf.__class__ = _HoldingParameter
    elif not hasattr(use.leaf, "_layout"):
        return False
    _held.setdefault(use.axes, {})[id(use.leaf)] = use.leaf, value
    return True


def _take_held(use: _Use) -> Tensor | None:
    if id(use.leaf) not in (held := _held.get(use.axes, {})):
        return None
    _, value = held.pop(id(use.leaf))
    if not held:
        del _held[use.axes]
    _release(use.leaf)
    return value


def _release(leaf: Tensor) -> None:
    if type(leaf) is _HoldingParameter and not any(id(leaf) in each for each in _held.values()):
        leaf.__class__ = nn.Parameter  # type: ignore[assignment]


def settle(x: Tensor) -> None:
    """If `x` has a held term, sum all that are held for the same axes, and add them to `.grad`."""
    for axes in [axes for axes, held in _held.items() if id(x) in held]:
        sums = _Sums()
        with _torch.without_modes(), torch.inference_mode(False), torch.no_grad():
            terms = [(leaf, sums.add(value, axes)) for leaf, value in _held.pop(axes).values()]
            sums.finish()
            for leaf, term in terms:
                _release(leaf)
                if (grad := _stored_grad.__get__(leaf)) is not None:
                    grad.add_(term.value)
                elif leaf.is_contiguous():
                    _stored_grad.__set__(leaf, term.value.detach())
                else:  # fused optimizers need it in the parameter's order
                    _stored_grad.__set__(leaf, torch.empty_like(leaf).copy_(term.value))
