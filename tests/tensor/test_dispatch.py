import ast
import copy
import inspect
import pickle
import warnings

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import shardplug
from shardplug import ChunkShardingSpec, ShardedTensor, _torch, from_local, shard_tensor
from shardplug.errors import CollectiveError, FallbackWarning, MismatchError, UnsupportedOpError
from shardplug.testing import assert_collectives, assert_equals_dense

ROWS = ChunkShardingSpec(0, [0, 1])


def unknown(function):
    """An op that no plugin implements."""
    function.__qualname__ += f" {id(function)}"
    return torch.overrides.wrap_torch_function(lambda *args, **kw: (*args, *kw.values()))(function)


@pytest.mark.ranks(2)
def test_attributes_are_global_and_never_communicate():
    x = shardplug.ones(ROWS, 5, 3, requires_grad=True) * 2
    with assert_collectives(0):
        assert (x.shape, x.size(0), x.ndim, x.numel(), x.nbytes, len(x)) == (
            (5, 3),
            5,
            2,
            15,
            60,
            5,
        )
        assert (x.is_cuda, x.stride(), x.grad_fn.name()) == (False, (3, 1), "MulBackward0")
        assert (x[1, 1].shape, x[1, 1].dim(), x.type()) == ((), 0, "torch.FloatTensor")
        assert "[5, 3]" in repr(x) and f"{x}" == repr(x)


@pytest.mark.ranks(2)
def test_arguments_keep_their_class():
    x, plain = shardplug.ones(ROWS, 3), torch.zeros(3)
    assert plain.type_as(x) is plain.to(x) is plain.add_(x) is torch.mul(x, 2, out=plain) is plain
    assert (type(plain), plain.tolist()) == (torch.Tensor, [2, 2, 2])
    assert torch.add(plain, 1, out=x) is x
    assert (type(x), x.tolist()) == (ShardedTensor, [3, 3, 3])


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # from inside torch.func.jvp
@pytest.mark.parametrize(
    "leak",
    [
        pickle.dumps,
        lambda x: safetensors.torch.save({"x": x}),
        copy.copy,
        torch.from_dlpack,
        lambda x: x.as_subclass(torch.Tensor),
        lambda x: x.numpy().fill(0),
        torch.vmap(torch.sin),
        torch.func.grad(torch.sum),
        lambda x: torch.func.jvp(x.mul, (torch.ones(3),), (torch.ones(3),)),
    ],
)
def test_what_would_see_only_a_shard_raises(leak):
    with pytest.raises((TypeError, NotImplementedError, ValueError)):
        leak(shardplug.ones(ROWS, 3))


@pytest.mark.ranks(2)
def test_the_fallback_warns_once_and_keeps_gradients():
    op = unknown(lambda x, y: x.flip(0) * y.sum())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_equals_dense(op, torch.randn(3, 2), torch.randn(4))
    assert [(w.category, w.filename) for w in caught] == [(FallbackWarning, __file__)]


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore::shardplug.errors.FallbackWarning")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_fallback_keeps_writes(mode):
    @unknown
    def acc_(y, *, z):
        y.add_(z)

    @unknown
    def behind_autograd(y):
        y.data.mul_(2)

    with mode():
        y = shardplug.ones(ROWS, 2)
        assert acc_(y, z=shard_tensor(torch.tensor([2.0, 3]), ROWS)) is None
        assert y.tolist() == [3, 4]
        behind_autograd(y)
        assert y.tolist() == [6, 8]
        with pytest.raises(UnsupportedOpError, match="shape or memory"):
            y.resize_(5)
    assert_equals_dense(lambda y, z: acc_(y, z=z), torch.randn(3), torch.randn(3))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("name", "value"), [("SHARDPLUG_FALLBACK", "error"), ("SHARDPLUG_GATHER_LIMIT", "11")]
)
def test_the_fallback_can_be_refused(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with assert_collectives(0), pytest.raises(UnsupportedOpError, match=name):
        unknown(lambda x: x + 1)(shardplug.ones(ROWS, 3))


@pytest.mark.ranks(2, env={"SHARDPLUG_DISABLE": "ops"})
def test_the_core_holds_no_op():
    x = torch.nn.Parameter(shardplug.ones(ROWS, 3))
    assert shardplug.full_tensor(x).tolist() == [1, 1, 1]
    with pytest.raises(UnsupportedOpError, match=r"no plugin implements torch\..*add"):
        x + x


@pytest.mark.ranks(2)
def test_a_failure_on_one_rank_reaches_the_others():
    x = from_local(torch.tensor([1 - dist.get_rank()]), 0)
    if dist.get_rank() == 1:
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            x // x
    else:
        x // x
    with pytest.raises(CollectiveError, match=r"rank 1 failed alone with .*ZeroDivisionError"):
        x.sum()


@pytest.mark.ranks(2, env={"SHARDPLUG_CHECK": "1"})
def test_checking_finds_plain_tensors_that_differ():
    x = shardplug.ones(ROWS, 2)
    assert (x + torch.ones(2)).sum() == 4
    with pytest.raises(MismatchError, match="from_local"):
        x + torch.full((2,), dist.get_rank())


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore::shardplug.errors.FallbackWarning")
def test_torchs_collectives_see_the_whole_value():
    x = shardplug.ones(ROWS, 3)
    dist.all_reduce(x)
    dist.all_reduce(x, async_op=True).wait()
    assert x.tolist() == [4, 4, 4]
    if torch.__version__ >= "2.12":  # before, it bypasses dispatch, as the manual says
        with pytest.raises(UnsupportedOpError, match="Use recv"):
            dist.irecv(x, 1 - dist.get_rank())


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore::shardplug.errors.FallbackWarning")
def test_a_list_op_takes_a_list_by_name():
    def added(x, y):
        return torch._foreach_add([x], other=[y])

    assert_equals_dense(added, torch.randn(2, 2), torch.randn(2, 2), limit=12)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_goes_to_the_fallback():
    # A TransformerEncoder in eval mode makes one, if its first layer is plain.
    rows = torch.nested.nested_tensor([torch.ones(1, 2), torch.ones(2, 2)])
    with pytest.warns(FallbackWarning):
        out = torch.nn.functional.linear(rows, shardplug.ones(ROWS, 3, 2))
    assert [part.tolist() for part in out.unbind()] == [[[2] * 3], [[2] * 3] * 2]


def test_every_argument_that_torch_drops_on_the_way_to_dispatch_is_known():
    dropped = set()
    for module in (torch.functional, torch.nn.functional, torch.nn.init, torch._tensor):
        for node in ast.walk(ast.parse(inspect.getsource(module))):
            calls = ast.walk(node) if isinstance(node, ast.FunctionDef) else ()
            for call in (call for call in calls if isinstance(call, ast.Call)):
                if ast.unparse(call.func).endswith("handle_torch_function"):
                    values = ast.Tuple([*call.args[2:], *(word.value for word in call.keywords)])
                    passed = {name.id for name in ast.walk(values) if isinstance(name, ast.Name)}
                    own = {arg.arg for arg in ast.walk(node.args) if isinstance(arg, ast.arg)}
                    dropped |= {(node.name, name) for name in own - passed}
    repacking = {
        "einsum",
        "__dlpack__",
        "wrapped",
        "_handle_torch_function_and_wrap_type_error_to_not_implemented",
    }
    dropped = {(func, name) for func, name in dropped if func not in repacking}
    assert dropped <= {(func.__name__, name) for func, name in _torch.DROPPED.items()}
