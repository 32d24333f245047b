"""The one Group of each process group, from its first use until it is destroyed."""

import atexit
import contextlib
import os
import secrets
import warnings
import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardplug import _torch, settings
from shardplug._collectives.axes import Axes
from shardplug._collectives.group import Group
from shardplug._drift.checks import SpotChecks
from shardplug._layout import caches
from shardplug._layout.ranks import in_order
from shardplug._plugins.registry import op_table
from shardplug._plugins.settings_check import setting_faults
from shardplug.errors import CollectiveError

_groups = weakref.WeakKeyDictionary[dist.ProcessGroup, Group]()
_DESTROYED = "it was destroyed"


def init() -> None:
    """Join the job that torchrun, srun or mpirun started, and pick this rank's card.

    With no launcher it makes a group of one. It is harmless if there is a default group already.
    """
    settings.check_platform()
    if not dist.is_initialized():
        from shardplug_launch import join

        atexit.register(_leave)
        join(_backend_timeout())


def _backend_timeout() -> timedelta:
    """Longer than our own limit, whose error says more. Starting up gets at least a minute."""
    return timedelta(seconds=settings.timeout() + 60)


def group_of(process_group: dist.ProcessGroup | DeviceMesh | Group | None = None) -> Group:
    """The Group of a process group or a 1-D mesh, by default the world.

    All its ranks make the first call together.
    """
    if isinstance(process_group, Group):
        return process_group
    if isinstance(process_group, DeviceMesh):
        if process_group.ndim != 1:
            raise ValueError(f"pass one dimension of {process_group}, as in mesh['tp']")
        process_group = process_group.get_group()
    if process_group is None:
        init()
        process_group = dist.group.WORLD
    if not isinstance(process_group, dist.ProcessGroup):
        if process_group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"rank {dist.get_rank()} is not a member of this process group")
        raise TypeError(f"expected a torch.distributed.ProcessGroup, not {process_group!r}")
    if process_group not in _groups:
        _forget_destroyed()
        group = _groups[process_group] = _connect(process_group)
        # Exit handlers may still communicate, so it does not run with them.
        weakref.finalize(process_group, _release, group).atexit = False
    return _groups[process_group]


def axes_of(process_groups: Any) -> Axes:
    """The Groups of one process group, or of a tuple or list of them, in the order of axes."""
    several = isinstance(process_groups, tuple | list)
    return in_order(map(group_of, process_groups if several else [process_groups]))


def subgroup(group: Group, parts: tuple[tuple[int, ...], ...]) -> Group:
    """The Group of this rank's part of `group`, which all its ranks first ask for together."""
    if parts not in group._subgroups:
        mine = next(part for part in parts if group.rank in part)
        with _torch.without_modes():
            with group.agreeing("subgroup") as facts:
                facts["the parts"] = parts
                if dist.group.WORLD.bound_device_id and group.size < dist.get_world_size():  # type: ignore[union-attr]
                    raise NotImplementedError(
                        "once init_process_group has a device_id, NCCL needs every rank of the job "
                        "to make a group. Leave device_id out, or use a DeviceMesh"
                    )
            if len(mine) == group.size:
                return group._subgroups.setdefault(parts, group)
            name = f"shardplug {group.exchange(secrets.token_hex(8))[mine[0]]}"
            ranks, backend = [group.ranks[at] for at in mine], dist.get_backend(group.process_group)
            made = _torch.new_group(ranks, name, backend=backend, timeout=_backend_timeout())
            group._subgroups[parts] = group_of(made)
    return group._subgroups[parts]


def groups_in_use() -> dict[dist.ProcessGroup, Group]:
    """The Group of each process group that has one. Unlike `group_of`, it never communicates."""
    return dict(_groups)


def plugin_facts() -> dict[str, str]:
    """What ranks compare, so that all of them serve a call with the same implementation."""
    return {f"the plugin {name!r}": digest for name, digest in op_table().fingerprint.items()}


def _connect(process_group: dist.ProcessGroup) -> Group:
    settings.check_platform()
    # A store that the script chose may hold an earlier group's faults. So the ranks first agree on
    # a random prefix, and use the restart count only for a fault that happens while they do.
    store, restarts = process_group.get_group_store(), os.environ.get("TORCHELASTIC_RESTART_COUNT")
    group = Group(process_group, dist.PrefixStore(f"restart {restarts}", store))
    try:
        prefix = group.exchange(secrets.token_hex(8))[0]
        group = Group(process_group, dist.PrefixStore(prefix, store))
        with group.agreeing("the first use of a process group") as facts:
            for fault in setting_faults():
                warnings.warn(fault, stacklevel=1)
            checks = 1 if group.checking else "unset" if settings.spot_checks() else 0
            facts.update(plugin_facts(), SHARDPLUG_CHECK=checks)
            facts["SHARDPLUG_FLOAT32_SUMS"] = int(group._native.float32_sums)
        if group.size > 1:
            group.spot_checks = SpotChecks(group) if checks else None
            offers = (offer(group) for offer in op_table().hooks("shardplug_transport").values())
            group.transport = next((x for x in offers if x is not None), group.transport)
    except CollectiveError:
        _groups[process_group] = group  # so that `_leave` does not wait for a broken group
        raise
    return group


def _finish_started(group: Group) -> None:
    """Complete the collectives whose handles were dropped, since the peers may be waiting."""
    with contextlib.suppress(CollectiveError):  # nothing here uses their results
        group._finish(group.health.turn)


@atexit.register  # before `_leave` is, so it runs after it
def _at_exit() -> None:
    for group in list(_groups.values()):
        _finish_started(group)
    _forget_destroyed()


def _forget_destroyed() -> None:
    """Release the groups that were destroyed, even if the program still refers to them."""
    for process_group in list(_groups):
        try:
            dist.get_backend(process_group)
        except ValueError:
            if group := _groups.pop(process_group, None):  # or it went with its parent
                _release(group)


def _release(group: Group) -> None:
    """Free what a group holds. Its tensors may live on, but can no longer communicate."""
    if group.health.broken != _DESTROYED:
        _finish_started(group)
        group.health.broken = _DESTROYED
        group.transport.close()
        group.transport = group._native  # a plugin's transport may refer to the process group
        caches.clear()
        while group._subgroups:
            part = group._subgroups.popitem()[1]
            if part is not group and not part.health.broken:
                _release(part)
                with contextlib.suppress(ValueError, CollectiveError):  # it is destroyed already
                    dist.destroy_process_group(part.process_group)


def _leave() -> None:
    _at_exit()
    # gloo's threads abort the process if they are still running when Python ends.
    if dist.is_initialized() and not any(group.health.broken for group in _groups.values()):
        dist.destroy_process_group()
