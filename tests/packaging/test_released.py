"""All that was released is still there. Add lines to the two lists beside this, and cut none."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch.distributed as dist

import shardplug
from shardplug.cli import main

MODULES = [
    "shardplug",
    *(
        f"shardplug.{name}"
        for name in ("cli", "errors", "hookspecs", "rules", "settings", "testing")
    ),
    *(f"shardplug_{name}" for name in ("recsys", "sharders", "transformers")),
]


def parameters(value):
    """Marked with * if passed only by name, and with = if optional. None if not ours to promise."""
    home = getattr(value, "__module__", None) or ""
    if not callable(value) or not home.startswith("shardplug"):
        return None
    try:
        found = inspect.signature(value).parameters.values()
    except ValueError:
        return None
    return [
        "*" * (p.kind is p.KEYWORD_ONLY) + p.name + "=" * (p.default is not p.empty)
        for p in found
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]


def public_api():
    found = {}
    for module in map(importlib.import_module, MODULES):
        own = (
            k for k, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
        )
        for name in getattr(module, "__all__", None) or [k for k in own if k[0] != "_"]:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = parameters(value)
            for key in vars(value) if inspect.isclass(value) else ():
                if key[0] != "_":
                    found[f"{path}.{key}"] = parameters(getattr(value, key))
    return found


def test_released_calls_still_bind():
    today = public_api()
    for line in Path(__file__).with_name("released.txt").read_text().splitlines():
        name, _, listed = line.removesuffix(")").partition("(")
        assert name in today
        then, now = listed.replace(",", " ").split(), today[name] or []
        positional = [each for each in then if each[0] != "*"]
        assert now[: len(positional)] == positional, name
        assert set(then) <= set(now), name
        assert all(each.endswith("=") for each in set(now) - set(then)), name


@pytest.mark.parametrize(
    "line", Path(__file__).with_name("released_commands.txt").read_text().splitlines()
)
def test_released_commands_keep_their_flags(line, capsys):
    command = [word for word in line.split() if word[0] != "-"]
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--help"])
    listed = re.findall(r"^  (-.*?)(?:  |$)", capsys.readouterr().out, re.MULTILINE)
    assert set(line.split()) <= {*command, *re.findall(r"(?<!\S)-[-\w]+", " ".join(listed))}


@pytest.mark.ranks(2)
def test_released_fields_keep_their_meaning():
    """They are set on the instances, where the test of names cannot see them."""
    group, rank = shardplug.group_of(), dist.get_rank()
    assert (group.rank, group.size, group.ranks) == (rank, 2, (0, 1))
    assert group.process_group is dist.group.WORLD
    assert isinstance(group.transport, shardplug.Transport)

    split = shardplug.Split([(1, 1), (2, 0), (3, 1)], group)
    assert (split.length, split.cuts, split.owners) == (6, (0, 1, 3, 6), (1, 0, 1))
    assert (split.sizes, split.local_size, split.group) == ((2, 4), (2, 4)[rank], group)
    assert split.spans == [((1, 3),), ((0, 1), (3, 6))][rank]

    layout = shardplug.Layout([5, 6], 1, split, strides=(1, 5))
    assert (layout.shape, layout.strides, layout.dim) == ((5, 6), (1, 5), 1)
    assert (layout.split, layout.group) == (split, group)
    assert layout.local_shape == (5, split.local_size)
    assert [(box.offsets, box.sizes, box.rank) for box in layout.boxes] == [
        ((0, 0), (5, 1), 1),
        ((0, 1), (5, 2), 0),
        ((0, 3), (5, 3), 1),
    ]
