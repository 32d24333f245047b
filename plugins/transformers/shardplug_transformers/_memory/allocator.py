"""Estimates the freed memory that glibc's `malloc` keeps on a CPU rank.

It maps a large block by itself, and unmaps it when it is freed. Smaller ones come from a heap,
which seldom shrinks, and in which the gaps between blocks in use go to waste.
"""

import os
from collections.abc import Collection

from shardplug_transformers._memory.recorder import Allocation, peak_of

#: The variable that fixes the size from which glibc maps a block.
THRESHOLD = "MALLOC_MMAP_THRESHOLD_"
# Without it, that size rises to this as mapped blocks are freed.
_HIGHEST_THRESHOLD = 32 * 2**20
# The heap's size over the peak of its tensors. Where the gaps fall differs from run to run, so this
# is a round figure fitted to benchmarks/predicted_memory.py, in which it mostly is 1.5 to 2.5.
_HEAP_GROWTH = 2


def freed_but_kept(allocations: Collection[Allocation]) -> int:
    """The bytes by which the process's peak exceeds that of these tensors."""
    setting = os.environ.get(THRESHOLD, "")
    threshold = int(setting) if setting.isdecimal() else _HIGHEST_THRESHOLD
    in_heap = peak_of(each for each in allocations if each.nbytes < threshold)
    mapped = peak_of(each for each in allocations if each.nbytes >= threshold)
    return in_heap * _HEAP_GROWTH + mapped - peak_of(allocations)
