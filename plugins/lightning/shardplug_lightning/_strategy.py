"""`ShardplugStrategy`: parallelizes the model, runs its steps, and saves and loads it."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from lightning import fabric
from lightning.fabric.plugins import TorchCheckpointIO
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from torch import nn
from torch.optim import Optimizer

import shardplug
from shardplug import collectives
from shardplug.rules import find_tensors, replace_tensors
from shardplug_lightning import _checkpoints
from shardplug_lightning._job import Job

_OPTIONS = "_shardplug_lightning_options"


def _step(name: str, context: str) -> Callable[..., Any]:
    """The strategy's method that runs the module's step of the same name."""

    def step(self: "ShardplugStrategy", *args: Any, **kwargs: Any) -> Any:
        module = self.lightning_module
        method = getattr(module, name)
        with getattr(self.precision_plugin, context)():
            if args and self._cuts(args[0]):
                output = _as_call_of(
                    module, lambda batch: method(batch, *args[1:], **kwargs), args[0]
                )
            else:
                output = method(*args, **kwargs)
        # A callback may use the output on one rank alone.
        return replace_tensors(output, shardplug.full_tensor)

    return step


def _as_call_of(module: nn.Module, step: Callable[[Any], Any], batch: Any) -> Any:
    """Run a step as a call of the module, since only that cuts the batch over the ranks."""
    own = {name: value for name, value in vars(module).items() if name == "forward"}

    def restore() -> None:
        vars(module).pop("forward", None)
        vars(module).update(own)

    def forward(batch: Any) -> Any:
        restore()  # the step may call the module too
        return step(batch)

    vars(module)["forward"] = forward
    try:
        return module(batch=batch)
    finally:
        restore()


class ShardplugStrategy(Job):
    """Spreads a model over the ranks with `shardplug.parallelize`, in a Trainer or in Fabric.

    It takes the options of `parallelize`. Every rank loads the whole batch, and the script gives
    the results that it gives in one process. A checkpoint is Lightning's usual file. With
    `save_distributed_checkpoint` it is a folder, and no rank has to hold the whole model.
    """

    training_step = _step("training_step", "train_step_context")
    validation_step = _step("validation_step", "val_step_context")
    test_step = _step("test_step", "test_step_context")
    predict_step = _step("predict_step", "predict_step_context")

    def __init__(self, *, save_distributed_checkpoint: bool = False, **options: Any) -> None:
        super().__init__()
        known = list(inspect.signature(shardplug.parallelize).parameters)[1:]
        if unknown := [name for name in options if name not in known]:
            raise TypeError(
                f"ShardplugStrategy has no option {unknown[0]!r}. It takes "
                f"save_distributed_checkpoint, and those of parallelize: {', '.join(known)}"
            )
        self.options = options
        self.save_distributed_checkpoint = save_distributed_checkpoint
        self._backward_sync_control = _NoSync()

    def setup_environment(self) -> None:
        super().setup_environment()
        # Lightning gives this advice in any job of several ranks. Here the values are whole.
        warnings.filterwarnings("ignore", r"It is recommended to use `self\.log\(.*sync_dist=True")

    def _parallelize(self, module: nn.Module) -> None:
        """Parallelize a module, unless an earlier run or the script itself has done so."""
        options = repr(sorted(self.options.items()))
        is_wanted = self.options or not shardplug.module_groups(module)
        if is_wanted and vars(module).get(_OPTIONS) != options:
            shardplug.parallelize(module, **self.options)
            vars(module)[_OPTIONS] = options

    def setup_module(self, module: nn.Module) -> nn.Module:
        self._parallelize(module)  # first, so that only this rank's part goes to the device
        return module.to(self.root_device)

    def model_to_device(self) -> None:
        self.setup_module(self.model)

    def module_to_device(self, module: nn.Module) -> None:
        if not any(x.is_meta for x in module.parameters()):  # `setup_module` allocates those
            module.to(self.root_device)

    def setup_module_and_optimizers(
        self, module: nn.Module, optimizers: list[Optimizer], scheduler: Any = None
    ) -> tuple[nn.Module, list[Optimizer], Any]:
        """Fabric's optimizers are made first, so they must follow what becomes of a parameter."""
        before = dict(module.named_parameters())
        after = dict(self.setup_module(module).named_parameters())
        successors = {x: after[path] for path, x in before.items() if path in after}
        for optimizer in optimizers:
            state = optimizer.state_dict()
            for group in optimizer.param_groups:
                group["params"][:] = [successors.get(x, x) for x in group["params"]]
            optimizer.load_state_dict(state)  # which cuts any state that it already has
        return module, optimizers, scheduler

    def _cuts(self, batch: Any) -> bool:
        """Whether a step's whole batch is to be cut, and not only what it passes to `forward`."""
        if (inputs := self.options.get("inputs")) is not None:
            return "batch" in inputs
        mesh = self.options.get("mesh")
        sizes = dict(zip(mesh.mesh_dim_names, mesh.shape, strict=True)) if mesh else self.options
        dims = [dim for dim, axis in enumerate(("data", "context")) if sizes.get(axis, 1) > 1]
        tensors = find_tensors(batch) if dims else []
        fits = any(x.ndim > dims[-1] for x in tensors)
        return fits and not any(map(shardplug.special_kind, tensors))

    def block_backward_sync(self) -> AbstractContextManager[None]:
        return collectives.no_sync()

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """Trainer and Fabric pass different arguments. Every rank makes the call."""
        save = self._save_objects if self._api is fabric else self._save
        save(*args, **kwargs)

    def _save_objects(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        self._save(
            self._convert_stateful_objects_in_state(state, filter or {}), path, storage_options
        )

    def _save(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        path, io = self.broadcast(filepath), self.checkpoint_io
        if not self.save_distributed_checkpoint:
            _checkpoints.save_file(
                checkpoint, lambda whole: io.save_checkpoint(whole, path, storage_options)
            )
        elif storage_options is None and type(io) is TorchCheckpointIO:
            _checkpoints.save_folder(checkpoint, path)
        else:
            raise TypeError(
                "with save_distributed_checkpoint=True the ranks write a folder themselves, so "
                "storage_options and a CheckpointIO plugin would have no effect. Leave one out"
            )

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Lightning's own loading, through a reader that also opens folders."""
        io = self.checkpoint_io
        self._checkpoint_io = _checkpoints.Reader(io)
        try:
            return self._api.strategies.Strategy.load_checkpoint(self, *args, **kwargs)
        finally:
            self._checkpoint_io = io

    def load_module_state_dict(
        self, module: nn.Module, state_dict: Any, strict: Any = True
    ) -> None:
        module.load_state_dict(shardplug.cut_state(state_dict, module.state_dict()), strict=strict)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: Any = True) -> None:
        # Trainer loads before it sets the model up, but the model may still be on the meta device.
        self._parallelize(self.lightning_module)
        self.load_module_state_dict(self.lightning_module, checkpoint["state_dict"], strict)


class _NoSync(_BackwardSyncControl):  # type: ignore[misc]
    """Serves `fabric.no_backward_sync`."""

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        return collectives.no_sync() if enabled else nullcontext()
