"""Stops accelerate's `Accelerator` where it would count a batch once for each rank.

That concerns only one that has prepared no loader. A prepared loader does give each rank a part.
"""

import functools
from collections.abc import Callable
from typing import Any

from shardplug_parallel.libraries import copies


def adapt(module: Any) -> None:
    """Wrap the methods of `Accelerator`, given the module that defines it."""
    kind = module.Accelerator
    kind.prepare_model = _explaining(kind.prepare_model)
    for name, check in _CHECKS.items():
        setattr(kind, name, _checking(getattr(kind, name), check))


def _explaining(prepare_model: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(prepare_model)
    def explaining(*args: Any, **kwargs: Any) -> Any:
        try:
            return prepare_model(*args, **kwargs)
        except RuntimeError as error:
            if str(error).startswith("DistributedDataParallel over ranks"):  # the core's refusal
                error.add_note(
                    "accelerate added that wrapper. Leave the model and the loader out of "
                    "prepare(), and call accelerator.prepare_model(model, evaluation_mode=True)"
                )
            raise

    return explaining


def _checking(method: Callable[..., Any], check: Callable[..., None]) -> Callable[..., Any]:
    @functools.wraps(method)
    def checking(accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        if copies.sharing and accelerator.num_processes > 1 and not accelerator._dataloaders:
            check(accelerator, *args, **kwargs)
        return method(accelerator, *args, **kwargs)

    return checking


def _check_scheduler(accelerator: Any, scheduler: Any) -> None:
    if accelerator.step_scheduler_with_optimizer and not accelerator.split_batches:
        raise RuntimeError(
            f"accelerate would step this scheduler {accelerator.num_processes} times for each "
            "batch, but the ranks share a model and all have the same batch. Pass "
            "dataloader_config=DataLoaderConfiguration(split_batches=True) to the Accelerator"
        )


def _check_gather(accelerator: Any, tensor: Any) -> None:
    if copies.compare(tensor).copies:
        raise RuntimeError(
            "accelerate would count this value once for each rank, but the ranks share a model and "
            "each has all of it. Use the value itself, or shardplug.full_tensor(value)"
        )


def _check_gather_for_metrics(accelerator: Any, input_data: Any, *_: Any, **__: Any) -> None:
    _check_gather(accelerator, input_data)


def _check_reduce(
    accelerator: Any, tensor: Any, reduction: str = "sum", *_: Any, **__: Any
) -> None:
    if reduction == "sum":
        _check_gather(accelerator, tensor)


_CHECKS: dict[str, Callable[..., None]] = {
    "prepare_scheduler": _check_scheduler,
    "gather": _check_gather,
    "gather_for_metrics": _check_gather_for_metrics,
    "reduce": _check_reduce,
}
