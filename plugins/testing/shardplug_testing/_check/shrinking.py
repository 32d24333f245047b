"""Makes a failing case as small as it can be, so that its cause is easier to see."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from shardplug.errors import PluginError
from shardplug_testing._check.runner import Failure, OpRunner

_DEPTH = 6  # the depth at which every kind of cut is tried
# How many tries shrinking gets. After an error the ranks have to restart, and a hang is waited out.
_TRIES = {"differs": 80, "raises": 8, "hangs": 0}


def shrunk(runner: OpRunner, failure: Failure) -> Failure:
    """Move to fewer ranks or a smaller sample for as long as that fails in the same way."""
    tries = _TRIES[failure.kind]
    while tries:
        less = [] if failure.on_mesh else [size for size in runner.pools if size < failure.size]
        fewer = ((failure.sample, size) for size in less)
        simpler = _simpler([x.detach() for x in failure.sample.tensors])
        samples = (runner.with_tensors(failure.sample, tensors) for tensors in simpler)
        smaller = ((sample, failure.size) for sample in samples if sample)
        for sample, size in itertools.islice(itertools.chain(fewer, smaller), tries):
            tries -= 1
            try:
                runner.run(sample, runner.cases(sample, size, _DEPTH, 0, failure.on_mesh), size)
            except PluginError:  # the plugin has no spec for the new shapes
                continue
            except Failure as found:
                if found.symptom == failure.symptom:
                    # These ranks may have cached the case already, but a new process has not.
                    failure = replace(found, calls=max(found.calls, failure.calls))
                    break
        else:
            break
    return failure


def _simpler(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """The tensors with fewer dims, shorter dims or rounder values."""
    most = max(x.ndim for x in tensors)
    for dim in range(most if most > 1 else 0):
        if all(x.shape[dim] for x in tensors if x.ndim == most):
            yield [x.select(dim, 0) if x.ndim == most else x for x in tensors]
    # Dims of one length may have to agree, so they are cut together first.
    dims = [(at, dim) for at, x in enumerate(tensors) for dim in range(x.ndim)]
    for length in sorted({n for x in tensors for n in x.shape if n > 1}, reverse=True):
        alike = [(at, dim) for at, dim in dims if tensors[at].shape[dim] == length]
        for chosen in [alike, *([pair] for pair in alike if len(alike) > 1)]:
            for new in dict.fromkeys([1, (length + 1) // 2, length - 1][: 2 if length > 32 else 3]):
                cut = list(tensors)
                for at, dim in chosen:
                    cut[at] = cut[at].narrow(dim, 0, new)
                yield cut
                if any(x.dtype is torch.int64 and (x >= new).any() for x in cut):  # indices
                    yield [x % new if x.dtype is torch.int64 else x for x in cut]
    if any(x.numel() > 100 and (x != x.flatten()[0]).any() for x in tensors):
        yield [x.flatten()[0].expand_as(x).clone() if x.numel() > 100 else x for x in tensors]
    for digits in (0, 2):
        rounded = [x.round(decimals=digits) + 0 if x.is_floating_point() else x for x in tensors]
        if not all(map(_same, rounded, tensors)):
            yield rounded


def _same(one: Tensor, other: Tensor) -> bool:
    return bool(torch.isclose(one, other, rtol=0, atol=0, equal_nan=True).all())
