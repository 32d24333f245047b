"""Makes accelerate see the whole job as one process.

The ranks of a sharded model run one program on one batch. Accelerate would deal the batches out,
wrap the model in DistributedDataParallel and add up the ranks' losses. Told that there is one
process, it does none of that. A rank then keeps its number only to decide who logs and writes.
"""

import contextlib
import copy
import functools
import os
from collections.abc import Iterator
from typing import Any

import accelerate
from accelerate.state import AcceleratorState, PartialState
from transformers.trainer_utils import seed_worker

import shardplug
from shardplug import collectives
from shardplug.rules import replace_tensors

_ONE_PROCESS = {
    "distributed_type": accelerate.DistributedType.NO,
    "backend": None,
    "num_processes": 1,
    "process_index": 0,
    "local_process_index": 0,
}


def become_one_process(args: Any) -> None:
    """Change accelerate's state, which is global, and the `TrainingArguments`' view of it."""
    state = PartialState(cpu=args.device.type == "cpu")
    vars(state).update(_ONE_PROCESS)
    if AcceleratorState._shared_state:
        AcceleratorState._shared_state.update(_ONE_PROCESS)
    # Trainer and its callbacks ask the arguments who writes, so they get a copy with the rank.
    args.distributed_state = copy.copy(state)
    args.distributed_state.process_index = shardplug.group_of().rank
    args.distributed_state.local_process_index = _local_rank()
    args._n_gpu = min(args.n_gpu, 1)  # more would ask for DataParallel


def check_one_process() -> None:
    """Raise if accelerate has been set up again since `become_one_process`."""
    if PartialState._shared_state.get("num_processes") != 1 or not AcceleratorState._shared_state:
        raise RuntimeError(
            "accelerate's state is global, and a TrainingArguments or an Accelerator that was made "
            "after this trainer has reset it. Make the trainer again, or make those first"
        )


def _local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", shardplug.group_of().rank))


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """An accelerator for one process, which knows sharded tensors and which rank is the first."""

    @property
    def is_main_process(self) -> bool:
        return shardplug.group_of().rank == 0

    @property
    def is_local_main_process(self) -> bool:
        return _local_rank() == 0

    def print(self, *args: Any, **kwargs: Any) -> None:
        if self.is_local_main_process:
            print(*args, **kwargs)

    def wait_for_everyone(self) -> None:
        shardplug.group_of().exchange(None)

    @contextlib.contextmanager
    def no_sync(self, model: Any) -> Iterator[None]:
        with collectives.no_sync():
            yield

    def gather(self, tensor: Any) -> Any:
        return replace_tensors(tensor, shardplug.full_tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        return super().gather_for_metrics(self.gather(input_data), use_gather_object)

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        # Trainer seeds a loader's workers by rank, but every rank must draw the same augmentations.
        seeding = data_loader.worker_init_fn
        if isinstance(seeding, functools.partial) and seeding.func is seed_worker:
            data_loader.worker_init_fn = functools.partial(seeding, rank=0)
        return super().prepare_data_loader(data_loader, *args, **kwargs)
