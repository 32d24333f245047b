"""Makes whole state dicts fit sharded models, and the reverse.

That concerns `Optimizer.load_state_dict` and the helpers in `torch.distributed.checkpoint`. Both
take a sharded tensor for a plain one, and would neither gather it nor cut what replaces it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from shardplug import _torch
from shardplug._modules import named_tensors
from shardplug._patches.wrapping import wrap
from shardplug._runtime import group_of
from shardplug._tensor.sharded import layout_of, owning_groups
from shardplug._tensor.states import gather_state, laid_out_like, mapped


def install() -> None:
    """Wrap the optimizers now, and the helpers if the program ever imports them."""
    name = "_process_value_according_to_param_policy"
    setattr(Optimizer, name, staticmethod(wrap(Optimizer, name, _optimizer_state)))
    _torch.when_imported("torch.distributed.checkpoint.state_dict", _wrap_helpers)


def _wrap_helpers(helpers: Any) -> None:
    wrap(helpers, "_gather_state_dict", _gather)
    wrap(helpers, "_verify_options", _verify_options)
    wrap(helpers, "_load_model_state_dict", _load_model)
    wrap(helpers, "_load_optim_state_dict", _load_optimizers)


def _optimizer_state(
    convert: Any, param: Tensor, value: Tensor, param_id: Any, param_groups: Any, key: Any = None
) -> Tensor:
    if key != "step":  # which has the shape of a 0-dim parameter, but is never split
        value = laid_out_like(param, value)
    return convert(param, value, param_id, param_groups, key)


def _gather(gather: Any, state: Any, **options: Any) -> Any:
    keepers = options.get("ranks_only")
    keep = not keepers or dist.get_rank() in keepers
    return gather(gather_state(state, keep, to_cpu=options.get("cpu_offload", False)), **options)


def _is_sharded(model: nn.Module) -> bool:
    return any(map(layout_of, named_tensors(model).values()))


def _verify_options(verify: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    info = verify(model, *args, **kwargs)
    if info.broadcast_from_rank0 and _is_sharded(model):
        # `set_state_dict` skips the model where it is given no state for it, as the receivers are.
        info.handle_model = group_of().exchange(info.handle_model)[0]
    return info


def _load_model(load: Any, model: nn.Module, state: Any, info: Any) -> Any:
    if info.handle_model and info.full_state_dict and _is_sharded(model):
        state = _distributed(state, info.fqn_param_mapping.get, info)
        keys = {key for key in info.fqn_param_mapping if isinstance(key, str)}
        # Torch fills the gaps of a full state dict from the model, unless a strict broadcast
        # brought it. Without that option it reports them, as it must here.
        refused = info.broadcast_from_rank0 and info.strict and not keys <= state.keys()
        info = dataclasses.replace(info, broadcast_from_rank0=False, full_state_dict=not refused)
    return load(model, state, info)


def _load_optimizers(load: Any, model: nn.Module, optimizers: Any, state: Any, info: Any) -> None:
    def parameter(key: str) -> Tensor | None:
        """Nested or flattened, the dotted key is "state", the parameter's path and a name."""
        path, _, name = key.removeprefix("state.").rpartition(".")
        return None if name == "step" else info.fqn_param_mapping.get(path)

    if info.handle_optim and info.full_state_dict and _is_sharded(model):
        state = _distributed(state, parameter, info)
        # All that is left for these options is to distribute the state of any DTensors. Torch
        # recognises a flattened state by itself.
        info = dataclasses.replace(
            info,
            full_state_dict=any(hasattr(x, "device_mesh") for x in model.parameters()),
            broadcast_from_rank0=False,
            flatten_optimizer_state_dict=False,
        )
    load(model, optimizers, state, info)


def _distributed(state: Any, target_of: Callable[[str], Tensor | None], info: Any) -> Any:
    """This rank's part of a full state dict, which may have to come from the first rank.

    Each tensor is cut as it arrives, so no other rank holds more than one of them whole.
    """
    if not info.broadcast_from_rank0:
        return mapped(lambda key, x: laid_out_like(target_of(key), x), state)
    world, values = group_of(), list[Tensor]()

    def placeholder(key: str, x: Tensor) -> Tensor:
        if owning_groups(x) or x.is_meta:
            raise ValueError(
                f"broadcast_from_rank0 needs whole values on rank 0, but {key!r} is "
                f"{'on the meta device' if x.is_meta else 'sharded'}. Get the state with "
                "full_state_dict=True, or load it without these two options"
            )
        values.append(x.detach())
        return torch.empty(x.shape, dtype=x.dtype, device="meta")

    def received(key: str, x: Tensor) -> Tensor:
        target = target_of(key)
        device = "cpu" if target is None or target.is_meta else target.device
        x = values.pop(0).to(device) if world.rank == 0 else torch.empty_like(x, device=device)
        x = laid_out_like(target, world.broadcast(x, 0))
        return x.cpu() if info.cpu_offload else x

    with world.agreeing("broadcast_from_rank0"):
        outline = [mapped(placeholder, state) if world.rank == 0 else None]
    dist.broadcast_object_list(outline)
    return mapped(received, outline[0])
