"""Reads a model's configs, and builds it on the meta device."""

import json
import re
from typing import Any

import torch
import transformers
from transformers import initialization

from shardplug_transformers._files import ModelFiles, first_line


def read_config(files: ModelFiles, trust_remote_code: bool | None = None, **changes: Any) -> Any:
    """A model's config with these changes, each of which must name one of its settings."""
    name, path = files.name, files.config()
    try:
        config, unknown = transformers.AutoConfig.from_pretrained(
            path, trust_remote_code=False, return_unused_kwargs=True, **changes
        )
    except Exception as error:  # a config's own validation raises what it likes
        raise ValueError(f"cannot use {path}: {first_line(error)}") from error
    if wrong := sorted(changes.keys() & unknown.keys()):
        raise TypeError(f"{type(config).__name__} has no setting {wrong[0]!r}")
    if trust_remote_code and getattr(config, "auto_map", None):
        raise ValueError(
            f"{name!r} has code of its own, which is never run here. Load it with transformers, "
            "and then call shard_module"
        )
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{name!r} is quantized, and only unquantized weights can be split")
    config.name_or_path = name
    return config


def read_generation_config(files: ModelFiles) -> Any:
    """A model's settings for `generate`. Older models keep them in their config."""
    if path := files.find("generation_config.json"):
        return transformers.GenerationConfig.from_pretrained(path.parent)
    settings = json.loads(files.config().read_bytes())
    return transformers.GenerationConfig.from_model_config(settings)


def as_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    """The floating-point type that was asked for, or None for the model's own."""
    if dtype is None or dtype == "auto":
        return None
    found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not (isinstance(found, torch.dtype) and found.is_floating_point):
        raise ValueError(f"dtype must be 'auto' or a floating-point type, not {dtype!r}")
    return found


def named_class(config: Any) -> Any:
    """The model class that a config names, or None."""
    return getattr(transformers, (config.architectures or [""])[0], None)


def build(config: Any, model_class: Any, dtype: torch.dtype) -> Any:
    """A model on the meta device, in eval mode. The class defaults to the config's."""
    if model_class is None:
        model_class = named_class(config)
    if model_class is None:
        causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        model_class = transformers.AutoModelForCausalLM if causal else transformers.AutoModel
    make = getattr(model_class, "from_config", None) or getattr(model_class, "_from_config", None)
    if make is None:
        raise TypeError(f"model_class must be a model class of transformers, not {model_class!r}")
    try:
        with torch.device("meta"), initialization.meta_device_safe_creation_ops():
            model = make(config, dtype=dtype)
    except Exception as error:
        raise ValueError(
            f"cannot build {config.name_or_path!r} as {model_class.__name__}: {first_line(error)}"
        ) from error
    # Some models overflow unless certain weights stay in float32.
    for pattern, wide in model._get_dtype_plan(dtype).items():
        for path, x in model.state_dict(keep_vars=True).items():
            if x.is_floating_point() and re.search(pattern.replace("*", ".*"), path):
                x.data = x.data.to(wide)
    return model.eval()
