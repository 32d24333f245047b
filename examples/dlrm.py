"""Train a DLRM-style click model: its tables sharded, its dense layers under DDP.

    shardplug run -n 2 examples/dlrm.py

The clicks are generated: a user clicks on items that suit their hidden taste. Rank 0 also trains
an unsharded copy on the whole of each batch, to show that the loss curves are the same.
"""

import argparse
import copy
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardplug
from shardplug_recsys import EmbeddingBagCollection, EmbeddingBagSharder

ROWS = {"user": 500, "item": 200, "region": 12}
FEATURES = {"user": "user", "item": "item", "history": "item", "region": "region"}
WIDTH, NUMBERS, LONGEST_HISTORY = 16, 4, 8
TABLE_LR, DENSE_LR, EPS = 0.1, 0.1, 1e-4


class DLRM(nn.Module):
    """Embeds every feature, and scores the dot products of all pairs."""

    def __init__(self):
        super().__init__()
        tables = {name: nn.EmbeddingBag(rows, WIDTH) for name, rows in ROWS.items()}
        for table in tables.values():
            nn.init.normal_(table.weight, std=0.1)
        self.tables = EmbeddingBagCollection(tables, FEATURES)
        self.bottom = nn.Sequential(nn.Linear(NUMBERS, WIDTH), nn.Tanh())
        pairs = (len(FEATURES) + 1) * len(FEATURES) // 2
        self.top = nn.Sequential(nn.Linear(WIDTH + pairs, 32), nn.SiLU(), nn.Linear(32, 1))

    def forward(self, numbers, features):
        bottom = self.bottom(numbers)
        vectors = torch.cat([bottom, self.tables(features)], 1).unflatten(1, (-1, WIDTH))
        first, second = torch.triu_indices(vectors.shape[1], vectors.shape[1], offset=1)
        products = (vectors @ vectors.mT)[:, first, second]
        return self.top(torch.cat([bottom, products], 1)).squeeze(1)


def clicks(steps, samples):
    """Whole batches, the same on every rank. Real ranks would each read their own files."""
    source = torch.Generator().manual_seed(0)
    taste, style = (torch.randn(ROWS[name], 2, generator=source) for name in ("user", "item"))
    for _ in range(steps):
        batch = {name: torch.randint(n, (samples,), generator=source) for name, n in ROWS.items()}
        batch["history"] = torch.randint(ROWS["item"], (samples, LONGEST_HISTORY), generator=source)
        batch["length"] = torch.randint(LONGEST_HISTORY + 1, (samples,), generator=source)
        batch["numbers"] = torch.randn(samples, NUMBERS, generator=source)
        liking = (taste[batch["user"]] * style[batch["item"]]).sum(1)
        chance = torch.sigmoid(3 * liking + batch["numbers"][:, 0])
        yield batch | {"click": torch.bernoulli(chance, generator=source)}


def summed_loss(model, batch):
    features = {name: batch[name][:, None] for name in ROWS}  # 2-D ids: bags of one
    lengths = batch["length"]
    history = batch["history"][torch.arange(LONGEST_HISTORY) < lengths[:, None]]
    features["history"] = (history, lengths.cumsum(0) - lengths)
    logits = model(batch["numbers"], features)
    return F.binary_cross_entropy_with_logits(logits, batch["click"], reduction="sum")


def dense_optimizer(model):
    parameters = [*model.bottom.parameters(), *model.top.parameters()]
    return torch.optim.SGD(parameters, DENSE_LR, 0.9, fused=True)


def descend(loss, *optimizers):
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--samples", type=int, default=512, help="in a step, over all ranks")
    args = parser.parse_args()
    if args.steps < 1 or args.samples < 1:
        parser.error("--steps and --samples must be at least 1")
    group = shardplug.group_of()
    torch.manual_seed(0)
    model = DLRM()

    alone = copy.deepcopy(model)
    stock = (
        dense_optimizer(alone),
        torch.optim.Adagrad(alone.tables.parameters(), TABLE_LR, eps=EPS),
    )

    lengths = {"history": LONGEST_HISTORY / 2}
    sharder = EmbeddingBagSharder("adagrad", TABLE_LR, eps=EPS, bag_lengths=lengths)
    shardplug.shard_module(model, shardplug.ShardingPlan({"tables": sharder}))
    wrapped, optimizer = DistributedDataParallel(model), dense_optimizer(model)
    if group.rank == 0:
        print(f"{model.tables.plan}\n\nstep  sharded  one process")

    gaps = []
    for step, batch in enumerate(clicks(args.steps, args.samples), 1):
        mine = {name: x.tensor_split(group.size)[group.rank] for name, x in batch.items()}
        # Gradients are averaged over ranks. This weighs all samples alike, however they are split.
        loss = descend(summed_loss(wrapped, mine) * group.size / args.samples, optimizer)
        loss = group.all_reduce(torch.tensor(loss)).item() / group.size
        if group.rank == 0:
            expected = descend(summed_loss(alone, batch) / args.samples, *stock)
            gaps.append(abs(loss - expected))
            if step in (1, args.steps) or step % 50 == 0:
                print(f"{step:4}  {loss:7.4f}  {expected:11.4f}")
    if group.rank == 0:
        gap = torch.tensor(gaps).max()
        print(f"\nThe losses differ by at most {gap:.1e}.")
        if not gap < 1e-3:
            sys.exit("That is more than rounding explains.")


if __name__ == "__main__":
    main()
