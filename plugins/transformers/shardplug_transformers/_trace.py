"""Runs a copy of a model that has no weights, so that a `Flow` can watch its ops.

The copy's activations are real, small CPU tensors, so code that branches on a mask or picks an
expert runs as it is. On the meta device it would raise. Its weights are one zero each, expanded,
and nothing that reads them is computed.
"""

import contextlib
import copy
import inspect
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from shardplug.rules import tensors_in
from shardplug_transformers._files import one_line
from shardplug_transformers._flow import PRODUCTS, Flow

_TOKENS = 4
# An op on more elements than this gets only its result's shape.
_LARGE = 2**18


def trace(model: nn.Module, flow: Flow) -> dict[str, str]:
    """Run the model, and then each part that did not run. Returns the errors, by module."""
    errors: dict[str, str] = {}
    with _quietly():
        hollow = _hollow_copy(model)
        paths = {x: path for path, x in hollow.named_parameters()}
        for x, path in paths.items():
            flow.add_parameter(path, x)
        for prefix, module in hollow.named_modules():
            unseen = [x for x in module.parameters() if x.ndim > 1 and paths[x] not in flow.seen]
            for args, kwargs in _inputs(module) if len(unseen) > 1 or not prefix else ():
                try:
                    with _Watcher(flow):
                        module(*args, **kwargs)
                except Exception as error:  # the blocks that it got through still count
                    errors.setdefault(prefix, f"{type(error).__name__}: {one_line(error)}")
                else:
                    errors.pop(prefix, None)
                    break
    return errors


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """No warnings, logs or gradients, and a fixed seed. The user's generator is put back."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.random.fork_rng(devices=[]),
            # In these two modes, every model comes down to the same few ops.
            torch.inference_mode(False),
            sdpa_kernel(SDPBackend.MATH),
            torch.no_grad(),
        ):
            torch.default_generator.manual_seed(0)  # all ranks must see the same
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _hollow(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Make zeros of this shape that take the memory of one element."""
    return torch.zeros((), dtype=dtype or x.dtype).expand(x.shape)


def _hollow_copy(model: nn.Module) -> nn.Module:
    """A copy with none of the user's hooks, as a forward pass may change a module."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        for name, value in vars(module).items():
            if name.endswith("_hooks"):
                memo[id(value)] = OrderedDict()
        attributes = [value for value in vars(module).values() if isinstance(value, Tensor)]
        for x in (*module.parameters(False), *module.buffers(False), *attributes):
            # Buffers too are zeros, so that a model on the meta device gets the same plan.
            data = _hollow(x, torch.float32 if x.is_floating_point() else None)
            if isinstance(x, nn.Parameter):
                data = nn.Parameter(data, requires_grad=False)
            elif x.numel() <= _LARGE:
                data = data.clone()
            memo.setdefault(id(x), data)
    hollow = copy.deepcopy(model, memo).eval()
    for module in hollow.modules():
        config: Any = getattr(module, "config", None)
        # Kernels such as flash attention need a GPU, and split by heads as the plain code does.
        if getattr(config, "_attn_implementation", "sdpa") not in ("sdpa", "eager", None):
            config._attn_implementation = "eager"
        if getattr(config, "_experts_implementation", None) not in ("eager", None):
            config._experts_implementation = "grouped_mm"
    return hollow


def _inputs(module: nn.Module) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """Calls to try: by the names of a model's arguments, or else with hidden states."""
    accepted = inspect.signature(module.forward).parameters
    if isinstance(module, transformers.PreTrainedModel):
        known = {name: x for name, x in _samples(module.config).items() if name in accepted}
        main = module.main_input_name if isinstance(module.main_input_name, str) else "input_ids"
        extra = ("decoder_input_ids", "encoder_hidden_states")
        first = {name: x for name, x in known.items() if name == main or name in extra}
        options = {"use_cache": False} if "use_cache" in accepted else {}
        for call in (first, known) if len(first) < len(known) else (first,):
            yield (), call | options
    widths = (x.in_features for x in module.modules() if isinstance(x, nn.Linear))
    if (width := next(widths, None)) and type(module).forward is not nn.Module.forward:
        # What a layer needs beside its input, such as a mask, is often allowed to be None.
        needed = [x for x in accepted.values() if x.kind is x.POSITIONAL_OR_KEYWORD]
        count = sum(x.default is x.empty for x in needed)
        yield (torch.zeros(1, _TOKENS, width), *[None] * (count - 1)), {}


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
    if getattr(config, "is_encoder_decoder", False):
        samples["decoder_input_ids"] = ids
    if getattr(config, "add_cross_attention", False):
        samples["encoder_hidden_states"] = torch.zeros(1, _TOKENS, number("hidden_size", default=1))
    return samples


class _Watcher(TorchDispatchMode):
    """Shows a `Flow` every op that depends on a weight."""

    def __init__(self, flow: Flow) -> None:
        super().__init__()
        self.flow = flow

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing here is compiled, and the guard would be paid on every op

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = list(tensors_in((args, kwargs)))
        if not any(x in self.flow.values for x in inputs):
            return op(*args, **kwargs)
        result = _run(op, args, kwargs, inputs)
        self.flow.follow(op, args, kwargs, inputs, result)
        return result


def _run(op: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
    """An op's result if it is cheap, or else zeros of the result's shape."""
    name = op.overloadpacket.__name__
    if name in PRODUCTS:
        left, right = args[PRODUCTS[name] :][:2]
        return _zeros_like(left.new_zeros(()).expand(*left.shape[:-1], right.shape[-1]))
    if name == "embedding":
        return _zeros_like(args[0].new_zeros(()).expand(*args[1].shape, args[0].shape[1]))
    large = name == "convolution" or any(x.numel() > _LARGE for x in inputs)
    if name.endswith("_") and (large or 0 in args[0].stride()):
        return args[0]
    if not large or name == "_unsafe_view" or op.is_view:
        return op(*args, **kwargs)
    if "device" in kwargs:
        kwargs = {**kwargs, "device": "meta"}
    args, kwargs = tree_map_only(Tensor, _meta, (args, kwargs))
    return tree_map_only(Tensor, _zeros_like, op(*args, **kwargs))


def _meta(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


def _zeros_like(like: Tensor) -> Tensor:
    return _hollow(like) if like.numel() > _LARGE else torch.zeros(like.shape, dtype=like.dtype)
