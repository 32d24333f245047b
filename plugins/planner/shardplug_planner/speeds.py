"""Measures how fast each rank multiplies matrices."""

import time
from typing import Any

import torch

import shardplug


def measure_speeds(
    process_group: Any = None,
    *,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    seconds: float = 0.5,
) -> list[float]:
    """Each rank's speed as a fraction of the fastest's, for `auto_plan`'s `speed_per_rank`.

    All ranks call it and get the same list. They multiply matrices at the same time for about
    `seconds`, each on its own `device`, so ranks that share a core or a card slow each other.
    """
    group = shardplug.group_of(process_group)
    with group.agreeing("measure_speeds"):
        if (
            isinstance(seconds, bool)
            or not isinstance(seconds, int | float)
            or not 0 < seconds < 60
        ):
            raise ValueError(f"seconds must be a number between 0 and 60, not {seconds!r}")
        size = 512 if torch.device(device).type == "cpu" else 4096
        x = torch.full((size, size), 1 / size, dtype=dtype, device=device)
        (x @ x)[0, 0].item()  # the first call loads the kernel
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds or not count:
        (x @ x)[0, 0].item()  # reading a value waits for the device
        count += 1
    rates: list[float] = group.exchange(count * size**3 / elapsed)
    return [rate / max(rates) for rate in rates]
