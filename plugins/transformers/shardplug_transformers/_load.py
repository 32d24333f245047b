"""`from_pretrained`: each rank reads only its own slices of the weights."""

import copy
import gc
import inspect
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from tqdm.auto import tqdm

import shardplug
from shardplug import Group, Layout, ShardingPlan, ShardingSpec, collectives, layout_of
from shardplug_transformers import _adapters, _build, _commits, _files, _fit, _keywords, _names
from shardplug_transformers._quantizing import quantize_sources
from shardplug_transformers._stored import Stored

_CONFIGS = transformers.PreTrainedConfig | str | os.PathLike


def from_pretrained(
    name: str | os.PathLike[str],
    model_class: Any = None,
    *,
    dtype: torch.dtype | str | None = "auto",
    device: torch.device | str = "cpu",
    quantize: str | None = None,
    process_group: Any = None,
    memory_per_rank: int | Sequence[int] | None = None,
    speed_per_rank: Sequence[float] | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    progress: bool = True,
    config: Any = None,
    generation_config: Any = None,
    variant: str | None = None,
    use_safetensors: bool | None = None,
    weights_only: bool = True,
    key_mapping: dict[str, str] | None = None,
    ignore_mismatched_sizes: bool = False,
    adapter_name: str = "default",
    output_loading_info: bool = False,
    **config_changes: Any,
) -> Any:
    """A model from the hub or a folder, sharded by `auto_plan`, in eval mode. All ranks call it.

    `model_class` is a class such as `AutoModelForCausalLM`; by default, the one that the config
    names. If `name` holds a PEFT adapter, that is loaded into the model which it names. `config`
    and the arguments after it mean what they do in transformers, and so do `token`, `cache_dir`,
    `local_files_only` and `force_download`. With `quantize`, such as "int8" or "int4", a plugin
    quantizes the weights as they are read.

    Given any option of `parallelize`, such as `data` or `fully_shard`, the model is split by that.
    Other keywords, such as `attn_implementation` or `num_labels`, change the config.
    """
    names = list(inspect.signature(shardplug.parallelize).parameters)[1:]
    options = {key: config_changes.pop(key) for key in names if key in config_changes}
    if options and process_group is not None:
        raise ValueError(
            f"{min(options)} is an option of parallelize, which takes no process_group. To use "
            "only some ranks, pass a mesh"
        )
    groups, name = _groups(process_group, options.get("mesh")), os.fspath(name)
    hub_options = {k: config_changes.pop(k) for k in _files.HUB_OPTIONS if k in config_changes}
    older_name = config_changes.pop("torch_dtype", None)
    dtype = older_name if dtype in (None, "auto") else dtype
    with collectives.agreeing(groups, "from_pretrained") as facts:
        facts["the options of parallelize"] = sorted(options)
        facts.update(memory_per_rank=memory_per_rank, speed_per_rank=speed_per_rank)
        config_changes = _keywords.without_foreign(config_changes)
        if not (config is None or isinstance(config, _CONFIGS)):
            raise TypeError(f"config must be a config of transformers or a path, not {config!r}")
        facts["whether the config has a path of its own"] = isinstance(config, str | os.PathLike)
    named = _files.ModelFiles(name, revision, subfolder or "", **hub_options)
    files, adapter = _base_and_adapter(named, groups)
    if isinstance(config, str | os.PathLike):
        config = _commits.share(named.elsewhere(os.fspath(config), None), groups)

    with collectives.agreeing(groups, "from_pretrained") as facts:
        wanted, device = _build.as_dtype(dtype), torch.device(device)
        model_class = model_class or (adapter and adapter.model_class)
        config = _build.read_config(files, model_class, config, **config_changes)
        own_file = getattr(config, "transformers_weights", None)
        where = files.main_weights(own_file, variant, use_safetensors)
        stored = _names.stored_tensors(files.weights(where, type(config).extra_files), weights_only)
        wanted = wanted or config.dtype or _stored_dtype(where, stored)
        model = _build.build(config, model_class, wanted)
        _build.check_usual_loading(model)
        sources, unused = _names.match(model, stored, key_mapping, check_shapes=False)
        mismatched = _fit.take_mismatched(model, sources, ignore_mismatched_sizes)
        _untie_what_differs(model, sources)
        missing = _fit.missing(model, sources, mismatched)
        unfilled = [path for path in missing if not (adapter and adapter.saves(path))]
        _fit.check_missing(model, unfilled, sources, where)
        _fit.check_unused(model, unused, where)
        facts["the model"] = f"{type(model).__name__} in {wanted}"
        facts.update({"the variant": variant, "quantize": quantize})
        facts.update(_settings("the config", config))
        if model.can_generate():
            own = copy.deepcopy(generation_config)
            model.generation_config = own or _build.read_generation_config(files, config)
            facts.update(_settings("the generation config", model.generation_config))
    _commits.require_one(files, groups)

    tensors = _tensors(model)
    loaded = {id(tensors[key]) for key in sources if key in tensors}
    _initialise(model, [x for x in tensors.values() if id(x) not in loaded], device)
    if quantize is not None:
        with collectives.agreeing(groups, "from_pretrained"):
            quantize_sources(model, quantize, sources)
    if options:
        options.update(memory_per_rank=memory_per_rank, speed_per_rank=speed_per_rank)
        with shardplug.keep_on_meta():
            shardplug.parallelize(model, **options)
        plan = ShardingPlan({})
    else:
        plan = shardplug.auto_plan(
            model, groups[0], memory_per_rank=memory_per_rank, speed_per_rank=speed_per_rank
        )
    gc.collect()  # the planner's copy of the model has reference cycles, and is no longer needed
    shows = progress and transformers.logging.is_progress_bar_enabled()
    with collectives.agreeing(groups, "from_pretrained"):
        parts = _parts(model, sources, plan, groups[0])
        values = _read(parts, device, quiet=not shows or any(each.rank for each in groups))
    assign(model, values)
    shardplug.shard_module(model, plan, None if options else 0, groups[0])
    if adapter:
        with collectives.agreeing(groups, "from_pretrained"):
            adapter.load(model, adapter_name)
    info = {
        "missing_keys": set(missing),
        "unexpected_keys": set(_fit.unexpected(model, unused)),
        "mismatched_keys": {(key, *shapes) for key, shapes in mismatched.items()},
        "error_msgs": [],
    }
    return (model, info) if output_loading_info else model


def _groups(process_group: Any, mesh: Any) -> Sequence[Group]:
    """The groups that together reach every rank which loads the model."""
    if isinstance(mesh, DeviceMesh) and mesh.get_coordinate() is not None:
        return list(map(shardplug.group_of, mesh.get_all_groups()))
    if mesh is not None:
        raise ValueError(f"mesh must be a DeviceMesh that has this rank, not {mesh!r}")
    return [shardplug.group_of(process_group)]


def _base_and_adapter(
    named: _files.ModelFiles, groups: Sequence[Group]
) -> tuple[_files.ModelFiles, _adapters.Adapter | None]:
    """The files of the model that `named` is or adapts, and the adapter if there is one."""
    _commits.share(named, groups)
    with collectives.agreeing(groups, "from_pretrained") as facts:
        base, adapter = named.base(), _adapters.find(named)
        facts["the adapter"] = adapter and adapter.facts
        facts["whether the adapter is apart from its model"] = base is not named
    if base is not named:
        _commits.require_one(named, groups)
        _commits.share(base, groups)
    return base, adapter


def _stored_dtype(where: Path, stored: dict[str, Stored]) -> torch.dtype:
    """The model's type if its config has none: the index's, or the first weight's."""
    floats = (
        x.dtype for x in stored.values() if x.dtype.is_floating_point and x.dtype.itemsize > 1
    )
    return _build.as_dtype(_files.read_dtype(where)) or next(floats, torch.float32)


def _settings(title: str, config: Any) -> dict[str, Any]:
    """A config's settings, for the ranks to compare. Its path may differ between them."""
    settings = config.to_dict().items()
    return {f"{key!r} in {title}": value for key, value in settings if key != "_name_or_path"}


class _Part(NamedTuple):
    """What this rank is to read of one tensor. With no layout, that is all of it."""

    source: Stored
    layout: Layout | None
    dtype: torch.dtype


def _parts(
    model: nn.Module, sources: dict[str, Stored], plan: ShardingPlan, group: Group
) -> dict[int, _Part]:
    """The part of each tensor that is still on the meta device, by the tensor's id."""
    tensors = _tensors(model)
    found = {id(tensors[key]): source for key, source in sources.items() if key in tensors}
    planned = {
        id(tensors[key]): Layout.of(spec, tensors[key].shape, group)
        for key, spec in plan.plan.items()
        if isinstance(spec, ShardingSpec)
    }
    parts = {}
    for path, x in ((path, x) for path, x in tensors.items() if x.is_meta):
        if (source := found.get(id(x))) is None or source.shape != x.shape:
            raise ValueError(
                f"a sharder has made {path!r}, which no file holds. Load the model with "
                "transformers, and then call parallelize"
            )
        parts[id(x)] = _Part(source, planned.get(id(x), layout_of(x)), x.dtype)
    return parts


def _read(parts: dict[int, _Part], device: torch.device, quiet: bool) -> dict[int, Tensor]:
    """This rank's part of each tensor, under the same keys."""
    # Allocate all before reading any, or the reads' buffers would leave gaps between them.
    values = {
        key: torch.empty(layout.local_shape if layout else source.shape, dtype=dtype, device=device)
        for key, (source, layout, dtype) in parts.items()
    }
    total = sum(x.nbytes for x in values.values())
    with tqdm(desc="Loading", total=total, unit="B", unit_scale=True, disable=quiet) as bar:
        for key, local in values.items():
            source, layout, _ = parts[key]
            source.read_into(local, layout)
            if layout:
                values[key] = shardplug.from_layout(local, layout)
            bar.update(local.nbytes)
    return values


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers by path. A tied one is listed under each of its paths."""
    parameters = model.named_parameters(remove_duplicate=False)
    return {**dict(parameters), **dict(model.named_buffers(remove_duplicate=False))}


def _set(model: nn.Module, path: str, tensor: Tensor) -> None:
    parent, _, name = path.rpartition(".")
    setattr(model.get_submodule(parent), name, tensor)


def assign(model: nn.Module, values: dict[int, Tensor]) -> None:
    """Replace tensors, given by id, under all of their paths."""
    made: dict[int, Tensor] = {}
    for path, old in _tensors(model).items():
        if (new := values.get(id(old))) is not None:
            if isinstance(old, nn.Parameter):
                new = made.setdefault(id(old), nn.Parameter(new, old.requires_grad))
            _set(model, path, new)


def _initialise(model: Any, tensors: list[Tensor], device: torch.device) -> None:
    """Fill what no file holds, such as rotary tables, while the rest is on the meta device."""
    assign(model, {id(x): torch.zeros_like(x, device=device) for x in tensors})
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
