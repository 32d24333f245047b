"""`zeros`, `randn` and the like, of which each rank allocates only its own part."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from shardplug import ShardedTensor, ShardingSpec, agreed_layout, from_layout, group_of
from shardplug_creation.random import random_like
from shardplug_creation.sizes import read_size


class Factory(Protocol):
    """The signature of `empty`, `zeros`, `ones`, `rand` and `randn`."""

    def __call__(
        self,
        sharding_spec: ShardingSpec,
        *size: Any,
        dtype: torch.dtype | None = None,
        layout: torch.layout = torch.strided,
        requires_grad: bool = False,
        pin_memory: bool = False,
        memory_format: torch.memory_format = torch.contiguous_format,
        process_group: Any = None,
    ) -> ShardedTensor: ...


def _factory(name: str, doc: str, fill: Callable[[Tensor], Tensor], draws: bool = False) -> Factory:
    def factory(
        sharding_spec: ShardingSpec,
        *size: Any,
        dtype: torch.dtype | None = None,
        layout: torch.layout = torch.strided,
        requires_grad: bool = False,
        pin_memory: bool = False,
        memory_format: torch.memory_format = torch.contiguous_format,
        process_group: Any = None,
    ) -> ShardedTensor:
        group = group_of(process_group)
        with group.agreeing(name):
            if layout is not torch.strided:
                raise ValueError(f"only the torch.strided layout can be sharded, not {layout}")
            whole = torch.empty(
                read_size(size), dtype=dtype, device="meta", memory_format=memory_format
            ).requires_grad_(requires_grad)
        default = torch.get_default_device()
        shards = agreed_layout(name, whole, sharding_spec, group, default)
        shards = shards.with_strides(whole.stride()).fresh
        device = shards.local_device(default)
        local = torch.empty_strided(
            shards.local_shape, shards.local_strides, dtype=dtype, device=device
        )
        if draws:
            group.broadcast_rng_state(0, device)
            random_like(from_layout(local, shards), fill, in_place=True)
        else:
            fill(local)
        local = local.pin_memory() if pin_memory else local
        return from_layout(local, shards).requires_grad_(requires_grad)  # type: ignore[return-value]

    factory.__name__ = factory.__qualname__ = name
    factory.__doc__ = doc
    return factory


_DRAWN = "It is drawn from the first rank's generator, whose state all ranks then have."
empty = _factory("empty", "A sharded tensor of uninitialised memory.", lambda local: local)
zeros = _factory("zeros", "A sharded tensor of zeros.", Tensor.zero_)
ones = _factory("ones", "A sharded tensor of ones.", lambda local: local.fill_(1))
rand = _factory("rand", f"A sharded tensor, uniform in [0, 1). {_DRAWN}", Tensor.uniform_, True)
randn = _factory("randn", f"A sharded tensor, standard normal. {_DRAWN}", Tensor.normal_, True)


def full(
    sharding_spec: ShardingSpec,
    size: Sequence[int],
    fill_value: complex,
    *,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> ShardedTensor:
    """Return a sharded tensor filled with one value. It takes the options of `empty`."""
    with group_of(options.get("process_group")).agreeing("full") as facts:
        value = torch.full((), fill_value, dtype=dtype, device="cpu")
        facts["fill_value"] = repr(value.item())
    filled = _factory("full", "", lambda local: local.fill_(value))
    return filled(sharding_spec, size, dtype=value.dtype, **options)
