"""`from_pretrained`: each rank reads only its own slices of the weights."""

import gc
import os
import re
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from tqdm.auto import tqdm

import shardplug
from shardplug import Layout, ShardingSpec
from shardplug_transformers import _build, _files, _names
from shardplug_transformers._stored import Stored


def from_pretrained(
    name: str | os.PathLike[str],
    model_class: Any = None,
    *,
    dtype: torch.dtype | str | None = "auto",
    device: torch.device | str = "cpu",
    process_group: Any = None,
    memory_per_rank: int | None = None,
    revision: str | None = None,
    progress: bool = True,
    **config_changes: Any,
) -> Any:
    """A model from the hub or a folder, sharded by `auto_plan`, in eval mode. All ranks call it.

    `model_class` is a class such as `AutoModelForCausalLM`; by default, the one that the config
    names. Other keywords, such as `attn_implementation` or `num_labels`, change the config.
    """
    group, name = shardplug.group_of(process_group), os.fspath(name)
    with group.agreeing("from_pretrained") as facts:
        wanted, device = _build.as_dtype(dtype), torch.device(device)
        config = _build.read_config(name, revision, **config_changes)
        files = _files.weight_files(name, revision)
        stored = _names.stored_tensors(files)
        floats = (x.dtype for x in stored.values() if x.dtype.is_floating_point)
        wanted = wanted or config.dtype or next(floats, torch.float32)
        model = _build.build(config, model_class, wanted)
        sources, unused = _names.match(model, stored)
        _untie_what_differs(model, sources)
        _check_complete(model, sources, unused, list(files))
        if model.can_generate() and (path := _files.find(name, "generation_config.json", revision)):
            model.generation_config = transformers.GenerationConfig.from_pretrained(path.parent)
        facts["the model"] = f"{type(model).__name__} in {wanted}"
    plan = shardplug.auto_plan(model, group, memory_per_rank=memory_per_rank)

    tensors = _tensors(model)
    loads = {id(tensors[key]): source for key, source in sources.items() if key in tensors}
    layouts = {
        id(tensors[key]): Layout.of(spec, tensors[key].shape, group)
        for key, spec in plan.plan.items()
        if isinstance(spec, ShardingSpec) and id(tensors[key]) in loads
    }
    _initialise(model, [x for x in tensors.values() if id(x) not in loads], device)
    gc.collect()  # the copy that was traced is a cycle, and the weights can use its memory
    quiet = not (progress and transformers.logging.is_progress_bar_enabled()) or group.rank > 0
    with group.agreeing("from_pretrained"):
        pending = {id(x): x for x in tensors.values() if id(x) in loads}
        values = _read(pending, loads, layouts, device, quiet)
    _assign(model, values)
    return shardplug.shard_module(model, plan, process_group=group)


def _read(
    tensors: dict[int, Tensor],
    sources: dict[int, Stored],
    layouts: dict[int, Layout],
    device: torch.device,
    quiet: bool,
) -> dict[int, Tensor]:
    """This rank's part of each tensor. The keys are ids."""
    shapes = {key: layout.local_shape for key, layout in layouts.items()}
    # All at once, so that the buffers of the reads leave no holes between them.
    values = {
        key: torch.empty(shapes.get(key, x.shape), dtype=x.dtype, device=device)
        for key, x in tensors.items()
    }
    total = sum(x.nbytes for x in values.values())
    with tqdm(desc="Loading", total=total, unit="B", unit_scale=True, disable=quiet) as bar:
        for key, local in values.items():
            if layout := layouts.get(key):
                for box, piece in layout.pieces(local).items():
                    sources[key].fill(piece, box.offsets)
                values[key] = shardplug.from_layout(local, layout)
            else:
                sources[key].fill(local, [0] * local.ndim)
            bar.update(local.nbytes)
    return values


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    parameters = model.named_parameters(remove_duplicate=False)
    return {**dict(parameters), **dict(model.named_buffers(remove_duplicate=False))}


def _assign(model: nn.Module, values: dict[int, Tensor]) -> None:
    """Replace tensors, given by id, wherever they hang."""
    made: dict[int, Tensor] = {}
    for path, old in _tensors(model).items():
        if (new := values.get(id(old))) is not None:
            if isinstance(old, nn.Parameter):
                new = made.setdefault(id(old), nn.Parameter(new, old.requires_grad))
            parent, _, name = path.rpartition(".")
            setattr(model.get_submodule(parent), name, new)


def _initialise(model: Any, tensors: list[Tensor], device: torch.device) -> None:
    """Fill what no file holds, such as rotary tables, while the rest is on the meta device."""
    _assign(model, {id(x): torch.zeros_like(x, device=device) for x in tensors})
    model.initialize_weights()


def _untie_what_differs(model: Any, sources: dict[str, Stored]) -> None:
    """Two different tensors in the files overrule a config that ties them, as in transformers."""
    first: dict[int, Stored] = {}
    for path, x in list(model.named_parameters(remove_duplicate=False)):
        if (
            path in sources
            and (other := first.setdefault(id(x), sources[path])) is not sources[path]
        ):
            # Separately trained weights differ throughout, so the first rows are enough to tell.
            sample = [min(x.shape[0], 16), *x.shape[1:]] if x.ndim else []
            if not torch.equal(other.read(sample), sources[path].read(sample).to(other.dtype)):
                parent, _, name = path.rpartition(".")
                setattr(model.get_submodule(parent), name, nn.Parameter(torch.empty_like(x)))
                model.all_tied_weights_keys.pop(path, None)


def _check_complete(
    model: Any, sources: dict[str, Stored], unused: list[str], files: list[Path]
) -> None:
    """Only a head that the saved model did not have may be missing."""
    state = model.state_dict(keep_vars=True)
    loaded = {id(state[key]) for key in sources if key in state}
    optional = model._keys_to_ignore_on_load_missing or ()
    missing = [
        path
        for path, x in model.named_parameters()
        if id(x) not in loaded and not any(re.search(pattern, path) for pattern in optional)
    ]
    where = files[0] if len(files) == 1 else files[0].with_name(_files.INDEX)
    kind = type(model).__name__
    same = kind in (model.config.architectures or [kind])
    if missing:
        text = f"{where} lacks {missing[0]!r}" + f" and {len(missing) - 1} more" * (
            len(missing) > 1
        )
        if same or not loaded or any(re.search(r"\.\d+\.", path) for path in missing):
            raise ValueError(f"{text}, which {kind} needs")
        warnings.warn(f"{text}. They start from random values, so train them", stacklevel=3)
    numbered = {re.sub(r"\.\d+\.", ".*.", key) for key in state}
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    for key in unused:
        if re.sub(r"\.\d+\.", ".*.", key) in numbered and not any(
            re.search(p, key) for p in ignored
        ):
            warnings.warn(
                f"{where} has more layers than the config: {key!r} is unused", stacklevel=3
            )
            break
