"""The hooks that save and load sharded tensors which a module holds as plain attributes."""

import copy
import pickle

import pytest
import torch
from tests.checkpoint.helpers import cut, same
from tests.sharding.helpers import chunks
from torch import nn

import shardplug
from shardplug import ShardedTensor

KEYS = ["top", "inner.0.table"]


def hooked(*modules):
    for module in modules:
        module.register_state_dict_post_hook(shardplug.state_dict_hook)
        module.register_load_state_dict_pre_hook(shardplug.pre_load_state_dict_hook)
    return modules[0]


def build(seed, make=cut):
    """A model with two attributes that `make` turns into what it holds, and their dense values."""
    torch.manual_seed(seed)
    model, values = nn.Module(), [torch.randn(5, 2), torch.randn(2, 7)]
    model.inner = nn.Sequential(nn.Linear(2, 2))
    model.top, model.inner[0].table = map(make, values)
    model.scratch = torch.randn(2)
    return model, values


def columns(x):
    return cut(x, chunks(1))


def holds(model, values):
    held = model.top, model.inner[0].table
    return all(type(x) is ShardedTensor and same(x, y) for x, y in zip(held, values, strict=True))


@pytest.mark.ranks(2)
def test_attributes_are_state_only_with_the_hook():
    model, dense = build(0)[0], build(0, torch.clone)[0]
    assert list(model.state_dict()) == list(dense.state_dict())
    assert list(hooked(model).state_dict()) == [*hooked(dense).state_dict(), *KEYS]
    assert list(copy.deepcopy(model).state_dict(prefix="my_"))[2:] == [f"my_{key}" for key in KEYS]
    assert pickle.loads(pickle.dumps(dense)).load_state_dict(dense.state_dict()) == ([], [])


@pytest.mark.ranks(3)
@pytest.mark.parametrize("where", ["outer", "model", "everywhere"])
def test_a_strict_load_keeps_the_tensors_wherever_the_hooks_are(where):
    """The model is in the outer module twice, as a shared submodule."""

    def nest(model):
        outer = nn.ModuleDict({"a": model, "b": model})
        hooked(*{"outer": [outer], "model": [model], "everywhere": list(outer.modules())}[where])
        return outer

    (source, values), (target, _) = build(0), build(1, columns)
    state, outer, before = nest(source).state_dict(), nest(target), target.top
    assert {f"{name}.{key}" for name in "ab" for key in KEYS} <= state.keys()
    for _ in range(2):
        assert outer.load_state_dict(state) == ([], [])
    assert holds(target, values)
    assert target.top is before
    assert before.sharding_spec() == chunks(1)

    del state["a.inner.0.table"]
    state["a.inner.0.other"] = source.top
    assert outer.load_state_dict(state, strict=False) == (["a.inner.0.table"], ["a.inner.0.other"])
    with pytest.raises(RuntimeError, match=r'Missing key\(s\) in state_dict: "a.inner.0.table"\.'):
        outer.load_state_dict(state)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("how", ["copy", "assign", "meta"])
def test_plain_values_load_and_stay_sharded(how):
    source, values = build(0)
    state = {key: shardplug.full_tensor(x) for key, x in hooked(source).state_dict().items()}
    target, _ = build(1, lambda x: columns(x.to("meta" if how == "meta" else "cpu")))
    before = target.top.requires_grad_()
    hooked(target).load_state_dict(state, assign=how == "assign")
    assert holds(target, values)
    assert (target.top is before) == (how == "copy")
    assert (target.top.sharding_spec(), target.top.requires_grad) == (chunks(1), True)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("make", "assign"), [(lambda x: None, False), (columns, True)])
def test_the_saved_tensor_takes_the_place_of_none_or_is_assigned(make, assign):
    source, target = hooked(build(0)[0]), build(1, make)[0]
    hooked(target, target.inner).load_state_dict(source.state_dict(), assign=assign)
    assert target.top is source.top
    assert target.inner[0].table is source.inner[0].table


@pytest.mark.ranks(2)
def test_values_that_do_not_fit_are_reported_and_not_loaded():
    model, values = build(0)
    state = hooked(model).state_dict() | {"top": torch.ones(2), "inner.0.table": "text"}
    with pytest.raises(RuntimeError, match=r"(?s)'top': its shape is \[5, 2\], but \[2\].* a str"):
        model.load_state_dict(state, strict=False)
    assert holds(model, values)


@pytest.mark.ranks(3)
def test_a_round_trip_through_a_checkpoint(tmp_path):
    source, values = build(0)
    shardplug.save(hooked(source), tmp_path)
    for make in (columns, lambda x: columns(x.to("meta"))):
        assert holds(shardplug.load(hooked(build(1, make)[0]), tmp_path), values)
    target = hooked(build(1, lambda x: None)[0])
    target.load_state_dict(shardplug.load({}, tmp_path))
    assert holds(target, values)
    with pytest.raises(KeyError, match="'top', which the module lacks"):
        shardplug.load(build(1)[0], tmp_path)


@pytest.mark.ranks(3)
def test_a_round_trip_through_torchs_checkpoint(tmp_path):
    import torch.distributed.checkpoint as dcp

    (source, values), (target, _) = build(0), build(1, columns)
    dcp.save({"model": hooked(source)}, checkpoint_id=tmp_path)
    dcp.load({"model": hooked(target)}, checkpoint_id=tmp_path)
    assert holds(target, values)
