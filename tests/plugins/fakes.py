"""Small plugins, as objects and as installed distributions."""

import importlib
import textwrap
from types import SimpleNamespace

from shardplug import sharded_op
from shardplug._plugins.spellings import packer

HEADER = "import torch, shardplug\nfrom shardplug import Sharder, hookimpl, sharded_op\n"


def answering(answer, op, **options):
    """A plugin whose one implementation returns `answer`."""
    return SimpleNamespace(
        op=sharded_op(op, **options)(lambda types, args, kwargs, process_group: answer)
    )


def call(registry, func, *args, **kwargs):
    return registry.table().implementations(func)[0].call((), packer(func)(args), kwargs, None)


def transports(registry):
    return list(registry.table().hooks("shardplug_transport").values())


def op_source(op, answer=None, options=""):
    return (
        f"@sharded_op({op}, {options})\n"
        f"def op_{op.rpartition('.')[2]}(types, args, kwargs, process_group): return {answer!r}\n"
    )


class Site:
    """A folder on the path that holds what pip would have put there."""

    def __init__(self, path):
        self.path = path

    def install(self, name, source, *, module=None, target=None, commands=()):
        module = module or f"fake_{name}"
        if source is not None:
            (self.path / f"{module}.py").write_text(HEADER + textwrap.dedent(source))
        info = self.path / f"{module}-1.0.dist-info"
        info.mkdir()
        distribution = module.replace("_", "-")
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0")
        lines = ["[shardplug]", f"{name} = {target or module}", "[shardplug.commands]"]
        lines += [f"{command} = {module}" for command in commands]
        (info / "entry_points.txt").write_text("\n".join(lines))
        importlib.invalidate_caches()
