import copy

import pytest
import torch
import torch.distributed as dist
from tests.recsys.helpers import (
    KINDS,
    RULES,
    assert_close,
    assert_same_tables,
    mixed,
    options_for,
    random_batch,
    sharded,
    stock_forward,
    stock_optimizer,
    train_step,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import shardplug
from shardplug import ShardingPlan, shard_module
from shardplug.testing import assert_collectives
from shardplug_recsys import (
    EmbeddingBagCollection,
    EmbeddingBagSharder,
    EmbeddingCollection,
    _kernels,
)

MIXED = {"sum": "column_wise", "mean": "row_wise", "max": 0, "weighted": "replicated"}


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("rule", RULES)
def test_every_placement_trains_as_dense_does(rule, world_size):
    for placement in (*KINDS, MIXED):
        dense = mixed()
        tables = sharded(dense, placement=placement, **options_for(rule))
        optimizer = stock_optimizer(dense, rule)
        train_step(tables, dense, optimizer, [5, 0, 3, 1][:world_size])
        train_step(tables, dense, optimizer, [1, 6, 0, 2][:world_size], index_dtype=torch.int32)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_plain_torch_kernels(rule, dtype, monkeypatch):
    monkeypatch.setattr(_kernels, "COMPILED", dtype is not torch.float32)
    dense = mixed(dtype)
    placement = {**MIXED, "one": "column_wise", "weighted": [0, 1400, 100], "learnt": "replicated"}
    tables = sharded(dense, placement=placement, **options_for(rule))
    optimizer = stock_optimizer(dense, rule)
    for samples in ([4, 0, 3], [0, 0, 0], [2, 2, 5]):
        train_step(tables, dense, optimizer, samples, 1e-10 if dtype is torch.float64 else 1e-4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_small_steps_on_a_half_precision_row_are_summed_before_rounding(dtype):
    table = nn.EmbeddingBag.from_pretrained(torch.full((2, 2), 64, dtype=dtype), False, mode="sum")
    tables = sharded(EmbeddingBagCollection({"t": table}), "sgd", 0.01, placement="row_wise")
    output = tables({"t": torch.ones(400, 1, dtype=torch.int64)})
    assert output.dtype is dtype
    output.sum().backward()
    assert shardplug.full_tensor(tables["t"].weight).tolist() == [[64, 64], [60, 60]]


@pytest.mark.ranks(2)
def test_half_precision_follows_dense():
    dense = mixed(torch.bfloat16)
    train_step(sharded(dense, placement=MIXED), dense, stock_optimizer(dense, None), [3, 2], 0.05)


@pytest.mark.ranks(2)
def test_over_the_process_group_alone(monkeypatch):
    group = shardplug.group_of()
    monkeypatch.setattr(group.transport, "accepts", lambda tensor: False)
    dense = mixed()
    tables = sharded(dense, placement=MIXED, **options_for("adagrad"))
    train_step(tables, dense, stock_optimizer(dense, "adagrad"), [0, 4])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("placement", KINDS)
def test_a_mean_and_an_empty_batch(placement):
    rows = torch.tensor([[1.0, 1], [2, 2], [3, 3], [9, 9]])
    dense = EmbeddingBagCollection({"t": nn.EmbeddingBag.from_pretrained(rows, freeze=False)})
    tables = sharded(dense, "sgd", 6, placement=placement)
    batch = {"t": (torch.tensor([]), torch.tensor([]))}
    assert dense(batch).shape == (0, 2)
    if dist.get_rank() == 1:
        batch = {"t": (torch.tensor([0, 1, 3]), torch.tensor([0]))}
    output = tables(batch)
    assert output.shape == (dist.get_rank(), 2)
    assert output.tolist() == [[4, 4]] * dist.get_rank()
    output.sum().backward()
    assert_close(tables["t"].weight, rows - torch.tensor([[1], [1], [0], [1]]))


def test_unsharded_it_is_its_tables_side_by_side():
    dense = mixed()
    batch = random_batch(dense, 6)
    assert torch.equal(dense(batch), stock_forward(dense, batch))
    nothing = dense(random_batch(dense, 0))
    assert nothing.shape == (0, 57)
    nothing.sum().backward()
    assert all(not p.grad.any() for p in dense.parameters())


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("rule", RULES)
def test_sequences(rule, world_size):
    rank = dist.get_rank()
    for placement in KINDS:
        dense = EmbeddingCollection(
            {"item": nn.Embedding(8, 5, padding_idx=6), "tag": nn.Embedding(2, 1)},
            {"seen": "item", "next": "item", "tag": "tag"},
        )
        nn.init.normal_(dense["item"].weight)
        tables = sharded(dense, placement=placement, **options_for(rule))
        for count in [3, 0, 2][:world_size]:
            seen, tag = torch.randint(8, (count, 7)), torch.randint(2, (), dtype=torch.int32)
            batch = {"seen": seen, "next": seen[:, 0], "tag": tag}
            expected = {f: dense[t](batch[f]) for f, t in dense.features.items()}
            torch.testing.assert_close(dense(batch), expected)
            (sum(x.sin().sum() for x in expected.values()) / world_size).backward()
            if count == [3, 0, 2][rank]:
                mine, wanted = batch, expected
        output = tables(mine)
        torch.testing.assert_close(output, wanted)
        sum(x.sin().sum() for x in output.values()).backward()
        for module in (dense,) if rule else (dense, tables):
            stock_optimizer(module, rule).step()
        assert_same_tables(tables, dense)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("recompute", [False, True])
def test_two_calls_in_one_graph_are_one_adagrad_step(recompute):
    dense = mixed()
    tables = sharded(dense, placement=MIXED, **options_for("adagrad"))
    pairs = [(random_batch(dense, 3), random_batch(dense, 3)) for _ in range(2)]
    for a, b in pairs:
        ((dense(a) * dense(b)).sum() / 2).backward()
    stock_optimizer(dense, "adagrad").step()
    a, b = pairs[dist.get_rank()]
    run = (lambda x: checkpoint(tables, x, use_reentrant=False)) if recompute else tables
    (run(a) * run(b)).sum().backward()
    assert_same_tables(tables, dense)


@pytest.mark.ranks(2)
def test_only_a_whole_backward_pass_updates():
    dense = mixed()
    tables, scale = sharded(dense, "sgd", 0.1), torch.ones((), requires_grad=True)
    torch.autograd.grad((tables(random_batch(dense, 3)) * scale).sum(), scale)
    early = scale * 2  # made first, so backward reaches it after the tables
    early.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (tables(random_batch(dense, 3)) * early).sum().backward()
    tables.optimizer.step()
    assert_same_tables(tables, dense, 0)
    train_step(tables, dense, stock_optimizer(dense, "sgd"), [2, 2])


@pytest.mark.ranks(2)
def test_a_scheduler_changes_the_learning_rate():
    dense = mixed()
    tables = sharded(dense, **options_for("rowwise_adagrad"))
    optimizers = stock_optimizer(dense, "rowwise_adagrad"), tables.optimizer
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in optimizers]
    for _ in range(2):
        train_step(tables, dense, optimizers[0], [3, 2])
        for scheduler in schedulers:
            scheduler.step()
    assert tables.optimizer.param_groups[0]["lr"] == 0.025


@pytest.mark.ranks(2)
@pytest.mark.parametrize("rule", [None, "adagrad"])
def test_frozen_tables_stay_as_they_are(rule):
    dense = mixed()
    for name in ("sum", "weighted", "learnt"):
        dense[name].requires_grad_(False)
    tables = sharded(dense, placement=MIXED, **options_for(rule))
    train_step(tables, dense, stock_optimizer(dense, rule), [3, 2])
    batch = random_batch(dense, 2)
    with torch.inference_mode():
        assert_close(tables(batch), dense(batch))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.Adagrad])
def test_stock_optimizers_with_state(kind):
    dense = mixed(torch.float64)
    tables = sharded(dense, placement=MIXED)
    batch = random_batch(dense, 4)
    for module in (dense, tables):
        optimizer = kind(module.parameters(), 0.1, eps=1e-3)
        for _ in range(2):
            optimizer.zero_grad()
            module(batch).square().mean().backward()
            optimizer.step()
    assert_same_tables(tables, dense)


@pytest.mark.ranks(2)
def test_threads_share_a_large_update():
    dense = EmbeddingBagCollection({name: nn.EmbeddingBag(50, 4) for name in "abcd"})
    tables = sharded(dense, placement="row_wise", **options_for("adagrad"))
    batch = {name: torch.randint(50, (100, 60)) for name in "abcd"}
    dense(batch).square().sum().backward()
    stock_optimizer(dense, "adagrad").step()
    loss = tables(batch).square().sum()
    torch.set_num_threads(2)
    try:
        loss.backward()
    finally:
        torch.set_num_threads(1)
    assert_same_tables(tables, dense)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("rule", [None, "rowwise_adagrad"])
def test_a_step_takes_four_collectives_for_any_number_of_tables(rule):
    for count in (1, 12):
        names = [f"t{i}" for i in range(count)]
        modes = ("sum", "mean", "max")
        dense = EmbeddingBagCollection(
            {name: nn.EmbeddingBag(9, 4, mode=modes[i % 3]) for i, name in enumerate(names)}
        )
        placement = {name: KINDS[i % 4] for i, name in enumerate(names)}
        tables = sharded(dense, placement=placement, **options_for(rule))
        with assert_collectives(all_to_all=4):
            tables(random_batch(dense, 3)).sum().backward()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("compiled", [True, False])
def test_a_fused_step_allocates_nothing_as_large_as_a_table(compiled, monkeypatch):
    monkeypatch.setattr(_kernels, "COMPILED", compiled and _kernels.COMPILED)
    dense = EmbeddingBagCollection({kind: nn.EmbeddingBag(20_000, 4) for kind in KINDS})
    tables = sharded(dense, "adagrad", 0.1, placement={kind: kind for kind in KINDS})
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        tables(random_batch(dense, 8)).sum().backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 20_000


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables, self.head = mixed(), nn.Linear(57, 1)

    def forward(self, batch):
        return self.head(self.tables(batch)).square().mean()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("rule", [None, "sgd"])
@pytest.mark.parametrize("placement", ["replicated", MIXED])
def test_under_ddp(rule, placement):
    dense = Model()
    sharder = EmbeddingBagSharder(placement=placement, **options_for(rule))
    model = shard_module(copy.deepcopy(dense), ShardingPlan({"tables": sharder}))
    wrapped = DistributedDataParallel(model)
    for _ in range(3):
        batches = [random_batch(dense.tables, count) for count in (4, 2)]
        for loss, module in (
            (sum(map(dense, batches)) / 2, dense),
            (wrapped(batches[dist.get_rank()]), model),
        ):
            module.zero_grad()
            loss.backward()
            stock_optimizer(module, None).step()
    assert_same_tables(model, dense)


@pytest.mark.ranks(4)
def test_replicas_of_a_collection_on_subgroups():
    within, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    across, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    dense = Model()

    def wrapped(**options):
        plan = ShardingPlan({"tables": EmbeddingBagSharder(placement=MIXED, **options)})
        model = shard_module(copy.deepcopy(dense), plan, process_group=within)
        return model, DistributedDataParallel(model, process_group=across)

    with pytest.raises(RuntimeError, match="cannot average tables that a fused optimizer"):
        wrapped(optimizer="sgd", lr=0.1)
    model, wrapper = wrapped()
    batches = [random_batch(dense.tables, 3) for _ in range(4)]
    wrapper(batches[dist.get_rank()]).backward()
    (sum(map(dense, batches)) / 4).backward()
    for ours, theirs in zip(model.tables.parameters(), dense.tables.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)


@pytest.mark.ranks(1)
def test_the_widths_that_have_loops_of_their_own():
    tables = {f"w{n}": nn.EmbeddingBag(40, n, mode="sum") for n in (16, 32, 64, 128)}
    dense = EmbeddingBagCollection(tables)
    train_step(sharded(dense, "sgd", 0.1), dense, stock_optimizer(dense, "sgd"), [30])
