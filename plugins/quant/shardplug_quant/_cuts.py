"""From the cuts of a dense weight to those of its integers and scales."""

import itertools
from collections.abc import Mapping, Sequence

from torch import nn

from shardplug import Layout, Split


def aligned(
    root: nn.Module, layouts: Mapping[str, Layout], multiples: Mapping[str, int]
) -> dict[str, Layout]:
    """The layouts, by path, with the columns of some weights cut at the nearest `multiples`.

    Rows that were cut like those columns most likely feed them, so they move too, and no
    activations have to be sent. The rows of attention stay, since they are cut between heads.
    """
    moved: dict[Split, Split] = {}
    for path, multiple in multiples.items():
        if not layouts[path].cuts:
            raise ValueError(
                f"{path!r} is cut into a grid of boxes, and a quantized weight can be cut only by "
                "rows or by columns. Give it such a spec"
            )
        moved |= {old: _rounded(old, multiple) for dim, old in layouts[path].cuts if dim == 1}

    def recut(path: str, dim: int, split: Split) -> tuple[int, Split]:
        if dim == 1:
            return dim, _rounded(split, multiples.get(path, 1))
        follows = dim == 0 and split in moved and not _has_heads(root, path)
        return dim, moved[split] if follows else split

    result = dict(layouts)
    for path, layout in layouts.items():
        cuts = tuple(recut(path, *cut) for cut in layout.cuts)
        if cuts != layout.cuts and (new := Layout.from_cuts(layout.shape, cuts)):
            result[path] = new.with_roles(layout.roles)
    return result


def scaled(layout: Layout, shape: Sequence[int]) -> Layout | None:
    """A weight's layout, for integers or scales of this shape. A lone column is not cut."""
    cuts = [
        (dim, split.scaled(shape[dim], layout.shape[dim]))
        for dim, split in layout.cuts
        if dim == 0 or shape[1] > 1
    ]
    new = Layout.from_cuts(shape, cuts)  # type: ignore[arg-type]
    return new and new.with_roles(layout.roles)


def _rounded(split: Split, multiple: int) -> Split:
    sizes, owners = zip(*split.runs(), strict=True) if split.length else ((), ())
    ends = [(end + multiple // 2) // multiple * multiple for end in itertools.accumulate(sizes)]
    sizes = tuple(end - start for start, end in itertools.pairwise([0, *ends]))
    return Split(list(zip(sizes, owners, strict=True)), split.group) if multiple > 1 else split


def _has_heads(root: nn.Module, path: str) -> bool:
    """Whether the parent of a parameter's layer has a number such as `head_dim` or `num_heads`."""
    parent = root.get_submodule(".".join(path.split(".")[:-2]))
    return any("head" in name and type(value) is int for name, value in vars(parent).items())
