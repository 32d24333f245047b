"""Reads numbers from a device for many tables at once, so that the host waits only once.

Work whose sizes depend on the ids is written for one table, as a generator. Where it needs numbers
from the device, it yields an int64 vector, and is sent that vector as a list.
"""

import itertools
from collections.abc import Generator, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

_T = TypeVar("_T")
Reading = Generator[Tensor, list[int], _T]


def together(readings: Iterable[Reading[_T]]) -> list[_T]:
    """Run the generators side by side, and return their results."""
    jobs = list(readings)
    results: list[Any] = [None] * len(jobs)
    answers: dict[int, Any] = dict.fromkeys(range(len(jobs)))
    while True:
        asked: dict[int, Tensor] = {}
        for at, answer in answers.items():
            try:
                asked[at] = jobs[at].send(answer)
            except StopIteration as stop:
                results[at] = stop.value
        if not asked:
            return results
        numbers = iter(torch.cat(list(asked.values())).tolist())
        answers = {at: list(itertools.islice(numbers, len(x))) for at, x in asked.items()}
