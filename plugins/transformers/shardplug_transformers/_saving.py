"""Makes `save_pretrained` gather the weights.

Left alone, it raises as safetensors asks for a shard's memory. transformers has no hook for this
that a plan could set, so the method is wrapped. It acts as before on a model with no shards.
"""

import functools
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch.distributed as dist
import transformers

import shardplug
from shardplug import Group, collectives, gather_state, groups_of, pending_groups


def groups_in(*states: Mapping[str, Any]) -> list[Group]:
    """The groups that gathering these states takes.

    A tensor may be a pending sum, as PEFT's trainable tokens are when it has just looked them up.
    """
    values = (x for state in states for x in state.values())
    return list(dict.fromkeys(axis for x in values for axis in groups_of(x) + pending_groups(x)))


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
        has_adapter = getattr(self, "_hf_peft_config_loaded", False)
        described = has_adapter or getattr(self.config, "quantization_config", None)
        if not described and any(key.endswith(".qweight") for key in state):
            raise ValueError(
                "save_pretrained would write quantized weights that transformers cannot load. "
                "Save the model's state_dict with shardplug.save"
            )
        if not (groups := groups_in(state)):
            return save(self, save_directory, is_main_process, state_dict, *args, **kwargs)
        groups += shardplug.module_groups(self)  # those of a data axis wait for the files too
        writes = dist.get_rank() == 0  # the only rank on which transformers writes
        # Of a model with an adapter, transformers saves only that, so no more is gathered.
        if has_adapter:
            state = self.get_adapter_state_dict(state_dict=state)
        whole = gather_state(state, keep=writes)
        with collectives.agreeing(groups, "save_pretrained", slow=True), ExitStack() as stack:
            if has_adapter:
                stack.enter_context(
                    mock.patch.object(self, "get_adapter_state_dict", return_value=whole)
                )
            if writes:
                save(self, save_directory, is_main_process, whole, *args, **kwargs)
        return None

    transformers.PreTrainedModel.save_pretrained = save_pretrained
