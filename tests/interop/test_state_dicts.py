"""`Optimizer.load_state_dict`, and torch's helpers for state dicts with each of their options."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardplug
from shardplug import full_tensor, layout_of
from shardplug.testing import sample_specs

KINDS = {
    3: [{}, {"data": 3, "fully_shard": True}],
    4: [{"data": 2, "fully_shard": True}],
}


def helpers():
    from torch.distributed.checkpoint import state_dict

    return state_dict


def network():
    return nn.Sequential(
        nn.Linear(4, 7), nn.GELU(), nn.Linear(7, 2), nn.BatchNorm1d(2, affine=False)
    ).double()


def pair(seed, steps, **sizes):
    """A model and its optimizer after some steps. It is dense if `sizes` has `dense`."""
    torch.manual_seed(seed)
    model = network()
    if not sizes.pop("dense", False):
        shardplug.parallelize(model, **sizes)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 / (1 + seed), eps=1e-3)
    train(model, optimizer, steps)
    return model, optimizer


def train(model, optimizer, steps):
    for batch in torch.randn(steps, 5, 4, generator=torch.Generator().manual_seed(0)).double():
        model(batch).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def leaves(state):
    if isinstance(state, dict):
        return {(key, *path): x for key in state for path, x in leaves(state[key]).items()}
    if isinstance(state, list) and state and isinstance(state[0], dict):
        return leaves(dict(enumerate(state)))
    return {(): state}


def assert_same(state, expected):
    state, expected = leaves(state), leaves(expected)
    assert state.keys() == expected.keys()
    for key, x in state.items():
        if torch.is_tensor(x):
            torch.testing.assert_close(full_tensor(x), expected[key])
        else:
            assert x == expected[key]


def assert_laid_out_like_the_parameters(optimizer):
    assert any(map(layout_of, optimizer.state))
    for x, state in optimizer.state.items():
        assert layout_of(state["step"]) is None
        for name in ("exp_avg", "exp_avg_sq"):
            ours, theirs = layout_of(state[name]), layout_of(x)
            assert (ours and ours.bare) is (theirs and theirs.bare)


@pytest.mark.ranks(3, 4)
def test_getting(world_size):
    dense = pair(0, 2, dense=True)
    for sizes in KINDS[world_size]:
        sharded = pair(0, 2, **sizes)
        for full, offload, flat in torch.cartesian_prod(
            *[torch.tensor([False, True])] * 3
        ).tolist():
            options = helpers().StateDictOptions(full, offload, flatten_optimizer_state_dict=flat)
            states = helpers().get_state_dict(*sharded, options=options)
            expected = helpers().get_state_dict(*dense, options=options)
            assert (states == ({}, {})) if full and offload and dist.get_rank() else all(states)
            for state, same in zip(states, expected, strict=True):
                assert any(map(layout_of, leaves(state).values())) is not full
                assert_same(state, same)


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("source", ["shards", "whole", "rank 0"])
@pytest.mark.parametrize("flat", [False, True])
def test_setting(source, flat, world_size):
    for sizes in KINDS[world_size]:
        dense, ours = pair(0, 2, dense=True), pair(1, 0, **sizes)
        given = pair(0, 2, **KINDS[3][0]) if source == "shards" else copy.deepcopy(dense)
        options = helpers().StateDictOptions(
            full_state_dict=source != "shards",
            cpu_offload=source == "rank 0",
            broadcast_from_rank0=source == "rank 0",
            flatten_optimizer_state_dict=flat,
        )
        if source == "shards" and world_size == 4:  # a module's own load keeps to one mesh
            given = pair(0, 2, **sizes)
        weights, state = helpers().get_state_dict(*given, options=options)
        helpers().set_state_dict(
            *ours, model_state_dict=weights, optim_state_dict=state, options=options
        )
        assert_laid_out_like_the_parameters(ours[1])
        for each in (dense, ours):
            train(*each, 2)
        assert_same(ours[0].state_dict(), dense[0].state_dict())
        assert_same(ours[1].state_dict(), dense[1].state_dict())


@pytest.mark.ranks(4)
@pytest.mark.filterwarnings("ignore:`_get_pg_default_device`", "ignore:Multiple backends")
@pytest.mark.parametrize("broadcast", [False, True])
def test_a_model_on_the_meta_device_gets_only_its_shards(broadcast):
    dense, x = network(), torch.randn(5, 4).double()
    with torch.device("meta"):
        model = network()
    with shardplug.keep_on_meta():
        shardplug.parallelize(model, data=2, fully_shard=True)
    layouts = list(map(layout_of, model.parameters()))
    assert all(each.is_meta for each in model.parameters())
    state = {} if broadcast and dist.get_rank() else dense.state_dict()
    options = helpers().StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
    helpers().set_model_state_dict(model, state, options=options)
    assert list(map(layout_of, model.parameters())) == layouts
    for each in (model, dense):
        each(x).sin().sum().backward()
    assert_same(*({k: p.grad for k, p in m.named_parameters()} for m in (model, dense)))


@pytest.mark.ranks(3)
def test_a_broadcast_brings_what_only_the_first_rank_knows():
    dense, ours = pair(0, 1, dense=True), pair(1, 0)
    torch.optim.lr_scheduler.StepLR(dense[1], 1)  # it adds `initial_lr` to the groups
    state = helpers().get_optimizer_state_dict(*dense) if dist.get_rank() == 0 else {}
    options = helpers().StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    helpers().set_optimizer_state_dict(*ours, state, options=options)
    assert_same(ours[1].state_dict(), dense[1].state_dict())


@pytest.mark.ranks(3)
def test_a_bad_broadcast_raises_on_every_rank():
    model, good = pair(1, 0)[0], network().state_dict()
    options = helpers().StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    for state, error, text in [
        ({**good, "extra": torch.ones(2)}, RuntimeError, "Unexpected key.*extra"),
        ({key: good[key] for key in list(good)[1:]}, RuntimeError, "Missing key.*0.weight"),
        ({**good, "0.weight": torch.ones(1, 4)}, RuntimeError, "size mismatch for 0.weight"),
        (model.state_dict(), ValueError, "'0.weight' is sharded.*full_state_dict=True"),
    ]:
        with pytest.raises(error, match=text):
            helpers().set_model_state_dict(model, {} if dist.get_rank() else state, options=options)


@pytest.mark.ranks(3, 4)
def test_an_optimizer_lays_out_what_it_loads_like_its_parameters(world_size):
    dense = pair(0, 2, dense=True)
    previous = copy.deepcopy(dense)
    for sizes in [*KINDS[world_size], {}, {"dense": True}]:
        ours = pair(1, 0, **sizes)
        ours[1].load_state_dict(previous[1].state_dict())
        if "dense" in sizes:
            assert not any(map(layout_of, leaves(ours[1].state_dict()).values()))
        else:
            assert_laid_out_like_the_parameters(ours[1])
        assert_same(ours[1].state_dict(), dense[1].state_dict())
        previous = ours


@pytest.mark.ranks(3)
@pytest.mark.parametrize("shape", [(5, 4), ()])
@pytest.mark.parametrize("name", ["Adam", "NAdam", "ASGD", "Adafactor"])
def test_training_goes_on_from_dense_state_in_every_layout(name, shape):
    def step(optimizer, x):
        optimizer.zero_grad()
        (x * torch.arange(x.numel()).view(shape)).exp().sin().add(x).sum().backward()
        optimizer.step()

    dense = nn.Parameter(torch.rand(shape).double() / 9)
    step(optimizer := getattr(torch.optim, name)([dense]), dense)
    start, state = dense.detach().clone(), copy.deepcopy(optimizer.state_dict())
    step(optimizer, dense)
    for spec in sample_specs(shape).values():
        x = nn.Parameter(shardplug.shard_tensor(start, spec))
        (optimizer := getattr(torch.optim, name)([x])).load_state_dict(copy.deepcopy(state))
        step(optimizer, x)
        torch.testing.assert_close(full_tensor(x), dense)


@pytest.mark.ranks(3)
def test_gathering_a_state_and_cutting_it_to_fit():
    dense, model = pair(0, 0, dense=True)[0].state_dict(), pair(0, 0)[0]
    own, keep = model.state_dict(), dist.get_rank() == 1
    term = shardplug.PartialTensor.from_local(torch.ones(2))
    state = {"model": own, "others": [own["0.weight"], term, "text"]}
    whole = shardplug.gather_state(state, keep)
    assert layout_of(own["0.weight"]) and whole["others"][0] is whole["model"]["0.weight"]
    if keep:
        assert not shardplug.groups_of(whole)
        assert_same(whole["model"], dense)
        assert whole["others"][1].tolist() == [3, 3]
    else:
        assert whole["others"] == [None, None, "text"]

    like = pair(1, 0, data=3, fully_shard=True)[0].state_dict()
    for given in (dense, own):
        cut = shardplug.cut_state(given | {"extra": [own["0.weight"]]}, like)
        assert layout_of(cut.pop("extra")[0]) is None
        assert_same(cut, dense)
        for key, x in cut.items():
            ours, theirs = layout_of(x), layout_of(like[key])
            assert (ours and ours.bare) is (theirs and theirs.bare)
