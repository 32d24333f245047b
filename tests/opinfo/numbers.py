"""Samples that pass their numbers as 0-dim tensors or NumPy scalars, and repeat with others.

A decision that was cached without a number's value gives a wrong result in the later calls.
"""

import contextlib
import dataclasses
import itertools

import numpy as np
import torch

from shardplug import rules

FORMS = {
    "tensors": lambda number: torch.tensor(np.array(number)),
    "NumPy scalars": lambda number: np.array(number)[()],
}
MOST_CHANGES = 3
# These kernels trust such numbers, and may return stray memory if one is changed.
UNCHECKED = (
    "as_strided",
    "grid_sampler",
    "native_",
    "_native_",
    "_batch_norm",
    "_upsample",
    "torch.ops.",
)


def variants(name, sample):
    """The sample in each form in which dense torch takes some of its numbers."""
    numbers = _numbers(sample.inputs)
    for form, convert in FORMS.items():
        places = []
        for at in range(len(numbers)):
            if _runs(sample, convert, [*places, at], {}):
                places.append(at)
        if not places:
            continue
        changes = [] if name.startswith(UNCHECKED) else _changes(sample, convert, places, numbers)
        # The first call is decided, and the later ones come from the cache.
        yield _repeated(sample, form, convert, places, [{}, {}, *changes])


def _changes(sample, convert, places, numbers):
    def others(number):
        return [not number] if type(number) is bool else [number + 1, number - 1]

    options = ([{at: other} for other in others(numbers[at])] for at in places)
    valid = (next((c for c in some if _runs(sample, convert, places, c)), None) for some in options)
    return list(itertools.islice(filter(None, valid), MOST_CHANGES))


def _repeated(sample, form, convert, places, changes):
    def function(*args, **kwargs):
        calls = (_replaced((args, kwargs), convert, places, change) for change in changes)
        return [sample.call(*call) for call in calls]

    variant = f"numbers {places} as {form} and changed by {changes[2:]} in op"
    return dataclasses.replace(sample, variant=variant, function=function, gauge=None)


def _runs(sample, convert, places, change):
    """Whether dense torch takes the call, and gives a fixed answer."""
    with contextlib.suppress(Exception), torch.no_grad():
        inputs = rules.map_tensors(torch.clone, sample.inputs)
        state = torch.get_rng_state()
        sample.call(*_replaced(inputs, convert, places, change))
        return torch.equal(state, torch.get_rng_state())
    return False


def _replaced(inputs, convert, places, change):
    count = itertools.count()

    def replace(number):
        at = next(count)
        return convert(change.get(at, number)) if at in places else number

    return _map_numbers(replace, inputs)


def _numbers(inputs):
    found = []
    _map_numbers(lambda number: found.append(number) or number, inputs)
    return found


def _map_numbers(function, value):
    if type(value) in (int, float, bool):
        return function(value)
    if type(value) is slice:
        return slice(*_map_numbers(function, (value.start, value.stop, value.step)))
    if type(value) is dict:
        return {name: _map_numbers(function, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_map_numbers(function, item) for item in value]
        return items if type(value) is list else tuple(items)
    return value
