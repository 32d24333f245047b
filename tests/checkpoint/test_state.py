"""Plain values, the shape of the state, and what is refused."""

import collections
import enum
import os
import pathlib
import random
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from tests.checkpoint.helpers import cut, forge, same, strays
from tests.sharding.helpers import chunks
from torch import nn

import shardplug
from shardplug.cli import main
from shardplug.errors import CheckpointError, MismatchError

VALUES = {
    "scalars": [None, True, 1, 1.0, -0.0, 2**80, 0.1, float("inf"), float("nan"), 1 - 2j],
    "text": ["", 'é\n"', b"\x00\xff", "0" * 64],
    "containers": [(), [], {}, (1, [2, (3,)]), {3}, {"tensor": "x"}, {"dict": []}],
    "keys": {1: "int", "1": "str", (1, "a"): "tuple", None: "none", 2.5: "float", False: "bool"},
    "others": [torch.bfloat16, np.float32(1.5), np.arange(6, dtype=np.uint32).reshape(2, 3)],
    "random": random.Random(0).getstate(),
}


def test_plain_values_keep_their_types(tmp_path):
    shardplug.save(VALUES, tmp_path)
    assert repr(shardplug.load({}, tmp_path)) == repr(VALUES)
    assert repr(shardplug.load(dict.fromkeys(VALUES, 0), tmp_path)) == repr(VALUES)


def test_subclasses_of_plain_values_come_back_equal(tmp_path):
    Mode, Size = enum.Enum("Mode", {"A": "a", "B": "b"}, type=str), enum.IntEnum("Size", "S L")
    Pair = collections.namedtuple("Pair", "x n")
    plain = [1, 0.5, float("inf"), 1j, "text", b"bytes", {1}]
    state = {
        "torch": torch.__version__,
        "subclasses": [type("Own", (type(value),), {})(value) for value in plain],
        "numpy": [np.str_("a"), np.bytes_(b"a"), np.float64(0.1), np.bool_(True), np.int8(3)],
        "keys": {Mode.B: 1, Size.L: 2, Pair(1, 2): 3, torch.Size([2]): 4, torch.__version__: 5},
        "enums": [Mode.B, Size.L, enum.IntFlag("Flag", "R W")(3)],
    }
    shardplug.save(state, tmp_path)
    loaded = shardplug.load({}, tmp_path)
    assert loaded == state
    assert repr(loaded["subclasses"]) == repr(plain)
    mode, size, _ = shardplug.load({"enums": [Mode.A, Size.S]}, tmp_path)["enums"]
    assert mode is Mode.B
    assert size is Size.L


def test_a_value_that_would_not_come_back_equal_is_refused(tmp_path):
    class Tagged(int):
        def __eq__(self, other):
            return self is other

    cases = [
        (enum.Enum("Colour", "RED").RED, r"the Colour in 'a'.*\.name or \.value"),
        (pathlib.PurePosixPath("data"), r"the PurePosixPath in 'a'.*os\.fspath"),
        (Tagged(1), "the Tagged in 'a'"),
        (np.datetime64("2020"), "the datetime64 in 'a'"),
        (np.ma.masked_array([1], [True]), "the MaskedArray in 'a'"),
    ]
    for value, message in cases:
        with pytest.raises(TypeError, match=message):
            shardplug.save({"a": value}, tmp_path)


def nested(depth, wrap=lambda value: {"a": value}, value=0):
    for _ in range(depth):
        value = wrap(value)
    return value


class Stateful:
    def __init__(self, state_dict):
        self.state_dict = lambda: state_dict(self)

    def load_state_dict(self, state):
        raise AssertionError("nothing should be loaded")


@pytest.mark.ranks(2)
def test_cycles_and_endless_nesting_are_refused_on_every_rank(tmp_path):
    shardplug.save({"step": 1, "x": {"me": {}}}, tmp_path)
    itself, ring, module = {}, [], nn.Module()
    itself["me"], module.me = itself, module
    ring.append((ring,))

    def endless(_):
        return Stateful(endless)

    cases = [
        (itself, r"'x' contains itself, as 'x\.me'"),
        (ring, r"'x' contains itself, as 'x\.0\.0'"),
        (Stateful(lambda self: {"me": self}), r"'x' contains itself, as 'x\.me'"),
        (Stateful(lambda self: self), "'x' contains itself"),
        (Stateful(lambda self: itself), "'x' contains itself"),
        (module, "the Module in 'x' recursed without end"),
        (Stateful(endless), "too deeply under 'x'"),
        (nested(2000), r"too deeply under 'x\.a\.a\.a\.a': .* 200 levels"),
        (nested(2000, lambda value: [value]), "too deeply"),
        ({nested(2000, lambda value: (value,))}, "too deeply"),
        ({nested(2000, lambda value: (value,)): 0}, "too deeply"),
    ]
    for value, message in cases:
        state = {"step": 2, "x": value if dist.get_rank() else {}}
        for call in (shardplug.save, shardplug.load):
            with pytest.raises(ValueError, match=message):
                call(state, tmp_path)
        assert state["step"] == 2
    assert shardplug.load({}, tmp_path) == {"step": 1, "x": {"me": {}}}


def test_the_deepest_state_and_repeats_are_saved(tmp_path):
    shared = [1]
    shardplug.save({"x": nested(199, value=torch.ones(1)), "twice": [shared, shared]}, tmp_path)
    blank = torch.zeros(1)
    shardplug.load({"x": nested(199, value=blank)}, tmp_path)
    assert blank == 1
    assert shardplug.load({}, tmp_path) == {"x": nested(199, value=1), "twice": [[1], [1]]}
    forge(tmp_path, lambda text: text.replace("[[1], [1]]", "[" * 5000 + "]" * 5000))
    with pytest.raises(CheckpointError, match="nested too deeply"):
        shardplug.load({}, tmp_path)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    shardplug.save({"x": torch.ones(2)}, "~/x")
    assert same(shardplug.load({}, pathlib.Path("~/x"))["x"], torch.ones(2))
    assert main(["export", "~/x", "~/out"]) == 0
    assert os.listdir(tmp_path) == ["home"]
    assert (tmp_path / "home/out/model.safetensors").exists()


def test_keys_that_are_spelt_alike_stay_apart(tmp_path):
    a, b, c, d, e, f = torch.arange(6.0).split(1)
    shardplug.save({"a.b": a, "a": {"b": b}, 1: c, "1": d, "__metadata__": e, "1'": f}, tmp_path)
    x = shardplug.load({}, tmp_path)
    found = [x["a.b"], x["a"]["b"], x[1], x["1"], x["__metadata__"], x["1'"]]
    assert torch.cat(found).tolist() == [0, 1, 2, 3, 4, 5]


def test_containers_are_filled_in_place(tmp_path):
    Pair = collections.namedtuple("Pair", "x n")
    saved = {"pair": Pair(torch.ones(2), 3), "list": [torch.ones(1), 4], "seen": {"a": 1, "b": 2}}
    shardplug.save({**saved, "unasked": 1}, tmp_path)
    x, items, seen = torch.zeros(2), [torch.zeros(1), 0], collections.Counter(a=5)
    state = {"pair": Pair(x, 0), "list": items, "seen": seen}
    assert shardplug.load(state, tmp_path) is state
    assert list(state) == ["pair", "list", "seen"]
    assert state["pair"].x is x
    assert (x.tolist(), state["pair"].n, items, seen) == ([1, 1], 3, [1, 4], {"a": 1, "b": 2})


def test_containers_of_plain_values_keep_the_classes_that_the_state_has(tmp_path):
    Pair = collections.namedtuple("Pair", "x n")

    def state(n):
        dicts = [collections.Counter({n: n}), collections.defaultdict(list, {n: [n]})]
        return {"pair": Pair(n, n), "nested": [{"dicts": dicts}, *[n] * n]}

    shardplug.save(state(2), tmp_path)
    for n in (1, 3):
        assert repr(shardplug.load(state(n), tmp_path)) == repr(state(2))


@pytest.mark.ranks(2)
def test_what_differs_between_ranks_is_refused(tmp_path):
    rank = dist.get_rank()
    shardplug.save({"step": 1}, tmp_path)
    long = torch.zeros(2**17)
    long[-1] = rank
    cases = [rank, [1, 1.0][rank], [0] * 99 + [rank], {rank: 0}, long, torch.zeros(1 + rank)]
    cases += [torch.zeros(2, dtype=[torch.int32, torch.float32][rank])]
    cases += [[cut(torch.zeros(2)), torch.zeros(2)][rank]]
    for value in cases:
        with pytest.raises(MismatchError, match=r"'extra\.mine.*rank 1.*from_local"):
            shardplug.save({"step": 2, "extra": {"mine": value}}, tmp_path)
    with pytest.raises(MismatchError, match="the path"):
        shardplug.save({}, tmp_path / str(rank))
    assert shardplug.load({}, tmp_path) == {"step": 1}
    assert strays(tmp_path) == []


@pytest.mark.ranks(2)
def test_each_rank_can_keep_its_own_generator(tmp_path):
    def generators():
        return {"torch": shardplug.from_local(torch.get_rng_state()[None], 0)}

    torch.manual_seed(dist.get_rank())
    shardplug.save(generators(), tmp_path)
    expected = torch.rand(3)
    torch.set_rng_state(shardplug.load(generators(), tmp_path)["torch"].local_tensor()[0])
    assert torch.equal(torch.rand(3), expected)


@pytest.mark.ranks(2)
def test_the_order_of_keys_may_differ(tmp_path):
    items = [("a", cut(torch.ones(3))), ("b", cut(torch.zeros(3))), ("c", {"x": 1, "y": 2})]
    shardplug.save(dict(items[:: 1 - 2 * dist.get_rank()]), tmp_path)
    assert same(shardplug.load({}, tmp_path)["a"], torch.ones(3))


@pytest.mark.ranks(2)
def test_what_one_rank_cannot_save_raises_on_all(tmp_path):
    cases = [
        (object(), TypeError, "the object in 'a.b', since nothing is pickled"),
        ({frozenset(): 1}, TypeError, "frozenset"),
        (np.array(["text"]), TypeError, "ndarray"),
        (torch.eye(2).to_sparse(), TypeError, "'a.b' is sparse"),
        (nn.LazyLinear(2), TypeError, "lazy module"),
        (torch.ones(2, device="meta"), ValueError, "'a.b': on the meta device"),
    ]
    for value, kind, message in cases:
        with pytest.raises(kind, match=message):
            shardplug.save({"a": {"b": value if dist.get_rank() else 0}}, tmp_path / "new")
    assert os.listdir(tmp_path) == []


@pytest.mark.ranks(2)
def test_a_state_that_does_not_fit_names_the_key_and_stays_as_it_was(tmp_path):
    layer = nn.Linear(3, 2)
    shardplug.save({"x": cut(torch.ones(4)), "step": 7, "layer": layer, "list": [1, 2]}, tmp_path)
    cases = [
        ({"layer": {"wieght": 0}}, KeyError, r"no 'layer\.wieght'\. Did you mean 'weight'"),
        ({"nothing": torch.zeros(1)}, KeyError, "no 'nothing'"),
        ({"layer": nn.Linear(4, 2)}, ValueError, r"'layer\.weight'.*\[2, 4\].*\[2, 3\]"),
        ({"layer": nn.Linear(3, 2, bias=False)}, KeyError, r"'layer\.bias', which the module"),
        ({"layer": {"bias": torch.zeros(2).long()}}, ValueError, r"'layer\.bias'.*int64"),
        ({"layer": {"bias": torch.zeros(1).expand(2)}}, ValueError, "expanded"),
        ({"layer": torch.zeros(2)}, ValueError, "'layer'.*but a dict"),
        ({"layer": types.MappingProxyType({})}, TypeError, "'layer'.*frozen"),
        ({"list": [torch.zeros(1)]}, ValueError, "'list'.*a list of 2"),
        ({"list": {"a": torch.zeros(1)}}, ValueError, "'list': it is a dict"),
    ]
    for more, kind, message in cases:
        state = {"x": shardplug.zeros(chunks(), 4), "step": 0, **(more if dist.get_rank() else {})}
        with pytest.raises(kind, match=message):
            shardplug.load(state, tmp_path)
        assert state["step"] == 0
        assert same(state["x"], torch.zeros(4))


def test_bad_arguments(tmp_path):
    with pytest.raises(TypeError, match="needs a path second"):
        shardplug.save(tmp_path, {})
    with pytest.raises(ValueError, match="empty"):
        shardplug.save({}, "")
    with pytest.raises(TypeError, match="must be a dict"):
        shardplug.save(torch.ones(2), tmp_path)
    with pytest.raises(CheckpointError, match="no plugin can save 'mem://a'"):
        shardplug.save({}, "mem://a")
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        shardplug.load({}, tmp_path / "absent")
    assert os.listdir(tmp_path) == []


@pytest.mark.ranks(1)
def test_another_plugin_takes_its_own_paths(tmp_path):
    kept = {}

    class Memory:
        @shardplug.hookimpl
        def shardplug_save(self, state, path, process_group):
            return path.endswith(".mem") and not kept.update(state)

    shardplug.register_plugin(Memory())
    shardplug.save({"a": 1}, tmp_path / "one.mem")
    shardplug.save({"b": 2}, tmp_path / "two")
    assert (kept, os.listdir(tmp_path)) == ({"a": 1}, ["two"])


@pytest.mark.ranks(2)
def test_torch_save_points_here(tmp_path):
    with pytest.raises(TypeError, match=r"shardplug\.save"):
        torch.save(cut(torch.ones(2)), tmp_path / "x.pt")
