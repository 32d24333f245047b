"""Torchao's own quantization, as the oracle for ours and as a model to shard.

`make test-torchao` runs these. Torchao is kept out of the environment, because transformers would
import it in every program.
"""

import copy
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from tests.quant.helpers import LLAMA, Gated, assert_computes_alike, collectives_in, language_model
from tests.sharding.helpers import assert_close
from tests.transformers import zoo
from torch import nn

import shardplug
from shardplug import ChunkShardingSpec, ShardingPlan, full_tensor, layout_of
from shardplug_quant import QuantizedEmbedding, _torchao, quantize

pytestmark = [
    pytest.mark.ranks(3),
    pytest.mark.filterwarnings("ignore:::torchao"),
    pytest.mark.skipif(not find_spec("torchao"), reason="run `make test-torchao`"),
]


def by_torchao(model, name, **options):
    from torchao import quantization as ao
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

    by_groups, skewed = ao.PerGroup(32), ao.MappingType.ASYMMETRIC
    config = {
        "int8": lambda: ao.IntxWeightOnlyConfig(torch.int8, by_groups),
        "int4": lambda: ao.IntxWeightOnlyConfig(torch.int4, by_groups),
        "int4 with zero points": lambda: ao.IntxWeightOnlyConfig(torch.int4, by_groups, skewed),
        "int8 by row": ao.Int8WeightOnlyConfig,
        "int8 by tensor": lambda: ao.Int8WeightOnlyConfig(granularity=ao.PerTensor()),
        "int4 for the CPU": lambda: PrototypeInt4WeightOnlyConfig(32),
        "activations": ao.Int8DynamicActivationInt8WeightConfig,
    }[name]()
    ao.quantize_(model, config, **options)
    return model


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_we_lose_no_more_than_it_does(scheme):
    dense = nn.Linear(256, 50)
    weight = nn.init.normal_(dense.weight).clone()
    theirs, ours = by_torchao(copy.deepcopy(dense), scheme), quantize(dense, scheme)
    assert ours.scales.shape == theirs.weight.scale.shape
    assert (ours.dequantize() - weight).norm() <= (theirs.weight.dequantize() - weight).norm()


@pytest.mark.parametrize(
    "name",
    ["int8", "int4", "int4 with zero points", "int8 by row", "int8 by tensor", "int4 for the CPU"],
)
def test_its_models_are_split(name):
    expected, x = by_torchao(Gated(), name), torch.randn(3, 64)
    model = copy.deepcopy(expected)
    plan = shardplug.auto_plan(model)
    assert "torchao's integers, dim 1" in str(plan)
    shardplug.shard_module(model, plan)
    held = sum(getattr(x, "local_tensor", x.detach)().nbytes for x in model.parameters())
    assert held == plan.bytes_per_rank[dist.get_rank()]
    assert layout_of(model.down.qweight).dim == 1 and model.down.bits == int(name[3])
    assert collectives_in(model, x) == {"all_reduce": 1}
    if name == "int4 for the CPU":  # torch's kernel has no gradient
        assert_close(model(x), expected(x))
        assert torch.equal(
            full_tensor(model.up.scales), expected.up.weight.scale_and_zero[..., 0].T
        )
    else:
        assert_computes_alike(model, expected, x)
        assert_close(model.down.dequantize(), expected.down.weight.dequantize())


def test_a_hugging_face_model():
    expected = by_torchao(zoo.build("llama", **LLAMA), "int8 by row")
    model = shardplug.parallelize(copy.deepcopy(expected))
    assert zoo.share_of(model) < 0.45
    ids = torch.randint(zoo.VOCABULARY, (1, 4))
    assert_close(model(ids).logits, expected(ids).logits)


def test_a_plan_by_hand_with_unseeded_ranks():
    def build():
        is_layer = lambda x, _: isinstance(x, nn.Linear | nn.Embedding)  # noqa: E731
        return by_torchao(language_model(tied=False), "int4", filter_fn=is_layer)

    ids = torch.randint(19, (2, 5))
    torch.manual_seed(0)
    expected = build()
    torch.manual_seed(dist.get_rank())
    rows, columns = (ChunkShardingSpec(dim, [0, 1, 2]) for dim in (0, 1))
    plan = {"0.weight": rows, "1.up.*": rows, "1.down.weight": columns}
    model = shardplug.shard_module(build(), ShardingPlan(plan))
    assert isinstance(model[0], QuantizedEmbedding)
    assert_computes_alike(model, expected, ids)


def test_what_is_refused_is_left_as_it_was(monkeypatch):
    rows = ShardingPlan({"*.weight": ChunkShardingSpec(0, [0, 1, 2])})
    tied = by_torchao(Gated(), "int8")
    tied.up.weight = tied.gate.weight
    assert "tied" in shardplug.auto_plan(tied).notes["gate.weight"]
    misread = by_torchao(Gated(), "int4")
    monkeypatch.setattr(_torchao, "pack_int4", lambda x: x[:, ::2].to(torch.uint8))
    cases = {
        "only dense tensors": [tied, by_torchao(Gated(), "activations")],
        "not known": [misread],
    }
    for match, models in cases.items():
        for model in models:
            with pytest.raises(ValueError, match=match):
                shardplug.shard_module(model, rows)
            assert {type(layer) for layer in model.children()} == {nn.Linear}
            assert not any(map(layout_of, model.parameters()))


def test_its_format_for_cuda():
    """It is packed by a library that needs a card, so this builds one that is packed alike."""
    from torchao.quantization import Int4Tensor

    integers = torch.randint(-8, 8, (3, 64), dtype=torch.int8)
    scales, zeros = torch.rand(2, 3), torch.randn(2, 3)
    packed = (integers[:, ::2] & 15) | (integers[:, 1::2] << 4)
    weight = Int4Tensor(packed, scales, zeros, [1, 32], integers.shape)
    expected = integers * scales.T.repeat_interleave(32, 1) + zeros.T.repeat_interleave(32, 1)
    assert_close(_torchao.linear(torch.eye(64), *_torchao._paired(weight)).T, expected)
