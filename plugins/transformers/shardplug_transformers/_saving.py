"""Makes `save_pretrained` gather the weights.

Left alone, it raises as safetensors asks for a shard's memory. transformers has no hook for this
that a plan could set, so the method is wrapped. It acts as before on a model with no shards.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist
import transformers

import shardplug


@functools.cache
def gather_when_saving() -> None:
    """Wrap `PreTrainedModel.save_pretrained`, once."""
    save = transformers.PreTrainedModel.save_pretrained

    @functools.wraps(save)
    def save_pretrained(
        self: Any,
        save_directory: Any,
        is_main_process: bool = True,
        state_dict: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        state = self.state_dict(keep_vars=True) if state_dict is None else state_dict
        tensors = {id(x): x for x in state.values() if isinstance(x, torch.Tensor)}
        layouts = filter(None, map(shardplug.layout_of, tensors.values()))
        if not (groups := {group for layout in layouts for group in layout.groups}):
            return save(self, save_directory, is_main_process, state_dict, *args, **kwargs)
        writes = dist.get_rank() == 0  # the only rank on which transformers writes
        whole = {}
        for key, x in tensors.items():
            value = shardplug.full_tensor(x.detach())
            if writes:
                whole[key] = value.cpu()
        with shardplug.collectives.agreeing(groups, "save_pretrained"):
            if writes:
                gathered = {name: whole.get(id(x), x) for name, x in state.items()}
                save(self, save_directory, is_main_process, gathered, *args, **kwargs)
        return None

    transformers.PreTrainedModel.save_pretrained = save_pretrained
