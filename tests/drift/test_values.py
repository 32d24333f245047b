"""Plain tensors that differ between ranks raise with the default settings. Correct programs run."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from tests.drift.helpers import batch, block, rank, split
from tests.sharding.helpers import chunks
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

import shardplug
from shardplug import ShardingPlan, full_tensor
from shardplug._tensor import cache
from shardplug.errors import MismatchError


def warmed(model):
    """The model, once its ops are past their first uses."""
    for _ in range(40):
        model(batch(0)).sum().backward()
    return model


@pytest.mark.ranks(2, 3)
def test_a_distributed_sampler_is_refused_and_the_group_goes_on():
    model, data = split(block()), batch(0, rows=12)
    loader = DataLoader(data, batch_size=2, sampler=DistributedSampler(data))
    for x in loader:
        with pytest.raises(MismatchError, match=r"linear.*\[2, 4\] differs.*Sampler.*from_local"):
            model(x)
    assert model(data).shape == (12, 4)


def changed(x, at, value):
    x[at] = value
    return x


DRIFTS = {
    "reordered rows": lambda x: x.flip(0),
    "reordered columns": lambda x: x.roll(1, 1),
    "one element": lambda x: changed(x, (3, 2), x[3, 2] + 0.1),
    "sign": torch.neg,
    "scale": lambda x: x * 1.01,
    "zeros": torch.zeros_like,
    "a NaN": lambda x: changed(x, (0, 0), math.nan),
    "an infinity": lambda x: changed(x, (0, 0), math.inf),
    "a short batch": lambda x: x[:5],
    "an empty batch": lambda x: x[:0],
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("drift", DRIFTS)
def test_one_late_batch_that_differs_on_the_last_rank(drift):
    model = warmed(split(block()))
    with pytest.raises(MismatchError, match=r"drifted apart.*(0 and 2|rank 2 has)"):
        model(DRIFTS[drift](batch(1)) if rank() == 2 else batch(1))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.half, torch.double, torch.cfloat, torch.long, torch.bool]
)
@pytest.mark.parametrize("shape", [(2,), (5, 1000), (2, 1100, 1000)])
def test_every_dtype_and_size_is_compared(dtype, shape):
    plain, x = (torch.randn(shape) * 3).to(dtype), shardplug.ones(chunks(0), *shape, dtype=dtype)
    plain[0], plain[-1] = 0, 1
    x * plain
    with pytest.raises(MismatchError):
        x * (plain.flip(0) if rank() else plain)


@pytest.mark.ranks(2)
def test_a_loader_that_one_rank_has_looked_at():
    model, loader = split(block()), DataLoader(batch(0, rows=12), batch_size=3, shuffle=True)
    if rank() == 0:
        next(iter(loader))
    with pytest.raises(MismatchError, match="random generators differ too"):
        model(next(iter(loader)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("where", ["before", "inside", "between", "after"])
def test_dropout_with_a_seed_for_each_rank(where):
    def dropout(place):
        return nn.Dropout(0.5 * (place == where))

    layers = dropout("before"), block(dropout("inside")), dropout("between"), block()
    model = warmed(split(nn.Sequential(*layers, dropout("after"))))
    torch.manual_seed(5 + rank())
    with pytest.raises(MismatchError, match="Seed torch alike"), torch.no_grad():
        model(batch(1))
    model.eval()
    assert model(batch(1)).shape == (6, 4)


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.a = nn.Parameter(torch.randn(2, base.in_features))
        self.b = nn.Parameter(torch.zeros(base.out_features, 2))

    def forward(self, x):
        return self.base(x) + F.linear(F.linear(x, self.a), self.b)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("entry", ["call", "copy", "forward"])
def test_a_late_parameter_is_named_and_its_remedy_works(entry):
    model = warmed(split(block()))
    torch.manual_seed(rank())
    model[0] = LoRA(model[0])
    model = copy.deepcopy(model) if entry == "copy" else model
    run = model.forward if entry == "forward" else model  # as PEFT's wrappers call it
    for _ in range(2):
        with pytest.raises(MismatchError, match=r"'0.a' came after sharding.*shard_module"):
            run(batch(1)).sum().backward()
    shardplug.shard_module(model, ShardingPlan({}))
    run(batch(1)).sum().backward()


@pytest.mark.ranks(2)
def test_a_replaced_head_is_compared():
    model = warmed(split(nn.Sequential(block(), nn.Linear(4, 2))))
    model[1] = nn.Linear(4, 3)
    model(batch(0))
    torch.manual_seed(rank())
    model[1] = nn.Linear(4, 3)
    with pytest.raises(MismatchError, match=r"'1\.weight'"):
        model(batch(0))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("gathers", [False, True])
def test_targets_that_differ_show_in_the_gradient(gathers):
    model = warmed(split(block()))
    out = full_tensor(model[0](batch(0)))[:, :4] if gathers else model(batch(0))
    before = full_tensor(model[0].weight.grad)
    with pytest.raises(MismatchError, match="backward pass"):
        F.mse_loss(out, batch(rank())).backward()
    assert torch.equal(full_tensor(model[0].weight.grad), before)


@pytest.mark.ranks(2)
def test_a_second_input_that_differs():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = block(), block()

        def forward(self, x, y):
            return self.second(self.first(x) + y)

    model = split(Two())
    for _ in range(40):
        model(batch(0), batch(1))
    with pytest.raises(MismatchError, match=r"the last .*linear in Two"):
        model(batch(0), batch(rank()))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("native", [True, False])
@torch.no_grad()
def test_the_end_of_a_deep_model_is_checked_whatever_its_last_call_was(monkeypatch, native):
    class Deep(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = block()

        def forward(self, x, depth, late):
            for _ in range(depth):
                x = x + self.layer(x).tanh()
            return self.layer(x + late)

    if not native and rank():  # the two fast paths must count alike
        monkeypatch.setattr(cache, "repeat", cache._repeat)
    model = split(Deep())
    for depth in (40, 40, 40, 7, 90, 90):
        model(batch(0), depth, 0)
    with pytest.raises(MismatchError, match="drifted apart"):
        model(batch(0), 90, rank())
    torch.manual_seed(rank())
    model.extra = nn.Linear(2, 2)
    with pytest.raises(MismatchError, match=r"'extra\.weight'"):
        model(batch(0), 3, 0)


@pytest.mark.ranks(2)
def test_outside_modules_checks_grow_rarer_but_never_stop():
    x, plain = shardplug.zeros(chunks(0), 6, 4), batch(0)
    with pytest.raises(MismatchError):
        x.add_(batch(rank()))
    assert not x.any()
    with shardplug.count_collectives() as count:
        for _ in range(3000):
            x * plain
    assert 10 < count.checks < 30 and count.calls == 0
    plain = batch(rank())
    with pytest.raises(MismatchError):
        for _ in range(1100):
            x * plain


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")
def test_a_compiled_module_is_checked_too():
    model = warmed(shardplug.compile_module(split(block()), backend="aot_eager", fullgraph=True))
    with pytest.raises(MismatchError, match="drifted apart"):
        model(batch(rank()))


@pytest.mark.ranks(2)
def test_a_plugin_that_one_rank_registers():
    model = warmed(split(block()))
    if rank():
        shardplug.register_plugin(shardplug.rules.elementwise(torch.sin))
    with pytest.raises(MismatchError, match="different plugins"):
        model(batch(0))


@pytest.mark.ranks(2, env={"SHARDPLUG_CHECK": "0"})
def test_the_checks_can_be_turned_off():
    model = split(block())
    with shardplug.count_collectives() as count:
        model(batch(rank())).sum().backward()
    assert count.checks == 0


# These are correct programs.


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_rounding_and_equal_nans_are_no_drift(dtype):
    model, x = split(block()).to(dtype), batch(0).to(dtype)
    nudged = x * (1 + torch.finfo(dtype).eps * rank() * batch(rank()).sign().to(dtype))
    assert rank() == 0 or not torch.equal(nudged, x)
    model(nudged).sum().backward()
    nudged[0, :3] = torch.tensor([math.nan, math.inf, torch.finfo(dtype).min])
    assert model(nudged)[0].isnan().all()


class Joining(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = block(nn.Dropout(0.5))

    def forward(self, x):
        return self.block(shardplug.from_local(x, 0))


@pytest.mark.ranks(2, 3)
def test_batches_that_differ_may_be_joined_inside_forward():
    dense = Joining().eval()
    model = split(copy.deepcopy(dense))
    torch.manual_seed(rank())
    whole = torch.cat([batch(each, rows=each) for each in shardplug.group_of().ranks])
    for _ in range(3):
        out = model(batch(rank(), rows=rank()))
        out.pow(2).sum().backward()
        dense.block(whole).pow(2).sum().backward()
    torch.testing.assert_close(full_tensor(out), dense.block(whole))
    for ours, theirs in zip(model.parameters(), dense.parameters(), strict=True):
        torch.testing.assert_close(full_tensor(ours.grad), theirs.grad)
    model.train()(torch.randn(2, 4)).sum().backward()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_seeds_may_differ_where_nothing_is_drawn_and_the_checks_draw_nothing(reentrant):
    model = split(block())
    torch.manual_seed(rank())
    state, optimizer = torch.get_rng_state(), torch.optim.SGD(model.parameters())
    for step in range(3):
        checkpoint(model, batch(step).requires_grad_(), use_reentrant=reentrant).sum().backward()
        optimizer.step()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.ranks(2)
def test_plain_tensors_whose_values_are_not_read_may_differ():
    x, other = shardplug.ones(chunks(0), 6, 4), batch(rank())
    for op in (x.to, x.type_as, x.view_as, x.reshape_as, x.expand_as, x.is_same_size):
        op(other)
    assert torch.add(x, 1, out=batch(rank())).sum() == 48
    assert batch(rank()).copy_(x).sum() == 24
    assert torch.addmm(other, x, torch.ones(4, 4), beta=0).sum() == 96
    assert other.index_copy(0, torch.arange(6), x).sum() == 24
    with pytest.raises(MismatchError):
        torch.addmm(other, x, torch.ones(4, 4), beta=1)


@pytest.mark.ranks(2)
def test_one_rank_may_work_alone_on_what_is_not_sharded():
    model = split(block())
    alone = copy.deepcopy(model)
    for layer in alone[::2]:
        layer.weight, layer.bias = (nn.Parameter(full_tensor(x).data) for x in layer.parameters())
    if rank() == 0:
        optimizer = torch.optim.SGD(alone.parameters())
        alone(batch(5)).sum().backward()
        optimizer.step()
        with pytest.raises(RuntimeError, match="second time"):
            (loss := alone(batch(5)).sum()).backward()
            loss.backward()
        model[1].probe = nn.Linear(2, 2)
    assert model(batch(0)).shape == (6, 4)


class OwnWeights(shardplug.Sharder):
    """Keeps each rank's rows as a plain parameter, which therefore differs by rank."""

    def shard(self, module):
        class Rows(nn.Module):
            def forward(self, x):
                x = shardplug.replicated(x, shardplug.group_of())
                layout = shardplug.Layout.of(chunks(1), (len(x), 4), shardplug.group_of())
                return full_tensor(shardplug.from_layout(F.linear(x, self.weight), layout))

        rows = Rows()
        rows.weight = nn.Parameter(module.weight.detach().chunk(2)[rank()])
        return rows


@pytest.mark.ranks(2)
def test_a_sharders_own_parameters_may_differ_in_a_copy_too():
    dense = nn.Sequential(block(), nn.Linear(4, 4, bias=False))
    plan = {"0.0.weight": chunks(0), "0.2.weight": chunks(1), "1": OwnWeights()}
    model = shardplug.shard_module(copy.deepcopy(dense), ShardingPlan(plan))
    for each in (model, copy.deepcopy(model)):
        torch.testing.assert_close(each(batch(0)), dense(batch(0)))
        each(batch(0)).sum().backward()
