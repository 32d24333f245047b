"""A rank that skips a step, or that does one alone, is found out on either transport."""

import time
import warnings

import pytest
import torch
import torch.distributed as dist
from tests.drift.helpers import batch, block, rank, split
from tests.sharding.helpers import chunks
from torch import nn

import shardplug
from shardplug.errors import CollectiveError, WaitWarning
from shardplug.testing import RankPool


@pytest.fixture(scope="module", params=["shm", "gloo"])
def pool(request):
    env = {"SHARDPLUG_DISABLE": "shm" * (request.param == "gloo"), "SHARDPLUG_TIMEOUT": "60"}
    with RankPool(3, env=env, timeout=50) as pool:
        yield pool


class Unlucky(Exception):
    pass


def train(stage, ranks=(1,), joins=False):
    """A loop that skips the batch when an error comes, which is at `stage` of step 2."""
    step = 0

    def fail(now):
        if now == stage and step == 2 and rank() in ranks:
            raise Unlucky(f"no memory in {now}")

    class Middle(nn.Module):
        def forward(self, x):
            fail("forward")
            x.register_hook(lambda grad: fail("backward"))
            return x

    model = split(nn.Sequential(block(), Middle(), block()))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    for step in range(5):  # noqa: B007 (`fail` reads it)
        try:
            x = batch(0)
            out = model(shardplug.full_tensor(shardplug.from_local(x, 0)) if joins else x)
            fail("loss")
            out.register_hook(lambda grad: fail("the start of backward"))
            out.sum().backward()
            fail("clipping")
            optimizer.step()
        except Unlucky:
            continue
        except CollectiveError as error:
            return str(error)
    return "finished"


@pytest.mark.parametrize(
    ("stage", "joins", "message"),
    [
        ("forward", False, "rank 1 failed alone with Unlucky: no memory in forward"),
        ("backward", False, "rank 1 failed alone with Unlucky: no memory in backward"),
        ("the start of backward", False, "rank 1 failed alone with Unlucky"),
        ("loss", False, "rank 0 is at the start of a backward pass, but rank 1 is at"),
        ("loss", True, "the same"),
        ("clipping", False, "rank 0 has taken 3 optimizer steps, but rank 1 has taken 2"),
    ],
)
def test_a_batch_that_one_rank_skips(pool, stage, joins, message):
    for found in pool.run(train, stage, joins=joins):
        assert message in found


@pytest.mark.parametrize("stage", ["forward", "backward", "loss", "clipping"])
def test_a_batch_that_all_ranks_skip(pool, stage):
    assert pool.run(train, stage, ranks=range(3)) == ["finished"] * 3


def fail_in_backward_and_stay_away(path):
    model = split(nn.Sequential(block(), block()))
    out = model(batch(0))
    if rank() != 1:
        with pytest.raises(CollectiveError, match="rank 1 failed alone with ZeroDivisionError"):
            out.sum().backward()
        (path / str(rank())).touch()
        return
    out.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        torch.autograd.grad(out.sum(), list(model.parameters()))
    while len(list(path.iterdir())) < 2:  # the pool's time limit is shorter than the group's
        time.sleep(0.01)


def test_an_error_in_backward_reaches_the_others_while_its_rank_lives_on(pool, tmp_path):
    pool.run(fail_in_backward_and_stay_away, tmp_path)


def gather_early(path, action):
    """Rank 0 gathers, and the others come only once it has warned."""
    x, shown = shardplug.ones(chunks(0), 5), []

    def show(message, category, filename, line, *_):
        shown.append((str(message), category, filename))
        (path / "warned").touch()

    while rank() and not (path / "warned").exists():
        time.sleep(0.01)
    with warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardplug._collectives.health._LONG_WAIT", 10 if rank() else 0.3)
        warnings.simplefilter(action)
        warnings.showwarning = show
        assert shardplug.full_tensor(x).sum() == 5
    return shown


@pytest.mark.parametrize("action", ["default", "error"])
def test_a_rank_that_gathers_alone_says_what_it_waits_for_and_goes_on(pool, tmp_path, action):
    ((message, category, filename),), *others = pool.run(gather_early, tmp_path, action)
    assert "waiting for rank 1, rank 2 to join the all_gather that full_tensor needs" in message
    assert (category, filename, others) == (WaitWarning, __file__, [[], []])


def gather_alone_while_the_others_go_on():
    x = shardplug.ones(chunks(0), 5)
    with pytest.raises(CollectiveError, match="different collectives"):
        shardplug.full_tensor(x) if dist.get_rank() == 0 else x.sum()


def test_ranks_in_different_collectives_do_not_wait_for_the_timeout(pool):
    pool.run(gather_alone_while_the_others_go_on)
