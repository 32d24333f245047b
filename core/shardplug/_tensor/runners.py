"""The one way to prepare and run a decision: a Rule prepares a Runner, which serves the calls."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from shardplug import _torch, settings
from shardplug._layout.layout import Layout
from shardplug._tensor import cache
from shardplug._tensor.calls import Args, Kwargs
from shardplug._tensor.one_axis import serve_gathered
from shardplug._tensor.sharded import groups_of, tag

Arguments = tuple[Args, Kwargs]


class Runner(ABC):
    """What was decided for all calls with the same layouts, dtypes and other arguments.

    It moves the operands, runs the op on the local tensors, and gives the results their layouts.
    """

    replicated: tuple[int, ...] = ()
    """Which of the call's tensors are plain and used whole, so that their gradients are summed."""

    _op: Callable[..., Any]
    _fixed_args: Args | None = None
    """What a view passes after the tensor, in place of the call's other arguments."""
    _must_move = False
    """Whether the operands need `_move` even while autograd is off."""
    _gathered_bytes = 0
    """The size of the sharded operands, if the op must see them whole."""
    _targets: Sequence[Layout | None] = ()
    """The layout that the op needs each tensor in, if that is known."""
    _dispatches = False
    """Whether it calls other sharded ops, which the fast path does not allow for."""
    _result_layout: Layout | None = None
    """The layout of the result, if that is known to be one new tensor."""
    _verify = True
    """Whether that result may have other strides, or a shape that depends on data."""

    def run(self, args: Args, kwargs: Kwargs) -> Any:
        """Serve a call, while dispatch is off. `csrc/cache.c` repeats the steps after the move."""
        given = moved = args, kwargs
        if self._must_move or (self.replicated and _torch.autograd_is_on()):
            moved = self._move(args, kwargs)
        out = self._call_op(*moved)
        layout = self._result_layout if type(out) is Tensor else None
        if layout and self._verify:
            layout = layout if out.is_contiguous() and out.shape == layout.local_shape else None
        return tag(out, layout) if layout else self._wrap(out, given, moved)

    def _call_op(self, args: Args, kwargs: Kwargs) -> Any:
        if self._fixed_args is None:
            return self._op(*args, **kwargs)
        return self._op(args[0], *self._fixed_args)

    def _move(self, args: Args, kwargs: Kwargs) -> Arguments:
        """The arguments, with each tensor as the op needs it on this rank."""
        return args, kwargs

    @abstractmethod
    def _wrap(self, result: Any, given: Arguments, moved: Arguments) -> Any:
        """The caller's result, from any local result that `_result_layout` does not describe."""


class _NeedsOneAxis(Runner):
    """The decision of a rule that cannot describe this call while it has several axes."""

    _dispatches = True

    def _wrap(self, result: Any, given: Arguments, moved: Arguments) -> Any:
        raise AssertionError("it never runs")


NEEDS_ONE_AXIS = _NeedsOneAxis()


@dataclass(eq=False)
class Rule:
    """An implementation that decides from metadata alone, so that its decisions can be cached."""

    op: Any
    prepare: Callable[[Args, Kwargs], Runner | None]
    """Returns the Runner for calls like this one, or None to decline them."""
    otherwise: Callable[..., Any] | None = None
    """Takes the op's own arguments, and serves the calls that are declined."""
    reads_numbers: bool = True
    """Whether `prepare` looks at the values of ints and floats."""
    rule_faults: Callable[[], Iterable[str]] = tuple
    """Says why the rule could never run or never be right. Registration asks it."""
    mesh: bool = False
    """Whether `otherwise` takes operands that have several axes."""
    dims: Any = None
    """What planning is told of the op, as in `Implementation.dims`."""

    __name__ = "rule"  # for messages, which name an implementation as they would a function

    def __call__(self, types: Args, args: Args, kwargs: Kwargs, process_group: Any) -> Any:
        runner = cache.runner_for(self, args, kwargs)
        gathered = runner._gathered_bytes if runner else 0
        if runner is not NEEDS_ONE_AXIS:
            if runner and not (gathered and gathered > settings.gather_limit()):
                with _torch.as_local():
                    return runner.run(args, kwargs)
            if self.otherwise is None:
                return NotImplemented
            if self.mesh or len(groups_of(args, kwargs)) < 2:
                return self.otherwise(*args, **kwargs)
        return serve_gathered(self.op, functools.partial(self, types), args, kwargs)
