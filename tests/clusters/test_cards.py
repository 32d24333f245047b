"""Which card and backend each rank gets. Ranks are threads here, and CUDA is a stand-in."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from shardplug import Job
from shardplug_launch.cards import take_card

NCCL = "cpu:gloo,cuda:nccl"


@pytest.fixture
def join(monkeypatch):
    """Each rank's backend, card and warning, given the cards that each sees: a letter for each."""
    mine = threading.local()
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(mine.cards))
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: setattr(mine, "index", index))
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=mine.cards[index])
    )

    def join(seen, local_ranks=None, launcher="srun"):
        store = dist.HashStore()

        def rank(rank):
            mine.cards, mine.index = seen[rank], 0
            job = Job(launcher, rank, len(seen), (local_ranks or range(len(seen)))[rank])
            backend, warning = take_card(job, store)
            return backend, seen[rank][mine.index : mine.index + 1], warning

        with ThreadPoolExecutor(len(seen)) as pool:
            backends, cards, warnings = zip(*pool.map(rank, range(len(seen))), strict=True)
        assert len(set(backends)) == 1
        return backends[0], "".join(cards), warnings[0]

    return join


@pytest.mark.parametrize(
    ("seen", "local_ranks", "cards"),
    [
        (["abcd"] * 3, None, "abc"),
        (["a", "b", "c"], None, "abc"),  # one visible card a rank, as with --gpus-per-task=1
        (["ab", "cd", "ef"], None, "ade"),  # --gpus-per-task=2
        (["ab", "cd", "ab", "cd"], None, "adbc"),  # cards bound by the nearest socket
        (["ab", "a"], None, "ba"),
        (["ab", "ab", "cd", "cd"], [0, 1, 0, 1], "abcd"),  # two hosts
        (["ab", "ab"], [1, 0], "ba"),
        (["ab", "ab"], [None, None], "ab"),
    ],
)
def test_each_rank_gets_a_card_of_its_own(join, seen, local_ranks, cards):
    assert join(seen, local_ranks) == (NCCL, cards, None)


@pytest.mark.parametrize(
    ("seen", "cards", "reason"),
    [
        (["a", "a"], "aa", "ranks 0 and 1 share a card"),
        (["ab"] * 4, "abab", "ranks 0 and 2 share a card"),
        (["a", "b", "c", "c"], "abcc", "ranks 2 and 3 share a card"),
        (["a", ""], "a", "rank 1 sees no card"),
    ],
)
def test_all_ranks_fall_back_to_gloo_together_and_say_why(join, seen, cards, reason):
    backend, found, warning = join(seen)
    assert (backend, found) == ("gloo", cards)
    assert reason in warning


def test_a_torch_without_nccl(join, monkeypatch):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: False)
    backend, cards, warning = join(["ab", "ab"])
    assert (backend, cards) == ("gloo", "ab")
    assert "built without" in warning


def test_no_cards_are_no_reason_to_warn(join):
    assert join(["", ""]) == ("gloo", "", None)


def test_a_lone_process_keeps_the_card_that_it_chose(join, monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: pytest.fail("it was changed"))
    assert join(["ab"], launcher=None)[0] == NCCL


def test_cards_with_no_uuid_go_by_what_the_launcher_says(join, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert join(["a", "a"])[0] == "gloo"
    monkeypatch.setenv("SLURM_GPUS_PER_TASK", "1")
    assert join(["a", "b"]) == (NCCL, "ab", None)
    assert join(["a", "a"], launcher="torchrun")[0] == "gloo"
