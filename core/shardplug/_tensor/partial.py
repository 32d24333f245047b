"""PartialTensor: a sum over the ranks that has not been all-reduced yet."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardplug import _torch
from shardplug._collectives.axes import Axes, mesh_of
from shardplug._layout.layout import Layout
from shardplug._runtime import axes_of
from shardplug._tensor import moves
from shardplug._tensor.calls import map_tensors

_data = _torch.TensorBase.data.__get__


class _Sum:
    """The memory that a PartialTensor and its views share.

    The all-reduce overwrites this memory, and autograd is not told. That is safe because nothing
    else has seen the memory, and because a term's gradient equals the sum's gradient.
    """

    __slots__ = ("data", "groups", "pending", "wide")

    def __init__(self, term: Tensor, groups: Axes) -> None:
        self.data = _data(term)
        self.groups = groups
        self.pending = True
        #: What to all-reduce in float32 instead, if half precision could overflow or round it away.
        self.wide = self.data if may_overflow(term) else None

    def reduce(self) -> None:
        """All-reduce the terms in place, unless that has been done."""
        if not self.pending:
            return
        if _torch.mode_may_replay():
            with _torch.without_dispatch_modes():
                self.reduce()
        elif self.data.is_inference() and not torch.is_inference_mode_enabled():
            with torch.inference_mode():
                self.reduce()
        else:
            terms = self.data if self.wide is None else self.wide.float()
            for group in self.groups:
                group.all_reduce(terms)
            if self.wide is not None:
                self.data.copy_(terms)
        self.pending, self.wide = False, None


def may_overflow(term: Tensor) -> bool:
    """Whether to look for overflow in a term. On an accelerator, that would make the host wait."""
    return term.dtype is torch.float16 and term.is_cpu


class PartialTensor(Tensor):
    """A tensor whose value is the sum of one term from each rank.

    It stays pending through views, sums of partials, sums over a dim and, unless it is in half
    precision, Python scalar factors. Any other use takes the sum, once, and from then on it and its
    views behave as plain tensors.
    """

    _sum: _Sum

    def __new__(cls, *args: Any, **kwargs: Any) -> "PartialTensor":
        raise TypeError("make a PartialTensor with PartialTensor.from_local(term)")

    @staticmethod
    def from_local(term: Tensor, process_group: Any = None, layout: Layout | None = None) -> Tensor:
        """The sum of each rank's `term`, which is copied. A 0-dim sum is taken at once.

        The terms must agree in shape, dtype and `requires_grad`. Differentiable. On a mesh, pass a
        tuple of groups to sum over several axes, and the `layout` in which other axes cut the sum.
        """
        if type(term) is PartialTensor or hasattr(term, "_layout"):
            raise TypeError("a term must be a plain tensor, such as local_tensor() returns")
        groups = axes_of(process_group)
        if layout and (layout.local_shape != term.shape or {*groups} & {*layout.groups}):
            raise ValueError(
                f"a term of shape {list(term.shape)} is no part of {layout}, or the sum is over "
                "one of that layout's own axes"
            )
        mesh_of("take a sum", (*groups, *(layout.groups if layout else ())))
        with _torch.as_local():
            return make_partial(term.clone(), groups, layout=layout and layout.with_strides(None))

    @property
    def is_pending(self) -> bool:
        """Whether the sum has yet to be taken."""
        return self._sum.pending

    def reduce(self) -> Tensor:
        """Take the sum if it is pending, turn this object into a plain tensor, and return it."""
        with _torch.as_local():
            self._sum.reduce()
        del self._sum
        self.__class__ = Tensor  # type: ignore[assignment]
        return self

    def _summed(self) -> Tensor:
        return self.as_subclass(Tensor)

    def as_subclass(self, cls: Any) -> Any:
        with _torch.as_local():
            self._sum.reduce()  # since the new class would not know that it is pending
            return super().as_subclass(cls)

    def local_tensor(self) -> Tensor:
        """A copy of this rank's term, with no gradient. After the sum, rank 0 has all of it."""
        # All terms must get the same gradient, and work on each rank's own would break that.
        with _torch.as_local():
            term = self.detach()
            for group in () if self._sum.pending else self._sum.groups:
                term = moves.to_partial(term, group)
            return term.clone()


def make_partial(
    term: Tensor,
    groups: Axes,
    wide: Tensor | None = None,
    view: bool = False,
    layout: Layout | None = None,
) -> Tensor:
    """Turn a new tensor, which nothing else refers to, into a term of a sum. Dispatch must be off.

    `wide` is the term in float32, if it overflowed. With `view`, the result is a view. With a
    `layout`, it is this rank's part of a tensor that other axes cut.
    """
    term = _private(term)
    if term.requires_grad or _torch.in_transform():
        for group in groups:
            term = moves.mark_partial(term, group)
    state = _Sum(term, groups)
    if wide is not None:
        state.wide = wide
    if view and not term._is_view():
        term = term.view(term.shape)
    if layout:
        from shardplug._tensor.sharded import tag_pending  # that module imports this one

        return tag_pending(term, layout, state)
    if term.ndim:
        return tag(term, state)
    state.reduce()
    return term


def reduced(value: Any) -> Any:
    """Nested values, with each pending sum taken, and a plain view in place of a PartialTensor."""
    return map_tensors(lambda x: x._summed() if hasattr(type(x), "_summed") else x, value)


def _private(term: Tensor) -> Tensor:
    """The term in contiguous memory that no mode has kept, so that it can be summed in place."""
    if not _torch.mode_may_replay():
        return term.contiguous()
    with _torch.without_dispatch_modes():
        return term.clone(memory_format=torch.contiguous_format)


def tag(term: Tensor, state: _Sum) -> PartialTensor:
    """Turn a new tensor into a PartialTensor."""
    term.__class__ = PartialTensor
    term._sum = state  # type: ignore[attr-defined]
    return term  # type: ignore[return-value]


def _spellings(names: str) -> set[Callable[..., Any]]:
    found = (getattr(owner, name, None) for name in names.split() for owner in (torch, Tensor))
    return {op if callable(op) else op.__get__ for op in found if op is not None}


_LINEAR = _spellings(
    "view reshape flatten unflatten ravel transpose swapaxes swapdims t T mT permute movedim "
    "moveaxis squeeze unsqueeze expand broadcast_to narrow select __getitem__ diagonal split chunk "
    "unbind contiguous clone neg negative __neg__"
)
_SUMS = _spellings("add add_ __add__ __iadd__ sub sub_ subtract __sub__ __isub__")
_RESHAPES = _spellings("view reshape")
_NEW_SUMS = _spellings("add __add__")
_OVER_A_DIM = _spellings("sum")
_PRODUCTS = _spellings("mul mul_ multiply __mul__ __rmul__ __imul__")
_QUOTIENTS = _spellings("div div_ divide true_divide __truediv__ __itruediv__")


def keep_pending(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Apply `func` to this rank's term if it commutes with the sum, or return NotImplemented."""
    x = args[0] if args else None
    if type(x) is not PartialTensor or not x._sum.pending:
        return NotImplemented
    with _torch.as_local():
        if not _commutes(func, x, args[1:], kwargs):
            return NotImplemented
        if func not in _LINEAR and _is_half(x):
            return _with_float32_term(func, args, kwargs)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            # A copy would lack the term's float32 form.
            whole = x._sum.wide is None or _torch.shares_storage(result, x)
            return _derived(result, x) if whole else NotImplemented
        return tuple(_derived(part, x) for part in result)


def keep_cut_pending(
    func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """`keep_pending` for a sum that other axes cut: through a reshape, or a sum with its like."""
    from shardplug._tensor import sharded  # that module imports this one

    x = args[0] if args else None
    if type(x) is not sharded.PendingTensor or not x._sum.pending or kwargs:
        return NotImplemented
    if func in _RESHAPES and not any(map(_is_more_than_a_shape, args[1:])):
        view = func(sharded.retag(x, x._layout), *args[1:])
        with _torch.as_local():
            is_view = type(view) is sharded.ShardedTensor and _torch.shares_storage(view, x)
        return sharded.tag_pending(view, view._layout, x._sum) if is_view else NotImplemented
    if func not in _NEW_SUMS or len(args) != 2:
        return NotImplemented
    if type(args[1]) is not type(x) or args[1]._layout is not x._layout:
        return NotImplemented
    with _torch.as_local():
        terms = tuple(tag(each.view(each.shape), each._sum) for each in args)
        if (result := keep_pending(func, terms, {})) is NotImplemented:
            return result
    return sharded.tag_pending(result, x._layout.fresh, result._sum)


def _commutes(func: Any, x: PartialTensor, rest: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if func in _LINEAR:
        values = (*rest, *kwargs.values())
        flat = (item for v in values for item in (v if isinstance(v, tuple | list) else (v,)))
        return not any(map(_is_more_than_a_shape, flat))
    if _is_half(x) and x.dtype not in (torch.float16, torch.bfloat16):
        return False
    if func in _OVER_A_DIM:
        options = dict(zip(("dim",), rest, strict=False)) | kwargs
        is_usual = len(rest) < 2 and options.keys() == {"dim"} and type(options["dim"]) is int
        return is_usual and x.is_floating_point() and x.ndim > 1
    if len(rest) != 1 or kwargs.keys() - {"alpha"}:
        return False
    (other,) = rest
    if func in _SUMS:
        alike = type(other) is PartialTensor and other.dtype is x.dtype is not torch.bool
        alike = alike and _is_moderate(kwargs.get("alpha", 1))
        return alike and other._sum.pending and other._sum.groups == x._sum.groups
    # Integers would round or wrap term by term, and float32 terms would double a half sum's bytes.
    if _is_moderate(other) and x.is_floating_point() and not _is_half(x):
        return func in _PRODUCTS or (func in _QUOTIENTS and other != 0)
    return False


def _is_half(x: Tensor) -> bool:
    return (x.is_floating_point() or x.is_complex()) and x.dtype.to_real().itemsize < 4


def _with_float32_term(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Add terms in half precision, and again in float32, which is what will be all-reduced.

    In half precision alone, terms that cancel would overflow or round away what their sum keeps.
    """
    terms = [x for x in args if isinstance(x, PartialTensor)]
    if not all(x.is_contiguous() and x.numel() == x._sum.data.numel() for x in terms):
        return NotImplemented  # a float32 form covers all of a sum's memory

    def widened(x: Any) -> Tensor:
        source = x._sum.data if x._sum.wide is None else x._sum.wide
        return source.to(torch.float32, copy=True).view(x.shape)

    wide = _private(func(*map_tensors(widened, args), **kwargs))
    result = _derived(func(*args, **kwargs), args[0])
    result._sum.wide = wide.view(result._sum.data.shape)
    return result


def _is_moderate(factor: Any) -> bool:
    """An extreme factor, such as a mask's, could overflow the terms although their sum fits."""
    return type(factor) in (int, float) and (factor == 0 or 2**-24 <= abs(factor) <= 2**24)


def _is_more_than_a_shape(item: Any) -> bool:
    if type(item) is slice:
        return any(map(_is_more_than_a_shape, (item.start, item.stop, item.step)))
    return isinstance(item, (Tensor, torch.dtype, torch.memory_format))


def _derived(result: Tensor, x: PartialTensor) -> PartialTensor:
    """The result of an op on `x`, as a PartialTensor. A view shares the sum of `x`."""
    if result is x:
        return x
    state = x._sum
    if not _torch.shares_storage(result, x):
        result = _private(result)
        state = _Sum(result, state.groups)
    if not result.ndim:
        state.reduce()  # torch may read a 0-dim tensor as a number, and bypass dispatch
    return tag(result, state)
