"""`quantize`: chooses the layers, and replaces their weights."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

import shardplug
from shardplug import Layout, collectives, layout_of
from shardplug_quant import _cuts, _packing
from shardplug_quant._layers import NOTES, Quantized, convert

_Module = TypeVar("_Module", bound=nn.Module)
_PACKERS = {"qweight": _packing.integers_of, "scales": _packing.scales_of}


def quantize(
    module: _Module, scheme: str, *, group_size: int = 32, skip: Collection[str] = ()
) -> _Module:
    """Store the weights of linear layers and embeddings as "int8" or "int4", in place.

    Each `group_size` weights in a row share a scale. `skip` has the paths of submodules to leave
    dense, with `*` for any text. If the module is sharded, all its ranks make the same call, and
    get the integers and scales that one process would. Returns the module.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected an nn.Module to quantize, not a {type(module).__name__}")
    with collectives.agreeing(shardplug.module_groups(module), "quantize") as facts:
        _check_arguments(scheme, group_size, skip)
        chosen, notes = _choose(module, group_size, skip)
        facts.update(scheme=scheme, group_size=group_size, weights=list(chosen))
        parameters = dict(module.named_parameters())
        old = {path: layout for path, x in parameters.items() if (layout := layout_of(x))}
        layouts = _cuts.aligned(module, old, dict.fromkeys(chosen.keys() & old.keys(), group_size))
    if notes:  # before any change, since a filter may turn the warning into an error
        path, more = next(iter(notes)), f", like {len(notes) - 1} more," * (len(notes) > 1)
        warnings.warn(f"{path!r}{more} is {notes[path]}", stacklevel=2)

    # The module changes only once all the new tensors exist, in case memory runs out.
    with torch.no_grad():
        bits = _packing.BITS[scheme]
        stored = {p: _packed(parameters[p], layouts.get(p), bits, group_size) for p in chosen}
        followers = (path for path in old if path not in chosen and layouts[path] is not old[path])
        for path in followers:
            parameters[path].reshard(layouts[path])  # type: ignore[attr-defined]
    for path, layers in chosen.items():
        for layer in layers:
            convert(layer, *stored[path], None)
    for path, note in notes.items():
        owner, _, name = path.rpartition(".")
        vars(module.get_submodule(owner)).setdefault(NOTES, {})[name] = note
    return module


def quantize_for_loading(
    module: nn.Module, scheme: str
) -> dict[str, tuple[str, Callable[[Tensor], Tensor]]] | None:
    """Serve the hook `shardplug_quantize`, for a scheme such as "int4" or "int4-g64"."""
    if not (found := re.fullmatch(r"(int[48])(?:-g(\d+))?", scheme)):
        return None
    group_size = int(found[2] or 32)
    # A weight that has values is in no file. It is a new head, which is yet to be trained.
    fresh = [path for path, x in _layers(module).items() if not x.weight.is_meta]
    quantize(module, found[1], group_size=group_size, skip=fresh)
    options: dict[str, Any] = {"bits": _packing.BITS[found[1]], "group_size": group_size}
    return {
        f"{path}.{name}": (f"{path}.weight", partial(packer, **options))
        for path, layer in _layers(module).items()
        if isinstance(layer, Quantized)
        for name, packer in _PACKERS.items()
    }


def _check_arguments(scheme: object, group_size: object, skip: object) -> None:
    if not (isinstance(scheme, str) and scheme in _packing.BITS):
        raise ValueError(f"the scheme must be 'int8' or 'int4', not {scheme!r}")
    if type(group_size) is not int or group_size < 2 or group_size % 2:
        raise ValueError(f"group_size must be an even number, 2 or more, not {group_size!r}")
    listed = isinstance(skip, Collection) and not isinstance(skip, str)
    if not (listed and all(isinstance(path, str) for path in skip)):  # type: ignore[attr-defined]
        raise TypeError(f"skip must be a list of paths, such as ['lm_head'], not {skip!r}")


def _layers(root: nn.Module) -> dict[str, Any]:
    modules = root.named_modules(remove_duplicate=False)
    return {path: x for path, x in modules if isinstance(x, nn.Linear | nn.Embedding)}


def _skipped(root: nn.Module, skip: Collection[str]) -> set[nn.Module]:
    modules = dict(root.named_modules(remove_duplicate=False))
    tops = []
    for pattern in skip:
        if not (found := [x for path, x in modules.items() if fnmatchcase(path, pattern)]):
            raise ValueError(f"skip has {pattern!r}, which is the path of no submodule")
        tops += found
    for module in modules.values():
        # PEFT's adapters are there to be trained, and attention does not call its last layer.
        trained = getattr(module, "adapter_layer_names", ())
        tops += [child for name, child in module.named_children() if name in trained]
        tops += [module] * isinstance(module, nn.MultiheadAttention)
    return {each for top in tops for each in top.modules()}


def _choose(
    root: nn.Module, group_size: int, skip: Collection[str]
) -> tuple[dict[str, list[nn.Module]], dict[str, str]]:
    """The layers of each weight to quantize, and why others stay dense, by the weights' paths."""
    skipped = _skipped(root, skip)
    candidates = set(_layers(root).values()) - skipped
    holders: dict[int, list[tuple[Any, str]]] = defaultdict(list)
    for module in root.modules():
        for name, x in module.named_parameters(recurse=False, remove_duplicate=False):
            holders[id(x)].append((module, name))
    chosen, notes, foreign = {}, {}, {}
    for path, x in root.named_parameters():
        layers = [each for each, name in holders[id(x)] if each in candidates and name == "weight"]
        if not layers:
            owner = holders[id(x)][0][0]
            if not (owner in skipped or isinstance(owner, Quantized) or is_lazy(x)) and x.ndim > 1:
                foreign[path] = x.numel()
            continue
        _check_weight(path, x)
        if len(layers) < len(holders[id(x)]):
            notes[path] = "not quantized: it is tied to a parameter that stays dense"
        elif any(getattr(layer, "max_norm", None) is not None for layer in layers):
            notes[path] = "not quantized: max_norm writes to it"
        elif not x.numel() or x.shape[1] % group_size:
            notes[path] = (
                f"not quantized: groups of {group_size} do not fit its width, {x.shape[1]}"
            )
        else:
            chosen[path] = layers
    # A few other weights are usual. Most of the model, as with experts, would be a surprise.
    if sum(foreign.values()) > sum(root.get_parameter(path).numel() for path in chosen):
        notes |= dict.fromkeys(foreign, "not quantized: it is in no Linear or Embedding")
    if not (chosen or notes):
        done = any(isinstance(layer, Quantized) for layer in candidates)
        raise ValueError(
            f"this {type(root).__name__} "
            + ("is already quantized" if done else "has no Linear or Embedding left to quantize")
        )
    return chosen, notes


def _check_weight(path: str, x: Tensor) -> None:
    start, layout = f"cannot quantize {path!r}:", layout_of(x)
    if is_lazy(x):
        raise ValueError(f"{start} it has no shape yet. Run the module once")
    if kind := shardplug.special_kind(x):
        raise ValueError(f"{start} it is {kind}. Start from the dense model, or skip this layer")
    if x.ndim != 2 or not x.is_floating_point() or x.itemsize < 2:
        raise ValueError(f"{start} it is {x.dtype} {list(x.shape)}. Skip this layer")
    if layout and "storage" in layout.roles.values():
        raise ValueError(f"{start} it is fully sharded. Quantize first, and then parallelize")


def _packed(
    weight: Tensor, layout: Layout | None, bits: int, group_size: int
) -> list[nn.Parameter]:
    weight = shardplug.reshard(weight, layout) if layout else weight
    stored = []
    for packer in _PACKERS.values():
        x = packer(weight, bits, group_size).contiguous()
        wanted = layout and _cuts.scaled(layout, x.shape)
        x = shardplug.reshard(x, wanted) if wanted else shardplug.full_tensor(x)
        stored.append(nn.Parameter(x, requires_grad=False))
    return stored
