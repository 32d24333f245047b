"""A plugin whose ops have one fault each, and a corrected twin of each, named `<op>_fixed`.

Each implementation takes `fixed`, so the line that reads it is the fault. The ops are custom
ones, which spares the time that torch's own samples take to import.
"""

from functools import partial

import torch

from shardplug import (
    Layout,
    PartialTensor,
    call_next,
    from_layout,
    hookimpl,
    layout_of,
    replicated,
    rules,
    sharded_op,
    to_local,
)

OPS, SAMPLES = [], []


def twins(dense, schema="(Tensor x)", sample=lambda: [torch.randn(5, 3)]):
    def define(function):
        for fixed in (False, True):
            name = function.__name__ + "_fixed" * fixed
            torch.library.define(f"faulty::{name}", f"{schema} -> Tensor")
            torch.library.impl(f"faulty::{name}", "CompositeImplicitAutograd", dense)
            op = getattr(torch.ops.faulty, name)
            OPS.append(sharded_op(op)(_taking_any_call(partial(function, fixed))))
            SAMPLES.append((op, sample))

    return define


def _taking_any_call(function):
    return lambda types, args, kwargs, process_group: function(*args, **kwargs)


@hookimpl
def shardplug_ops():
    return OPS


@hookimpl
def shardplug_samples():
    return [partial(op, *sample()) for op, sample in SAMPLES]


def wide(x):
    """The dtype in which torch accumulates the elements of `x`."""
    inexact = x.is_floating_point() or x.is_complex()
    return torch.promote_types(x.dtype, torch.float32) if inexact else torch.int64


def total(local, x):
    """The sum of all ranks' `local`, in the dtype of `x.sum()`."""
    whole = PartialTensor.from_local(local.sum(dtype=wide(x)), x.process_group)
    return whole.to(x.new_zeros(()).sum().dtype)


def like(x, local):
    return from_layout(local, layout_of(x))


def twice(x):
    return x + x


# Memory


@twins(torch.sum)
def views_its_input(fixed, x):
    local = x.local_tensor()
    return total(local.reshape(-1) if fixed else local.view(-1), x)


@twins(twice)
def assumes_row_major(fixed, x):
    local = x.local_tensor()
    rows = local.contiguous() if fixed else local.clone()
    return like(x, twice(rows.as_strided(local.shape, torch.empty(local.shape).stride())))


@twins(torch.sum)
def assumes_no_gaps(fixed, x):
    local = x.local_tensor().clone() if fixed else x.local_tensor()
    return total(local.as_strided([local.numel()], [1]), x)


@twins(torch.sum)
def ignores_the_offset(fixed, x):
    local = x.local_tensor().contiguous()
    return total(local.as_strided([local.numel()], [1], local.storage_offset() * fixed), x)


@twins(twice)
def copies_the_strides(fixed, x):
    local = x.local_tensor()
    out = torch.empty_like(local) if fixed else local.new_empty_strided(local.shape, local.stride())
    return like(x, out.copy_(twice(local)))


@twins(lambda x: x[...])
def copies_for_a_view(fixed, x):
    return x[...] if fixed else x.clone()


@twins(torch.clone)
def views_for_a_copy(fixed, x):
    return x.clone() if fixed else x[...]


@twins(torch.clone)
def guards_a_copy(fixed, x):
    return x.clone() if fixed else rules.guarded_copy(x.clone(), x, "it", x.copy_)


@twins(twice)
def changes_its_input(fixed, x):
    return twice(x) if fixed else x.add_(x.clone()).clone()


# Dtypes


@twins(twice)
def always_float32(fixed, x):
    return twice(x) if fixed else twice(x).float()


@twins(torch.mean)
def overflows(fixed, x):
    """The wrong one is `local.sum() / numel`, which is right in float32."""
    if not x.is_floating_point():
        return NotImplemented
    term = x.local_tensor().sum(dtype=wide(x) if fixed else None) / x.numel()
    return PartialTensor.from_local(term, x.process_group).to(x.dtype)


@twins(torch.sum, sample=lambda: [torch.randn(5)])
def accumulates_in_bfloat16(fixed, x):
    if x.dtype is not torch.bfloat16:
        return NotImplemented
    local = x.local_tensor().flatten().to(wide(x) if fixed else x.dtype)
    rounded = sum(local.detach(), local.new_zeros(()))
    return total(local.sum() - local.detach().sum() + rounded, x)


@twins(twice)
def rounds_integers(fixed, x):
    lossy = x.dtype is torch.int64 and not fixed
    return twice(x.float()).long() if lossy else twice(x)


@twins(torch.sum)
def wraps_around(fixed, x):
    local = x.local_tensor()
    return total(local.sum(dtype=wide(x) if fixed or x.dtype is not torch.uint8 else x.dtype), x)


@twins(twice)
def counts_bools(fixed, x):
    return twice(x) if fixed else x * 2


@twins(torch.mul, "(Tensor x, Tensor y)", lambda: [torch.randn(5), torch.randn(5)])
def does_not_promote(fixed, x, y):
    return x * y if fixed else (x * y).to(x.dtype)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, conjugates):
        ctx.factor = 2 * (x.conj() if conjugates else x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None


@twins(lambda x: x * x)
def forgets_the_conjugate(fixed, x):
    return like(x, Square.apply(x.local_tensor(), fixed))


# Calls that dense torch rejects


@twins(torch.mean)
def averages_integers(fixed, x):
    if x.is_floating_point() or x.is_complex():
        return (total(x.local_tensor(), x.to(wide(x))) / x.numel()).to(x.dtype)
    if fixed:
        raise RuntimeError(f"cannot take the mean of {x.dtype}")
    return x.sum() / x.numel()


@twins(torch.sum, "(Tensor x, int dim)", lambda: [torch.randn(5, 3), 1])
def wraps_any_dim(fixed, x, dim):
    return x.sum(dim if fixed else dim % x.ndim)


@twins(torch.mul, "(Tensor x, Tensor y)", lambda: [torch.randn(5), torch.randn(5)])
def crops_an_operand(fixed, x, y):
    return x * y if fixed else x[: len(y)] * y[: len(x)]


# Shards and gradients


@twins(torch.amax, sample=lambda: [-torch.rand(5, 3, 2)])
def pads_empty_shards_with_zero(fixed, x):
    idle = any(0 in layout_of(x).shape_on(rank) for rank in range(x.process_group.size()))
    return x.amax().clamp(min=0) if idle and not fixed else x.amax()


@twins(lambda x: x + torch.arange(len(x)), sample=lambda: [torch.randn(7)])
def assumes_equal_shards(fixed, x):
    split = layout_of(x).split
    if split is None or x.ndim != 1:
        return NotImplemented
    guess = torch.arange(split.local_size) + split.group.rank * split.local_size
    return like(x, x.local_tensor() + (split.positions(x.device) if fixed else guess))


@twins(torch.outer, "(Tensor x, Tensor y)", lambda: [torch.randn(5), torch.randn(3)])
def keeps_its_own_gradient(fixed, x, y):
    layout = layout_of(x)
    if layout is None or layout.split is None or layout_of(y) or x.ndim != 1:
        return NotImplemented
    rows = torch.outer(to_local(x, layout), replicated(y, layout.group) if fixed else y)
    return from_layout(rows, Layout([len(x), len(y)], 0, layout.split))


@twins(twice)
def spoils_the_next_ones_result(fixed, x):
    return call_next(x.clone()) if fixed else call_next(x).neg_()


# None of these is wrong.


@twins(twice)
def only_defers(fixed, x):
    return call_next(x.clone() if fixed else x)


@twins(twice)
def refuses_halves(fixed, x):
    if x.dtype is torch.float16 and not fixed:
        raise NotImplementedError("there is no kernel for float16")
    return twice(x)


@twins(torch.sum, sample=lambda: [torch.tensor([300.0, 0.7, 0.7, -300.0, 0.1])])
def rounds_each_term(fixed, x):
    """In half precision, its error is that of the ranks' terms, and so far above dense's."""
    local = x.local_tensor()
    return total(local if fixed else local.sum(), x)
