"""The entries of torch's OpInfo database, and the samples of each that can be compared.

Importing the database takes seconds and changes torch's global settings, so only ranks do it.
"""

import contextlib
import functools
import random
from dataclasses import dataclass, replace
from typing import Any

import torch

from shardplug import rules
from shardplug_testing._check import samples as shared

RANDOM = "The result is random"
NO_INPUT = "No input is a dense tensor with a dim to split"
DENSE_FAILS = "Dense torch cannot run it on the CPU with an input that owns its memory"
LEFT_OUT = {
    **dict.fromkeys(shared.UNINITIALISED, "The result is uninitialised"),
    # These have samples that draw nothing, such as p=0, but those would prove little.
    **{
        f"nn.functional.{name}": RANDOM
        for name in ("dropout", "dropout2d", "dropout3d", "alpha_dropout", "rrelu")
    },
}


@dataclass
class Sample:
    """One call that has a fixed answer."""

    number: int
    variant: str
    function: Any
    inputs: tuple
    """The positional arguments, and the keyword arguments."""
    gauge: Any
    """OpInfo's function of the result that has a defined gradient, or None to compare none."""

    @property
    def tensors(self):
        return list(rules.tensors_in(self.inputs))

    def call(self, args, kwargs):
        return self.function(*args, **kwargs)

    def __str__(self):
        def shown(x):
            return _Text(f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}")

        args, kwargs = rules.map_tensors(shown, self.inputs)
        words = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
        return f"sample {self.number}, {self.variant}({', '.join(words)})"


class _Text(str):
    __repr__ = str.__str__


@functools.cache
def database():
    """The float32 entries by name."""
    return {
        op.full_name: op for op in shared.database() if torch.float32 in op.supported_dtypes("cpu")
    }


def names():
    return sorted(database())


def choose(name, count, seed):
    """Up to `count` samples, then a few of the other spellings. Or else why there are none."""
    if name in LEFT_OUT:
        return LEFT_OUT[name]
    op = database()[name]
    given = shared.entry_samples(op, torch.float32, seed)
    samples = [(number, s) for number, s in enumerate(given) if _is_dense(s)]
    if not any(_first(s).ndim for _, s in samples):
        return NO_INPUT
    random.Random(f"{name} {seed}").shuffle(samples)
    # Most samples should have something to split. A few empty and 0-dim ones follow.
    large = [pair for pair in samples if _first(pair[1]).numel() > 1]
    small = [pair for pair in samples if _first(pair[1]).numel() <= 1]
    reasons, few = set(), max(count // 3, 1)

    def usable(pairs, variant, function, limit):
        found = []
        for number, given in pairs if function else ():
            inputs = rules.map_tensors(shared.own_copy, shared.inputs_of(given))
            sample = Sample(number, variant, function, inputs, given.output_process_fn_grad)
            if reason := _why_not(sample):
                reasons.add(reason)
            else:
                found.append(sample)
            if len(found) == limit:
                break
        return found

    chosen = usable(large, "op", op.op, count)
    if not chosen and RANDOM in reasons:
        return RANDOM
    chosen += usable(small, "op", op.op, few)
    if not any(sample.tensors[0].ndim for sample in chosen):
        return RANDOM if RANDOM in reasons else DENSE_FAILS
    chosen += usable(large, "in-place", op.inplace_variant, few)
    return chosen + usable(large[::-1], "method", op.method_variant, 1)


def on_device(samples, device):
    """The samples that dense torch runs on a device, also with each operand left on the host."""
    for sample in samples:
        count = len(sample.tensors) if sample.variant == "op" else 0
        for at in [None, *range(min(count, 4) if count > 1 else 0)]:
            variant = sample.variant if at is None else f"{sample.variant} with {at} on the host"
            with contextlib.suppress(Exception):
                moved = replace(sample, inputs=shared.placed(sample.inputs, device, at))
                moved.call(*rules.map_tensors(torch.clone, moved.inputs))
                yield replace(moved, variant=variant)


def _tensors(given):
    return list(rules.tensors_in(shared.inputs_of(given)))


def _first(given):
    return _tensors(given)[0]


def _is_dense(given):
    return _tensors(given) and _first(given).layout is torch.strided


def _why_not(sample):
    with contextlib.suppress(Exception):
        return RANDOM if shared.draws(sample.function, sample.inputs) else None
    return DENSE_FAILS
