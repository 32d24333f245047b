"""Keeps `fully_shard` and `ZeroRedundancyOptimizer` off the ranks that already split a parameter.

Each of their ranks works on a chunk or a parameter of its own. Ranks that make different calls on
one sharded tensor would silently get pieces of each other's results.
"""

from collections.abc import Sequence

from torch import Tensor

from shardplug import _torch
from shardplug._tensor.sharded import layout_of


def _refuse_overlap(what: str, parameters: Sequence[Tensor], ranks: Sequence[int]) -> None:
    for layout in filter(None, map(layout_of, parameters)):
        if len(set(layout.group.ranks) & set(ranks)) > 1:
            raise RuntimeError(
                f"{what} over ranks {list(ranks)} cannot take a parameter that is already split "
                f"over ranks {list(layout.group.ranks)}. Leave such parameters out, or give it "
                "one rank from each replica"
            )


def install() -> None:
    """Wrap them, if they are ever imported."""
    _torch.before_partitioning(_refuse_overlap)
