"""`_grouped_mm`, the product by which a mixture of experts runs all its experts at once."""

from typing import Any

import torch
from torch import Tensor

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


@family.describes("_grouped_mm", local=_grouped)
def _grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: None = None, out_dtype: Any = None
) -> Dims | None:
    """Multiply each run of rows by a matrix of its own, as a mixture of experts does."""
    if (a.ndim, b.ndim) != (2, 3) or offs is None or bias is not None:
        return None
    if offs.shape != b.shape[:1] or offs.dtype is not torch.int32:
        raise RuntimeError(f"grouped_mm needs {len(b)} int32 offsets, one for each matrix")
    if {a.dtype, b.dtype} - {torch.float32, torch.bfloat16, torch.float16}:
        return None  # the kernel has the last word on these, and `_grouped` may go around it
    return Dims({a: [None, "k"], b: [None, "k", "j"], offs: [None]}, [None, "j"], summed={"k"})
