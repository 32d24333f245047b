"""Assertions that run on the ranks."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, get_args

import numpy
import torch
from torch import Tensor

import shardplug
from shardplug import CollectiveCount, Group, Layout, checksum, count_collectives
from shardplug.errors import CollectiveError, MismatchError
from shardplug.rules import container_items, replace_tensors
from shardplug_testing._memory import Strides, aliased, as_expanded, writable
from shardplug_testing._mesh import MeshSpec, checked_mesh
from shardplug_testing._report import name_ranks
from shardplug_testing._sweep import Case, Cut, has_grid, sample_cases

_KINDS = ("all_gather", "all_reduce", "all_to_all", "reduce_scatter")
# (rtol, atol). Looser than torch's, because shards are summed in another order.
_TOLERANCES = {
    torch.float16: (1e-2, 1e-2),
    torch.bfloat16: (5e-2, 5e-2),
    torch.float32: (1e-4, 1e-5),
    torch.float64: (1e-9, 1e-10),
}
_PLAIN = (Tensor, torch.nn.Parameter)
HALVES = (torch.float16, torch.bfloat16)
_UNKNOWN = object()  # an observation that this rank cannot make


class Difference(AssertionError):
    """Every rank agrees that a sharded call differs from dense, unlike after a plain `assert`."""

    def __init__(self, flaw: str, where: str = "") -> None:
        super().__init__(flaw + where)
        self.flaw = flaw


@contextmanager
def assert_collectives(
    calls: int | None = None, *, over: Any = None, **kinds: int
) -> Iterator[CollectiveCount]:
    """Assert how many collectives a block takes: in all, or by kind, as in `all_reduce=2`.

    If kinds are given, the kinds left out must not occur. On one rank, none may. With `over`, a
    process group such as an axis of a mesh, only the collectives of that group count.
    """
    if kinds.keys() - set(_KINDS) or (calls is None and not kinds):
        raise TypeError(f"give a number of collectives, or numbers for some of {', '.join(_KINDS)}")
    wanted = {kind: number for kind, number in kinds.items() if number}
    axis = None if over is None else shardplug.group_of(over)
    with count_collectives() as count:
        yield count
    if (axis.size if axis else torch.distributed.get_world_size()) == 1:
        calls, wanted = 0, {}
    found = count.axes.get(axis.ranks, {}) if axis else count.kinds
    if calls not in (None, total := sum(found.values())) or (kinds and wanted != found):
        where = f" over {name_ranks(axis.ranks)}" if axis else ""
        raise AssertionError(
            f"expected {wanted or calls or 0} collectives{where}, but there were {total}: {found}"
        )


def assert_equals_dense(
    function: Callable[..., Any],
    *inputs: Any,
    specs: Iterable[Sequence[Cut | None]] | None = None,
    limit: int = 40,
    gradients: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    process_group: Any = None,
    strides: Strides | None = None,
    aliases: bool = False,
    mesh: Sequence[int] | None = None,
) -> None:
    """Assert that `function(*inputs)` does the same when its tensors are sharded.

    Call it on every rank, with the same plain inputs; they are not changed. It compares results,
    the inputs after the call, and gradients: of the inputs that require them, or if none does, of
    all that can. It tries up to `limit` combinations of `sample_specs` and plain tensors, or else
    each item of `specs`, which has a spec, a Layout or None for each tensor in the inputs. With a
    `mesh`, such as (2, 2) on four ranks, the combinations are of `sample_layouts` instead.

    `strides` lays all the inputs out in memory in an unusual way. With `aliases`, each result must
    share memory with the same input as in dense torch, or else with none.
    """
    calls = Calls(function, inputs, process_group, strides, gradients, aliases)
    cases = calls.cases(specs, limit, mesh)
    expected = calls.observe_dense()
    for case in cases:
        try:
            flaw = _first_flaw(calls.observe(case), expected, rtol, atol)
        except MismatchError as error:  # every rank has it
            if not _unequal_inputs(calls.tensors, calls.group):
                raise
            flaw = str(error)
        calls.raise_together(flaw, case)


def assert_raises_like_dense(
    function: Callable[..., Any],
    *inputs: Any,
    specs: Iterable[Sequence[Cut | None]] | None = None,
    limit: int = 40,
    process_group: Any = None,
    strides: Strides | None = None,
    mesh: Sequence[int] | None = None,
) -> None:
    """Assert that `function(*inputs)` raises, and that it still does when its tensors are sharded.

    The errors need not be of one class. The options are those of `assert_equals_dense`.
    """
    calls = Calls(function, inputs, process_group, strides, gradients=False)
    cases = calls.cases(specs, limit, mesh)
    if (dense := calls.error((None,) * len(calls.tensors))) is None:
        raise AssertionError("the dense call does not raise, so there is no error to compare with")
    flaw = f"the call returns a result, but dense raises {type(dense).__name__}: {dense}"
    for case in cases:
        calls.raise_together("" if calls.error(case) else flaw, case)


class Calls:
    """Calls one function again and again, each time on new copies of its inputs."""

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: tuple[Any, ...],
        process_group: Any = None,
        strides: Strides | None = None,
        gradients: bool = True,
        aliases: bool = False,
    ) -> None:
        if strides not in (None, *get_args(Strides)):
            raise ValueError(f"strides must be None or one of {get_args(Strides)}, not {strides!r}")
        self.function, self.inputs, self.strides, self.aliases = function, inputs, strides, aliases
        self.group = shardplug.group_of(process_group)
        tensors = {name: x for name, x in _leaves(inputs, "inputs") if isinstance(x, Tensor)}
        if not tensors or any(type(x) not in _PLAIN for x in tensors.values()):
            raise TypeError("this assertion shards its inputs itself: pass it plain tensors")
        chosen = any(x.requires_grad for x in tensors.values())
        self.tracked = [
            gradients and (x.requires_grad if chosen else x.is_floating_point() or x.is_complex())
            for x in tensors.values()
        ]
        if strides == "expanded":
            tensors = {name: as_expanded(x) for name, x in tensors.items()}
        self.tensors = tensors
        #: The values to differentiate, and their dtypes, as the first dense call gave them.
        self.outputs: dict[str, torch.dtype] = {}

    def cases(
        self, specs: Iterable[Sequence[Any]] | None, limit: int, mesh: Sequence[int] | None
    ) -> list[Case]:
        """The cases that an assertion's `specs`, `limit` and `mesh` ask for."""
        shapes, mesh = [x.shape for x in self.tensors.values()], checked_mesh(mesh, self.group)
        if specs is None:
            specs = sample_cases(shapes, self.group, limit, mesh=mesh)
        cases = [*map(tuple, specs)]
        if not cases or any(len(case) != len(shapes) for case in cases):
            raise ValueError(f"there must be cases to try, each with {len(shapes)} specs or Nones")
        usable = [
            case for case in cases if not (self.strides and has_grid(case, shapes, self.group))
        ]
        if not usable or (specs is not None and len(usable) < len(cases)):
            raise ValueError("a tensor that is cut on several dims cannot be given other strides")
        return usable

    def observe_dense(self, convert: Callable[[Tensor], Tensor] | None = None) -> dict[str, Any]:
        """Observe the call on plain tensors. `convert` changes its inputs and output gradients."""
        seen = self.observe((None,) * len(self.tensors), convert)
        return {name: _snapshot(value) for name, value in seen.items()}

    def observe(
        self, case: Case, convert: Callable[[Tensor], Tensor] | None = None
    ) -> dict[str, Any]:
        """All that a call gives and does, as plain values under readable names."""
        try:
            with _forked_generators(self.tensors.values()):
                return self._observe(case, convert or (lambda x: x))
        except Exception as error:
            error.add_note(f"This was {self._where(case) if any(case) else 'the dense call.'}")
            raise

    def error(self, case: Case) -> Exception | None:
        """What the call raises, if anything."""
        sources = self._sources(case, lambda x: x)
        copies = [writable(x, self.strides) for x in sources.values()]
        try:
            with _forked_generators(self.tensors.values()):
                self._call(copies)
            for device in {x.device for x in copies if not x.is_meta}:
                torch.get_device_module(device).synchronize(device)  # for device-side assertions
        except CollectiveError:
            raise
        except Exception as error:
            return error
        return None

    def raise_together(self, flaw: str, case: Case) -> None:
        """A flaw may show on one rank alone. All raise, so that the group stays in step."""
        if self.group.all_reduce(torch.tensor([int(bool(flaw))], device="cpu")).item():
            flaws = self.group.exchange(flaw)
            rank, flaw = next(pair for pair in enumerate(flaws) if pair[1])
            hint = _unequal_inputs(self.tensors, self.group)
            if not hint and (right := [at for at, other in enumerate(flaws) if not other]):
                hint = f"\nThe ranks differ among themselves: {name_ranks(right)} saw no flaw."
            raise Difference(flaw, f"\nThis was rank {rank}, {self._where(case)}{hint}")

    def _where(self, case: Case) -> str:
        strides = f", {self.strides}" if self.strides else ""
        layouts = "".join(
            f"\n  {name}: {list(x.shape)}, {_describe(spec, x.shape, self.group)}{strides}"
            for (name, x), spec in zip(self.tensors.items(), case, strict=True)
        )
        return f"on {self.group.size} ranks, with{layouts}"

    def _sources(self, case: Case, convert: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        sources = {}
        for (name, x), spec, track in zip(self.tensors.items(), case, self.tracked, strict=True):
            x = convert(x.detach().clone())
            x = x if spec is None else sharded(x, spec, self.group)
            sources[name] = x.requires_grad_(track)
        return sources

    def _call(self, tensors: Iterable[Tensor]) -> Any:
        queue = iter(tensors)
        return self.function(*replace_tensors(self.inputs, lambda _: next(queue)))

    def _observe(self, case: Case, convert: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        sources = self._sources(case, convert)
        copies = {name: writable(x, self.strides) for name, x in sources.items()}
        after = {f"{name} after the call": x for name, x in copies.items()}
        histories = {name: x.grad_fn for name, x in after.items()}
        results = dict(_leaves(self._call(copies.values()), "result"))

        seen: dict[str, Any] = {}
        for name, value in (results | after).items():
            if isinstance(value, Tensor):
                seen[f"the shape of {name}"] = list(value.shape)
                seen[f"the dtype of {name}"] = value.dtype
                seen[f"requires_grad of {name}"] = value.requires_grad
                # An input that was written to is an output as well.
                if not any(case) and value.grad_fn is not histories.get(name):
                    self.outputs.setdefault(name, value.dtype)
                value = shardplug.full_tensor(value)
            seen[name] = value

        ends = [name for name in self.outputs if getattr(seen.get(name), "requires_grad", False)]
        if ends and (wanted := {name: x for name, x in sources.items() if x.requires_grad}):
            generator = torch.Generator().manual_seed(0)  # so that each call gets the same
            weights = [convert(_random(seen[name], self.outputs[name], generator)) for name in ends]
            seen |= _gradients([seen[name] for name in ends], wanted, weights)
        if self.aliases:
            tensors = {name: x for name, x in results.items() if isinstance(x, Tensor)}
            for name, source in aliased(tensors, copies).items():
                owner = f"shared with {source}" if source else "not shared with an input"
                seen[f"the memory of {name}"] = _UNKNOWN if source is None else owner
        return seen


def sharded(x: Tensor, cut: Cut, group: Group) -> Tensor:
    """A differentiable copy of a plain tensor, cut in this way. It is contiguous."""
    if isinstance(cut, MeshSpec | Layout):
        layout = cut.layout(x.shape, group) if isinstance(cut, MeshSpec) else cut
        return shardplug.reshard(x, layout.with_strides(None))
    if x.requires_grad:
        return shardplug.reshard(x, cut)
    return shardplug.shard_tensor(x, cut, None, group.process_group)


def _unequal_inputs(tensors: Mapping[str, Tensor], group: Group) -> str:
    """A line about the likeliest cause, if the test itself gave the ranks different values."""
    dense = {k: x for k, x in tensors.items() if x.layout is torch.strided and not x.is_meta}
    reports = group.exchange({name: checksum(x) for name, x in dense.items()})
    names = [name for name in dense if any(r[name] != reports[0][name] for r in reports)]
    return f"\nBut the ranks were given different values for {', '.join(names)}." if names else ""


def _random(like: Tensor, dense: torch.dtype, generator: torch.Generator) -> Tensor:
    """An output gradient. If dense's result is in half precision, its values are too."""
    dtype = dense if dense in HALVES else like.dtype
    values = torch.randn(like.shape, dtype=dtype, generator=generator, device="cpu")
    return values.to(like.device, like.dtype)


def _gradients(
    outputs: Sequence[Tensor], sources: Mapping[str, Tensor], weights: Sequence[Tensor]
) -> dict[str, Any]:
    """The gradient of each source, where `weights` are those of the outputs."""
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


def _cut(x: Tensor) -> object:
    return layout.bare if (layout := shardplug.layout_of(x)) else type(x)


def _first_flaw(
    found: dict[str, Any],
    expected: dict[str, Any],
    rtol: float | None = None,
    atol: float | None = None,
) -> str:
    """A sentence about the first observation that differs, or "" if none does."""
    for name in expected | found:
        ours, dense = found.get(name, "nothing"), expected.get(name, "nothing")
        if ours is _UNKNOWN or dense is _UNKNOWN:
            continue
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


def _describe(spec: Cut | None, shape: Sequence[int], group: Group) -> str:
    if spec is None:
        return "plain"
    if isinstance(spec, MeshSpec | Layout):
        layout = spec.layout(shape, group) if isinstance(spec, MeshSpec) else spec
        cuts = (f"dim {dim} over {list(x.group.ranks)}, {x}" for dim, x in layout.cuts)
        return "; ".join(cuts) or f"{layout} over {list(layout.group.ranks)}"
    layout = Layout.of(spec, shape, group)
    return f"dim {layout.dim}, {layout.split}" if layout.split else repr(spec)


def _forked_generators(tensors: Iterable[Tensor]) -> AbstractContextManager[Any]:
    """Puts back the states of the CPU's generator, and of those of the tensors' accelerators."""
    devices = list({x.device for x in tensors if x.device.type not in ("cpu", "meta")})
    return torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cpu")
