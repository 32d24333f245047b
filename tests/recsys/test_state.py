import copy

import pytest
import torch
import torch.distributed as dist
from tests.recsys.helpers import (
    KINDS,
    assert_close,
    assert_same_tables,
    mixed,
    options_for,
    random_batch,
    sharded,
    stock_optimizer,
    train_step,
)
from torch import nn

import shardplug
from shardplug import ShardedTensor, ShardingPlan, shard_module
from shardplug_recsys import EmbeddingBagCollection, EmbeddingBagSharder

PLACEMENT = {"sum": "column_wise", "mean": "row_wise", "max": 1, "weighted": "replicated"}


@pytest.mark.ranks(2)
def test_the_state_dict_has_the_dense_keys_and_loads_dense_values():
    tables, other = sharded(mixed(), "sgd", 0.1, placement=PLACEMENT), mixed()
    plain = [key for key, x in tables.state_dict().items() if not isinstance(x, ShardedTensor)]
    assert plain == ["weighted.weight"]
    assert len(tables["max"].weight.local_tensor()) == 9 * dist.get_rank()
    tables.load_state_dict(other.state_dict())
    train_step(tables, other, stock_optimizer(other, "sgd"), [2, 3])


@pytest.mark.ranks(3)
@pytest.mark.parametrize("rule", ["adagrad", "rowwise_adagrad"])
def test_training_resumes_from_a_checkpoint_on_more_ranks(rule, tmp_path):
    dense, pair = mixed(), dist.new_group([0, 1])
    optimizer, batch = stock_optimizer(dense, rule), random_batch(dense, 5)

    def state_of(tables):
        return {"tables": tables.state_dict(), "optimizer": tables.optimizer.state_dict()}

    if dist.get_rank() < 2:
        plan = ShardingPlan({"0": EmbeddingBagSharder(placement=PLACEMENT, **options_for(rule))})
        (before,) = shard_module(nn.Sequential(copy.deepcopy(dense)), plan, process_group=pair)
        before(batch).sin().sum().backward()
        before.optimizer.param_groups[0]["lr"] = 0.3
        shardplug.save(state_of(before), tmp_path / "saved", process_group=pair)
    dist.barrier()
    dense(batch).sin().sum().backward()
    optimizer.step()
    optimizer.param_groups[0]["lr"] = 0.3

    for placement in KINDS:
        torch.manual_seed(1)
        after = sharded(mixed(), placement=placement, **options_for(rule))
        state = shardplug.load(state_of(after), tmp_path / "saved")
        after.optimizer.load_state_dict(state["optimizer"])
        train_step(after, *copy.deepcopy((dense, optimizer)), [2, 3, 1])


@pytest.mark.ranks(2)
def test_optimizer_state_moves_between_placements_and_is_checked():
    dense, rule = mixed(), "rowwise_adagrad"
    optimizer = stock_optimizer(dense, rule)
    first = sharded(dense, placement=PLACEMENT, **options_for(rule))
    train_step(first, dense, optimizer, [3, 3])
    state = first.optimizer.state_dict()
    assert_close(state["state"]["sum"]["sum"], optimizer.state[dense["sum"].weight]["sum"])
    for placement in ("row_wise", "replicated"):
        second = sharded(dense, placement=placement, **options_for(rule))
        second.optimizer.load_state_dict(state)
        train_step(second, *copy.deepcopy((dense, optimizer)), [2, 3])
    with pytest.raises(ValueError, match="is 'adagrad', not the saved 'rowwise_adagrad'"):
        sharded(dense, "adagrad", 0.1).optimizer.load_state_dict(state)
    if dist.get_rank():
        del state["state"]["max"]
    with pytest.raises(ValueError, match="the saved state has the shapes"):
        second.optimizer.load_state_dict(state)


@pytest.mark.ranks(2)
def test_a_deep_copy_trains_apart():
    dense = mixed()
    tables, start = sharded(dense, placement=PLACEMENT, **options_for("adagrad")), mixed()
    start.load_state_dict(dense.state_dict())
    train_step(copy.deepcopy(tables), dense, stock_optimizer(dense, "adagrad"), [2, 2])
    train_step(tables, start, stock_optimizer(start, "adagrad"), [2, 2])


@pytest.mark.ranks(2)
def test_sharding_again_moves_the_tables():
    dense = mixed()
    model = nn.Sequential(sharded(dense, placement=PLACEMENT))
    for placement in KINDS[::-1]:
        shard_module(
            model, ShardingPlan({"0": EmbeddingBagSharder("sgd", 0.1, placement=placement)})
        )
        train_step(model[0], dense, stock_optimizer(dense, "sgd"), [2, 1])
    shard_module(model, plan := ShardingPlan({"0": EmbeddingBagSharder("adagrad", 0.1)}))
    with pytest.raises(ValueError, match="has state"):
        shard_module(model, plan)


@pytest.mark.ranks(2)
def test_unseeded_ranks_get_rank_0s_tables_and_keep_their_generators():
    dense = mixed()
    torch.manual_seed(dist.get_rank())
    own, generator = mixed(), torch.get_rng_state()
    assert_same_tables(sharded(own, placement=PLACEMENT), dense, 0)
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.ranks(1, 3)
def test_meta_tables_get_the_values_that_dense_ones_would():
    def build():
        torch.manual_seed(3)
        return EmbeddingBagCollection(
            {k: nn.EmbeddingBag(8, 6, padding_idx=5) for k in KINDS[::-1]}
        )

    dense = build()
    with torch.device("meta"):
        blank = build()
    tables = sharded(blank, placement={kind: kind for kind in KINDS}, **options_for("adagrad"))
    assert_same_tables(tables, dense, 0)
    torch.manual_seed(0)
    train_step(tables, dense, stock_optimizer(dense, "adagrad"), [2] * dist.get_world_size())


@pytest.mark.ranks(4)
def test_a_meta_table_is_never_whole():
    blank = EmbeddingBagCollection({"t": nn.EmbeddingBag(2**16, 64, device="meta")})
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        tables = sharded(blank)
    assert max(event.self_cpu_memory_usage for event in profile.events()) == 2**22
    assert tables["t"].weight.local_tensor().isfinite().all()
