"""Which plugin serves a call, and that the order of loading has no say in it."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from tests.plugins.fakes import answering, call, transports
from torch import nn

from shardplug import ChunkShardingSpec, Sharder, ShardingSpec, hookimpl, sharded_op
from shardplug._plugins.registry import Registry
from shardplug.errors import PluginConflictError, PluginError
from shardplug_cli import _inventory as inventory


class Narrow(ChunkShardingSpec):
    pass


def offering(*sharders):
    return SimpleNamespace(shardplug_sharders=hookimpl(lambda: sharders))


def accepting(registry, module):
    return [kind for kind in registry.table().sharders if kind.accepts(module)]


def sharder(**attributes):
    return type(
        "Made", (Sharder,), {"name": "x", "shard": lambda self, module: module, **attributes}
    )


def test_priority_then_the_narrower_spec_in_any_order_of_loading(registry):
    plugins = {
        "urgent": answering(0, torch.add, priority=1),
        "narrow": answering(0, torch.add, spec=Narrow),
        "chunk": answering(0, torch.Tensor.add, spec=ChunkShardingSpec),
        "any": answering(0, torch.add),
        "low": answering(0, torch.add, spec=Narrow, priority=-1),
    }
    fingerprints = []
    for order in itertools.permutations(plugins):
        fresh = Registry()
        for name in order:
            fresh.register(plugins[name], name)
        assert [found.plugin for found in fresh.table().implementations(torch.add)] == list(plugins)
        fingerprints.append(fresh.table().fingerprint)
    assert all(fingerprint == fingerprints[0] for fingerprint in fingerprints)


def test_a_conflict_raises_when_called_and_ends_with_either_plugin(registry):
    first = answering("first", torch.add)
    registry.register(answering("second", torch.Tensor.add), "second")
    registry.register(first, "first")
    with pytest.raises(
        PluginConflictError, match=r"'first' and 'second' each implement torch\.add"
    ):
        call(registry, torch.add)
    assert [row["conflicts"] for row in inventory.ops()] == [["second"], ["first"]]
    registry.register(answering("above", torch.add, priority=1), "above")
    assert call(registry, torch.add) == "above"
    registry.unregister("above")
    registry.unregister(first)
    assert call(registry, torch.add) == "second"


def test_an_op_overrides_only_those_that_could_serve_the_same_tensor(registry):
    class Unrelated(ShardingSpec):
        pass

    registry.register(answering(0, torch.add, spec=Narrow, priority=1), "top")
    registry.register(answering(0, torch.add, spec=Unrelated), "unrelated")
    registry.register(answering(0, torch.add, priority=-1), "bottom")
    overrides = {row["plugin"]: row["overrides"] for row in inventory.ops()}
    assert overrides == {"top": ["bottom"], "unrelated": ["bottom"], "bottom": []}


def test_stacked_marks_and_a_function_found_twice(registry):
    @sharded_op(torch.sin)
    @sharded_op(torch.Tensor.sin)
    @sharded_op(torch.cos, priority=3)
    def both(input):
        return input

    registry.register(SimpleNamespace(a=both, b=both, shardplug_ops=hookimpl(lambda: [both])))
    assert [found.priority for found in registry.table().implementations(torch.sin)] == [0]
    assert [found.priority for found in registry.table().implementations(torch.cos)] == [3]


def test_the_fingerprint_tells_every_difference():
    variants = [
        answering(0, torch.add),
        answering(0, torch.sub),
        answering(0, torch.add, priority=1),
        answering(0, torch.add, spec=Narrow),
        offering(sharder()),
        offering(sharder(name="y")),
        SimpleNamespace(shardplug_transport=hookimpl(lambda group: None)),
    ]
    registry, digests = Registry(), set()
    for plugin in variants:
        registry.register(plugin, "varied")
        digests.add(registry.table().fingerprint["varied"])
        registry.unregister(plugin)
    assert len(digests) == len(variants)


def test_names_and_changes(registry):
    changes = []
    registry.on_change(lambda: changes.append(1))
    plugin = answering(0, torch.add)
    assert registry.register(plugin) == registry.register(plugin) == "SimpleNamespace"
    assert registry.register(answering(0, torch.sub)) == "SimpleNamespace-2"
    with pytest.raises(ValueError, match="it is already 'SimpleNamespace'"):
        registry.register(plugin, "other")
    with pytest.raises(ValueError, match="second plugin named"):
        registry.register(answering(0, torch.mul), "SimpleNamespace")
    registry.unregister(plugin)
    with pytest.raises(ValueError, match="cannot unregister"):
        registry.unregister(plugin)
    assert len(changes) == 3


def test_a_third_partys_fallback_and_transport_come_before_the_bundled_ones():
    def plugin():
        def fallback(func, args, kwargs, process_group):
            return "theirs"

        return SimpleNamespace(
            shardplug_fallback=hookimpl(lambda: fallback),
            shardplug_transport=hookimpl(lambda group: None),
        )

    registry, late, early = Registry(), plugin(), plugin()
    bundled = transports(registry)
    assert bundled
    registry.register(late, "zz")
    assert registry.table().fallback(torch.add, (), {}, None) == "theirs"
    registry.register(early, "zy")
    assert transports(registry) == [early.shardplug_transport, late.shardplug_transport, *bundled]
    with pytest.raises(PluginConflictError, match="'zy' and 'zz' each offer a fallback"):
        registry.table().fallback(torch.add, (), {}, None)


def test_sharders_by_name_and_by_module(registry):
    class Wide(nn.Linear):
        pass

    by_class = sharder(name="columns", module_types=(nn.Linear,))
    by_name = sharder(name="rows", module_types=("Linear", "Absent"), priority=1)
    by_path = sharder(name="table", module_types=("torch.nn.modules.sparse.Embedding",))
    registry.register(offering(by_class, by_name, by_path, sharder(name="only-named")))
    assert accepting(registry, Wide(1, 1)) == [by_name, by_class]
    assert accepting(registry, nn.Embedding(1, 1)) == [by_path]
    assert accepting(registry, nn.ReLU()) == []
    assert registry.table().sharder("rows")(process_group=None, src_rank=1).src_rank == 1
    with pytest.raises(ValueError, match="Did you mean 'columns'"):
        registry.table().sharder("colums")


def test_sharders_with_one_name(registry):
    registry.register(offering(sharder()), "a")
    registry.register(offering(sharder()), "b")
    with pytest.raises(PluginConflictError, match="'a' and 'b'"):
        registry.table().sharder("x")
    assert [row["conflicts"] for row in inventory.sharders()] == [["b"], ["a"]]
    registry.register(offering(best := sharder(priority=1)), "c")
    assert registry.table().sharder("x") is best


@pytest.mark.parametrize(
    ("offered", "message"),
    [
        ([sharder()()], "subclasses of Sharder"),
        ([nn.Linear], "subclasses of Sharder"),
        ([sharder(name=None)], "name must be a string"),
        ([sharder(), sharder()], "already has a sharder named"),
        ([sharder(module_types="Linear")], "module_types must be a tuple"),
        ([sharder(module_types=(int,))], "module_types must be a tuple"),
        ([sharder(priority=0.5)], "priority must be an int"),
        ([sharder(shard=Sharder.shard)], "does not implement shard"),
        ([sharder(shard=lambda self: 0)], r"shard expects signature \(self, module\)"),
        ([sharder(shard=lambda self, model: 0)], "shard expects signature"),
        ([sharder(accepts=lambda self, module: True)], "accepts expects signature"),
        ([sharder(__init__=lambda self, spec: None)], "constructor expects signature"),
    ],
)
def test_bad_sharders_are_refused(registry, offered, message):
    with pytest.raises(PluginError, match=message):
        registry.register(offering(*offered))
    assert list(registry.table().sharders) == []
