"""Passing a user's spec on from an op's operands to its results, so that `spec=` finds them too."""

from typing import Any

from shardplug._layout.layout import Layout
from shardplug._tensor.calls import Args, Kwargs, tensors_in
from shardplug._tensor.runners import Arguments, Runner
from shardplug._tensor.sharded import ShardedTensor


def origins_in(args: Args, kwargs: Kwargs) -> tuple[Layout, ...]:
    """The layouts, among a call's operands, that have a user's spec to pass on."""
    sharded = (x for x in tensors_in((args, kwargs)) if isinstance(x, ShardedTensor))
    return tuple(x._layout for x in sharded if x._layout._origin)


def pass_on(origins: tuple[Layout, ...], result: Any, arguments: Arguments) -> Any:
    """Give each sharded tensor in `result` its origin. Operands stay as they are."""
    for out in tensors_in(result):
        is_new = isinstance(out, ShardedTensor) and not any(out is x for x in tensors_in(arguments))
        if is_new:
            out._layout = out._layout._descended_from(origins)  # type: ignore[attr-defined]
    return result


class PassingOn(Runner):
    """Does the same on the fast path, around the Runner that does the work."""

    _must_move = True  # so that the C code leaves all of the call to `run`

    def __init__(self, runner: Runner, origins: tuple[Layout, ...]) -> None:
        self._runner, self._origins = runner, origins

    def run(self, args: Args, kwargs: Kwargs) -> Any:
        return self._wrap(self._runner.run(args, kwargs), (args, kwargs), (args, kwargs))

    def _wrap(self, result: Any, given: Arguments, moved: Arguments) -> Any:
        return pass_on(self._origins, result, given)
