"""The sources of plugins for `shardplug check` to judge."""

PRELUDE = """
from functools import partial
import torch.nn.functional as F
from shardplug import Layout, PartialTensor, from_layout, layout_of, replicated, rules, to_local

def custom(name, dense):
    torch.library.define(f"{__name__}::{name}", "(Tensor x) -> Tensor")
    torch.library.impl(f"{__name__}::{name}", "CompositeImplicitAutograd", dense)
    return getattr(getattr(torch.ops, __name__), name)
"""

#: Each is right on one rank, and is the only op of its plugin.
WRONG = {
    "means": """
@sharded_op(torch.mean)
def mean(input, *, dtype=None):
    layout = layout_of(input)
    if layout.split is None or 0 in layout.split.sizes:
        return NotImplemented
    term = input.local_tensor().mean(dtype=dtype) / layout.group.size
    return PartialTensor.from_local(term, input.process_group)
""",
    "bias": """
@sharded_op(F.linear)
def linear(input, weight, bias=None):
    layout = layout_of(weight)
    if layout is None or layout.dim != 1:
        return NotImplemented
    part = to_local(input, Layout(input.shape, -1, layout.split))
    bias = None if bias is None else replicated(bias, layout.group)
    return PartialTensor.from_local(F.linear(part, weight.local_tensor(), bias))
""",
    "gradient": """
@sharded_op(F.linear)
def linear(input, weight, bias=None):
    layout = layout_of(weight)
    if layout is None or layout.dim != 0 or layout_of(input) or bias is not None:
        return NotImplemented
    shape = (*input.shape[:-1], len(weight))
    return from_layout(F.linear(input, weight.local_tensor()), Layout(shape, -1, layout.split))
""",
    "index": """
@sharded_op(torch.argmax)
def argmax(input, dim=None, keepdim=False):
    local, layout = input.local_tensor().detach(), layout_of(input)
    if dim is not None or keepdim or not input.numel():
        return NotImplemented
    best = [local.max().item(), local.argmax().item()] if local.numel() else [-1e30, 0]
    return torch.tensor(max(layout.group.exchange(best))[1])
""",
}

#: Ops that a careless checker would misjudge.
MIXED = """
lonely, shy, crash, noisy, constant, scribble, twice, odd, unknown, stale, rough, masked = (
    custom(name, dense)
    for name, dense in dict(
        lonely=torch.neg, shy=torch.neg, crash=torch.amax, noisy=torch.rand_like,
        constant=torch.rand_like, scribble=torch.clone, twice=lambda x: 2 * x, odd=torch.neg,
        unknown=torch.neg, stale=torch.neg, rough=torch.neg,
        masked=lambda x: x * torch.rand_like(x).detach(),
    ).items()
)

WIDE = (torch.float32, torch.float64)

class Odd(shardplug.ChunkShardingSpec):
    def __init__(self, owners):
        super().__init__(0, owners)

class Unknown(Odd):
    pass

class Guessable(shardplug.ChunkShardingSpec):
    pass

a = rules.elementwise(lonely)
b = sharded_op(shy)(lambda x: NotImplemented)
c = sharded_op(crash)(lambda x: x.local_tensor().amax() * 0 + x.amax())
d = sharded_op(noisy)(lambda x: from_layout(torch.rand_like(x.local_tensor()), layout_of(x)))
e = sharded_op(constant)(lambda x: torch.zeros_like(x))
f = sharded_op(scribble)(lambda x: (x.data.zero_(), NotImplemented)[1])
g = sharded_op(twice, spec=Guessable)(lambda x: 2 * x)
h = sharded_op(odd, spec=Odd)(lambda x: +x)
i = sharded_op(unknown, spec=Unknown)(lambda x: +x)
j = sharded_op(torch.cos, priority=-500)(lambda input: input.tan())  # `ops` would come first
k = sharded_op(torch.sin)(  # in half precision, its gradient would lose too many digits
    lambda input: input.cos() * input.tan() if input.dtype in WIDE else NotImplemented
)
seen = []  # `m` is wrong from a layout's second call on
m = sharded_op(stale)(lambda x: +x if layout_of(x) in seen else (seen.append(layout_of(x)), -x)[1])
n = sharded_op(rough)(lambda x: 1e-3 - x if x.dtype is torch.float32 else NotImplemented)
o = sharded_op(masked)(lambda x: x.detach() * torch.empty_like(x).uniform_().detach() + 0 * x)

@sharded_op(torch.rand_like)
def rand_like(types, args, kwargs, process_group):
    like = torch.empty_like(*args, **kwargs)
    return 1 - rules.random_like(like, torch.Tensor.uniform_)

@hookimpl
def shardplug_samples():
    for op in (shy, crash, noisy, constant, scribble, twice, odd, unknown, stale, rough, masked):
        yield partial(op, torch.randn(3))

@hookimpl
def shardplug_sample_specs(shape, ranks):
    yield Odd(ranks)
"""

#: Each is right on one axis. The first four say that they know meshes, and are wrong on one.
ON_A_MESH = """
def shifted(x):
    return x + torch.arange(len(x))

sums_one_axis, keeps_a_gradient, one_cut_a_dim, reads_the_dim, right, released, rule = ops = [
    custom(name, dense)
    for name, dense in dict(
        sums_one_axis=torch.sum, keeps_a_gradient=lambda x: x * x[0], one_cut_a_dim=shifted,
        reads_the_dim=torch.neg, right=shifted, released=shifted, rule=torch.neg,
    ).items()
]

def implements(op, **options):
    def decorate(function):
        def serve(x):
            takes = x.dtype in (torch.float32, torch.float64) and x.ndim == 1
            return function(x.local_tensor(), layout_of(x), x) if takes else NotImplemented
        return sharded_op(op, **options)(serve)
    return decorate

@implements(sums_one_axis, mesh=True)
def a(local, layout, x):
    return PartialTensor.from_local(local.sum(), layout.groups[0])

@implements(keeps_a_gradient, mesh=True)
def b(local, layout, x):
    first = replicated(x, layout.groups[0])[0]
    return from_layout(local * first, layout)

@implements(one_cut_a_dim, mesh=True)
def c(local, layout, x):
    return from_layout(local + layout.cuts[0][1].positions(x.device)[: len(local)], layout)

@implements(reads_the_dim, mesh=True)
def d(local, layout, x):
    return from_layout(-local, Layout(x.shape, layout.dim, layout.split))

@implements(right, mesh=True)
def e(local, layout, x):
    return from_layout(local + layout.positions(0, x.device), layout)

@implements(released)
def f(local, layout, x):
    return from_layout(local + layout.split.positions(x.device), layout)

g = rules.elementwise(rule)

@hookimpl
def shardplug_samples():
    return [partial(op, torch.randn(7)) for op in ops]
"""
