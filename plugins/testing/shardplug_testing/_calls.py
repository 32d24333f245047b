"""Calls a function with its tensors cut in one way after another, and notes all that it does."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, get_args

import torch
from torch import Tensor

import shardplug
from shardplug import Group, Layout, checksum
from shardplug.errors import CollectiveError
from shardplug.rules import replace_tensors
from shardplug_testing._flaws import HALVES, UNKNOWN, Difference, named_leaves, snapshot
from shardplug_testing._memory import Strides, aliased, as_expanded, writable
from shardplug_testing._mesh import MeshSpec, checked_mesh
from shardplug_testing._report import name_ranks
from shardplug_testing._sweep import Case, Cut, has_grid, sample_cases

_PLAIN = (Tensor, torch.nn.Parameter)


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
        tensors = {name: x for name, x in named_leaves(inputs, "inputs") if isinstance(x, Tensor)}
        if not tensors or any(type(x) not in _PLAIN for x in tensors.values()):
            raise TypeError("this assertion shards its inputs itself: pass it plain tensors")
        self.tracked = [gradients and each for each in to_differentiate(tensors.values())]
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
        return {name: snapshot(value) for name, value in seen.items()}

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
            hint = self.unequal_inputs()
            if not hint and (right := [at for at, other in enumerate(flaws) if not other]):
                hint = f"\nThe ranks differ among themselves: {name_ranks(right)} saw no flaw."
            raise Difference(flaw, f"\nThis was rank {rank}, {self._where(case)}{hint}")

    def unequal_inputs(self) -> str:
        """A line about the likeliest cause, if the test itself gave the ranks different values."""
        dense = {
            k: x for k, x in self.tensors.items() if x.layout is torch.strided and not x.is_meta
        }
        sums = self.group.exchange({name: checksum(x) for name, x in dense.items()})
        names = ", ".join(name for name in dense if any(r[name] != sums[0][name] for r in sums))
        return f"\nBut the ranks were given different values for {names}." if names else ""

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
        results = dict(named_leaves(self._call(copies.values()), "result"))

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
                seen[f"the memory of {name}"] = UNKNOWN if source is None else owner
        return seen


def to_differentiate(tensors: Collection[Tensor]) -> list[bool]:
    """Which inputs get gradients: those that require one, or if none does, all that can."""
    wanted = [x.requires_grad for x in tensors]
    return wanted if any(wanted) else [x.is_floating_point() or x.is_complex() for x in tensors]


def sharded(x: Tensor, cut: Cut, group: Group) -> Tensor:
    """A differentiable copy of a plain tensor, cut in this way. It is contiguous."""
    if isinstance(cut, MeshSpec | Layout):
        layout = cut.layout(x.shape, group) if isinstance(cut, MeshSpec) else cut
        return shardplug.reshard(x, layout.with_strides(None))
    if x.requires_grad:
        return shardplug.reshard(x, cut)
    return shardplug.shard_tensor(x, cut, None, group.process_group)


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


def _cut(x: Tensor) -> object:
    return layout.bare if (layout := shardplug.layout_of(x)) else type(x)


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
