"""Random programs of moves and ops, which run both dense and on a mesh."""

import copy
import math
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import wrap_torch_function
from torch.utils.checkpoint import checkpoint

import shardplug
from shardplug import (
    Layout,
    PartialTensor,
    ShardMetadata,
    Split,
    collectives,
    from_layout,
    full_tensor,
    layout_of,
    to_local,
)

STEPS = []


def step(function):
    STEPS.append(function)
    return function


class Program:
    """One seed gives one program. With no `axes` it is dense, and its moves are copies."""

    def __init__(self, seed, axes):
        self.axes, self.rng, self.cutting = axes, random.Random(seed), random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.leaves, self.retained, self.hooked, self.log = [], [], {}, []

    def run(self, length=5):
        """The results, their first and second derivatives, and the gradients that hooks saw."""
        values = [self.leaf(*(self.size() for _ in range(self.rng.randint(1, 3))))]
        for _ in range(length):
            function, x = self.rng.choice(STEPS), self.rng.choice(values[-2:])
            self.log.append(f"{function.__name__} of {type(x).__name__} {layout_of(x) or x.shape}")
            x = function(self, x)
            values.append(x if x.ndim else x.view(1))
        # Through an op that needs only a part, or through a gather.
        outputs = [x.sin() if self.cutting.random() < 0.5 else full_tensor(x).sin() for x in values]
        loss = sum((x * self.randn(x.shape)).sum() for x in outputs)
        if self.rng.random() < 0.5:
            loss.backward()
            grads = [x.grad for x in self.leaves + self.retained]
        else:
            grads = torch.autograd.grad(loss, self.leaves, create_graph=True)
            self.hooked, first = {}, self.hooked
            second = torch.autograd.grad(sum(x.sin().sum() for x in grads), self.leaves)
            grads, self.hooked = [*grads, *second], first
        found = {"values": values, "grads": grads, "hooks": sorted(self.hooked.items())}
        return shardplug.rules.map_tensors(lambda x: full_tensor(x).detach(), found)

    def size(self):
        return self.rng.choice([1, 2, 3, 4, 6, 7])

    def dim(self, x):
        return self.rng.randrange(x.ndim)

    def randn(self, shape):
        return torch.randn(shape, dtype=torch.float64, generator=self.generator)

    def integers(self, limit, shape):
        return self.moved(torch.randint(limit, shape, generator=self.generator))

    def leaf(self, *shape):
        if (alike := [x for x in self.leaves if x.shape == shape]) and self.rng.random() < 0.3:
            return self.rng.choice(alike)
        x = self.moved(self.randn(shape), oddly=True).requires_grad_()
        if self.cutting.random() < 0.5:
            x = nn.Parameter(x)
            collectives.bucket_gradients(nn.ParameterList([x]))
        for axis in layout_of(x).groups if layout_of(x) else ():
            if role := self.cutting.choice([None, None, "compute", "storage"]):
                shardplug.set_role(x, axis, role)
        self.leaves.append(x)
        return x

    def some_axes(self):
        return [axis for axis in self.axes if self.cutting.random() < 0.7]

    def layout(self, shape, axes):
        """Even, unequal, empty and strided cuts, on any dims. None if there are no axes."""
        rng, layout = self.cutting, None
        for axis in axes if shape else ():
            dim, kind = rng.randrange(len(shape)), rng.random()
            if kind < 0.4:
                split = layout.even_split(dim, axis) if layout else Split.even(shape[dim], axis)
            else:
                owners = [rng.randrange(axis.size) for _ in range(shape[dim])]
                split = Split([(1, x) for x in (sorted(owners) if kind < 0.7 else owners)], axis)
            layout = Layout(shape, dim, split).joined(layout)
        return layout

    def moved(self, x, oddly=False):
        """A copy in any layout. With `oddly`, that may be a grid, or have its dims reversed."""
        layout, kind = self.layout(x.shape, self.some_axes()), self.cutting.random()
        if layout and oddly and kind < 0.1:
            layout = layout.with_strides(torch.empty(x.shape[::-1]).stride()[::-1])
        elif layout and oddly and kind < 0.2 and min(x.shape[:2]) > 1 < x.ndim:
            layout = self.grid(x.shape, layout.groups[0])
        return shardplug.reshard(x, layout) if layout else full_tensor(x).clone()

    def grid(self, shape, axis):
        rows, columns = ([(0, 1), (1, size - 1)] for size in shape[:2])
        zeros, owners = [0] * len(shape[2:]), self.cutting.choices(axis.ranks, k=4)
        shards = [
            ShardMetadata([top, left, *zeros], [height, width, *shape[2:]], owners.pop())
            for top, height in rows
            for left, width in columns
        ]
        return Layout.of(shardplug.EnumerableShardingSpec(shards), shape, axis)

    def view(self, x):
        """A function that gives a view of any contiguous tensor with this shape."""
        dim, other = self.dim(x), self.dim(x)
        start, stride = self.rng.randrange(x.shape[dim]), self.rng.randint(1, 2)
        return self.rng.choice(
            [
                lambda x: x.transpose(dim, other),
                lambda x: x[(slice(None),) * dim + (slice(start, None, stride),)],
                lambda x: x.select(dim, start).unsqueeze(0),
                lambda x: x.view(-1),
                lambda x: x.narrow(dim, 0, start + 1),
            ]
        )


# Moves


@step
def resharded(p, x):
    return p.moved(x, oddly=True)


@step
def resharded_in_place(p, x):
    x = own(p, x)
    if layout_of(x) and (layout := p.layout(x.shape, p.some_axes())):
        x.reshard(layout)
    return x


@step
def cut_again(p, x):
    """`shard_tensor` makes a leaf, so it cuts a constant."""
    constant = p.moved(p.randn(x.shape))
    for axis in p.some_axes():
        spec = shardplug.ChunkShardingSpec(p.cutting.randrange(x.ndim), axis.ranks[::-1])
        constant = shardplug.shard_tensor(constant, spec, p.cutting.choice([0, None]), axis)
    return x * copy.deepcopy(constant)


@step
def unsharded(p, x):
    return shardplug.unshard(x, *p.some_axes()) if p.axes else x


@step
def worked_on_locally(p, x):
    layout = p.layout(x.shape, p.some_axes())
    return from_layout(to_local(x, layout).sin(), layout) if layout else x.sin()


@step
def pending(p, x):
    """The tensor as a sum of unequal terms over some axes, and cut over some of the others."""
    if not (over := p.some_axes()):
        return x.clone()
    layout = p.layout(x.shape, [axis for axis in p.some_axes() if axis not in over])
    share = math.prod((axis.rank + 1) / math.comb(axis.size + 1, 2) for axis in over)
    term = to_local(x, layout, sum_gradient_over=over) * share
    return PartialTensor.from_local(term, over, layout)


@step
def scaled_locally(p, x):
    scale, layout = p.leaf(1), p.layout(x.shape, p.some_axes())
    if layout is None:
        return x * scale
    return from_layout(to_local(x, layout) * shardplug.replicated(scale, layout.groups), layout)


@step
def pending_arithmetic(p, x):
    other = p.leaf(*x.shape)
    return p.rng.choice(
        [
            lambda: pending(p, x) + other,
            lambda: pending(p, x) * 0.5 - pending(p, other),
            lambda: (y := pending(p, x)) * other + y.sum(),
        ]
    )()


# Ops


@step
def pointwise(p, x):
    other = p.leaf(*(p.rng.choice([size, size, 1]) for size in x.shape[p.dim(x) :]))
    ops = [torch.add, torch.mul, lambda a, b: torch.where(b > 0, a, b), lambda a, b: b * a.tanh()]
    return p.rng.choice(ops)(x, other)


@step
def with_itself(p, x):
    return x * p.moved(x).cos()


@step
def linear(p, x):
    width = p.size()
    return F.linear(x, p.leaf(width, x.shape[-1]), p.leaf(width) if p.rng.random() < 0.5 else None)


@step
def residual_mlp(p, x):
    outer, inner = x.shape[-1], p.size()
    gate, up = F.linear(x, p.leaf(inner, outer)), F.linear(x, p.leaf(inner, outer))
    return x + F.linear(gate.sigmoid() * up.tanh(), p.leaf(outer, inner))


@step
def matmul(p, x):
    return x @ p.leaf(*x.shape[:-2][: p.rng.choice([0, 9])], x.shape[-1], p.size())


@step
def gram(p, x):
    return (x.mT @ x if x.ndim > 1 else torch.einsum("i,j->ij", x, x)).tanh()


@step
def reduction(p, x):
    dims = sorted({p.dim(x), p.dim(x)})
    op = p.rng.choice([torch.sum, torch.mean, torch.logsumexp])
    return op(x, dims, keepdim=p.rng.random() < 0.5)


@step
def along_a_dim(p, x):
    ops = [torch.softmax, torch.log_softmax, torch.cumsum, lambda x, dim: x.flip(dim)]
    return p.rng.choice(ops)(x, p.dim(x))


@step
def layer_norm(p, x):
    return F.layer_norm(x, x.shape[-1:], p.leaf(x.shape[-1]), p.leaf(x.shape[-1]), eps=0.1)


@step
def joined(p, x):
    return torch.cat([x, p.leaf(*x.shape)], p.dim(x))


@step
def indexed(p, x):
    dim = p.dim(x)
    return x.index_select(dim, p.integers(x.shape[dim], [p.size()]))


@step
def looked_up(p, x):
    return F.embedding(p.integers(len(x), [p.size(), 2]), x.reshape(len(x), -1))


@step
def cross_entropy(p, x):
    x = x.reshape(-1, x.shape[-1])
    labels = p.integers(x.shape[1], [len(x)])
    return F.cross_entropy(x, labels, reduction=p.rng.choice(["none", "mean"]))


@step
def reshaped(p, x):
    rows = p.rng.choice([size for size in range(1, x.numel() + 1) if x.numel() % size == 0])
    return x.reshape(rows, -1)


@step
def viewed(p, x):
    return p.view(x)(own(p, x) if p.rng.random() < 0.5 else x.contiguous())


@step
def expanded(p, x):
    return x[None].expand(2, *x.shape) if x.ndim < 4 else x.flatten(0, 1)


@step
def dropout(p, x):
    torch.manual_seed(p.rng.randrange(100))
    return F.dropout(x.contiguous(), 0.3)


@step
def cast(p, x):
    return own(p, x).to(torch.complex128).exp().imag.tanh()


@step
def as_a_constant(p, x):
    """Work with autograd off, on a tensor whose sum may be pending, must not affect its graph."""
    x, other = own(p, x), p.leaf(*x.shape)
    with p.rng.choice([torch.no_grad, torch.inference_mode])():
        constant = x * other
    return x * other + constant.clone() + x.detach()


# Writes


def own(p, x):
    """A contiguous copy to write to, whose sum may be pending."""
    return pending(p, x.contiguous()) if p.cutting.random() < 0.5 else p.moved(x.contiguous())


@step
def written(p, x):
    x, other = own(p, x), p.leaf(*x.shape)
    other = own(p, other) if p.rng.random() < 0.5 else other
    p.rng.choice([torch.Tensor.add_, torch.Tensor.mul_, lambda a, b: a.copy_(a + b)])(x, other)
    return x


@step
def written_through_a_view(p, x):
    x = own(p, x)
    view = p.view(x)(x)
    view.mul_(p.leaf(*view.shape))
    return x


@step
def read_through_a_view(p, x):
    x = own(p, x)
    view = p.view(x)(x)
    x.add_(p.leaf(*x.shape))
    return view


@step
def assigned(p, x):
    x, start = own(p, x), p.rng.randrange(len(x))
    x[start:] = p.leaf(*x[start:].shape)
    return x


@step
def written_between_uses(p, x):
    """Uses of one tensor may share a gather, which a write must end."""
    x = own(p, x)
    before = x + p.leaf(*x.shape)
    x.mul_(2)
    return before * (x + p.leaf(*x.shape)).sin()


@step
def written_unseen(p, x):
    x, other = own(p, x), p.leaf(*x.shape)
    before = x + other
    p.rng.choice([x.data, x.detach()]).mul_(other.detach())
    return before * (x + other).sin()


@step
def written_as_out(p, x):
    x = x.reshape(-1, x.shape[-1])
    out, weight = own(p, p.randn([len(x), 3])), p.moved(p.randn([x.shape[-1], 3]))
    torch.matmul(x.detach(), weight, out=out)
    torch._foreach_add_([out, weight], [p.moved(p.randn(each.shape)) for each in (out, weight)])
    return out * (x @ weight)


# Autograd


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        rows, grad_rows = x.reshape(-1, x.shape[-1]), grad.reshape(-1, grad.shape[-1])
        return grad @ weight.T, rows.T @ grad_rows


@step
def custom_function(p, x):
    return Product.apply(x, p.leaf(x.shape[-1], p.size()))


@step
def hooked(p, x):
    x, key, factor = own(p, x), len(p.log), p.moved(p.randn(x.shape))

    def hook(grad):
        p.hooked[key] = grad.detach().clone()
        return grad * factor

    x.register_hook(hook)
    return x


@step
def retained(p, x):
    x = own(p, x)
    x.retain_grad()
    p.retained.append(x)
    return x


@step
def checkpointed(p, x):
    weight = p.leaf(x.shape[-1], x.shape[-1])
    return checkpoint(lambda x: F.linear(x.sin(), weight).tanh(), x, use_reentrant=False)


# A plugin for the released API, which knows only one axis


@wrap_torch_function(lambda x, y: (x, y))
def blend(x, y):
    return x.sin() * y


@wrap_torch_function(lambda x, y: (x, y))
def shift_(x, y):
    return x.add_(y)


@shardplug.sharded_op(blend)
def sharded_blend(x, y):
    layout = layout_of(x) or layout_of(y)
    if layout.split is None:
        return NotImplemented
    layout = Layout(layout.shape, layout.dim, layout.split)
    return from_layout(to_local(x, layout).sin() * to_local(y, layout), layout)


@shardplug.sharded_op(shift_)
def sharded_shift_(x, y):
    if layout := layout_of(x):
        x.local_tensor().add_(to_local(y, layout))
        return x
    return x.add_(full_tensor(y))


@wrap_torch_function(lambda x, y: (x, y))
def column_dots(x, y):
    return (x * y).sum(0)


@shardplug.sharded_op(column_dots)
def sharded_column_dots(types, args, kwargs, process_group):
    group, shape = shardplug.group_of(process_group), args[0].shape
    x, y = (to_local(each, Layout(shape, 0, Split.even(shape[0], group))) for each in args)
    return PartialTensor.from_local((x * y).sum(0), process_group)


@wrap_torch_function(lambda x, weight, bias: (x, weight, bias))
def project(x, weight, bias):
    return x @ weight.T + bias


sharded_project = shardplug.rules.einsum(project, "...i,oi,o->...o", added="bias")


@step
def one_line_rule(p, x):
    width = p.size()
    return project(x, p.leaf(width, x.shape[-1]), p.leaf(width))


@step
def old_plugin_that_sums(p, x):
    return column_dots(x, p.leaf(*x.shape))


@step
def old_plugin(p, x):
    return blend(x, p.leaf(*x.shape))


@step
def old_plugin_that_writes(p, x):
    shift_(x := own(p, x), p.leaf(*x.shape))
    return x
