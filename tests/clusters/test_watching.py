"""Watching for faults costs each rank the same number of store requests in a job of any size."""

import pytest
import torch.distributed as dist

from shardplug._collectives import board, health
from shardplug.errors import CollectiveError, WaitWarning


class Counting:
    """Passes requests on to a store, and counts them."""

    def __init__(self, store):
        self.store, self.requests = store, 0

    def __getattr__(self, name):
        self.requests += 1
        return getattr(self.store, name)


@pytest.fixture
def make(monkeypatch):
    """The `Health` of each rank of a group, in its first collective, and their store."""
    monkeypatch.setattr(board, "_STORE_PATIENCE", 60)  # for a loaded machine
    monkeypatch.setattr(board.dist, "PrefixStore", lambda prefix, store: store)

    def make(size):
        store = Counting(dist.HashStore())
        ranks = [health.Health(store, rank, size) for rank in range(size)]
        for rank in ranks:
            rank.begin("all_reduce")
        return ranks, store

    return make


def requests_by_event(ranks, store):
    """What each event costs rank 0, while the last rank is absent."""
    counts, last = {}, len(ranks) - 1

    def count(name, action, *args):
        before = store.requests
        try:
            return action(*args)
        finally:
            counts[name] = store.requests - before

    for rank in ranks[1:-1]:
        rank.poll(0.1)
    count("the first poll", ranks[0].poll, 0.1)
    count("a later poll", ranks[0].poll, 0.2)
    with pytest.warns(WaitWarning, match=f"waiting for rank {last} to join"):
        count("a long wait", ranks[0].poll, 5)
    assert ranks[0].silent_peers() == [last]
    ranks[-1].poll(0.1)
    assert count("a search for the dead", ranks[0].silent_peers) == []
    for rank in ranks[1:]:
        rank.record(KeyError())
    count("an error", ranks[0].record, KeyError())
    count("going on after it", ranks[0].begin, "all_gather")
    ranks[-1].record(IndexError("no row 9"))
    with pytest.raises(CollectiveError, match=f"rank {last} failed alone with IndexError: no row"):
        count("a peer's lone error", ranks[0].poll, 0.1)
    return counts


def test_1024_ranks_each_ask_no_more_than_4_do(make):
    counts = requests_by_event(*make(1024))
    assert counts == requests_by_event(*make(4))
    assert counts["a later poll"] == 4


def test_a_timeout_names_a_few_of_many_absent_ranks(make):
    ranks, store = make(1024)
    with pytest.raises(CollectiveError, match=r"waiting for rank 1, .* rank 16, 1007 more"):
        ranks[0].poll(601)
    assert store.requests < 10


def test_the_earliest_error_counts_whichever_is_posted_first(make):
    (waiting, ahead, behind), _ = make(3)
    for rank in (waiting, ahead):
        rank.begin("all_gather")
    ahead.record(KeyError("after the collective"))
    waiting.poll(0.1)
    behind.record(KeyError("before it"))
    with pytest.raises(CollectiveError, match="rank 2 failed alone with KeyError: 'before it'"):
        waiting.poll(0.2)


def test_a_lone_error_names_the_ranks_that_did_not_have_it(make, monkeypatch):
    monkeypatch.setenv("SHARDPLUG_TIMEOUT", "0.01")
    ranks, _ = make(3)
    for rank in ranks[:2]:
        rank.record(KeyError("x"))
    with pytest.raises(CollectiveError, match=r"rank 0 failed with KeyError: 'x', but not rank 2$"):
        ranks[0].begin("all_reduce")


def test_errors_that_all_ranks_catch_do_not_fill_the_store(make):
    ranks, store = make(3)
    keys = []
    for _ in range(5):
        for rank in ranks:
            rank.record(KeyError())
        for rank in ranks:
            rank.begin("all_reduce")
        keys.append(store.num_keys())
    assert len(set(keys)) == 1
