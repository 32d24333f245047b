"""Makes `save_pretrained` gather the weights.

Left alone, it raises as safetensors asks for a shard's memory. transformers has no hook for this
that a plan could set, so the method is wrapped. It acts as before on a model with no shards.
"""

import functools
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch.distributed as dist
import transformers

import shardplug
from shardplug_transformers._gather import gathered, groups_in


def gather_when_saving() -> None:
    """Wrap `PreTrainedModel.save_pretrained`."""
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
        if not (groups := groups_in(state)):
            return save(self, save_directory, is_main_process, state_dict, *args, **kwargs)
        groups += shardplug.module_groups(self)  # those of a data axis wait for the files too
        writes = dist.get_rank() == 0  # the only rank on which transformers writes
        # Of a model with an adapter, transformers saves only that, so no more is gathered.
        has_adapter = getattr(self, "_hf_peft_config_loaded", False)
        if has_adapter:
            state = self.get_adapter_state_dict(state_dict=state)
        whole = gathered(state, keep=writes)
        with shardplug.collectives.agreeing(groups, "save_pretrained"), ExitStack() as stack:
            if has_adapter:
                stack.enter_context(
                    mock.patch.object(self, "get_adapter_state_dict", return_value=whole)
                )
            if writes:
                save(self, save_directory, is_main_process, whole, *args, **kwargs)
        return None

    transformers.PreTrainedModel.save_pretrained = save_pretrained
