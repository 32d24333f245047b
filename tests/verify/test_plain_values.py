"""`verify` names the line at which the ranks' plain values came apart."""

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from tests.verify.helpers import leaf, next_line
from torch.utils.data import DataLoader, DistributedSampler

import shardplug
from shardplug import verify
from shardplug.errors import CollectiveError, MismatchError

pytestmark = pytest.mark.ranks(2)


def seeded_by_rank(lines):
    torch.manual_seed(dist.get_rank())
    lines.append(next_line())
    noise = torch.rand(2, 3)
    return (torch.ones(2, 3) + noise).tanh()


def a_slice_for_each_rank(lines):
    data = torch.randn(4, 3)
    lines.append(next_line())
    batch = data.chunk(2)[dist.get_rank()][:, :3]
    return batch * 2


def a_sampler(lines):
    data = torch.randn(8, 3)
    lines.append(next_line())
    for batch in DataLoader(data, batch_size=2, sampler=DistributedSampler(data)):
        return batch.float() + 1


def written_through_a_view(lines):
    x = torch.zeros(2, 3)
    row = x[0]
    lines.append(next_line())
    row.add_(dist.get_rank())
    return x + 1


def from_numpy(lines):
    x = torch.from_numpy(numpy.full((2, 3), dist.get_rank(), "float32"))
    lines.append(next_line())
    y = x + 1
    return y * 2


def another_length(lines):
    lines.append(next_line())
    x = torch.ones(1 + dist.get_rank(), 3)
    return x * 2


def after_an_earlier_difference_was_undone(lines):
    x = torch.full((2, 3), float(dist.get_rank()))
    dist.all_reduce(x)
    lines.append(next_line())
    y = x * dist.get_rank()
    return y + 1


def on_one_rank_only(lines):
    x = torch.ones(2, 3)
    if dist.get_rank() == 1:
        x = x * 2
    lines.append(f"{__file__}:{on_one_rank_only.__code__.co_firstlineno + 3}")
    return x + 1


@pytest.mark.parametrize(
    "make",
    [
        seeded_by_rank,
        a_slice_for_each_rank,
        a_sampler,
        written_through_a_view,
        from_numpy,
        another_length,
        after_an_earlier_difference_was_undone,
        on_one_rank_only,
    ],
)
def test_the_origin_is_named(make):
    weight, lines = leaf(4, 3), []
    with pytest.raises(MismatchError) as error, verify():
        x = make(lines)
        use = next_line()
        F.linear(x, weight)
    origin, _, rest = str(error.value).partition("They reach torch.nn.functional.linear")
    assert f"at {lines[0]}\n" in origin
    assert f"at {use}\n" in rest


@pytest.mark.parametrize("hidden", [False, True])
def test_targets_that_differ_show_in_the_backward_pass(hidden):
    """A spot check sees only the first plain gradient of a pass, and verify sees all."""
    shardplug.group_of(dist.new_group())  # a second group must not confuse it
    with pytest.raises(MismatchError, match="backward pass") as error, verify():
        line = next_line()
        target = torch.full((3,), float(dist.get_rank()))
        loss = F.mse_loss(leaf(4, 3).sum(0), target)
        (loss + leaf(4).sum() if hidden else loss).backward()
    assert f"in the result of torch.full\n  at {line}\n" in str(error.value)


def test_a_number_that_differs():
    with pytest.raises(MismatchError, match=r"0\.5 on rank 0, and 1\.5 on rank 1"), verify():
        leaf(4) * (dist.get_rank() + 0.5)


def test_differing_on_purpose_and_logging_on_one_rank():
    weight = leaf(3, 4, dim=1)
    torch.manual_seed(dist.get_rank())
    with verify() as report:
        batch = shardplug.from_local(torch.rand(5, 2).exp(), 1)
        y = F.linear(batch, weight)
        y.square().mean().backward()
        if dist.get_rank() == 0:
            logged = y.max().item(), weight.grad.local_tensor().norm(), weight.shape, repr(weight)
            assert logged[0] != 0
        weight * (torch.ones(4) + 1e-7 * dist.get_rank())  # devices may round differently
    assert (report.forward, report.backward) == (2, 1)


def test_ranks_in_different_calls_raise():
    x = shardplug.ones(shardplug.ChunkShardingSpec(0, [0, 1]), 4, process_group=dist.new_group())
    with pytest.raises(CollectiveError, match=r"rank 0 is in \S+exp .* is in \S+sum"), verify():
        if dist.get_rank() == 0:
            x.exp()
        x.sum()
