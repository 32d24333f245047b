"""Every released name and parameter is still there. Add lines to released.txt, and cut none."""

import importlib
import inspect
from pathlib import Path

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
