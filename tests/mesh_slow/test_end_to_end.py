"""A single-process training loop gives a language model the dense values on every mesh of 4 ranks.

Warnings are errors here, so no step may need a fallback.
"""

import pytest
import torch
import torch.nn.functional as F
from tests.parallel.data_helpers import assert_runs_alike, pair
from tests.transformers import zoo
from torch import nn

import shardplug

pytestmark = [
    pytest.mark.ranks(4),
    pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated"),
]

MESHES = [
    {"data": 4},
    {"data": 2, "tensor": 2},
    {"data": 2, "context": 2},
    {"context": 2, "tensor": 2},
    {"data": 2, "tensor": 2, "sequence_parallel": True},
    {"context": 2, "tensor": 2, "sequence_parallel": True},
    {"data": 4, "fully_shard": True},
    {"data": 2, "context": 2, "fully_shard": True},
    {"data": 2, "tensor": 2, "fully_shard": True},
    {"data": 2, "tensor": 2, "fully_shard": True, "sequence_parallel": True},
]
WITH_EXPERTS = [
    {"data": 4, "expert_parallel": True},
    {"data": 2, "context": 2, "expert_parallel": True, "fully_shard": True},
    {
        "data": 2,
        "tensor": 2,
        "expert_parallel": True,
        "fully_shard": True,
        "sequence_parallel": True,
    },
]
on_meshes = pytest.mark.parametrize(
    ("name", "mesh"),
    [*(("llama", mesh) for mesh in MESHES), *(("mixtral", mesh) for mesh in WITH_EXPERTS)],
    ids=lambda x: x if type(x) is str else "-".join(f"{key}={value:d}" for key, value in x.items()),
)


def padded(rows, tokens):
    """A batch whose rows have unequal numbers of tokens."""
    mask = (torch.arange(tokens) < torch.randint(2, tokens + 1, (rows, 1))).long()
    ids = torch.randint(3, zoo.VOCABULARY, (rows, tokens)) * mask
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


@on_meshes
def test_training(name, mesh):
    def train(model):
        optimizer, seen = torch.optim.SGD(model.parameters(), 0.1, 0.9, fused=True), []
        for step, shape in enumerate([(3, 7), (1, 5), (4, 6)]):
            if step:
                model.gradient_checkpointing_enable({"use_reentrant": step == 1})
            optimizer.zero_grad()
            with shardplug.collectives.no_sync():
                seen.append(model(**padded(*shape), use_cache=False).loss)
                seen[-1].backward()
            ids = torch.randint(zoo.VOCABULARY, shape)
            logits = model(ids, use_cache=False).logits
            seen.append(F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()))
            seen[-1].backward()
            seen.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0))
            optimizer.step()
        return seen

    assert_runs_alike(train, *pair(zoo.build(name, attention_dropout=0.1).train(), **mesh))


@on_meshes
def test_generate(name, mesh):
    ids, mask = torch.randint(3, zoo.VOCABULARY, (3, 4)), torch.ones(3, 4, dtype=torch.long)
    ids[-1, :2] = mask[-1, :2] = 0
    assert_runs_alike(
        lambda model: model.generate(ids, attention_mask=mask, max_new_tokens=3),
        *pair(zoo.build(name), **mesh),
    )
