"""The rules. Each passes `spec=` and `priority=` on to `sharded_op`, and works on a mesh."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from shardplug import _torch
from shardplug._layout.layout import Layout
from shardplug._plugins.marker import sharded_op
from shardplug._plugins.schemas import named_arguments
from shardplug._plugins.spellings import op_name
from shardplug._tensor import cache, moves
from shardplug._tensor.calls import Args, Kwargs, map_tensors, tensors_in, written
from shardplug._tensor.partial import reduced
from shardplug._tensor.runners import Arguments, Rule, Runner
from shardplug._tensor.sharded import ShardedTensor, layout_of, tag
from shardplug.rules import _faults
from shardplug.rules._dims import Dims, broadcast
from shardplug.rules._equations import Equation
from shardplug.rules._labelled import Describe, Op, prepare


def labelled(
    op: Op,
    describe: Describe,
    *,
    local: Op | None = None,
    otherwise: Op | None = None,
    **options: Any,
) -> Op:
    """The general rule. `describe` takes the op's arguments and returns Dims, or None to decline.

    It sees tensors on the meta device, and its answer is cached. `local` runs on the local tensors
    in place of `op`. `otherwise` takes the op's arguments, and serves the calls that are declined.
    Pass `mesh=True` if `otherwise`, and a `describe` that reads layouts, know several axes.
    """
    return _checked(op, describe, tuple, local, otherwise, **options)


def _checked(
    op: Op,
    describe: Describe,
    faults: Callable[[], Iterable[str]],
    local: Op | None = None,
    otherwise: Op | None = None,
    mesh: bool = False,
    **options: Any,
) -> Op:
    """`labelled`, for a rule that knows of more `faults` than those of its functions."""

    def all_faults() -> Iterable[str]:
        yield from faults()
        yield from _faults.in_functions(op, describe=describe, local=local, otherwise=otherwise)

    decide = functools.partial(prepare, op, describe, local or op, mesh)
    rule = Rule(op, decide, otherwise, rule_faults=all_faults, mesh=mesh, dims=describe)
    return _marked(op, rule, options)


def _marked(op: Op, implementation: Op, options: dict[str, Any]) -> Op:
    options["mesh"] = True
    return sharded_op(op, **options)(implementation)


def lift(func: Op, describe: Describe, *, mesh: bool = False) -> Op:
    """Apply `labelled` to one step of a longer implementation, without registering it.

    The function that it returns takes any kinds of tensor. `describe` must not return None.
    """
    rule = Rule(func, functools.partial(prepare, func, describe, func, mesh))

    def lifted(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = reduced((args, kwargs))
        if not any(map(layout_of, tensors_in((args, kwargs)))):
            return func(*args, **kwargs)
        result = rule((), args, kwargs, None)
        if result is NotImplemented and cache.runner_for(rule, args, kwargs) is None:
            return func(*args, **kwargs)  # its one axis is on a coupled label
        if result is NotImplemented:
            raise RuntimeError(f"{op_name(func)} would gather more than SHARDPLUG_GATHER_LIMIT")
        return result

    return lifted


def elementwise(op: Op, **options: Any) -> Op:
    """Each element of the result depends on the same element of the broadcast tensors."""

    def describe(*args: Any, **kwargs: Any) -> Dims:
        tensors = list(tensors_in((args, kwargs)))
        output, labels = broadcast(*(x.shape for x in tensors))
        inputs = dict(zip(tensors, labels, strict=True))
        for x in written(op, args, kwargs):
            if inputs[x] != output:
                raise RuntimeError(
                    f"output with shape {list(x.shape)} doesn't match the broadcast shape"
                )
        return Dims(inputs, output, like=next((x for x in tensors if inputs[x] == output), None))

    def prepare_elementwise(args: Args, kwargs: Kwargs) -> Runner | None:
        layouts: list[Any] = list(map(layout_of, tensors_in((args, kwargs))))
        if _torch.is_torchs_own(op) and _are_cut_alike(layouts):
            return _CutAlikeRunner(op, layouts)
        return prepare(op, describe, op, True, args, kwargs)

    return _marked(op, Rule(op, prepare_elementwise, reads_numbers=False, dims=describe), options)


def batched(op: Op, core: int | Sequence[int], *, pad: bool = False, **options: Any) -> Op:
    """The op needs the last `core` dims whole, and the dims before them broadcast.

    `core` may give a number for each tensor in turn. Every result starts with the batch dims.
    `pad` is as in Dims.
    """

    def describe(*args: Any, **kwargs: Any) -> Dims:
        tensors = _in_order(op, args, kwargs)
        cores = [core] * len(tensors) if isinstance(core, int) else core
        shapes = [x.shape[: max(x.ndim - n, 0)] for x, n in zip(tensors, cores, strict=False)]
        output, labels = broadcast(*shapes)
        return Dims(dict(zip(tensors, labels, strict=False)), output, pad=pad)

    return _checked(op, describe, lambda: _faults.in_core(core), **options)


def along(op: Op, *names: str, reduces: bool = False, pad: bool = False, **options: Any) -> Op:
    """The op needs whole only the dims that the named parameters give, by default `dim`.

    None or an empty list means all dims. The tensors broadcast in the others. If the op `reduces`,
    its results lack those dims, unless `keepdim` is passed. `pad` is as in Dims.
    """
    names = names or ("dim",)

    def describe(*args: Any, **kwargs: Any) -> Dims:
        fits = (found for found in named_arguments(op, args, kwargs) if set(names) <= found.keys())
        named = next(fits, {})
        tensors = list(tensors_in((args, kwargs)))
        ndim = max(x.ndim for x in tensors)
        values: list[Any] = [named.get(name) for name in names]
        unreadable = list(tensors_in(values))  # a dim given as a bool tensor has no value here
        if not ndim or unreadable or any(value is None or value in ([], ()) for value in values):
            return Dims({})
        dims = (dim for v in values for dim in (v if isinstance(v, Sequence) else [v]))
        whole = {_torch.wrap_dim(ndim, operator.index(dim)) - ndim for dim in dims}
        shapes = ([1 if d in whole else x.shape[d] for d in range(-x.ndim, 0)] for x in tensors)
        output, labels = broadcast(*shapes)
        inputs = {
            x: [None if label in whole else label for label in own]
            for x, own in zip(tensors, labels, strict=True)
        }
        if reduces and not named.get("keepdim"):
            output = [label for label in output if label not in whole]
        return Dims(inputs, output, pad=pad)

    return _checked(op, describe, lambda: _faults.in_names(op, names), **options)


def einsum(
    op: Op, equation: str, *, whole: str = "", added: str | None = None, **options: Any
) -> Op:
    """The op's dims correspond as in `equation`, such as "...i,oi->...o": a term for each tensor.

    The op must be a sum over each letter that the result lacks, unless the letter is in `whole`,
    which lists those that must not be split. `added` names a parameter that is added after the sum.
    A dim may be in a ratio to a letter: "(i/2)", "(i*2)", "(i/group_size)" for one of the op's
    parameters, or "(i/?)" for whatever whole number the operands' sizes give.
    """
    parsed = Equation(op, equation, whole, added)

    def describe(*args: Any, **kwargs: Any) -> Dims:
        named = next(named_arguments(op, args, kwargs), {}) if added or parsed.parameters else {}
        return parsed.describe(_in_order(op, args, kwargs, True), named)

    return _checked(op, describe, parsed.faults, **options)


def composite(op: Op, **options: Any) -> Op:
    """The op is a Python function made of other ops. Its own body runs on the sharded tensors."""
    if not hasattr(op, "__code__"):
        raise TypeError(f"{op_name(op)} is not written in Python, so it has no body to run")

    def by_body(types: Args, args: Args, kwargs: Kwargs, process_group: Any) -> Any:
        return _torch.python_body(op)(*args, **kwargs)

    vars(by_body)["dims"] = "composite"
    return _marked(op, by_body, options)


def _in_order(op: Op, args: Args, kwargs: Kwargs, gaps: bool = False) -> list[Any]:
    """The tensors in the order of the op's parameters. With `gaps`, a None keeps its place."""
    values: Any = args
    if next(tensors_in(kwargs), None) is not None:
        values = next(named_arguments(op, args, kwargs), {}).values() or (*args, *kwargs.values())
    return [x for v in values for x in ([None] if gaps and v is None else tensors_in(v))]


def _are_cut_alike(layouts: list[Layout | None]) -> bool:
    first = layouts[0]
    # Only the owner's part of a 0-dim tensor is 0-dim, as `masked_fill` needs its value to be.
    if not first or (not first.shape and len(layouts) > 1):
        return False
    return all(layout and layout.bare is first.bare for layout in layouts)


class _CutAlikeRunner(Runner):
    """Operands that are all cut alike need no labels, so this also serves those of a grid."""

    def __init__(self, op: Op, layouts: list[Layout]) -> None:
        self._op, self.layout = op, layouts[0].fresh
        self._result_layout = None if self.layout.order else self.layout
        # Kernels keep the order of their operands' memory, so only other orders can need a copy.
        self._verify = not all(layout.is_contiguous for layout in layouts)

    def _wrap(self, result: Any, given: Arguments, moved: Arguments) -> Any:
        def wrap(out: Tensor) -> Tensor:
            in_place = isinstance(out, ShardedTensor)
            return out if in_place else tag(moves.in_memory_order(out, self.layout), self.layout)

        return map_tensors(wrap, result)
