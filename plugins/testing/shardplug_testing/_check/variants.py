"""Variants of a sample: the same call with other dtypes, strides or sizes, or made invalid."""

import contextlib
import functools
import itertools
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import get_args

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from shardplug import Implementation
from shardplug.rules import tensors_in, written
from shardplug_testing._check.samples import UNINITIALISED, Sample, prepared
from shardplug_testing._flaws import HALVES
from shardplug_testing._memory import Strides, as_expanded, writable

_LONG = 4000  # at values of 100, even a quarter of such a dim overflows float16 when summed
_LARGEST = 60_000  # the most elements that a lengthened input or result may have
_MOST = 3  # how many calls a kind of variant gives, where it could give many
_ANY_TIE = ("argsort", "kthvalue", "median", "mode", "msort", "nanmedian", "sort", "topk")
_LONG_KINDS = ("long float16 inputs", "long bfloat16 inputs")
# Parts of ops' names, and the variants on which their dense kernels read or write stray memory.
_UNSAFE = {
    "._fused_": ("mixed dtypes", "sliced inputs", "shapes that do not fit", *_LONG_KINDS),
    ".grid_sample": _LONG_KINDS,
}

_VALUES: dict[torch.dtype, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys((*HALVES, torch.float64), lambda x: x),
    torch.complex64: lambda x: torch.complex(x.float(), x.flatten().roll(1).view_as(x).float()),
    # Integers leave out 0, since dividing by it is an error. Sums of these overflow uint8.
    torch.int64: lambda x: x.round().where(x.round() != 0, 1),
    torch.uint8: lambda x: (x.abs() * 14 + 128).clamp(max=255),
    torch.bool: lambda x: x > 0,
}


def _cast(dtype: torch.dtype, op: Implementation, sample: Sample) -> Iterator[Sample]:
    """All the data in another dtype. Indices and masks beside floats keep theirs."""
    tensors, data = sample.tensors, _data(sample)
    if tensors[data[0]].dtype is dtype:
        return
    for at in data:
        tensors[at] = _VALUES[dtype](tensors[at].detach().real.double().nan_to_num()).to(dtype)
    found = studied(op, sample, tensors)
    results = set() if found.rejection else {x.dtype.to_real() for x in _results(op, found)}
    if dtype is torch.float64 and results & {torch.float32, *HALVES}:
        return  # the call names a coarser dtype, whose rounding would show in the gradients
    if dtype is torch.int64 and results and not any(each.is_floating_point for each in results):
        tensors[data[0]] += 2**25  # which an op that computes in float32 would round
        found = studied(op, sample, tensors)
    # Many kernels lack half precision on the CPU alone, so an op need not copy that refusal.
    if not (found.rejection and dtype in HALVES):
        yield found


def _mixed(op: Implementation, sample: Sample) -> Iterator[Sample]:
    """One operand in float64, which torch either promotes the others to or rejects."""
    for at in range(len(sample.tensors))[::-1][:2] if len(sample.tensors) > 1 else ():
        tensors = sample.tensors
        tensors[at] = tensors[at].detach().real.double()
        yield studied(op, sample, tensors)


def _strided(strides: Strides, op: Implementation, sample: Sample) -> Iterator[Sample]:
    expands = strides == "expanded"
    if expands and written(op.spellings[sample.spelling], *sample.inputs):
        return  # torch leaves the result undefined
    tensors = [as_expanded(x) if expands else x for x in sample.tensors]
    found = studied(op, replace(sample, strides=strides), tensors)
    # A view that is impossible must be refused. Other refusals are only a kernel's limits.
    if "view size is not compatible" in found.rejection:
        if any(x._base is not None for x in _results(op, sample)):
            yield found
    elif not found.rejection:
        with contextlib.suppress(AssertionError):  # some dense kernels misread unusual strides
            if not found.draws and op.name.rpartition(".")[2] not in UNINITIALISED:
                both = (_results(op, replace(found, strides=each)) for each in (strides, None))
                torch.testing.assert_close(*both, rtol=1e-3, atol=1e-3, equal_nan=True)
            yield found


def _long(dtype: torch.dtype, op: Implementation, sample: Sample) -> Iterator[Sample]:
    """Each dim of the first operand lengthened in turn, with values that are hard to sum."""
    tensors, data = [x.detach() for x in sample.tensors], _data(sample)
    first = data[0]
    if sample.draws or not tensors[first].is_floating_point():
        return
    tensors[first] = tensors[first].nan_to_num().abs() + (100 if dtype is torch.float16 else 0)
    tensors = [x.to(dtype) if at in data else x for at, x in enumerate(tensors)]

    def size(dims: Sequence[int | None], length: int) -> int:
        given = _lengthened(tensors, dims, length)
        results = _results(op, replace(sample, inputs=sample.holding(given)))
        # Each result takes a collective to compare, so their number counts as well.
        return max(x.numel() for x in (*results, *given)) * (len(results) // 8 + 1) ** 2

    for dim, length in list(enumerate(tensors[first].shape))[::-1][:_MOST]:
        # Another operand may have a dim that must stay as long as this one.
        options = [[*(d for d, n in enumerate(x.shape) if n == length), None] for x in tensors]
        choices = itertools.product(*options[:first], [dim], *options[first + 1 :])
        for dims in itertools.islice(choices, 64):
            try:
                short, longer = size(dims, 16), size(dims, 32)
            except Exception:
                continue
            if longer < 3 * short:  # a result that grows faster would exhaust the memory
                most = min(_LONG, 32 * _LARGEST // longer)
                found = studied(op, sample, _lengthened(tensors, dims, most))
                yield from () if found.rejection else [found]
                break


def _bad_dims(op: Implementation, sample: Sample) -> Iterator[Sample]:
    """Each int argument just past either end of the dims, if torch finds it out of range."""
    ndim = max(x.ndim for x in sample.tensors)
    leaves, structure = tree_flatten(sample.inputs, lambda x: type(x) not in (tuple, list, dict))
    for at in [at for at, leaf in enumerate(leaves) if type(leaf) is int]:
        for values in ((ndim, ndim + 1), (-ndim - 1, -ndim - 2)):
            changed = (structure.unflatten([*leaves[:at], n, *leaves[at + 1 :]]) for n in values)
            calls = (replace(sample, inputs=inputs) for inputs in changed)
            errors = (studied(op, call, call.tensors, valid=False) for call in calls)
            yield from itertools.islice((x for x in errors if "out of range" in x.rejection), 1)


def _bad_shapes(op: Implementation, sample: Sample) -> Iterator[Sample]:
    """One operand with one more slice or one more dim, if torch rejects that."""
    places = [(at, dim) for at, x in enumerate(sample.tensors) for dim in range(-1, x.ndim)]
    random.Random(0).shuffle(places)
    for at, dim in places:
        tensors = sample.tensors
        x = tensors[at].detach()
        if x.numel() and at not in sample.scalars:
            more = [x, x.narrow(dim, 0, 1)] if dim >= 0 else [x[None]] * 2
            tensors[at] = torch.cat(more, max(dim, 0))
            if (found := studied(op, sample, tensors, valid=False)).rejection:
                yield found


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


#: Each kind of variant, by the words that reports use for it. The plainest come first.
KINDS: dict[str, Callable[[Implementation, Sample], Iterator[Sample]]] = {
    **{f"{_name(dtype)} inputs": functools.partial(_cast, dtype) for dtype in _VALUES},
    "mixed dtypes": _mixed,
    **{f"{kind} inputs": functools.partial(_strided, kind) for kind in get_args(Strides)},
    **{f"long {_name(dtype)} inputs": functools.partial(_long, dtype) for dtype in HALVES},
    "a dim out of range": _bad_dims,
    "shapes that do not fit": _bad_shapes,
}


def of(op: Implementation, sample: Sample, kinds: Sequence[str]) -> list[Sample]:
    """The variants of these kinds. Making them runs dense kernels on input that may crash them."""
    found: list[Sample] = []
    for kind in kinds:
        if any(part in op.name and kind in unsafe for part, unsafe in _UNSAFE.items()):
            continue
        with contextlib.suppress(Exception):  # a made-up call may fail in any way
            found += itertools.islice(KINDS[kind](op, replace(sample, variant=kind)), _MOST)
    return found


def studied(
    op: Implementation, like: Sample, tensors: Sequence[Tensor], valid: bool = True
) -> Sample:
    """A call like another but on these tensors, with what dense torch makes of it.

    Without `valid`, only an error is of interest, so a call that has none is studied no further.
    """
    sample = replace(like, inputs=like.holding(x.detach() for x in tensors), rejection="")
    try:
        results = _results(op, sample)
    except Exception as error:
        return replace(sample, rejection=f"{type(error).__name__}: {error}")
    if not valid:
        return sample
    # A variant often has ties or infinities, where there is more than one right gradient.
    ties = bool(like.variant) and _has_open_ties(op, sample)
    tracked = not like.variant or (not ties and all(x.isfinite().all() for x in results))
    for x, old in zip(sample.tensors, like.tensors, strict=True):
        if x.is_floating_point() or x.is_complex():
            x.requires_grad_(tracked and old.requires_grad)
    found = prepared(op, like.spelling, sample.inputs)
    return replace(found, variant=like.variant, strides=like.strides, ties=ties)


def _has_open_ties(op: Implementation, sample: Sample) -> bool:
    """Whether the op has equal elements to pick from, and may pick any of them."""
    if op.name.rpartition(".")[2] not in _ANY_TIE or sample.inputs[1].get("stable"):
        return False
    values = sample.tensors[0].flatten().tolist()
    return len(set(values)) < len(values)


def rejected_alike(one: Sample, other: Sample) -> bool:
    """Whether dense torch takes both calls, or has the same objection to both."""
    first, second = (re.sub(r"[^A-Za-z]", "", x.rejection) for x in (one, other))
    return first == second


def _results(op: Implementation, sample: Sample) -> list[Tensor]:
    """The tensors that the dense call returns."""
    copies = (writable(x.detach().contiguous(), sample.strides) for x in sample.tensors)
    args, kwargs = sample.holding(copies)
    return [x.to_dense() for x in tensors_in(op.spellings[sample.spelling](*args, **kwargs))]


def _data(sample: Sample) -> list[int]:
    """The places of the tensors that hold the op's data, as opposed to indices and masks."""
    tensors = sample.tensors
    main = next((x for x in tensors if x.is_floating_point() or x.is_complex()), tensors[0])
    return [at for at, x in enumerate(tensors) if x.dtype is main.dtype]


def _lengthened(tensors: Sequence[Tensor], dims: Sequence[int | None], length: int) -> list[Tensor]:
    """Copies of the tensors, each repeated along its dim, if it has one, up to this length."""
    return [
        x.clone() if dim is None else x.index_select(dim, torch.arange(length) % x.shape[dim])
        for x, dim in zip(tensors, dims, strict=True)
    ]
