"""`from_pretrained`: each rank reads only its own slices of the weights."""

import gc
import os
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from tqdm.auto import tqdm

import shardplug
from shardplug import Layout, ShardingSpec
from shardplug.errors import MismatchError
from shardplug_transformers import _build, _files, _names
from shardplug_transformers._stored import Stored

_LAYER_NUMBER = re.compile(r"\.\d+\.")


def from_pretrained(
    name: str | os.PathLike[str],
    model_class: Any = None,
    *,
    dtype: torch.dtype | str | None = "auto",
    device: torch.device | str = "cpu",
    process_group: Any = None,
    memory_per_rank: int | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    progress: bool = True,
    **config_changes: Any,
) -> Any:
    """A model from the hub or a folder, sharded by `auto_plan`, in eval mode. All ranks call it.

    `model_class` is a class such as `AutoModelForCausalLM`; by default, the one that the config
    names. `token`, `cache_dir`, `local_files_only` and `force_download` go to the hub's client.
    Other keywords, such as `attn_implementation` or `num_labels`, change the config.
    """
    group, name = shardplug.group_of(process_group), os.fspath(name)
    hub_options = {k: config_changes.pop(k) for k in _files.HUB_OPTIONS if k in config_changes}
    for option in ("low_cpu_mem_usage", "use_safetensors"):
        if config_changes.get(option):  # it asks for what always happens
            del config_changes[option]
    older_name = config_changes.pop("torch_dtype", None)
    dtype = older_name if dtype in (None, "auto") else dtype
    files = _files.ModelFiles(name, revision, subfolder or "", **hub_options)
    _share_commit(files, group)
    with group.agreeing("from_pretrained") as facts:
        wanted, device = _build.as_dtype(dtype), torch.device(device)
        config = _build.read_config(files, model_class, **config_changes)
        named = getattr(config, "transformers_weights", None)
        where = files.main_weights(named)
        stored = _names.stored_tensors(files.weights(named, type(config).extra_files))
        wanted = wanted or config.dtype or _stored_dtype(where, stored)
        model = _build.build(config, model_class, wanted)
        _build.check_usual_loading(model)
        sources, unused = _names.match(model, stored)
        _untie_what_differs(model, sources)
        _check_missing(model, sources, where)
        _check_unused(model, unused, where)
        facts["the model"] = f"{type(model).__name__} in {wanted}"
        facts.update(_settings("the config", config))
        if model.can_generate():
            model.generation_config = _build.read_generation_config(files)
            facts.update(_settings("the generation config", model.generation_config))
    if len(commits := set(group.exchange(files.commit)) - {None}) > 1:
        raise MismatchError(
            f"from_pretrained: the ranks have different commits of {name!r}, {sorted(commits)}. "
            "Give every rank the same name and revision"
        )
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


def _share_commit(files: _files.ModelFiles, group: shardplug.Group) -> None:
    """Give all ranks the commit that the first finds, in case a branch moves between look-ups."""
    if group.rank == 0:
        with suppress(OSError, ValueError):  # each rank will meet this error when it looks itself
            files.config()
    *asked, commit = group.exchange([files.name, files.revision, files.commit])[0]
    if asked == [files.name, files.revision]:
        files.commit = commit


def _stored_dtype(where: Path, stored: dict[str, Stored]) -> torch.dtype:
    """The model's type if its config has none: the index's, or the first weight's."""
    floats = (x.dtype for x in stored.values() if x.dtype.is_floating_point)
    return _build.as_dtype(_files.read_dtype(where)) or next(floats, torch.float32)


def _settings(title: str, config: Any) -> dict[str, Any]:
    """What the ranks must agree on. Each may keep the files in a folder of its own."""
    settings = config.to_dict().items()
    return {f"{key!r} in {title}": value for key, value in settings if key != "_name_or_path"}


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
    """Parameters and buffers by path. A tied one is listed under each of its paths."""
    parameters = model.named_parameters(remove_duplicate=False)
    return {**dict(parameters), **dict(model.named_buffers(remove_duplicate=False))}


def _set(model: nn.Module, path: str, tensor: Tensor) -> None:
    parent, _, name = path.rpartition(".")
    setattr(model.get_submodule(parent), name, tensor)


def _assign(model: nn.Module, values: dict[int, Tensor]) -> None:
    """Replace tensors, given by id, under all of their paths."""
    made: dict[int, Tensor] = {}
    for path, old in _tensors(model).items():
        if (new := values.get(id(old))) is not None:
            if isinstance(old, nn.Parameter):
                new = made.setdefault(id(old), nn.Parameter(new, old.requires_grad))
            _set(model, path, new)


def _initialise(model: Any, tensors: list[Tensor], device: torch.device) -> None:
    """Fill what no file holds, such as rotary tables, while the rest is on the meta device."""
    _assign(model, {id(x): torch.zeros_like(x, device=device) for x in tensors})
    model.initialize_weights()


def _untie_what_differs(model: Any, sources: dict[str, Stored]) -> None:
    """Two different tensors in the files overrule a config that ties them, as in transformers."""
    firsts: dict[int, Stored] = {}
    for path, x in list(model.named_parameters(remove_duplicate=False)):
        if (source := sources.get(path)) is None:
            continue
        first = firsts.setdefault(id(x), source)
        if first is not source and not first.equals(source):
            _set(model, path, nn.Parameter(torch.empty_like(x), x.requires_grad))
            model.all_tied_weights_keys.pop(path, None)


def _check_missing(model: Any, sources: dict[str, Stored], where: Path) -> None:
    """Warn if the files lack a head that the saved model did not have. Raise if they lack more."""
    state = model.state_dict(keep_vars=True)
    loaded = {id(state[key]) for key in sources if key in state}
    missing = [
        path
        for path, x in model.named_parameters()
        if id(x) not in loaded and not _matches(path, model._keys_to_ignore_on_load_missing)
    ]
    if not missing:
        return
    more = f" and {len(missing) - 1} more" if missing[1:] else ""
    text, kind = f"{where} lacks {missing[0]!r}{more}", type(model).__name__
    same_class = kind in (model.config.architectures or [kind])
    if same_class or not loaded or any(map(_LAYER_NUMBER.search, missing)):
        raise ValueError(f"{text}, which {kind} needs")
    warnings.warn(f"{text}. They start from random values, so train them", stacklevel=3)


def _check_unused(model: Any, unused: list[str], where: Path) -> None:
    """Warn of a stored tensor that differs from one of the model's only in its layer's number."""
    unnumbered = {_LAYER_NUMBER.sub(".*.", key) for key in model.state_dict()}
    ignored = model._keys_to_ignore_on_load_unexpected
    for key in unused:
        if _LAYER_NUMBER.sub(".*.", key) in unnumbered and not _matches(key, ignored):
            text = f"{where} has more layers than the config: {key!r} is unused"
            warnings.warn(text, stacklevel=3)
            return


def _matches(key: str, patterns: Iterable[str] | None) -> bool:
    return any(re.search(pattern, key) for pattern in patterns or ())
