"""Linear layers and embeddings whose weight is stored as integers and scales."""

import copy
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardplug_quant import _packing
from shardplug_quant._linear import linear
from shardplug_quant._read_only import READ_ONLY, ReadOnly

#: The parameters that take the place of `weight`.
STORED = ("qweight", "scales", "offsets")
#: The attribute in which a module keeps why its parameters were left dense, for plans to print.
NOTES = "_shardplug_quant_notes"


class Quantized(nn.Module):
    """What the two layers share. They are made by `quantize`, and have no constructor."""

    qweight: Tensor
    scales: Tensor
    offsets: Tensor | None
    dense_class: type[nn.Module]
    """The class that the layer had before."""

    @property
    def bits(self) -> int:
        return 4 if self.qweight.dtype == torch.uint8 else 8

    @property
    def group_size(self) -> int:
        return _packing.width_of(self.qweight) // self.scales.shape[1]

    def dequantize(self) -> Tensor:
        """The dense weight, as a new tensor. It is cut as the integers are."""
        return _packing.dequantize(self.qweight, self.scales, self.offsets)

    @property
    def weight(self) -> Tensor:
        """The dense weight, for code that reads it. Models and PEFT mostly ask for its dtype."""
        if torch.compiler.is_compiling():  # which drops the work if no value is used
            return self.dequantize()
        shape = self.qweight.shape[0], _packing.width_of(self.qweight)
        return ReadOnly.of(self.dequantize, shape, self.scales.dtype, self.scales.device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise RuntimeError(READ_ONLY)
        super().__setattr__(name, value)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialise a dense layer, and quantize that."""
        dense: Any = as_dense(self, self.dequantize())
        dense.reset_parameters()
        self.qweight.copy_(_packing.integers_of(dense.weight, self.bits, self.group_size))
        self.scales.copy_(_packing.scales_of(dense.weight, self.bits, self.group_size))
        if self.offsets is not None:
            self.offsets.zero_()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, int{self.bits}, group_size={self.group_size}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (self.dense_class,), self.__getstate__()  # its class may have no name


class QuantizedLinear(Quantized, nn.Linear):  # type: ignore[override]
    dense_class = nn.Linear

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.qweight, self.scales, self.offsets, self.bias)


class QuantizedEmbedding(Quantized, nn.Embedding):  # type: ignore[override]
    dense_class = nn.Embedding

    def forward(self, input: Tensor) -> Tensor:
        offsets = None if self.offsets is None else F.embedding(input, self.offsets)
        rows = F.embedding(input, self.qweight), F.embedding(input, self.scales)
        return _packing.dequantize(*rows, offsets)


@functools.cache
def _quantized_class(dense: type[nn.Module]) -> Any:
    """A subclass keeps its own `forward`, whose call of `super().forward` then comes to ours."""
    base = QuantizedLinear if issubclass(dense, nn.Linear) else QuantizedEmbedding
    if dense is base.dense_class:
        return base
    return type(f"Quantized{dense.__name__}", (dense, base), {"dense_class": dense})


def _blank(dense: Any) -> nn.Module:
    return object.__new__(_quantized_class(dense))


def convert(layer: Any, *stored: nn.Parameter | None) -> None:
    """Give a dense layer `STORED` in place of its weight. It keeps its hooks and its bias."""
    del layer.weight
    vars(layer).pop(NOTES, None)
    layer.__class__ = _quantized_class(layer.__class__)
    for name, x in zip(STORED, stored, strict=True):
        layer.register_parameter(name, x)


def shallow_copy(module: nn.Module) -> nn.Module:
    """A copy whose parameters and children can be replaced without changing the original."""
    twin = copy.copy(module)
    vars(twin).update(_parameters=dict(module._parameters), _modules=dict(module._modules))
    return twin


def as_dense(layer: nn.Module, weight: Tensor) -> nn.Module:
    """A copy of a layer, of its dense class and with this weight."""
    dense = shallow_copy(layer)
    if isinstance(layer, Quantized):
        dense.__class__ = layer.dense_class
        for name in STORED:
            delattr(dense, name)
    dense.weight = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight)
    return dense
