"""Checks that the `TrainingArguments` can be served, and are the same on every rank."""

import dataclasses
import os
from typing import Any

import shardplug

_AGAIN = "it would shard it again. Call shardplug.parallelize(model, data=..., fully_shard=True)"
#: Why each of these cannot be served if it is set, and what to do.
_REFUSED = {
    "fsdp": _AGAIN,
    "deepspeed": _AGAIN,
    "parallelism_config": "it would deal out the batches. Give its sizes to shardplug.parallelize",
    "use_liger_kernel": "its kernels need a whole tensor's memory, and a rank has only a part",
    "auto_find_batch_size": (
        "one rank may run out of memory alone, and the ranks would then differ in the batch size. "
        "Lower per_device_train_batch_size, and raise gradient_accumulation_steps"
    ),
    "save_on_each_node": (
        "each rank writes its own part of a checkpoint. Give output_dir a folder that all hosts see"
    ),
}
#: What `accelerate launch` sets in place of some of those arguments.
_VARIABLES = {
    "fsdp": "ACCELERATE_USE_FSDP",
    "deepspeed": "ACCELERATE_USE_DEEPSPEED",
    "parallelism_config": "ACCELERATE_USE_PARALLELISM_CONFIG",
}
#: These change nothing that the ranks do together.
_MAY_DIFFER = {"disable_tqdm", "hub_token", "local_rank", "log_level", "run_name"}


def check(args: Any) -> None:
    """Raise on every rank unless all have the same arguments, and those can be served."""
    with shardplug.group_of().agreeing("Trainer") as facts:
        for name, why in _REFUSED.items():
            if getattr(args, name):
                raise ValueError(f"a sharded model cannot be trained with {name}: {why}")
        for name, variable in _VARIABLES.items():
            if os.environ.get(variable, "").lower() in ("1", "true"):
                raise ValueError(
                    f"a sharded model cannot be trained with {variable}: {_REFUSED[name]}"
                )
        if args.dataloader_num_workers > 1 and not args.dataloader_in_order:
            raise ValueError(
                "a sharded model cannot be trained with dataloader_in_order=False: every rank must "
                "get the batches in the same order"
            )
        _check_generation_batch(args)
        for field in dataclasses.fields(args):
            value = getattr(args, field.name, None)
            if field.name not in _MAY_DIFFER and isinstance(value, int | float | str | None):
                facts[f"the argument {field.name}"] = value


def _check_generation_batch(args: Any) -> None:
    """TRL's `GRPOConfig` and its like multiply a batch size by the ranks as they are made."""
    steps = getattr(args, "steps_per_generation", None)
    if steps and (size := getattr(args, "generation_batch_size", None)):
        whole, samples = args.per_device_train_batch_size * steps, args.num_generations
        if size != whole or size % samples:
            raise ValueError(
                f"generation_batch_size is {size}, but must be a multiple of num_generations "
                f"({samples}) and equal to per_device_train_batch_size * steps_per_generation "
                f"({whole}). {type(args).__name__} counts a batch for each rank, and here all "
                "share one. So set generation_batch_size on the config once it is made"
            )
