"""The pytest plugin: the `ranks` marker. It imports no torch, as it loads in every pytest run."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import pytest

from shardplug_testing._pickling import dumps
from shardplug_testing._pool import RankPool
from shardplug_testing._remote import load_test, run_test
from shardplug_testing._report import RankError

_MOST_POOLS = 6
_SMALLEST_MESH = 4  # ranks
_pools = pytest.StashKey[dict[object, RankPool]]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "ranks(*world_sizes, env=None, timeout=120, device='cpu', cpu_backend=True): run the "
        "test's body on every rank of a process group, once for each world size",
    )
    config.stash[_pools] = {}


def pytest_unconfigure(config: pytest.Config) -> None:
    for pool in config.stash.get(_pools, {}).values():
        pool.close()


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker := metafunc.definition.get_closest_marker("ranks"):
        sizes = marker.args
        if (
            not sizes
            or not all(type(size) is int and size > 0 for size in sizes)
            or marker.kwargs.keys() - {"env", "timeout", "device", "cpu_backend"}
        ):
            pytest.fail(
                f"{metafunc.definition.nodeid}: the ranks marker takes positive world sizes, then "
                "env=, timeout=, device= and cpu_backend=, as in ranks(2, timeout=30). "
                f"It got {sizes}, {marker.kwargs}",
                pytrace=False,
            )
        _sweep(metafunc, "world_size", {f"ranks{size}": size for size in sizes})
        if "device" in marker.kwargs:
            _sweep(metafunc, "device", {name: name for name in _several(marker.kwargs["device"])})
        if "cpu_backend" in marker.kwargs:
            choices = _several(marker.kwargs["cpu_backend"])
            _sweep(metafunc, "cpu_backend", {"gloo" if x else "no_gloo": x for x in choices})


def _several(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple | list) else [value]


def _sweep(metafunc: pytest.Metafunc, name: str, values: Mapping[str, object]) -> None:
    """Run the test for each value, whether or not it takes the argument."""
    if name not in metafunc.fixturenames:
        metafunc.fixturenames.append(name)
    metafunc.parametrize(name, list(values.values()), ids=list(values))


def pytest_runtest_setup(item: pytest.Item) -> None:
    # pytest does not parametrize a unittest method, and would run it here, with no ranks at all.
    if isinstance(item, pytest.Function) and item.get_closest_marker("ranks"):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if "world_size" not in parameters:
            pytest.fail(
                "the ranks marker goes on a test function, or on its class or module. It cannot "
                "run a unittest.TestCase, or be given to pytest.param",
                pytrace=False,
            )


def pytest_runtest_teardown(item: pytest.Item, nextitem: pytest.Item | None) -> None:
    # Tests of meshes leave subgroups behind, and gloo keeps a thread polling for each of them.
    if nextitem and nextitem.path.parent != item.path.parent:
        for pool in item.config.stash[_pools].values():
            if pool.world_size >= _SMALLEST_MESH:
                pool.close()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    item, marker = pyfuncitem, pyfuncitem.get_closest_marker("ranks")
    if marker is None:
        return None
    pool = _pool_for(item, marker.kwargs)
    pool.timeout = marker.kwargs.get("timeout", 120)
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    arguments = {name: _pickled(item, name) for name in item._fixtureinfo.argnames}
    test = _Test(_files(item), item.module.__name__, [*classes, item.originalname])
    try:
        results = pool.run(run_test, test, arguments)
    except RankError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    if request := next(filter(None, results), None):
        if None in results:  # only some ranks left the test early, so they may be out of step
            pool.close()
        outcome, reason = request
        if outcome == "xfail":
            pytest.xfail(reason)
        raise pytest.skip.Exception(reason, _use_item_location=True)
    return True


class _Test:
    """Unpickles as the test function, so plugins that its module registers outlast the test."""

    def __init__(self, *address: Any) -> None:
        self.address = address

    def __reduce__(self) -> tuple[Any, ...]:
        return load_test, self.address


def _pool_for(item: pytest.Function, options: Mapping[str, Any]) -> RankPool:
    """A pool of the test's size, device and environment. The least recently used are closed."""
    swept: dict[str, Any] = item.callspec.params
    size, env = swept["world_size"], options.get("env") or {}
    defaults = {"device": "cpu", "cpu_backend": True}
    device: Any = {name: swept[name] if name in options else x for name, x in defaults.items()}
    # These two are read once, when plugins load and when a group is first used.
    fixed = {name: os.environ.get(name) for name in ("SHARDPLUG_DISABLE", "SHARDPLUG_CHECK")}
    key = (size, *device.values(), frozenset({**fixed, **env}.items()))
    pools = item.config.stash[_pools]
    pools[key] = pools.pop(key) if key in pools else RankPool(size, env=env, **device)
    if len(pools) > _MOST_POOLS:
        pools.pop(next(iter(pools))).close()
    return pools[key]


def _pickled(item: pytest.Function, name: str) -> bytes:
    value = item.funcargs[name]
    try:
        return dumps(pytest.MonkeyPatch() if name == "monkeypatch" else value)
    except Exception as error:
        message = (
            f"cannot send the argument {name!r} to the ranks: {error}. Build the value inside the "
            "test, or pass a lambda that builds it"
        )
        raise pytest.fail.Exception(message, pytrace=False) from None


def _files(item: pytest.Function) -> dict[str, str | list[str]]:
    """The files of the test's module, conftests and their packages, which sys.path may lack."""
    plugins = item.config.pluginmanager.get_plugins()
    conftests = [p for p in plugins if str(getattr(p, "__file__", "")).endswith("conftest.py")]
    files: dict[str, str | list[str]] = {}
    for module in (*conftests, item.module):
        name = module.__name__
        while loaded := sys.modules.get(name):
            files[name] = getattr(loaded, "__file__", None) or list(getattr(loaded, "__path__", []))
            name = name.rpartition(".")[0]
    return files
