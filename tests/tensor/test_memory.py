"""Each way in which torch changes a tensor's memory, metadata or autograd state, on shards."""

import contextlib
import copy
import inspect
import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
from tests.sharding.helpers import split
from torch import Tensor, nn
from torch.nn.utils import parametrize

import shardplug
from shardplug import ChunkShardingSpec, ShardedTensor, ShardingPlan, full_tensor, layout_of
from shardplug.errors import AliasError, FallbackWarning, UnsupportedOpError
from shardplug.testing import assert_equals_dense, sample_specs

# Each makes a tensor with the value of a 4 x 4 one. On 3 ranks, the last holds nothing.
KINDS = {
    "plain": lambda x: x.clone(),
    "rows": lambda x: split(x),
    "columns": lambda x: split(x, 1),
    "grid": lambda x: shardplug.shard_tensor(x, sample_specs(x.shape)["grid"], None),
    "guarded": lambda x: split(x.view(2, 8), 1).view(4, 4),
    "partial": lambda x: split(torch.stack([x / 4, x / 4, x / 2])).sum(0),
}


def assign(name, value=lambda y: y):
    return lambda x, y: setattr(x, name, value(y))


def hooked(x, y):
    x.requires_grad_().register_hook(lambda grad: grad.flip(0) * y)


def accumulated(x, y):
    x.requires_grad_().register_post_accumulate_grad_hook(lambda x: setattr(x, "grad", x.grad * y))


def retained(x, y):
    z = x.requires_grad_() * y
    z.retain_grad()
    z.square().sum().backward()
    return z.grad


def detached(x, y):
    z = x.requires_grad_() * y
    return z.detach_() * 1, z.requires_grad


def widened(x, y):
    x.requires_grad_().grad_dtype = torch.float64
    x.grad = y.double()
    return x.grad_dtype


def deleted(x, y):
    x.grad = y
    del x.grad


def part(name):
    def call(x, y):
        z = x * (1 + 2j)
        setattr(z, name, y)
        first = z.clone()
        setattr(z, name, 0.1)
        return first, z

    return call


def swapped(x, y):
    torch.utils.swap_tensors(x, y)


# By attribute, calls that change `x`. They run with every kind of tensor as `x` and as `y`.
SERVED = {
    "data": [assign("data"), assign("data", lambda y: y[1:].t()), assign("data", Tensor.double)],
    "grad": [assign("grad"), deleted],
    "_grad": [assign("_grad")],
    "grad_dtype": [widened],
    "real": [part("real")],
    "imag": [part("imag")],
    "requires_grad": [assign("requires_grad", lambda y: True)],
    "volatile": [assign("volatile", lambda y: True)],
    "requires_grad_": [lambda x, y: x.requires_grad_()],
    "detach_": [detached],
    "retain_grad": [retained],
    "register_hook": [hooked],
    "register_post_accumulate_grad_hook": [accumulated],
    "backward": [lambda x, y: x.requires_grad_().exp().backward(y)],
    "share_memory_": [lambda x, y: x.share_memory_().is_shared()],
    "module_load": [Tensor.module_load, lambda x, y: x.module_load(y, assign=True)],
    "apply_": [lambda x, y: x.apply_(lambda a: a + 1)],
    "map_": [lambda x, y: x.map_(y, max)],
    "map2_": [lambda x, y: x.map2_(y, y * 2, max)],
    "__setitem__": [lambda x, y: x.__setitem__(slice(1, 4), y[:3])],
    "__class__": [swapped],
    "__dict__": [swapped],
}
# These may also raise UnsupportedOpError for a sharded tensor, and must then change nothing.
SERVED_OR_REFUSED = {
    "set_": [
        lambda x, y: x.set_(),
        lambda x, y: x.set_(y),
        lambda x, y: Tensor.set_(x, source=y[1:]),
        lambda x, y: x.set_(y, 1, (2, 3), (4, 1)),
        lambda x, y: x.set_(torch.arange(9.0).untyped_storage()),
        lambda x, y: x.set_(torch.arange(9.0).untyped_storage(), 1, (2, 2)),
        lambda x, y: torch.ops.aten.set_.source_Tensor(x, y),
    ],
    "resize_": [
        lambda x, y: x.resize_(4, 4),
        lambda x, y: x.resize_(2, 8),
        lambda x, y: x.resize_(3),
    ],
    "resize_as_": [Tensor.resize_as_, lambda x, y: x.resize_as_(y[1:])],
    "as_strided_": [
        lambda x, y: x.as_strided_((3, 3), (1, 4)),
        lambda x, y: x[1:].as_strided_((3, 4), (4, 1), 0),
        lambda x, y: torch.as_strided_(x[:, ::2], (4, 2), (2, 1)),
    ],
    "t_": [lambda x, y: x.t_()],
    "transpose_": [lambda x, y: x.transpose_(0, 1)],
    "swapaxes_": [lambda x, y: x.swapaxes_(0, 1)],
    "swapdims_": [lambda x, y: x.swapdims_(0, 1)],
    "squeeze_": [lambda x, y: x[1:2].squeeze_()],
    "unsqueeze_": [lambda x, y: x.unsqueeze_(1)],
    "__setstate__": [
        lambda x, y: x.__setstate__((True, None, None)),
        lambda x, y: x.__setstate__((y, None, None, True, None)),
    ],
    "rename_": [lambda x, y: (x.rename_("a", "b").names, x.rename_(None))],
    "names": [lambda x, y: (setattr(x, "names", ("a", "b")), x.names, x.rename_(None))],
}
# These raise for any dense tensor, sharded or not.
ALWAYS_RAISE = {
    "sparse_resize_": [lambda x, y: x.sparse_resize_((5, 5), 2, 0)],
    "sparse_resize_and_clear_": [lambda x, y: x.sparse_resize_and_clear_((5, 5), 2, 0)],
    "resize_as_sparse_": [lambda x, y: x.resize_as_sparse_(y)],
    "_coalesced_": [lambda x, y: x._coalesced_(True)],
    "__delitem__": [lambda x, y: x.__delitem__(0)],
}
# Private to autograd. What is put there sees local tensors, as hooks on a node do.
AUTOGRADS_OWN = {"_backward_hooks", "_post_accumulate_grad_hooks", "_grad_fn"}
UNARY = {
    *("requires_grad", "requires_grad_", "volatile", "share_memory_", "apply_", "resize_"),
    *("as_strided_", "t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_"),
    *("rename_", "names", *ALWAYS_RAISE),
}
CALLS = {
    name: calls
    for name, calls in (SERVED | SERVED_OR_REFUSED | ALWAYS_RAISE).items()
    if hasattr(Tensor, name)
}


def writes_only_values(name):
    """Whether ATen declares an in-place op that leaves the shape and memory as they are."""
    ops = getattr(torch.ops.aten, name, None)
    tags = [getattr(ops, overload).tags for overload in ops.overloads()] if ops else []
    if not tags or any(torch.Tag.inplace_view in each for each in tags):
        return False
    # These few change more, though they lack the tag.
    return not any(word in name for word in ("resize", "requires_grad", "coalesced", "rename"))


def is_settable(name):
    try:
        setattr(torch.ones(1), name, object())
    except AttributeError:
        return False
    except (TypeError, RuntimeError, Warning):
        pass
    return True


def changes_state(name):
    if hasattr(inspect.getattr_static(Tensor, name), "__set__"):
        return is_settable(name)
    if name.endswith("_") and not name.endswith("__"):
        return not writes_only_values(name)
    words = {"set", "register", "retain", "load", "backward", "setstate", "setitem", "delitem"}
    return name != "is_set_to" and not words.isdisjoint(name.split("_"))


def test_every_method_that_changes_state_has_a_case():
    found = set(filter(changes_state, dir(Tensor)))
    assert found - AUTOGRADS_OWN == CALLS.keys()


def observed(x):
    """All that a program can see of a tensor, and what a backward pass then makes of it."""
    seen = [full_tensor(x.detach()).clone(), x.requires_grad, x.is_leaf]
    if x.requires_grad:
        (x * torch.arange(x.numel()).view(x.shape)).square().sum().backward()
    return [*seen, whole(x.grad) if x.is_leaf else None]


def whole(value):
    if isinstance(value, tuple):
        return tuple(map(whole, value))
    return full_tensor(value.detach()).clone() if isinstance(value, Tensor) else value


def assert_same(ours, dense, note=""):
    if isinstance(dense, list | tuple):
        for pair in zip(ours, dense, strict=True):
            assert_same(*pair, note)
    elif isinstance(dense, Tensor):
        torch.testing.assert_close(whole(ours), dense.detach(), msg=lambda text: f"{note}: {text}")
    else:
        assert ours == dense, note


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", CALLS)
def test_each_is_served_or_refused(name):
    warnings.simplefilter("ignore", FallbackWarning)
    warnings.filterwarnings("ignore", "volatile|Named tensors")
    a, b = torch.randn(2, 4, 4).unbind()
    others = ["plain"] if name in UNARY else KINDS
    for (at, call), one, other in itertools.product(enumerate(CALLS[name]), KINDS, others):
        note = f"call {at} on {one} and {other}"
        x, y, dense_x, dense_y = KINDS[one](a), KINDS[other](b), a.clone(), b.clone()
        refusal = UnsupportedOpError if name in SERVED_OR_REFUSED else ()
        if name in ALWAYS_RAISE:
            refusal = RuntimeError, TypeError
        try:
            result = whole(call(x, y))
        except refusal:
            assert name in ALWAYS_RAISE or layout_of(x) or layout_of(y), note
            refused = True
        else:
            assert name not in ALWAYS_RAISE, note
            assert_same(result, whole(call(dense_x, dense_y)), note)
            refused = False
        assert len(set(shardplug.group_of().exchange(refused))) == 1, note
        assert_same([observed(x), observed(y)], [observed(dense_x), observed(dense_y)], note)


def by_data(x, value):
    x.data = value


def by_set(x, value):
    with torch.no_grad():
        x.set_(value)


REPLACE = pytest.mark.parametrize("replace", [by_data, by_set])
VALUES = pytest.mark.parametrize(
    "value", [lambda x: x.roll(2), lambda x: x.t().contiguous(), full_tensor, lambda x: x @ x]
)


@pytest.mark.ranks(2, 3)
def test_a_plain_source_is_cut_and_a_rolled_one_is_moved_back():
    x = split(torch.zeros(6, 6))
    assert x.set_(torch.ones(6, 6)) is x
    assert x.sum() == 36 and layout_of(x).dim == 0
    w = split(torch.ones(4)).requires_grad_()
    y = w * 1
    y.data = y.data.roll(2)
    (y * torch.arange(4.0)).sum().backward()
    assert w.grad.tolist() == [0, 1, 2, 3]


@pytest.mark.ranks(3)
@REPLACE
@VALUES
def test_gradients_reach_the_same_elements_after_new_memory(replace, value):
    def non_leaf(w):
        y = w * 1
        y.register_hook(lambda grad: grad.cumsum(0))
        replace(y, value(y.data))
        return y * y

    def leaf(w):
        w = w.detach().requires_grad_()
        w.register_hook(lambda grad: grad.cumsum(0))
        earlier = (w + 1).exp().sum()
        replace(w, value(w.data))
        (earlier + w.square().sum()).backward()
        replace(w, value(w.data))  # the gradient is there now
        del earlier
        replace(w, value(w.data))
        w.sin().sum().backward()
        by_data(w.grad, value(w.grad.data))
        w.cos().sum().backward()
        return w.detach(), w.grad

    for call in (non_leaf, leaf):
        assert_equals_dense(call, torch.randn(4, 4).double() / 2, limit=8)


@pytest.mark.ranks(3)
def test_a_graph_sees_the_new_data_of_what_it_saved():
    def call(w, mask):
        w, mask = w.detach().requires_grad_(), mask.detach()
        loss = (w * w * mask).sum()
        w.data, mask.data = w.data.roll(2), mask.data.roll(1)
        return torch.autograd.grad(loss, w)

    specs = [[spec, spec] for spec in sample_specs([5]).values()]
    assert_equals_dense(call, torch.randn(5), torch.randn(5), specs=specs)


@pytest.mark.ranks(3)
def test_set_has_no_derivative_as_in_dense_torch():
    for make in (Tensor.clone, split):
        w = make(torch.ones(4)).requires_grad_()
        with pytest.raises(RuntimeError, match="derivative for set_"):
            (w * 1).set_(w.roll(2)).sum().backward()


@pytest.mark.ranks(2)
@REPLACE
def test_a_tensor_that_nothing_refers_to_shares_the_values_memory(replace):
    x, value = nn.Parameter(split(torch.zeros(3, 2))), split(torch.ones(3, 2), 1)
    x.sum().backward()
    replace(x, value)
    value.add_(1)
    assert layout_of(x) is layout_of(value) and x.sum() == 12
    assert layout_of(x.grad).bare is layout_of(x).bare and x.grad.sum() == 6


@pytest.mark.ranks(2)
def test_a_graph_on_one_rank_keeps_the_layout_on_all():
    x = split(torch.zeros(2, 2)).requires_grad_()
    graph = x * 2 if dist.get_rank() else x.detach()
    x.data = split(torch.eye(2), 1)
    assert layout_of(x) is layout_of(graph) and x.tolist() == [[1, 0], [0, 1]]


@pytest.mark.ranks(3)
def test_a_copy_that_set_had_to_make_is_guarded():
    x, source = split(torch.zeros(4)), torch.ones(4)
    x.set_(source).add_(1)
    assert source.tolist() == [2] * 4
    source.add_(1)
    with pytest.raises(AliasError, match="set_"):
        x.sum()
    x.data = torch.ones(4)
    assert type(x) is ShardedTensor and x.sum() == 4


@pytest.mark.ranks(3)
@REPLACE
def test_guards_follow_the_memory(replace):
    base = split(torch.zeros(2, 8), 1)
    older, x = base.view(4, 4), split(torch.ones(4, 4))
    replace(x, older)
    x.add_(2)
    assert base.sum() == 32
    replace(base, torch.ones(2, 8))
    with pytest.raises(AliasError):
        older.add_(5)
    assert base.sum() == 16


@pytest.mark.ranks(3)
@REPLACE
@pytest.mark.parametrize("shape", [(7, 4), (1, 4), (5, 6), (0, 4), (3,), (2, 3, 2), ()])
def test_a_parameter_takes_another_shape_and_stays_split(replace, shape):
    value = torch.randn(shape)
    for spec in sample_specs([5, 4]).values():
        w = nn.Parameter(shardplug.shard_tensor(torch.ones(5, 4), spec))
        w.register_hook(torch.neg)
        earlier = (w + 1).sum()
        replace(w, value)
        assert isinstance(w, ShardedTensor) and isinstance(w, nn.Parameter)
        w.square().sum().backward()
        assert_same([w, w.grad], [value, -2 * value])
        with pytest.raises(RuntimeError, match="changed shape in place"):
            earlier.backward()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: by_data(x * 1, torch.ones(5)), UnsupportedOpError, "has a grad_fn"),
        (lambda x: by_data(x, torch.ones(4, 4).to_sparse()), UnsupportedOpError, "sparse"),
        (lambda x: by_data(x, torch.ones(5).int()), RuntimeError, "floating point"),
        (lambda x: by_data(x, 1), TypeError, "has to be a tensor"),
        (lambda x: by_set(x, torch.ones(5).double()), RuntimeError, "(?i)double"),
        (lambda x: x.set_(torch.ones(5)), RuntimeError, "leaf Variable"),
        (lambda x: torch.no_grad()(lambda y: y.t_())(x * 1), UnsupportedOpError, "has a grad_fn"),
        (torch.no_grad()(lambda x: x.t_()), UnsupportedOpError, "has a gradient"),
    ],
)
def test_a_refusal_changes_nothing(change, error, message):
    dense = torch.randn(4, 4)
    x = split(dense).requires_grad_()
    x.grad, layout = dense * 2, layout_of(x)
    with pytest.raises(error, match=message):
        change(x)
    assert layout_of(x) is layout
    assert_same([x, x.grad], [dense, dense * 2])


@pytest.mark.ranks(3)
def test_a_leaf_is_transposed_in_place_under_its_hooks():
    w = split(torch.ones(4, 4)).requires_grad_()
    w.register_hook(lambda grad: grad.cumsum(1))
    earlier = (w + 1).sum()
    with torch.no_grad():
        w.t_()
    w.sum().backward()
    assert w.grad.tolist() == [[1, 2, 3, 4]] * 4
    with pytest.raises(RuntimeError, match="changed shape in place"):
        earlier.backward()


class Symmetric(nn.Module):
    def forward(self, x):
        return x.triu() + x.triu(1).t()


class Rebuilt(nn.Module):
    def forward(self, x):
        return torch.ones(5, 5) * x.mean()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("kind", [Symmetric, Rebuilt, nn.Tanh])
@pytest.mark.parametrize("swap", [False, True])
def test_parametrizations_are_removed(kind, swap, world_size):
    dense, x = nn.Linear(5, 5), torch.randn(2, 5)
    plan = ShardingPlan({"weight": ChunkShardingSpec(0, range(world_size))})
    sharded = shardplug.shard_module(copy.deepcopy(dense), plan)
    with contextlib.ExitStack() as stack:
        stack.callback(torch.__future__.set_swap_module_params_on_conversion, False)
        torch.__future__.set_swap_module_params_on_conversion(swap)
        for model in (dense, sharded):
            parametrize.register_parametrization(model, "weight", kind())
            model(x).sum().backward()
            parametrize.remove_parametrizations(model, "weight")
            model(x).square().sum().backward()
    assert swap or type(sharded.weight) is ShardedTensor
    assert_same([sharded.weight, sharded.weight.grad], [dense.weight, dense.weight.grad])


@pytest.mark.ranks(3)
def test_ranks_that_hold_nothing_know_which_views_are_the_same():
    def call(x):
        pairs = (x, x.detach()), (x[0], x[0]), (x[0], x[1]), (x, x.t()), (x, full_tensor(x) * 1)
        return [one.is_set_to(other) for one, other in pairs]

    specs = [[ChunkShardingSpec(dim, [0, 1, 2])] for dim in (0, 1)]
    assert_equals_dense(call, torch.randn(4, 4), specs=specs)


@pytest.mark.ranks(3)
def test_a_guarded_copy_does_not_write_to_memory_that_was_swapped_in():
    base = split(torch.zeros(2, 8), 1)
    older = base.view(4, 4)
    torch.utils.swap_tensors(base, split(torch.ones(2, 8), 1))
    with pytest.raises(AliasError):
        older.add_(5)
    assert base.sum() == 16
