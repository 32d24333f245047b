"""The part of the strategy that starts the ranks, and lets them talk.

All ranks run one program on the whole batch. So what Lightning takes for each rank's own share of a
value is the value itself, and must be counted once.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning import fabric, pytorch
from lightning.fabric.utilities.distributed import _sync_ddp_if_available
from lightning.fabric.utilities.rank_zero import rank_zero_only
from lightning.fabric.utilities.seed import pl_worker_init_function
from torch import Tensor

import shardplug
from shardplug.errors import MismatchError
from shardplug.rules import replace_tensors

_Value = TypeVar("_Value")
_SAME_FOR_COPIES = ("mean", "avg", "min", "max")  # the reductions that ignore a repeated value


def _from_either_base(name: str) -> Any:
    """A method that Trainer and Fabric both call, but with different arguments."""

    def bound(self: "Job") -> Callable[..., Any]:
        return getattr(self._api.strategies.ParallelStrategy, name).__get__(self)

    return property(bound)


class Job(pytorch.strategies.ParallelStrategy, fabric.strategies.ParallelStrategy):  # type: ignore[misc]
    """Trainer and Fabric each accept only their own kind of strategy, so this is of both."""

    backward = _from_either_base("backward")
    batch_to_device = _from_either_base("batch_to_device")
    optimizer_step = _from_either_base("optimizer_step")
    teardown = _from_either_base("teardown")
    tensor_init_context = _from_either_base("tensor_init_context")

    distributed_sampler_kwargs = None  # so every rank loads the whole batch

    def __init__(self) -> None:
        pytorch.strategies.ParallelStrategy.__init__(self)
        fabric.strategies.ParallelStrategy.__init__(self)
        self.num_nodes = 1

    @property
    def _api(self) -> Any:
        """The package whose Trainer or Fabric has this strategy. Only Fabric sets `precision`."""
        return pytorch if self._precision is None else fabric

    @property
    def root_device(self) -> torch.device:
        devices = self.parallel_devices
        if devices[0].type == "cpu":
            return devices[0]
        if self.local_rank >= len(devices):
            raise ValueError(
                f"the launcher started at least {self.local_rank + 1} ranks on this machine, but "
                f"Lightning has {len(devices)} devices. Start one rank for each of `devices`"
            )
        return devices[self.local_rank]

    def set_world_ranks(self) -> None:
        """Take the ranks from the launcher if there was one, and otherwise from `devices`."""
        if running := _running_job():
            rank, size = running
        else:
            rank = self.node_rank * len(self.parallel_devices) + self.local_rank
            size = self.num_nodes * len(self.parallel_devices)
        self.cluster_environment.set_global_rank(rank)
        self.cluster_environment.set_world_size(size)
        rank_zero_only.rank = self.global_rank

    def _set_world_ranks(self) -> None:
        """Fabric's name for `set_world_ranks`."""
        self.num_nodes = self._num_nodes
        self.set_world_ranks()

    def _configure_launcher(self) -> None:
        cluster = self.cluster_environment
        if self.world_size > 1 and not (cluster.creates_processes_externally or _running_job()):
            launcher = self._api.strategies.launchers._SubprocessScriptLauncher
            self._launcher = launcher(cluster, len(self.parallel_devices), self.num_nodes)

    def setup_environment(self) -> None:
        self.set_world_ranks()
        # Under a launcher that Lightning does not know, such as mpirun, `init` finds the others.
        knows_job = self.cluster_environment.creates_processes_externally or not _running_job()
        if knows_job and self.world_size > 1 and not dist.is_initialized():
            os.environ.update(
                MASTER_ADDR=self.cluster_environment.main_address,
                MASTER_PORT=str(self.cluster_environment.main_port),
                RANK=str(self.global_rank),
                WORLD_SIZE=str(self.world_size),
                LOCAL_RANK=str(self.local_rank),
            )
            os.environ.setdefault("LOCAL_WORLD_SIZE", str(len(self.parallel_devices)))
        world = shardplug.group_of()
        self.set_world_ranks()  # some launchers tell only `init` the ranks
        if world.size != self.world_size:
            raise RuntimeError(
                f"Lightning starts {self.world_size} ranks, but before that this process made a "
                "group of its own, as the first sharding call does. Move that call to "
                "configure_model() or after fabric.launch(), or use `shardplug run`"
            )
        super().setup_environment()  # last, since `devices` may name another card than `init` took
        world.broadcast_rng_state(0, self.root_device)  # `setup()` may split a dataset at random

    def process_dataloader(self, dataloader: _Value) -> _Value:
        """Seed each rank's workers alike, where `seed_everything(workers=True)` would not."""
        if int(os.environ.get("PL_SEED_WORKERS", "0")):
            seeding = getattr(dataloader, "worker_init_fn", False)
            if seeding is None or getattr(seeding, "func", None) is pl_worker_init_function:
                dataloader.worker_init_fn = partial(pl_worker_init_function, rank=0)  # type: ignore[attr-defined]
        return dataloader

    def barrier(self, name: str | None = None) -> None:
        if dist.is_initialized():
            shardplug.group_of().exchange(None)  # unlike torch's barrier, it hears of failed ranks

    def broadcast(self, obj: _Value, src: int = 0) -> _Value:
        box = [replace_tensors(obj, shardplug.full_tensor)]
        if dist.is_initialized():
            dist.broadcast_object_list(box, src)
        return box[0]

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = shardplug.group_of().exchange(bool(decision))
        return False not in votes if all else True in votes

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """The whole value, as in one process. A mean, minimum or maximum may differ by rank."""
        if not isinstance(tensor, Tensor):
            return tensor
        tensor, name = shardplug.full_tensor(tensor), str(reduce_op or "sum").lower()
        if _is_same_everywhere(tensor, group):
            return tensor
        if name.rpartition(".")[2] not in _SAME_FOR_COPIES:
            raise _differs(f"reduce_op={reduce_op!r}")
        return _sync_ddp_if_available(tensor, group, reduce_op)

    reduce = all_reduce  # Trainer's name

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """The whole value, with no dim for the ranks, as in one process."""
        tensor = shardplug.full_tensor(tensor)
        if not _is_same_everywhere(tensor, group):
            raise _differs("all_gather")
        return tensor


def _running_job() -> tuple[int, int] | None:
    """This rank and the number of ranks, if they have been started already."""
    if dist.is_initialized() and dist.get_world_size() > 1:
        return dist.get_rank(), dist.get_world_size()
    job = shardplug.find_job()
    # Lightning starts the ranks in a lone task of srun or mpirun, and where RANK counts machines.
    is_lone_task = job.size == 1 and job.launcher in ("srun", "mpirun")
    return None if is_lone_task or job.local_rank is None else (job.rank, job.size)


def _is_same_everywhere(x: Tensor, process_group: Any) -> bool:
    if not dist.is_initialized():
        return True
    return len(set(shardplug.group_of(process_group).exchange(shardplug.checksum(x)))) == 1


def _differs(what: str) -> MismatchError:
    return MismatchError(
        f"{what} got a value that differs between the ranks. Under ShardplugStrategy each has the "
        "whole batch, so their values are copies and count once. If each rank does hold a part, "
        "join the parts with shardplug.from_local, or use torch.distributed's own collective"
    )
