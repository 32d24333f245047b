"""What the planner is told about a model: inputs to trace, and the model's own plan."""

import contextlib
import inspect
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

_TOKENS = 4


def use_plain_kernels(model: nn.Module) -> None:
    """Kernels such as flash attention need a GPU, and split by heads as the plain code does."""
    for module in model.modules():
        config: Any = getattr(module, "config", None)
        if getattr(config, "_attn_implementation", "sdpa") not in ("sdpa", "eager", None):
            config._attn_implementation = "eager"
        if getattr(config, "_experts_implementation", None) not in ("eager", None):
            config._experts_implementation = "grouped_mm"


def calls(model: Any) -> Iterator[dict[str, Any]]:
    """Keywords to try a model with, going by the names of its arguments."""
    accepted = inspect.signature(type(model).forward).parameters
    known = {name: x for name, x in _samples(model.config).items() if name in accepted}
    main = model.main_input_name if isinstance(model.main_input_name, str) else "input_ids"
    extra = ("decoder_input_ids", "encoder_hidden_states")
    first = {name: x for name, x in known.items() if name == main or name in extra}
    options = {"use_cache": False} if "use_cache" in accepted else {}
    for call in (first, known) if len(first) < len(known) else (first,):
        yield call | options


def _samples(config: Any) -> dict[str, Tensor]:
    """A small input of each kind that a model may take, by the name of its argument."""

    def number(*names: str, default: Any) -> Any:
        parts = (config, *(getattr(config, name, None) for name in config.sub_configs))
        values = (getattr(part, name, None) for part in parts for name in names)
        return next((value for value in values if isinstance(value, int | list | tuple)), default)

    ids = torch.arange(_TOKENS)[None] % 2 + 3
    size = number("image_size", default=224)
    image = [size, size] if isinstance(size, int) else list(size)
    frames = 2 * number("max_source_positions", default=32)
    samples = {
        "input_ids": ids,
        "pixel_values": torch.zeros(1, number("num_channels", default=3), *image),
        "input_features": torch.zeros(1, number("num_mel_bins", default=80), frames),
        "input_values": torch.zeros(1, 4000),
    }
    # A tower that takes images of any size takes their patches in a row, and a grid for each.
    if isinstance(depth := number("temporal_patch_size", default=None), int):
        side, patch = number("spatial_merge_size", default=2), number("patch_size", default=14)
        width = number("in_channels", default=3) * depth * patch**2
        samples["hidden_states"] = torch.zeros(side**2, width)
        samples["grid_thw"] = torch.tensor([[1, side, side]])
    if getattr(config, "is_encoder_decoder", False):
        samples["decoder_input_ids"] = ids
    if getattr(config, "add_cross_attention", False):
        samples["encoder_hidden_states"] = torch.zeros(1, _TOKENS, number("hidden_size", default=1))
    return samples


def vocabularies(model: nn.Module) -> set[str]:
    """The weights that the model names as its token embeddings and output heads."""
    paths = {id(x): path for path, x in model.named_parameters() if x.ndim == 2}
    found = set()
    for module in model.modules():
        for getter in ("get_input_embeddings", "get_output_embeddings"):
            with contextlib.suppress(AttributeError, NotImplementedError):
                layer = getattr(module, getter)()
                if isinstance(layer, nn.Embedding if "input" in getter else nn.Linear):
                    found.add(paths.get(id(layer.weight), ""))
    return found - {""}


def blocks(model: nn.Module) -> Iterator[tuple[int, dict[str, tuple[int, int]]]]:
    """The blocks in the model's own `tp_plan`. The weight that ends each is its last member."""
    shapes = {path: x.shape for path, x in model.named_parameters()}
    styles: dict[str, dict[str, str]] = defaultdict(dict)
    plans = {
        re.escape(f"{prefix}.{key}".lstrip(".")).replace(r"\*", "[^.]+"): str(style)
        for prefix, module in model.named_modules()
        for key, style in (getattr(module, "_tp_plan", None) or {}).items()
    }
    for path, module in model.named_modules():
        if isinstance(module, nn.Linear) and f"{path}.weight" in shapes:
            style = next((s for key, s in plans.items() if re.fullmatch(key, path)), "")
            if style in ("colwise", "rowwise", "packed_colwise"):
                styles[path.rpartition(".")[0]][path] = style
    for parent, layers in styles.items():
        ends = [path for path, style in layers.items() if style == "rowwise"]
        if len(ends) != 1 or len(layers) < 2:
            continue
        cuts: dict[str, tuple[int, int]] = {}
        for path in [path for path in layers if path not in ends]:
            parts = 1 + (layers[path] == "packed_colwise")
            names = (f"{path}.weight", f"{path}.bias")
            cuts |= {name: (0, parts) for name in names if name in shapes}
        cuts[f"{ends[0]}.weight"] = 1, 1
        common = math.gcd(*(shapes[path][dim] // parts for path, (dim, parts) in cuts.items()))
        head = getattr(model.get_submodule(parent), "head_dim", 1)
        yield common // head if type(head) is int and common % head == 0 else common, cuts
