"""Calls of an op that dense torch accepts, from torch's OpInfo database or from the plugin."""

import contextlib
import functools
import inspect
import itertools
import random
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardplug import Implementation, Plugin, op_name
from shardplug.errors import PluginError
from shardplug.rules import composite, map_tensors, tensors_in
from shardplug_testing._calls import to_differentiate
from shardplug_testing._memory import Strides

#: Positional and keyword arguments.
Inputs = tuple[tuple[Any, ...], dict[str, Any]]
#: An OpInfo entry, and one set of its arguments.
_Offer = tuple[Any, Inputs]

#: Ops whose results are uninitialised, so that only their shapes and dtypes can be compared.
UNINITIALISED = ("empty_like", "new_empty", "new_empty_strided")
_DTYPES = (torch.float32, torch.int64, torch.complex64)
_LARGEST = 20_000  # the most elements that a sample from OpInfo may have


@dataclass(frozen=True)
class Sample:
    """One call of an op. Its tensors require gradients only where dense torch computes them."""

    spelling: int
    """An index into the op's spellings."""
    inputs: Inputs
    draws: bool = False
    """Whether the dense call uses the random generator."""
    scalars: tuple[int, ...] = ()
    """The indices of the tensors that torch reads as numbers, so that they must stay plain."""
    variant: str = ""
    """For a variant of another sample, its key in `variants.KINDS`."""
    strides: Strides | None = None
    """How its tensors are to be laid out in memory. `inputs` has only their values."""
    rejection: str = ""
    """The error that dense torch raises, if the call is invalid."""
    ties: bool = False
    """Whether the op picks among equal elements in an order that torch leaves unspecified."""
    device: str = "cpu"
    """Where the ranks put its tensors. `inputs` are on the CPU until then."""
    on_host: int | None = None
    """The index of a tensor that stays on the CPU all the same."""

    @property
    def tensors(self) -> list[Tensor]:
        return list(tensors_in(self.inputs))

    @property
    def is_tracked(self) -> bool:
        return any(x.requires_grad for x in self.tensors)

    def holding(self, tensors: Iterable[Any]) -> Inputs:
        """The same arguments, with these tensors in place of its own."""
        queue = iter(tensors)
        return map_tensors(lambda _: next(queue), self.inputs)


@functools.cache
def database() -> list[Any]:
    """OpInfo's entries. Importing them takes seconds, and changes torch's global settings."""
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal import common_methods_invocations as module
    # This wrapper restores the generator, which would hide that a call draws random numbers.
    mock.patch.object(module, "wrapper_set_seed", lambda op, *a, **k: op(*a, **k)).start()
    return module.op_db


def entry_samples(entry: Any, dtype: torch.dtype, seed: int) -> list[Any]:
    """An entry's `SampleInput`s, the same each time."""
    torch.manual_seed(seed)
    tracked = entry.supports_autograd and (dtype.is_floating_point or dtype.is_complex)
    return list(entry.sample_inputs("cpu", dtype, tracked, set_seed=False))


def inputs_of(given: Any) -> Inputs:
    """The arguments in a `SampleInput`."""
    return (given.input, *given.args), given.kwargs


def own_copy(x: Tensor) -> Tensor:
    """A contiguous copy, as `shard_tensor` makes, since `view` and `as_strided` depend on that."""
    options = {"memory_format": torch.contiguous_format} if x.layout is torch.strided else {}
    return x.detach().clone(**options).requires_grad_(x.requires_grad)


def placed(inputs: Inputs, device: str, on_host: int | None = None) -> Inputs:
    """The arguments with their tensors on a device, except for the one at the index `on_host`."""
    places = itertools.count()

    def place(x: Tensor) -> Tensor:
        stays = next(places) == on_host
        return x if stays else x.detach().to(device).requires_grad_(x.requires_grad)

    return map_tensors(place, inputs)


def doubled(x: Tensor) -> Tensor:
    """`x` in double precision, where a difference that comes from rounding vanishes."""
    wider = {torch.float32: torch.float64, torch.complex64: torch.complex128}.get(x.dtype)
    return x.detach().to(wider).requires_grad_(x.requires_grad) if wider else x


def draws(function: Callable[..., Any], inputs: Inputs) -> bool:
    """Whether the dense call uses the generator. Raises what the call raises."""
    state = torch.get_rng_state()
    args, kwargs = map_tensors(torch.clone, inputs)
    function(*args, **kwargs)
    return not torch.equal(state, torch.get_rng_state())


def prepared(op: Implementation, spelling: int, inputs: Inputs) -> Sample:
    """Make a Sample by studying the dense call on these arguments. Raises what that call does."""
    function, sample = op.spellings[spelling], Sample(spelling, map_tensors(own_copy, inputs))
    tensors = sample.tensors
    if not tensors or any(x.layout is not torch.strided or x.is_nested for x in tensors):
        raise ValueError("its arguments must hold a tensor, and only dense ones")
    wanted = [x for x in tensors if x.requires_grad]
    for x in tensors:
        x.requires_grad_(False)
    zero_dim = [at for at, x in enumerate(tensors) if not x.ndim]
    scalars = tuple(at for at in zero_dim if _is_read_as_number(op, sample, at))
    sample = replace(sample, draws=draws(function, sample.inputs), scalars=scalars)
    args, kwargs = sample.holding(copies := [x.clone() for x in tensors])
    function(*args, **kwargs)
    if any(x.numel() != copy.numel() for x, copy in zip(tensors, copies, strict=True)):
        raise ValueError("it resizes an argument, which a sharded tensor cannot follow")
    found = _differentiable(function, sample, wanted)
    if found is None:  # some tensor may not require a gradient, such as batch norm's running mean
        found = [x for x in wanted if _differentiable(function, sample, [x])]
    for x in found:
        x.requires_grad_()
    return sample


def _is_read_as_number(op: Implementation, sample: Sample, at: int) -> bool:
    """Whether torch takes this tensor's value without telling a subclass of the call."""
    heard = []

    class Listener(Tensor):
        @classmethod
        def __torch_function__(
            cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            heard.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    tensors = [x.clone() for x in sample.tensors]
    tensors[at] = tensors[at].as_subclass(Listener)
    args, kwargs = sample.holding(tensors)
    op.spellings[sample.spelling](*args, **kwargs)
    return not any(func in op.spellings for func in heard)


def _differentiable(function: Any, sample: Sample, wanted: list[Tensor]) -> list[Tensor] | None:
    """The tensors in `wanted` that get a gradient, or None if asking for all of them raises."""
    leaves = {x: x.detach().requires_grad_() for x in wanted}
    args, kwargs = map_tensors(lambda x: leaves.get(x, x).clone(), sample.inputs)
    before = {x: x.grad_fn for x in tensors_in((args, kwargs))}
    try:
        results = list(tensors_in(function(*args, **kwargs))) if wanted else []
        results += [x for x, history in before.items() if x.grad_fn is not history]
        if not (ends := [x for x in results if x.requires_grad]):
            return []
        seeds = [torch.randn(x.shape, dtype=x.dtype) for x in ends]
        grads = torch.autograd.grad(ends, list(leaves.values()), seeds, allow_unused=True)
    except Exception:
        return None
    return [x for x, grad in zip(wanted, grads, strict=True) if grad is not None]


def given_calls(plugin: Plugin) -> list[functools.partial[object]]:
    """The calls that the plugin's `shardplug_samples` gives. Raises if any is invalid."""
    hook = plugin.hooks.get("shardplug_samples")
    torch.manual_seed(0)
    try:
        calls = list(hook() or ()) if hook else []
    except Exception as error:
        raise PluginError(None, f"shardplug_samples raised {error!r}") from error
    known = {spelling for op in plugin.implementations for spelling in op.spellings}
    for call in calls:
        if not isinstance(call, functools.partial):
            form = "functools.partial(op, *args, **kwargs)"
            raise PluginError(None, f"shardplug_samples gives calls as {form}, not {call!r}")
        if call.func not in known:
            name = op_name(call.func)
            raise PluginError(None, f"shardplug_samples has {name}, which is not one of its ops")
    return calls


def from_plugin(op: Implementation, calls: Iterable[functools.partial[Any]]) -> list[Sample]:
    """The samples of `op` among the plugin's calls. Raises if dense torch rejects one."""
    found = []
    try:
        for call in (call for call in calls if call.func in op.spellings):
            inputs = map_tensors(own_copy, (call.args, call.keywords))
            tensors = list(tensors_in(inputs))
            for x, tracked in zip(tensors, to_differentiate(tensors), strict=True):
                x.requires_grad_(tracked)
            found.append(prepared(op, op.spellings.index(call.func), inputs))
    except Exception as error:
        raise PluginError(None, f"dense torch rejects the plugin's sample: {error!r}") from error
    return found


def from_opinfo(op: Implementation) -> tuple[Iterator[Sample], Iterator[Sample]]:
    """OpInfo's samples for `op`: those whose first tensor can be split, and then the others."""
    is_torchs = op.name.startswith("torch.") and not re.match(r"torch\.ops\.(?!aten\.)", op.name)
    entries = _entries_for(op.name) if is_torchs else []
    for dtype in _DTYPES:
        offers = [(entry, inputs) for entry in entries for inputs in _entry_inputs(entry, dtype)]
        large, small = (_usable(op, group) for group in _large_and_small(offers))
        if first := next(large, None):
            return itertools.chain([first], large), small
        if first := next(small, None):
            return iter(()), itertools.chain([first], small)
    return iter(()), iter(())


def _usable(op: Implementation, offers: list[_Offer]) -> Iterator[Sample]:
    """The offers that dense torch accepts. Every third tries the op's method form first."""
    count = 0
    for entry, inputs in offers:
        arguments = _arguments_for(op, entry, inputs)
        for spelling in [1, 0] if count % 3 == 1 else [0, 1]:
            try:
                sample = prepared(op, spelling, arguments)
            except Exception:  # also if there is no second spelling
                continue
            count += 1
            yield sample
            break


def _arguments_for(op: Implementation, entry: Any, inputs: Inputs) -> Inputs:
    """An entry's arguments, as `op` would take them."""
    if op.name.startswith("torch._foreach_"):
        args = [[x, x.clone()] if isinstance(x, Tensor) else x for x in inputs[0]]
        return tuple(args), inputs[1]
    if entry.op in op.spellings:
        return inputs
    # The entry may be a wrapper that takes other arguments, or a function that calls `op`.
    args, kwargs = map_tensors(torch.clone, inputs)
    with contextlib.suppress(Exception), _Recorder(op.spellings) as recorder:
        entry.op(*args, **kwargs)
    return recorder.calls[0] if recorder.calls else inputs


class _Recorder(TorchFunctionMode):
    """Keeps the arguments of each call of an op, also from inside `torch.nn.functional`."""

    def __init__(self, spellings: Sequence[Any]) -> None:
        self.spellings = spellings
        self.calls: list[Inputs] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self.spellings:
            self.calls.append(map_tensors(own_copy, (args, kwargs)))
        elif inspect.isfunction(func) and func.__module__ == "torch.nn.functional":
            with self:  # run the function's own body, and so hear of the ops that it calls
                return composite(func)(types, args, kwargs, None)
        return func(*args, **kwargs)


def _entries_for(name: str) -> list[Any]:
    """OpInfo's entries for this op, or else for a related one, such as `add` for `add_`."""
    path = name.removeprefix("torch.").removeprefix("Tensor.").removeprefix("_foreach_")
    last = path.rpartition(".")[2]
    stem = re.sub(r"^(_|native_|unsafe_)|_(with_indices|nd|loss)$", "", last.removesuffix("_"))
    exact, loose = _index()
    found = exact.get(path) or exact.get(path.removesuffix("_"))
    return found or loose.get(last.removesuffix("_")) or loose.get(stem, [])


@functools.cache
def _index() -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
    """OpInfo's entries by their whole names, and by the last parts of those."""
    exact, loose = defaultdict(list), defaultdict(list)
    for entry in database():
        for name in (entry.name, *(alias.name for alias in entry.aliases)):
            exact[name].append(entry)
            if not name.startswith(("masked.", "sparse.")):
                loose[name.rpartition(".")[2]].append(entry)
    return exact, loose


def _entry_inputs(entry: Any, dtype: torch.dtype) -> Iterator[Inputs]:
    if dtype in entry.supported_dtypes("cpu"):
        for inputs in map(inputs_of, entry_samples(entry, dtype, 0)):
            if sum(x.numel() for x in tensors_in(inputs)) <= _LARGEST:
                yield inputs


def _large_and_small(offers: list[_Offer]) -> tuple[list[_Offer], list[_Offer]]:
    """The offers whose first tensor can be split, and the others. Overloads alternate in each."""
    random.Random(0).shuffle(offers)
    large: dict[str, list[_Offer]] = defaultdict(list)
    small: dict[str, list[_Offer]] = defaultdict(list)
    for entry, (args, kwargs) in offers:
        values = [*enumerate(args), *kwargs.items()]
        form = repr([(at, v if isinstance(v, bool | str) else type(v)) for at, v in values])
        first = next(tensors_in((args, kwargs)), None)
        by_form = small if first is None or first.numel() <= 1 else large
        by_form[form].append((entry, (args, kwargs)))
    return _in_turn(large.values()), _in_turn(small.values())


def _in_turn(lists: Iterable[list[_Offer]]) -> list[_Offer]:
    return [offer for turn in itertools.zip_longest(*lists) for offer in turn if offer]
