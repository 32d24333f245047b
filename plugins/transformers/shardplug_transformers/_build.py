"""Reads a model's configs, and builds it on the meta device."""

import copy
import difflib
import re
import sys
import traceback
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import initialization
from transformers.configuration_utils import get_configuration_file
from transformers.models.auto import modeling_auto

from shardplug_transformers._files import (
    CONFIG,
    USE_TRANSFORMERS,
    ModelFiles,
    in_plain_utf8,
    read_settings,
    reason,
)

# How the names of settings that must be positive end.
_SIZES = ("_size", "_dim", "_heads", "_head", "_embd", "d_model")


def read_config(
    files: ModelFiles,
    model_class: Any = None,
    given: Any = None,
    trust_remote_code: bool | None = None,
    **changes: Any,
) -> Any:
    """A model's config with these changes, each of which must name one of its settings.

    It is the one in `files`, unless a config or the `ModelFiles` of another is `given`.
    """
    name = files.name
    if isinstance(given, transformers.PreTrainedConfig):
        config = _changed(given, changes)
    else:
        path = _config_file(given or files)
        config = _parse(transformers.AutoConfig, path, changes)
        # A model class reads the file as its own kind of config, with that kind's defaults.
        kind = getattr(model_class or named_class(config), "config_class", None)
        if kind is not None and not isinstance(config, kind):
            config = _parse(kind, path, changes)
    if trust_remote_code and (
        getattr(config, "auto_map", None) or files.find("custom_generate/generate.py")
    ):
        raise ValueError(
            f"{name!r} has code of its own, which is never run here. {USE_TRANSFORMERS}"
        )
    parts = config, config.get_text_config(decoder=True)
    if any(getattr(part, "quantization_config", None) for part in parts):
        raise ValueError(
            f"{name!r} is quantized, and only unquantized weights can be read. Use the model that "
            "it was made from, with quantize='int8' or 'int4'"
        )
    config.name_or_path = name
    return config


def _changed(config: Any, changes: dict[str, Any]) -> Any:
    """A copy of a config, with these changes."""
    config = copy.deepcopy(config)
    for key, value in changes.items():
        if key in ("attn_implementation", "experts_implementation"):
            key = f"_{key}"
        elif not hasattr(config, key):
            raise _no_setting(config, key)
        setattr(config, key, value)
    return config


def _no_setting(config: Any, key: str) -> TypeError:
    near = difflib.get_close_matches(key, [*config.to_dict(), "num_labels"], n=1, cutoff=0.8)
    return TypeError(
        f"{type(config).__name__} has no setting {key!r}, and from_pretrained has no such option"
        + (f". Did you mean {near[0]!r}?" if near else "")
    )


def _config_file(files: ModelFiles) -> Path:
    """The model's config, or the one that it lists for this release of transformers."""
    path = files.config()
    if not (listed := read_settings(path).get("configuration_files")) or path == Path(files.name):
        return path
    try:
        name = get_configuration_file(listed)
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"cannot use configuration_files in {path}: {reason(error)}") from error
    if (found := files.find(name)) is None:
        raise FileNotFoundError(f"cannot find {name}, which {path} lists")
    return found


def _parse(kind: Any, path: Path, changes: dict[str, Any]) -> Any:
    """A file as one kind of config."""
    with in_plain_utf8(settings := read_settings(path), CONFIG) as plain:
        try:
            config, unknown = kind.from_pretrained(
                str(plain), trust_remote_code=False, return_unused_kwargs=True, **changes
            )
        except Exception as error:  # a config's own validation raises what it likes
            text = explain(error, settings | changes).replace(str(plain), str(path))
            raise ValueError(f"cannot use {path}: {text}") from error
    if wrong := sorted(changes.keys() & unknown.keys()):
        raise _no_setting(config, wrong[0])
    if not isinstance(config.architectures or [], list | tuple):
        raise ValueError(
            f"cannot use {path}: architectures must be a list of class names, not "
            f"{config.architectures!r}"
        )
    return config


def explain(error: Exception, settings: dict[str, Any]) -> str:
    """Why a config failed. Python's own errors name no setting, so the likely ones are added."""
    text = reason(error)
    libraries = tuple(
        sys.modules[x].__path__[0] for x in ("transformers", "peft") if x in sys.modules
    )
    frames = traceback.extract_tb(error.__traceback__)
    frames[:] = [each for each in frames if each.filename.startswith(libraries)]
    if frames and isinstance(error, TypeError | AttributeError | LookupError | ArithmeticError):
        text += f" (in {frames[-1].name}: `{frames[-1].line}`)"
    unknown = error.args[:1] if isinstance(error, KeyError) else ()
    suspects = [
        f"{key} is {x!r}"
        for key, x in settings.items()
        if (key.endswith(_SIZES) and type(x) is int and x <= 0)
        or (isinstance(x, str) and x in unknown)
    ]
    if suspects:
        text = f"{text.rstrip('.')}. In the config, {' and '.join(suspects)}"
    return text


def read_generation_config(files: ModelFiles, config: Any) -> Any:
    """A model's settings for `generate`. Older models keep them in their config."""
    if path := files.find("generation_config.json"):
        with in_plain_utf8(read_settings(path), path.name) as plain:
            try:
                return transformers.GenerationConfig.from_pretrained(plain.parent)
            except (TypeError, ValueError) as error:
                raise ValueError(f"cannot use {path}: {explain(error, {})}") from error
    path = files.find(CONFIG)
    return transformers.GenerationConfig.from_model_config(read_settings(path) if path else config)


def as_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    """The floating-point type that was asked for, or None for the model's own."""
    if dtype is None or dtype == "auto":
        return None
    found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not (isinstance(found, torch.dtype) and found.is_floating_point):
        raise ValueError(f"dtype must be 'auto' or a floating-point type, not {dtype!r}")
    return found


def named_class(config: Any) -> Any:
    """The model class that a config names, or None.

    If that class is of another family than the config, the config's family does the same task, as
    with the Auto classes. Some Ministral models name Mistral's class, for one.
    """
    named = getattr(transformers, str(next(iter(config.architectures or ()), "")), None)
    if not (isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)):
        return None
    kind = getattr(named, "config_class", None)
    if kind is not None and not isinstance(config, kind):
        for name, auto in vars(modeling_auto).items():
            task: Any = auto._model_mapping if name.startswith("AutoModel") else ()
            if kind in task and type(config) in task and task[kind] is named:
                found = task[type(config)]
                return found[0] if isinstance(found, tuple) else found
    return named


def check_usual_loading(model: Any) -> None:
    """Refuse a class that adds steps of its own to loading, since they would be skipped."""
    owner = next(each for each in type(model).__mro__ if "from_pretrained" in vars(each))
    if owner is not transformers.PreTrainedModel:
        raise ValueError(
            f"{type(model).__name__} has a from_pretrained of its own, whose steps are not taken "
            f"here. {USE_TRANSFORMERS}"
        )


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
            f"cannot build {config.name_or_path!r} as {model_class.__name__}: "
            + explain(error, vars(config))
        ) from error
    # Some models overflow unless certain weights stay in float32.
    for pattern, wide in model._get_dtype_plan(dtype).items():
        for path, x in model.state_dict(keep_vars=True).items():
            if x.is_floating_point() and re.search(pattern.replace("*", ".*"), path):
                x.data = x.data.to(wide)
    return model.eval()
