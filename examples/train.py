"""Train a small transformer with its weights split, beside the same model trained whole.

    shardplug run -n 3 examples/train.py

The model is ordinary torch. It learns to continue a counting sequence, and the two loss curves
must agree, dropout and all.
"""

import argparse
import copy
import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import shardplug

VOCABULARY, WIDTH, HEADS, LENGTH = 31, 40, 5, 12


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        h = self.before_attention(x)
        q, k, v = (
            f(h).unflatten(-1, (HEADS, -1)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        h = F.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=0.1)
        x = x + self.out(h.transpose(1, 2).flatten(2))
        return x + self.down(F.dropout(F.gelu(self.up(self.before_mlp(x))), 0.1))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        nn.init.normal_(self.tokens.weight, std=0.1)
        self.positions = nn.Parameter(0.1 * torch.randn(LENGTH, WIDTH))
        self.blocks = nn.Sequential(Block(), Block())
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.tokens(ids) + self.positions)))


def plan(ranks: int) -> shardplug.ShardingPlan:
    # One placement for each head, so that no head is cut however many ranks there are.
    heads = [head * ranks // HEADS for head in range(HEADS)]
    by_output = {"q": heads, "k": heads, "v": heads, "up": range(ranks)}
    by_input = {"out": heads, "down": range(ranks)}
    specs = {"tokens.weight": shardplug.ChunkShardingSpec(0, range(ranks))}
    for name, owners in by_output.items():
        specs[f"blocks.*.{name}.*"] = shardplug.ChunkShardingSpec(0, owners)
    for name, owners in by_input.items():
        specs[f"blocks.*.{name}.weight"] = shardplug.ChunkShardingSpec(1, owners)
    return shardplug.ShardingPlan(specs)


def train(model: nn.Module, steps: int) -> list[float]:
    """The same loop serves the dense model and the sharded one."""
    torch.manual_seed(1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    losses = []
    for _ in range(steps):
        start, stride = torch.randint(VOCABULARY, (16, 1)), torch.randint(1, 4, (16, 1))
        ids = (start + stride * torch.arange(LENGTH + 1)) % VOCABULARY
        loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a sharded transformer beside a dense one.")
    parser.add_argument("--steps", type=int, default=50)
    steps = max(parser.parse_args().steps, 1)
    group = shardplug.group_of()
    torch.manual_seed(0)
    dense = Transformer()
    sharded = shardplug.shard_module(copy.deepcopy(dense), plan(group.size))
    curves = list(zip(train(dense, steps), train(sharded, steps), strict=True))
    gap = max(abs(whole - split) for whole, split in curves)
    if group.rank == 0:
        print(f"step   dense  on {group.size} rank{'s' * (group.size > 1)}")
        for step in sorted({*range(0, steps, 10), steps - 1}):
            print(f"{step + 1:4}  {curves[step][0]:6.4f}  {curves[step][1]:6.4f}")
        print(f"The largest gap in {steps} steps is {gap:.1e}.")
    if not gap < 1e-3:
        sys.exit("The sharded loss left the dense curve.")


if __name__ == "__main__":
    main()
