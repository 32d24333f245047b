"""`_grouped_mm`, the product by which a mixture of experts runs all its experts at once."""

import itertools
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from shardplug import Layout, PartialTensor, Split, from_layout, full_tensor, layout_of, to_local
from shardplug.rules import Dims
from shardplug_ops._family import Family

family = Family()


def _grouped(
    a: Tensor, b: Tensor, offs: Tensor, bias: None = None, out_dtype: Any = None
) -> Tensor:
    """The kernel takes only rows that are multiples of 16 bytes, which a shard's need not be."""
    if all(size and size * b.itemsize % 16 == 0 for size in b.shape[1:]):
        return torch._grouped_mm(
            a, b if b.mT.is_contiguous() else b.contiguous(), offs, None, out_dtype
        )
    ends = offs.tolist()
    *groups, rest = a.tensor_split(ends)
    with torch.autocast(a.device.type, enabled=False):
        products = [rows @ matrix for rows, matrix in zip(groups, b.unbind(), strict=True)]
    return torch.cat([*products, rest.new_zeros(len(rest), b.shape[2])]).to(out_dtype or a.dtype)


def _to_experts(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: None = None, out_dtype: Any = None
) -> Any:
    """If the matrices are dealt to ranks, send each run of rows to the rank of its matrix."""
    if offs is None or not _is_plain_call(a, b, offs, bias):
        return NotImplemented
    ends = full_tensor(offs).tolist()
    if any(start > stop for start, stop in itertools.pairwise([0, *ends, len(a)])):
        raise RuntimeError(f"grouped_mm needs offsets that rise, up to at most {len(a)}: {ends}")
    starts = [0, *ends[:-1], len(a)]  # any rank may have the rows that belong to no matrix
    dealt, summed, columns = (_splits(b, dim) for dim in range(3))
    taken = [split.group for split in dealt + summed + columns]
    by_row = [
        Split(((starts[stop] - starts[start], rank) for start, stop, rank in split), split.group)
        for split in dealt
    ]
    by_row += [split for split in _splits(a, 0) if split.group not in taken]
    left, right = _layout(a.shape, by_row, summed), _layout(b.shape, dealt, summed, columns)
    result = _layout([len(a), b.shape[2]], by_row, columns)

    held = torch.tensor(ends, device=a.device)[right.positions(0, a.device)]
    offs = torch.searchsorted(left.positions(0, a.device), held, out_int32=True)
    a = to_local(a, left, sum_gradient_over=right.groups)
    b = to_local(b, right, sum_gradient_over=left.groups)
    if len(a) and len(b):
        out = _grouped(a, b, offs, None, out_dtype)
    else:  # an idle rank must still pass gradients on
        with torch.autocast(a.device.type, enabled=False):
            out = (a @ b.sum(0)).to(out_dtype or a.dtype)
    if summed:
        return PartialTensor.from_local(out, [split.group for split in summed], result)
    return from_layout(out, result)


def _splits(x: Tensor, dim: int) -> list[Split]:
    """The cuts of a dim that divide the work, and not just the storage."""
    if (layout := layout_of(x)) is None:
        return []
    roles = layout.roles
    return [cut for own, cut in layout.cuts if own == dim and roles.get(cut.group) != "storage"]


def _layout(shape: Sequence[int], *by_dim: list[Split]) -> Layout:
    cuts = [(dim, split) for dim, splits in enumerate(by_dim) for split in splits]
    return cast(Layout, Layout.from_cuts(shape, cuts))


def _is_plain_call(a: Tensor, b: Tensor, offs: Tensor, bias: None) -> bool:
    """Whether this multiplies runs of rows by matrices, in a dtype that the kernel takes."""
    if (a.ndim, b.ndim) != (2, 3) or bias is not None:
        return False
    if offs.shape != b.shape[:1] or offs.dtype is not torch.int32:
        raise RuntimeError(f"grouped_mm needs {len(b)} int32 offsets, one for each matrix")
    if a.shape[1] != b.shape[1]:
        raise RuntimeError(f"grouped_mm cannot multiply {list(a.shape)} by {list(b.shape)}")
    # The kernel has the last word on other dtypes, and `_grouped` may go around it.
    return a.dtype is b.dtype and a.dtype in (torch.float32, torch.bfloat16, torch.float16)


@family.describes("_grouped_mm", local=_grouped, otherwise=_to_experts, mesh=True)
def _grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: None = None, out_dtype: Any = None
) -> Dims | None:
    """Multiply each run of rows by a matrix of its own, as a mixture of experts does."""
    if offs is None or not _is_plain_call(a, b, offs, bias) or _splits(b, 0):
        return None
    return Dims({a: [None, "k"], b: [None, "k", "j"], offs: [None]}, [None, "j"], summed={"k"})
