"""Drives the ranks through entries."""

from tests.opinfo.results import Case, Result

from shardplug.testing import RankError, RankPool

MESH = (2, 2)


def new_pool(size, device="cpu", env=(), cpu_backend=True):
    env = {"SHARDPLUG_TIMEOUT": "30", **dict(env)}
    return RankPool(size, env=env, timeout=300, device=device, cpu_backend=cpu_backend)


def entry_names(pool):
    return pool.run(_names)[0]


def run_entry(pools, name, samples, seed, mesh=None):
    """One entry's cases on every pool. A hang or a broken group counts as a case that raises."""
    total = Result(name)
    for pool in pools:
        try:
            result = pool.run(_run_entry, name, samples, seed, mesh, pool.device)[0]
        except RankError as error:
            result = Result(name, [Case(f"on {pool.world_size} ranks", error=str(error))])
        total.cases += result.cases
        total.left_out = result.left_out
    return total


def _names():
    from tests.opinfo import entries

    return entries.names()


def _run_entry(*args):
    from tests.opinfo import cases

    return cases.run_entry(*args)
