import copy
import dataclasses
from collections import OrderedDict, namedtuple

import pytest
import torch
import torch.distributed as dist
from tests.sharding.helpers import assert_close, assert_same_gradients, chunks
from torch import nn

import shardplug
from shardplug import PartialTensor, ShardingPlan, shard_module
from shardplug.testing import assert_collectives

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object


def model_output(x):
    from transformers.modeling_outputs import CausalLMOutput

    return CausalLMOutput(logits=x)


class Packs(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.pack = pack

    def forward(self, x):
        return self.pack(PartialTensor.from_local(x))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x: x, lambda out: out),
        (lambda x: (None, ["text", {"key": x}], x), lambda out: out[1][1]["key"]),
        (lambda x: Pair(1, OrderedDict(a=x)), lambda out: out.second["a"]),
        (lambda x: Frozen([x]), lambda out: out.value[0]),
        (model_output, lambda out: out.logits),
        (model_output, lambda out: out[0]),
    ],
)
def test_a_pending_sum_is_taken_as_it_leaves_the_root(pack, unpack):
    model = copy.deepcopy(shard_module(Packs(pack), ShardingPlan({})))
    with assert_collectives(all_reduce=1):
        output = model(torch.ones(3))
    assert type(output) is type(pack(torch.ones(3)))
    assert type(unpack(output)) is torch.Tensor
    assert unpack(output).tolist() == [2, 2, 2]


@pytest.mark.ranks(1)
def test_an_output_with_nothing_pending_is_the_same_object():
    output = [torch.ones(1)]
    output.append(output)
    assert shard_module(nn.Identity(), ShardingPlan({}))(output) is output


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("split", [None, 0, 1])  # a plain, a sharded and a partial output
@pytest.mark.parametrize("local", [False, True])
def test_an_output_is_resharded(world_size, split, local):
    dense = nn.Sequential(nn.Linear(5, 4, bias=False))
    plan = {} if split is None else {"0.weight": chunks(split)}
    plan = ShardingPlan(plan, {"*": chunks(0)}, [""] if local else None)
    model = copy.deepcopy(shard_module(copy.deepcopy(dense), plan))
    x, weights = torch.randn(2, 5), torch.randn(2, 4)
    found, expected = model(x), dense(x)
    if local:
        assert type(found) is torch.Tensor
        assert found.shape == ([[2], [1, 1], [1, 1, 0]][world_size - 1][dist.get_rank()], 4)
        found = shardplug.from_local(found, 0)
    else:
        assert found.sharding_spec() == chunks(0)
    assert_close(found, expected)
    found.backward(weights)
    expected.backward(weights)
    assert_same_gradients(model, dense)


@pytest.mark.ranks(1)
def test_an_iterator_of_local_outputs_is_refused():
    with pytest.raises(TypeError, match="must be a list of paths"):
        shard_module(nn.Identity(), ShardingPlan({}, return_local_tensor=iter([""])))


@pytest.mark.ranks(2)
def test_an_output_spec_passes_over_plain_tensors_in_a_container():
    plan = ShardingPlan({}, {"": chunks(0)})
    model = shard_module(Packs(lambda x: (torch.tensor(1.5), x)), plan)
    with assert_collectives(reduce_scatter=1):
        loss, values = model(torch.ones(4))
    assert type(loss) is torch.Tensor
    assert values.local_tensor().tolist() == [2, 2]
