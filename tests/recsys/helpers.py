"""Batches for every rank, and the oracle: stock torch modules and optimizers in one process."""

import copy

import torch
import torch.distributed as dist
from torch import nn

from shardplug import ShardingPlan, full_tensor, shard_module
from shardplug_recsys import EmbeddingBagCollection, EmbeddingBagSharder

KINDS = ("table_wise", "row_wise", "column_wise", "replicated")
RULES = (None, "sgd", "adagrad", "rowwise_adagrad")
FEATURES = {name: name for name in ("sum", "mean", "max", "one", "weighted", "learnt")} | {
    "sum again": "sum",
    "max again": "max",
}


def mixed(dtype=torch.float32):
    """Every mode, with tables that have fewer rows or columns than there are ranks."""
    tables = {
        "sum": nn.EmbeddingBag(11, 19, mode="sum"),
        "mean": nn.EmbeddingBag(7, 3, mode="mean", padding_idx=5, include_last_offset=True),
        "max": nn.EmbeddingBag(9, 4, mode="max", padding_idx=0),
        "one": nn.EmbeddingBag(1, 1, mode="mean"),
        "weighted": nn.EmbeddingBag(1500, 2, mode="sum", padding_idx=-1),
        "learnt": nn.EmbeddingBag(6, 5, mode="sum", padding_idx=2),
    }
    with torch.no_grad():
        tables["max"].weight.round_()  # for ties
        tables["mean"].weight[5] = 100  # a padding row that shows if it is used
    return EmbeddingBagCollection(tables, FEATURES).to(dtype)


def random_batch(collection, samples, index_dtype=torch.int64):
    batch = {}
    for feature, name in collection.features.items():
        table = collection[name]
        ends = torch.randint(5, (samples,)).cumsum(0)
        offsets = torch.cat([torch.zeros(1, dtype=torch.int64), ends])
        ids = torch.randint(table.num_embeddings, (int(offsets[-1]),))
        ids[::3] = ids[:1].clone()  # repeats, even in a large table
        offsets = offsets if table.include_last_offset else offsets[:-1]
        device = table.weight.device
        batch[feature] = (ids.to(device, index_dtype), offsets.to(device, index_dtype))
        if name in ("weighted", "learnt"):
            weights = torch.randn(len(ids), dtype=table.weight.dtype).to(device)
            batch[feature] += (weights.requires_grad_(name == "learnt"),)
    return batch


def sharded(collection, *args, **options):
    """A sharded copy."""
    model = nn.ModuleDict({"tables": copy.deepcopy(collection)})
    shard_module(model, ShardingPlan({"tables": EmbeddingBagSharder(*args, **options)}))
    return model["tables"]


def stock_forward(collection, batch):
    return torch.cat([collection[t](*batch[f]) for f, t in collection.features.items()], 1)


class RowwiseAdagrad(torch.optim.Optimizer):
    def __init__(self, parameters, lr, eps):
        super().__init__(parameters, {"lr": lr, "eps": eps})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for p in group["params"]:
            if p.grad is not None:
                sums = self.state[p]["sum"] = self.state[p].get("sum", 0) + p.grad.square().mean(1)
                p -= group["lr"] * p.grad / (sums.sqrt() + group["eps"])[:, None]


EPS = 1e-2  # large enough that a gradient near zero does not magnify rounding


def stock_optimizer(module, rule, lr=0.1):
    if rule in (None, "sgd"):
        return torch.optim.SGD(module.parameters(), lr)
    kind = torch.optim.Adagrad if rule == "adagrad" else RowwiseAdagrad
    return kind(module.parameters(), lr=lr, eps=EPS)


def options_for(rule):
    return {"optimizer": rule, "lr": 0.1, "eps": EPS} if rule else {}


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(full_tensor(actual), expected, rtol=tolerance, atol=tolerance)


def assert_same_tables(tables, dense, tolerance=1e-4):
    state = tables.state_dict()
    assert list(state) == list(dense.state_dict())
    for key, value in dense.state_dict().items():
        assert_close(state[key], value, tolerance)


def train_step(tables, dense, optimizer, samples, tolerance=1e-4, **options):
    """One step of both, with `samples[r]` on rank r. Outputs and gradients must agree."""
    rank, stock = dist.get_rank(), tables.optimizer is None
    batches = [random_batch(dense, count, **options) for count in samples]
    mine = copy.deepcopy(batches[rank])
    output = tables(mine)
    assert type(output) is torch.Tensor
    seeds = [output.new_empty(count, output.shape[1]).normal_() for count in samples]
    tables.zero_grad()
    output.backward(seeds[rank])

    optimizer.zero_grad()
    for each, batch in enumerate(batches):
        if not samples[each]:
            assert each != rank or len(output) == 0
            continue
        expected = stock_forward(dense, batch)
        expected.backward(seeds[each] / len(samples))
        if each == rank:
            assert_close(output, expected, tolerance)
            if "learnt" in batch:  # an input's gradient is that of its own rank's loss
                wanted = batch["learnt"][2].grad * len(samples)
                assert_close(mine["learnt"][2].grad, wanted, tolerance)
    for ours, theirs in zip(tables.parameters(), dense.parameters(), strict=True):
        if stock and theirs.grad is not None:
            assert_close(ours.grad, theirs.grad, tolerance)
        elif not stock or not theirs.requires_grad:
            assert ours.grad is None
    optimizer.step()
    if stock:
        torch.optim.SGD(tables.parameters(), optimizer.param_groups[0]["lr"]).step()
    assert_same_tables(tables, dense, tolerance)


class Jagged:
    """As much of TorchRec's KeyedJaggedTensor as the collections use."""

    def __init__(self, keys, values, lengths, weights=None):
        self.keys = lambda: keys
        self.values = lambda: torch.tensor(values)
        self.lengths = lambda: torch.tensor(lengths, dtype=torch.int32)
        self.weights_or_none = lambda: weights and torch.tensor(weights)
