"""The `weight` of a quantized layer. A write to a plain dequantized copy would be silently lost."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplug import rules

READ_ONLY = (
    "the weight of a quantized layer cannot be changed, since only its integers and scales are "
    "stored. Change the dense model, as by merging an adapter or resizing, and then quantize it"
)
_ATTRIBUTES = "shape dtype device ndim layout requires_grad grad is_meta is_cpu is_cuda is_leaf"
_METADATA = {getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split()}
_METADATA |= {Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__hash__}
_ALIASES = {Tensor.data.__get__, Tensor.detach, torch.detach}  # type: ignore[attr-defined]


class ReadOnly(Tensor):
    """A tensor that is computed each time that an op needs its values, and refuses writes."""

    compute: Callable[[], Tensor]

    @classmethod
    def of(
        cls, compute: Callable[[], Tensor], shape: Sequence[int], dtype: Any, device: Any
    ) -> Tensor:
        self = torch.full((), torch.nan, device=device).to(dtype).expand(shape).as_subclass(cls)
        self.compute = compute
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA:
            return super().__torch_function__(func, (cls,), args, kwargs)
        if func in _ALIASES:
            return args[0]
        if getattr(func, "__name__", "") == "__set__" and isinstance(args[0], cls):
            raise RuntimeError(READ_ONLY)
        versions: list[tuple[Tensor, int]] = []

        def computed(x: Tensor) -> Tensor:
            if isinstance(x, cls):
                tracked = torch.is_grad_enabled()
                # An inference tensor would not count its writes.
                with torch.inference_mode(False), torch.set_grad_enabled(tracked):
                    x = x.compute().clone()
                versions.append((x, x._version))
            return x

        def guarded(out: Tensor) -> Tensor:
            if any(out is x or out._base is x for x, _ in versions):
                return cls.of(lambda: out, out.shape, out.dtype, out.device)
            return out

        args, kwargs = rules.map_tensors(computed, (args, kwargs or {}))
        result = func(*args, **kwargs)
        if any(x._version != version for x, version in versions):
            raise RuntimeError(READ_ONLY)
        return rules.map_tensors(guarded, result)
