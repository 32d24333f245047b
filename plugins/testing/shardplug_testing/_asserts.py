"""Assertions that run on the ranks."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor

import shardplug
from shardplug import CollectiveCount, Group, Layout, ShardingSpec, checksum, count_collectives
from shardplug.errors import MismatchError
from shardplug.rules import View, container_items, replace_tensors
from shardplug_testing._sweep import Case, sample_cases

_KINDS = ("all_gather", "all_reduce", "all_to_all", "reduce_scatter")
# (rtol, atol). Looser than torch's, because shards are summed in another order.
_TOLERANCES = {
    torch.float16: (1e-2, 1e-2),
    torch.bfloat16: (5e-2, 5e-2),
    torch.float32: (1e-4, 1e-5),
    torch.float64: (1e-9, 1e-10),
}


class Difference(AssertionError):
    """Every rank agrees that a sharded call differs from dense, unlike after a plain `assert`."""

    def __init__(self, flaw: str, where: str = "") -> None:
        super().__init__(flaw + where)
        self.flaw = flaw


@contextmanager
def assert_collectives(calls: int | None = None, **kinds: int) -> Iterator[CollectiveCount]:
    """Assert how many collectives a block takes: in all, or by kind, as in `all_reduce=2`.

    If kinds are given, the kinds left out must not occur. On one rank, none may.
    """
    if kinds.keys() - set(_KINDS) or (calls is None and not kinds):
        raise TypeError(f"give a number of collectives, or numbers for some of {', '.join(_KINDS)}")
    wanted = {kind: number for kind, number in kinds.items() if number}
    with count_collectives() as count:
        yield count
    if torch.distributed.get_world_size() == 1:
        calls, wanted = 0, {}
    if calls not in (None, count.calls) or (kinds and wanted != count.kinds):
        raise AssertionError(
            f"expected {wanted or calls or 0} collectives, but there were {count.calls}: "
            f"{count.kinds}"
        )


def assert_equals_dense(
    function: Callable[..., Any],
    *inputs: Any,
    specs: Iterable[Sequence[ShardingSpec | None]] | None = None,
    limit: int = 40,
    gradients: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    process_group: Any = None,
) -> None:
    """Assert that `function(*inputs)` does the same when its tensors are sharded.

    Call it on every rank, with the same plain inputs; they are not changed. It compares results,
    the inputs after the call, and gradients: of the inputs that require them, or if none does, of
    all that can. It tries up to `limit` combinations of `sample_specs` and plain tensors, or else
    each item of `specs`, which has a spec or None for each tensor in the inputs.
    """
    group = shardplug.group_of(process_group)
    tensors = {name: x for name, x in _leaves(inputs, "inputs") if isinstance(x, Tensor)}
    if not tensors or any(type(x) not in (Tensor, torch.nn.Parameter) for x in tensors.values()):
        raise TypeError("assert_equals_dense shards its inputs itself: pass it plain tensors")
    shapes = [x.shape for x in tensors.values()]
    cases = sample_cases(shapes, group, limit) if specs is None else list(map(tuple, specs))
    if not cases or any(len(case) != len(tensors) for case in cases):
        raise ValueError(f"there must be cases to try, each with {len(tensors)} specs or Nones")
    chosen = any(x.requires_grad for x in tensors.values())
    tracked = [
        gradients and (x.requires_grad if chosen else x.is_floating_point() or x.is_complex())
        for x in tensors.values()
    ]
    outputs: set[str] = set()  # the values to differentiate, which the dense call names

    def observe(case: Case, note: str) -> dict[str, Any]:
        try:
            with torch.random.fork_rng(devices=_accelerators(tensors.values())):
                return _observe(function, inputs, tensors, tracked, case, group, outputs)
        except Exception as error:
            error.add_note(note)
            raise

    dense = observe((None,) * len(tensors), "This was the dense call.")
    expected = {name: _snapshot(value) for name, value in dense.items()}
    for case in cases:
        layouts = "".join(
            f"\n  {name}: {list(x.shape)}, {_describe(spec, x.shape, group)}"
            for (name, x), spec in zip(tensors.items(), case, strict=True)
        )
        where = f"on {group.size} ranks, with{layouts}"
        try:
            flaw = _first_flaw(observe(case, f"This was {where}"), expected, rtol, atol)
        except MismatchError as error:  # every rank has it
            if not _unequal_inputs(tensors, group):
                raise
            flaw = str(error)
        # A flaw may show on one rank alone. All raise, so that the group stays in step.
        if group.all_reduce(torch.tensor([int(bool(flaw))], device="cpu")).item():
            rank, flaw = next(pair for pair in enumerate(group.exchange(flaw)) if pair[1])
            hint = _unequal_inputs(tensors, group)
            raise Difference(flaw, f"\nThis was rank {rank}, {where}{hint}")


def _unequal_inputs(tensors: Mapping[str, Tensor], group: Group) -> str:
    """A line about the likeliest cause, if the test itself gave the ranks different values."""
    dense = {k: x for k, x in tensors.items() if x.layout is torch.strided and not x.is_meta}
    reports = group.exchange({name: checksum(x) for name, x in dense.items()})
    names = [name for name in dense if any(r[name] != reports[0][name] for r in reports)]
    return f"\nBut the ranks were given different values for {', '.join(names)}." if names else ""


def _observe(
    function: Callable[..., Any],
    inputs: tuple[Any, ...],
    tensors: Mapping[str, Tensor],
    tracked: Sequence[bool],
    case: Case,
    group: Group,
    outputs: set[str],
) -> dict[str, Any]:
    """All that a call gives and does, as plain values under readable names.

    The dense call adds to `outputs` the names of the values to differentiate.
    """
    sources = {}
    for (name, x), spec, track in zip(tensors.items(), case, tracked, strict=True):
        x = x.detach().clone()
        if spec is not None:
            x = shardplug.shard_tensor(x, spec, None, group.process_group)
        sources[name] = x.requires_grad_(track)
    copies = {f"{name} after the call": writable(x) for name, x in sources.items()}
    histories = {name: x.grad_fn for name, x in copies.items()}
    queue = iter(copies.values())
    results = dict(_leaves(function(*replace_tensors(inputs, lambda _: next(queue))), "result"))

    seen: dict[str, Any] = {}
    for name, value in (results | copies).items():
        if isinstance(value, Tensor):
            seen[f"the shape of {name}"] = list(value.shape)
            seen[f"the dtype of {name}"] = value.dtype
            seen[f"requires_grad of {name}"] = value.requires_grad
            # An input that was written to is an output as well.
            if not any(case) and value.grad_fn is not histories.get(name):
                outputs.add(name)
            value = shardplug.full_tensor(value)
        seen[name] = value

    ends = [x for name, x in seen.items() if name in outputs and getattr(x, "requires_grad", False)]
    wanted = {name: x for name, x in sources.items() if x.requires_grad}
    return seen | _gradients(ends, wanted) if ends and wanted else seen


def _gradients(outputs: Sequence[Tensor], sources: Mapping[str, Tensor]) -> dict[str, Any]:
    """The gradient of each source, under random output gradients that are the same in each call."""
    generator = torch.Generator().manual_seed(0)
    weights = [
        torch.randn(x.shape, dtype=x.dtype, generator=generator, device="cpu").to(x.device)
        for x in outputs
    ]
    grads = torch.autograd.grad(outputs, list(sources.values()), weights, allow_unused=True)
    seen: dict[str, Any] = {}
    for (name, x), grad in zip(sources.items(), grads, strict=True):
        seen[f"the gradient of {name}"] = None if grad is None else shardplug.full_tensor(grad)
        alike = grad is None or _cut(grad) == _cut(x)
        seen[f"whether the gradient of {name} is laid out like it"] = alike
    return seen


def _snapshot(value: Any) -> Any:
    """A copy that later calls cannot change, as they would a buffer that the function reuses."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    return value.copy() if isinstance(value, numpy.ndarray) else value


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """What is inside nested containers, under names such as "inputs[0]['mask']"."""
    if (items := container_items(value)) is None:
        yield name, value
    for key, item in items or ():
        yield from _leaves(item, f"{name}[{key!r}]")


def writable(x: Tensor) -> Tensor:
    """A copy that is neither a leaf nor a view, made without any op of the plugins under test."""
    if (layout := shardplug.layout_of(x)) is None:
        return x.clone()
    shape, strides = layout.local_shape, layout.local_strides
    return View(layout.fresh, lambda local: local.new_empty_strided(shape, strides).copy_(local))(x)


def _cut(x: Tensor) -> object:
    return layout.bare if (layout := shardplug.layout_of(x)) else type(x)


def _first_flaw(
    found: dict[str, Any], expected: dict[str, Any], rtol: float | None, atol: float | None
) -> str:
    """A sentence about the first observation that differs, or "" if none does."""
    for name in expected | found:
        ours, dense = found.get(name, "nothing"), expected.get(name, "nothing")
        if isinstance(dense, float | complex) and isinstance(ours, type(dense)):
            # A number gets float32's tolerance, but need not fit in a float32.
            precision = torch.tensor(dense).dtype
            ours, dense = (torch.tensor(numpy.asarray(x)) for x in (ours, dense))
            flaw = _tensor_flaw(ours, dense, precision, rtol, atol)
        elif isinstance(dense, numpy.ndarray) and isinstance(ours, numpy.ndarray):
            ours, dense = torch.tensor(ours), torch.tensor(dense)
            flaw = _tensor_flaw(ours, dense, dense.dtype, rtol, atol)
        elif isinstance(dense, Tensor) and isinstance(ours, Tensor):
            flaw = _tensor_flaw(ours, dense, dense.dtype, rtol, atol)
        else:
            same = type(ours) is type(dense) and ours == dense
            flaw = "" if same else f"is {ours!r}, but dense gives {dense!r}"
        if flaw:
            return f"{name} {flaw}"
    return ""


def _tensor_flaw(
    ours: Tensor, dense: Tensor, precision: torch.dtype, rtol: float | None, atol: float | None
) -> str:
    ours, dense = ours.detach().to_dense(), dense.detach().to_dense()
    alike = ours.dtype is dense.dtype and ours.device == dense.device
    if alike and dense.dtype is not torch.complex32 and torch.equal(ours, dense):
        return ""  # a quick way out, as assert_close is slow
    usual_rtol, usual_atol = _TOLERANCES.get(precision.to_real(), (0, 0))
    rtol, atol = usual_rtol if rtol is None else rtol, usual_atol if atol is None else atol
    try:
        torch.testing.assert_close(ours, dense, rtol=rtol, atol=atol, equal_nan=True)
    except AssertionError as error:
        values = f"\nsharded: {ours}\ndense: {dense}" if dense.numel() <= 64 else ""
        return f"differs from dense. {error}{values}"
    return ""


def _describe(spec: ShardingSpec | None, shape: Sequence[int], group: Group) -> str:
    if spec is None:
        return "plain"
    layout = Layout.of(spec, shape, group)
    return f"dim {layout.dim}, {layout.split}" if layout.split else repr(spec)


def _accelerators(tensors: Iterable[Tensor]) -> list[torch.device]:
    return list({x.device for x in tensors if x.device.type not in ("cpu", "meta")})
