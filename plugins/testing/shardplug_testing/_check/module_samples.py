"""Calls of modules to try a sharder on: torch's common layers, and those that the plugin gives."""

import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

import shardplug
from shardplug import Sharder
from shardplug.errors import PluginError
from shardplug.rules import replace_tensors, tensors_in

HOOK = "shardplug_sample_modules"
# Pairs of sizes: ones that 1 to 4 ranks divide, ones that they do not, and ones below their number.
_SIZES = ((12, 24), (7, 5), (3, 1))


@dataclass(frozen=True)
class ModuleSample:
    """One call of a dense module."""

    origin: str
    call: partial[Any]
    sharder: Sharder | None = None
    """The sharder that the plugin gave with it, which then gets it without being asked."""

    @property
    def module(self) -> nn.Module:
        assert isinstance(self.call.func, nn.Module)
        return self.call.func

    def on(self, device: str) -> "ModuleSample":
        """The same call, with a copy of the module and of its inputs on a device."""
        if device == "cpu":
            return self
        moved = functools.cache(lambda x: x.detach().to(device).requires_grad_(x.requires_grad))
        args, kwargs = replace_tensors((self.call.args, self.call.keywords), moved)
        return replace(self, call=partial(copy.deepcopy(self.module).to(device), *args, **kwargs))

    def __str__(self) -> str:
        module = repr(self.module) if len(repr(self.module)) < 500 else type(self.module).__name__
        shapes = [str(list(x.shape)) for x in tensors_in((self.call.args, self.call.keywords))]
        return f"{self.origin}: {module}, with inputs of shape {', '.join(shapes)}"


@functools.cache
def samples_for(plugin: str, kind: type[Sharder], seed: int = 0) -> list[ModuleSample]:
    """The samples that suit a sharder, the plugin's first. A seed changes only their values."""
    return [
        sample
        for sample in _all_samples(plugin, seed)
        if (type(sample.sharder) is kind if sample.sharder else kind.accepts(sample.module))
    ]


@functools.cache
def _all_samples(plugin: str, seed: int) -> list[ModuleSample]:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        given = list(_given(shardplug.op_table().plugins[plugin]))
        calls = [call for sizes in _SIZES for call in _common(*sizes)]
        for call in calls:
            _randomise(call.func)
        return given + [ModuleSample("one of check's own samples", call) for call in calls]


def _given(plugin: shardplug.Plugin) -> Iterator[ModuleSample]:
    for number, item in enumerate(plugin.hooks.get(HOOK, list)() or (), 1):
        sharder, call = item if isinstance(item, tuple) and len(item) == 2 else (None, item)
        if not (isinstance(call, partial) and isinstance(call.func, nn.Module)):
            form = "functools.partial(module, *args, **kwargs), alone or as (sharder, partial)"
            raise PluginError(None, f"{HOOK} gives each sample as {form}, not {item!r}")
        if sharder is not None and type(sharder) not in plugin.sharders:
            raise PluginError(
                None, f"{HOOK} has {sharder!r}, which is not an instance of one of its sharders"
            )
        yield ModuleSample(f"sample {number} of {HOOK}", call, sharder)


def _randomise(module: Any) -> None:
    """Replace the zeros and ones that biases, gains and statistics start as, which hide faults."""
    for x in module.state_dict().values():
        if x.is_floating_point() and x.ndim and (x == x.flatten()[0]).all():
            x.uniform_(0.5, 1.5)


def _common(m: int, n: int) -> Iterator[partial[Any]]:
    """Calls of torch's layers, with `m` and `n` as their numbers of features, rows or heads."""
    x, ids = torch.randn(2, 3, m), torch.randint(m, (2, 5))
    yield partial(nn.Linear(m, n), x)
    yield partial(nn.Linear(n, m, bias=False), torch.randn(5, n))
    yield partial(nn.Linear(m, 8 * m + n, dtype=torch.float64), x[0, 0].double())
    frozen = nn.Linear(n, m)
    frozen.weight.requires_grad_(False)
    yield partial(frozen, torch.randn(2, n))
    yield partial(nn.Bilinear(m, m, n), x, torch.randn(2, 3, m))

    yield partial(nn.Embedding(m, n), ids)
    yield partial(nn.Embedding(m, n, padding_idx=int(ids[0, 0])), ids)
    yield partial(nn.Embedding(m, n, max_norm=1.0), ids)
    bags = ids.flatten(), torch.tensor([0, 3, 3])
    yield partial(nn.EmbeddingBag(m, n, mode="sum"), *bags, torch.randn(10))
    yield partial(nn.EmbeddingBag(m, n, mode="mean", padding_idx=int(ids[0, 0])), *bags)
    yield partial(nn.EmbeddingBag(m, n, mode="max"), ids)

    for dims in (1, 2, 3):
        image = torch.randn(2, m, *[4] * dims)
        for name in (f"Conv{dims}d", f"ConvTranspose{dims}d"):
            yield partial(getattr(nn, name)(m, n, 3, stride=2, padding=1), image)
            yield partial(getattr(nn, name)(m, 2 * m, 2, dilation=2, groups=m, bias=False), image)
        yield partial(getattr(nn, f"BatchNorm{dims}d")(m), image)
        norm = getattr(nn, f"InstanceNorm{dims}d")(m, affine=True, track_running_stats=True)
        yield partial(norm, image)
    yield partial(nn.GroupNorm(n, m * n), torch.randn(2, m * n, 3))
    yield partial(nn.LayerNorm(m), x)
    yield partial(nn.LayerNorm([3, m], eps=0.1, bias=False), x)
    yield partial(nn.RMSNorm(m), x)
    yield partial(nn.PReLU(m), x[0])
    for kind in (nn.RNN, nn.GRU, nn.LSTM):
        yield partial(kind(m, n), x)

    yield partial(nn.Sequential(nn.Linear(m, n), nn.GELU(), nn.Linear(n, m)), x)
    yield partial(nn.Sequential(nn.Linear(m, 2 * n), nn.GLU(), nn.Linear(n, 2, bias=False)), x)
    first, last = nn.Linear(m, m), nn.Linear(m, m)
    last.weight = first.weight
    yield partial(nn.Sequential(first, nn.Tanh(), last), x)
    # Dropping everything shows the module's mode, however a sharder draws its random numbers.
    yield partial(nn.Sequential(nn.Linear(m, n), nn.Dropout(1.0), nn.Linear(n, m)), x)

    width = 2 * m  # m heads
    tokens, memory, keys = (torch.randn(2, *shape) for shape in ((3, width), (4, width), (4, n)))
    padding = torch.tensor([[False, False, False], [False, False, True]])
    attention = partial(nn.MultiheadAttention, width, m, batch_first=True)
    yield partial(attention(), tokens, tokens, tokens, key_padding_mask=padding)
    yield partial(attention(kdim=n, vdim=width, add_bias_kv=True), tokens, keys, memory)
    layer: Any = {"dim_feedforward": n, "dropout": 0.0, "batch_first": True}
    encoder = nn.TransformerEncoderLayer(width, m, **layer)
    yield partial(encoder, tokens, src_key_padding_mask=padding)
    decoder = nn.TransformerDecoderLayer(width, m, norm_first=True, activation="gelu", **layer)
    yield partial(decoder, tokens, memory, tgt_mask=torch.ones(3, 3, dtype=torch.bool).triu(1))
