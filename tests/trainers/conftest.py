import contextlib
import functools
import os

import pytest

from shardplug.testing import RankPool

ENVIRONMENT = {"OMP_NUM_THREADS": "1"}  # or accelerate warns that it has chosen a number
SLOW = [
    "shardplug_transformers._trainer.trainer",
    "trl.trainer.sft_trainer",
    "trl.trainer.dpo_trainer",
    "trl.trainer.grpo_trainer",
]


def as_launched(function, *args, **kwargs):
    """Call it with the variables that a launcher sets, which tell accelerate of the ranks."""
    import torch.distributed as dist

    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    return function(*args, **kwargs)


@pytest.fixture(scope="session")
def on_ranks():
    """`on_ranks(2, function, ...)` returns each rank's result.

    The `ranks` marker will not do, since a test saves on some ranks and resumes on others, and its
    oracle is transformers' own Trainer in a process with no group.
    """
    with contextlib.ExitStack() as stack:

        @functools.cache
        def pool(size):
            return stack.enter_context(RankPool(size, env=ENVIRONMENT, timeout=400, preload=SLOW))

        yield lambda size, *args, **kwargs: pool(size).run(as_launched, *args, **kwargs)


@pytest.fixture
def compare(on_ranks, tmp_path):
    """`compare(run, size, how)` asserts that `run(folder, how)` gives ranks the dense result."""
    from tests.trainers.runs import DENSE, assert_alike

    def compare(run, size, how, tolerance=1e-4, **options):
        expected = run(tmp_path / "dense", DENSE, **options)
        for found in on_ranks(size, run, tmp_path / "sharded", how, **options):
            assert_alike(found, expected, tolerance)
        return expected

    return compare


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("CI", "1")  # TRL reports each trainer to the hub, except in CI
