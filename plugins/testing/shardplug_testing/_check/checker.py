"""`Checker`, which keeps the pools of ranks on which a plugin's parts are checked."""

import inspect
from collections.abc import Sequence
from typing import Any, Self

from shardplug import Implementation, Plugin, Sharder
from shardplug_testing._check import ops, samples, sharders, transports
from shardplug_testing._check.result import CheckResult
from shardplug_testing._check.runner import OpRunner
from shardplug_testing._pool import RankPool


class Checker:
    """Compares a plugin's implementations with dense torch, as `shardplug check` does.

    It keeps a pool for each number of `ranks`, so use it in a `with` block. The other arguments
    are the command's options. Raises `PluginError` if the plugin's `shardplug_samples` is faulty.
    """

    def __init__(
        self,
        plugin: Plugin,
        ranks: Sequence[int] = (1, 2, 3, 4),
        depth: int = 3,
        timeout: float = 60,
        device: str = "cpu",
    ) -> None:
        if device not in ("cpu", "sim"):
            raise ValueError(f"device must be 'cpu' or 'sim', not {device!r}")
        self._plugin, self._depth, self._device = plugin, depth, device
        # The group times out before the pool, because its error says who waits for whom.
        env = {"SHARDPLUG_FALLBACK": "warn", "SHARDPLUG_TIMEOUT": str(timeout / 2)}
        self._pools = {
            size: RankPool(size, env=env, timeout=timeout, device=device) for size in sorted(ranks)
        }
        self._scratch = RankPool(1, timeout=timeout)
        self._calls = samples.given_calls(plugin)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for pool in (*self._pools.values(), self._scratch):
            pool.close()

    def check(self, op: Implementation) -> CheckResult:
        """Check one of the plugin's `implementations`."""
        if op not in self._plugin.implementations:
            raise ValueError(f"{op.name} is not from the implementations of {self._plugin.name!r}")
        result = CheckResult(op.name, op.spec.__name__ if op.spec else None, op.source)
        runner = OpRunner(self._plugin, op, self._pools, self._scratch)
        ops.check(runner, self._calls, self._depth, self._device, result)
        return result

    def check_sharder(self, kind: type[Sharder]) -> CheckResult:
        """Check one of the plugin's `sharders`."""
        if kind not in self._plugin.sharders:
            raise ValueError(f"{kind!r} is not from the sharders of {self._plugin.name!r}")
        result = CheckResult(kind.name, None, _source_of(kind))
        sharders.check(self._plugin, kind, self._pools, result)
        return result

    def check_transport(self) -> CheckResult:
        """Check the transport that the plugin offers."""
        if (hook := self._plugin.hooks.get(transports.HOOK)) is None:
            raise ValueError(f"the plugin {self._plugin.name!r} has no {transports.HOOK} hook")
        result = CheckResult(self._plugin.name, None, _source_of(hook))
        transports.check(self._plugin.name, self._pools, self._depth, result)
        return result

    def transport_name(self) -> str:
        """The name of the transport that the plugin offers its ranks, or else the plugin's name."""
        return transports.offered_name(self._plugin.name, self._pools)


def _source_of(value: Any) -> str:
    """The file and line of a class or function, or "" if they are not known."""
    try:
        return f"{inspect.getfile(value)}:{inspect.getsourcelines(value)[1]}"
    except (OSError, TypeError):
        return ""
