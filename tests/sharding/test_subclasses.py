"""Parameters and buffers that are not plain memory: subclasses, and sparse or quantized tensors."""

import pytest
import torch
import torch.distributed as dist
from tests.sharding.helpers import assert_close, built_on, chunks, sharded_names
from torch import nn

import shardplug
from shardplug import ShardingPlan
from shardplug.errors import MismatchError

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(Sparse|sparse|quantiz|TypedStorage).*:UserWarning"
)


class Packed(torch.Tensor):
    """Holds no memory of its own, only codes and scales, as torchao's weights do."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scales, offset=0):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=scales.dtype, device=codes.device)

    def __init__(self, codes, scales, offset=0):
        self.codes, self.scales, self.offset = codes, scales, offset

    def __repr__(self):
        return f"Packed({self.codes})"

    def dequantize(self):
        return self.codes * self.scales + self.offset

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is torch.ops.aten.detach.default:
            return cls(args[0].codes, args[0].scales, args[0].offset)
        return func(*(x.dequantize() if isinstance(x, cls) else x for x in args), **kwargs or {})


class Flattened(Packed):
    def __tensor_flatten__(self):
        return ["codes", "scales"], self.offset


class Doubled(torch.Tensor):
    """Has memory of its own, but that holds half of its values."""

    @classmethod
    def __torch_function__(cls, func, types, args, kwargs=None):
        if func is nn.functional.linear:
            return func(args[0], args[1].as_subclass(torch.Tensor) * 2, *args[2:])
        return super().__torch_function__(func, types, args, kwargs)


class Negating(nn.Parameter):
    def __matmul__(self, other):
        return -super().__matmul__(other)


class Labelled(nn.Parameter):
    def __repr__(self):
        return "labelled"


class Marked(torch.Tensor):
    pass


def packed(x, kind=Packed, offset=0):
    scales = x.abs().amax(1, keepdim=True) / 100
    return kind((x / scales).to(torch.int8), scales, offset)


def dtensor(x, dim=None):
    from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard

    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
    return DTensor.from_local(x, mesh, [Replicate() if dim is None else Shard(dim)])


KINDS = {
    "packed": packed,
    "flattened": lambda x: packed(x, Flattened),
    "doubled": lambda x: x.as_subclass(Doubled),
    "negating": Negating,
    "coo": lambda x: x.relu().to_sparse(),
    "csr": lambda x: x.relu().to_sparse_csr(),
    "quantized": lambda x: torch.quantize_per_tensor(x, x.max().item() / 50, 0, torch.qint8),
}


def model_with(convert):
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 4))
    weight = convert(model[1].weight.detach())
    model[1].weight = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight, False)
    return model


def values(x):
    x = x.detach()
    if isinstance(x, Packed) or x.is_quantized:
        return x.dequantize()
    return x.to_local() if hasattr(x, "to_local") else x.to_dense().as_subclass(torch.Tensor)


def snapshot(model):
    state = [(id(x), type(x), values(x).tolist()) for x in model.parameters()]
    return state, torch.get_rng_state().tolist()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [*KINDS, "dtensor"])
def test_cutting_one_is_refused_before_any_change(kind):
    inner = built_on(dist.get_rank(), lambda: model_with(KINDS.get(kind, dtensor)))
    model, before = nn.Sequential(inner), snapshot(inner)
    for call in [
        lambda: shardplug.shard_module(model, ShardingPlan({"0.*.weight": chunks(0)})),
        lambda: shardplug.shard_module(model, ShardingPlan({"0": "linear-pairs"})),
        lambda: shardplug.shard_parameter(inner[1], "weight", chunks(0)),
        lambda: shardplug.shard_tensor(inner[1].weight, chunks(0)),
        lambda: shardplug.shard_tensor(inner[1].weight, chunks(0), src_rank=None),
    ]:
        with pytest.raises(ValueError, match=r"Leave it whole|needs a dense tensor"):
            call()
        assert snapshot(inner) == before
    assert shardplug.ones(chunks(0), 4).sum() == 4


@pytest.mark.ranks(2)
def test_a_subclass_on_one_rank_alone_is_refused_on_all():
    convert = packed if dist.get_rank() else torch.clone
    with pytest.raises(ValueError, match=r"subclass with ops of its own \(Packed\)"):
        shardplug.shard_tensor(convert(torch.ones(2, 2)), chunks(0))
    with pytest.raises(MismatchError, match=r"'1\.weight'.*Packed"):
        shardplug.shard_module(model_with(convert), ShardingPlan({}))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", KINDS)
def test_one_left_whole_takes_the_source_ranks_values(kind):
    def build():
        model = model_with(KINDS[kind])
        model.register_buffer("table", KINDS[kind](torch.randn(5, 3)).detach())
        return model

    model, dense = built_on(dist.get_rank(), build), built_on(1, build)
    shardplug.shard_module(model, ShardingPlan({"3.weight": chunks(0)}), src_rank=1)
    for found, expected in [(model[1].weight, dense[1].weight), (model.table, dense.table)]:
        assert (type(found), found.layout) == (type(expected), expected.layout)
        assert torch.equal(values(found), values(expected))
    if kind in ("packed", "flattened", "doubled"):
        assert_close(model(torch.ones(2, 4)), dense(torch.ones(2, 4)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["packed", "flattened", "dtensor"])
def test_what_cannot_be_sent_must_already_agree(kind):
    def build():
        if kind == "dtensor":
            return model_with(dtensor)
        offset = torch.rand(()).item()
        return model_with(lambda x: packed(x, Packed if kind == "packed" else Flattened, offset))

    plan = ShardingPlan({"3.weight": chunks(0)})
    model = built_on(dist.get_rank(), build)
    before = snapshot(model)
    with pytest.raises(MismatchError, match=r"'1\.weight'.*rank 0 and rank 1 differ"):
        shardplug.shard_module(model, plan)
    assert snapshot(model) == before
    assert sharded_names(shardplug.shard_module(built_on(0, build), plan)) == ["3.weight"]


@pytest.mark.ranks(2)
def test_a_subclass_brings_its_tensor_attributes_but_no_shards():
    def build():
        model = model_with(Labelled)
        model[1].weight.scales, model[1].weight.partner = [torch.randn(3)], model[3].weight
        return model

    model, dense = built_on(dist.get_rank(), build), built_on(0, build)
    shardplug.shard_module(model, ShardingPlan({"3.weight": chunks(0)}))
    assert torch.equal(model[1].weight.scales[0], dense[1].weight.scales[0])
    assert_close(model(torch.ones(4)), dense(torch.ones(4)))


@pytest.mark.ranks(2)
def test_a_split_dtensor_keeps_its_pieces():
    model = built_on(dist.get_rank(), lambda: model_with(lambda x: dtensor(x, 0)))
    before = values(model[1].weight).clone()
    shardplug.shard_module(model, ShardingPlan({"3.weight": chunks(0)}))
    assert torch.equal(values(model[1].weight), before)


@pytest.mark.ranks(2)
def test_one_on_the_meta_device_is_not_made_plain():
    with torch.device("meta"):
        model = model_with(packed)
    with pytest.raises(ValueError, match=r"'1\.weight' is .*Packed.*give it its values first"):
        shardplug.shard_module(model, ShardingPlan({}))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [*KINDS, "dtensor"])
def test_auto_plan_leaves_one_whole_and_says_why(kind):
    def build():
        return nn.Sequential(model_with(KINDS.get(kind, dtensor)), model_with(torch.clone))

    model = built_on(0, build)
    plan = shardplug.auto_plan(model)
    assert plan.notes["0.1.weight"].startswith("it is a")
    shardplug.shard_module(model, plan)
    assert {name[0] for name in sharded_names(model)} == {"1"}
    if kind in ("packed", "flattened", "doubled"):
        assert_close(model(torch.ones(2, 4)), built_on(0, build)(torch.ones(2, 4)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("key", ["0.weight", "1.weight", "table"])
@pytest.mark.parametrize("convert", [Labelled, lambda x: x.as_subclass(Marked)], ids=["p", "t"])
def test_a_subclass_that_computes_as_usual_is_served(convert, key):
    def build():
        model = model_with(convert)
        model.table = nn.Buffer(torch.randn(4).as_subclass(Marked))
        return model

    model, dense = built_on(dist.get_rank(), build), built_on(0, build)
    shardplug.shard_module(model, ShardingPlan({key: chunks(0)}))
    assert sharded_names(model) == [key]
    for name, x in model.state_dict().items():
        assert torch.equal(values(shardplug.full_tensor(x)), values(dense.state_dict()[name]))
    if convert is Labelled or key == "1.weight":  # torch mixes no two classes that dispatch
        assert_close(model(torch.ones(4)), values(dense(torch.ones(4))))


class Unaware(torch.Tensor):
    """Switches dispatch off for every op, as torchao's weights do for those that they lack."""

    @classmethod
    def __torch_function__(cls, func, types, args, kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    "call", [lambda x, w: x @ w, lambda x, w: (x.T @ x) * w, lambda x, w: (x[:2] * 1).mul_(w)]
)
def test_a_subclass_in_the_same_call_gets_whole_tensors(call):
    weight = torch.randn(2, 2).as_subclass(Unaware)
    shardplug.testing.assert_equals_dense(lambda x: call(x, weight), torch.randn(5, 2))


@pytest.mark.ranks(2)
def test_from_local_refuses_on_every_rank_what_it_cannot_join():
    piece = torch.ones(2, 2).to_sparse() if dist.get_rank() else torch.ones(2, 2)
    with pytest.raises(TypeError, match=r"rank 1 passed a torch\.sparse_coo tensor"):
        shardplug.from_local(piece, 0)
