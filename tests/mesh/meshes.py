"""A 2 x 2 mesh, and a comparison with dense torch on it."""

import torch

import shardplug
from shardplug import Layout, Split, collectives


def axes():
    """The outer axis and the inner one."""
    inner, outer = collectives.grid(shardplug.group_of(), 2, 2)
    return outer, inner


def split(length, axis, kind="uneven"):
    runs = {
        "uneven": [(length // 3, 0), (length - length // 3, 1)],
        "empty": [(length, 1)],
        "strided": [(1, at % 2) for at in range(length)],
    }
    return Split(runs[kind], axis)


def layout(shape, dims, kind="uneven"):
    """`dims` has the dim that each axis cuts, or None. The inner axis's split is of this kind."""
    cuts = zip(dims, axes(), ("uneven", kind), strict=True)
    return Layout.from_cuts(
        shape, [(d, split(shape[d], a, k)) for d, a, k in cuts if d is not None]
    )


def cut(x, dims, kind="uneven"):
    """A new leaf with the values of `x`."""
    target = layout(x.shape, dims, kind)
    new = shardplug.reshard(x.detach(), target) if target else x.detach().clone()
    return new.requires_grad_(x.requires_grad)


def randn(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, dtype=torch.float64, generator=generator, requires_grad=True)


def assert_like_dense(function, dense, sharded, order=1):
    """Compare the values, and the gradients up to this order."""

    def results(inputs):
        found = [shardplug.full_tensor(function(*inputs))]
        latest = found
        for _ in range(order):
            loss = sum((x * x.detach().cos()).sin().sum() for x in latest)
            grads = torch.autograd.grad(loss, inputs, create_graph=True, allow_unused=True)
            latest = [shardplug.full_tensor(x) for x in grads if x is not None]
            found = found + latest
        return found

    torch.testing.assert_close(results(sharded), results(dense))
