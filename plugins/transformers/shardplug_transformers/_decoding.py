"""Makes `generate` use a compiled model for the steps that all have one shape.

Those are the steps after the prompt, with a static cache. A prompt of each length would be another
graph, and its time goes to arithmetic and not to Python.
"""

import functools
import itertools
import logging
import warnings
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn
from transformers.cache_utils import StaticLayer, StaticSlidingWindowLayer

import shardplug
from shardplug.errors import FallbackWarning

_COMPILED = "_shardplug_compiled"  # an attribute of a model
_BY_STEPS = "_shardplug_by_steps"  # an attribute of the `forward` that it has while it generates
_SHORTEST_CACHE = 256  # tokens. Longer ones are powers of two, so that there are few graphs
_NEEDS_STATIC = (
    "compile_module leaves generate eager: its cache has another shape for each token. Pass "
    "cache_implementation='static', and generate no more than fits in any sliding window"
)
_WRAPPED = (
    "compile_module leaves generate eager: the model's forward was wrapped after it was compiled, "
    "as accelerate does for mixed precision. Unwrap the model first"
)


def compile_only_decoding(model: nn.Module) -> None:
    """Adapt `generate` for a model that was given to `compile_module`, and for its copies."""
    vars(model)[_COMPILED] = True
    _wrap_generate()


@functools.cache
def _wrap_generate() -> None:
    # Models call `warning_once` in `forward`, which would stop torch from tracing them.
    torch._dynamo.config.ignore_logger_methods.add(logging.Logger.warning_once)  # type: ignore[attr-defined]
    mixin = transformers.GenerationMixin
    generate, make_cache = mixin.generate, mixin._prepare_static_cache
    should_compile = mixin._valid_auto_compile_criteria

    @functools.wraps(generate)
    def generate_by_steps(self: Any, *args: Any, **kwargs: Any) -> Any:
        compiled = vars(self).get("forward") if _COMPILED in vars(self) else None
        if compiled is None or hasattr(compiled, _BY_STEPS):  # one generate may call another
            return generate(self, *args, **kwargs)
        if not hasattr(compiled, "in_a_loop"):
            warnings.warn(_WRAPPED, FallbackWarning, stacklevel=2)
            with torch.compiler.set_stance("force_eager"):
                return generate(self, *args, **kwargs)
        self.forward = _by_steps(compiled)
        try:
            return generate(self, *args, **kwargs)
        finally:
            self.forward = compiled

    @functools.wraps(make_cache)
    def make_rounded_cache(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _COMPILED not in vars(self):
            return make_cache(self, *args, **kwargs)
        needed = kwargs["max_cache_len"]
        length = max(_SHORTEST_CACHE, 1 << (needed - 1).bit_length())
        window = getattr(self.config.get_text_config(decoder=True), "sliding_window", None) or 0
        length = min(length, window) if needed <= window else length
        vars(self).pop("_previous_max_cache_length", None)  # or no later cache would be shorter
        cache = make_cache(self, *args, **kwargs | {"max_cache_len": length})
        # A sliding layer counts its tokens in Python, so each would need a graph. A plain layer
        # does the same while all of them fit in the window.
        layers = getattr(cache, "layers", [])
        for at, layer in enumerate(layers):
            if type(layer) is StaticSlidingWindowLayer and layer._is_croppable:
                layers[at] = StaticLayer(layer.max_cache_len)
        return cache

    @functools.wraps(should_compile)
    def should_compile_once(self: Any, *args: Any, **kwargs: Any) -> bool:
        """On a GPU, transformers would put `torch.compile` around the model."""
        return _COMPILED not in vars(self) and should_compile(self, *args, **kwargs)

    mixin.generate, mixin._prepare_static_cache = generate_by_steps, make_rounded_cache
    mixin._valid_auto_compile_criteria = should_compile_once


def _by_steps(compiled: Any) -> Callable[..., Any]:
    """A `forward` for one call of `generate`: eager for the prompt, and then compiled."""
    eager, calls, warned = compiled.__wrapped__, itertools.count(), itertools.count()
    step = compiled.in_a_loop()

    @functools.wraps(eager)
    def forward(*args: Any, **kwargs: Any) -> Any:
        tokens = kwargs.get("decoder_input_ids", kwargs.get("input_ids"))
        if not next(calls) or tokens is None or tokens.shape[1] > 1:
            return eager(*args, **kwargs)
        cache = next((x for x in kwargs.values() if isinstance(x, transformers.Cache)), None)
        if cache is None or not cache.is_compileable or any(cache.is_sliding):
            if not next(warned):
                warnings.warn(_NEEDS_STATIC, FallbackWarning, stacklevel=2)
            return eager(*args, **kwargs)
        output = step(*args, **kwargs)
        # One gather, in place of a sharded op for each thing that `generate` does with them.
        output.logits = shardplug.full_tensor(output.logits)
        return output

    vars(forward)[_BY_STEPS] = True
    return forward
