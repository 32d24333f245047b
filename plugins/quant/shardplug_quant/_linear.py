"""The product with a quantized weight, as an op, and the rule that shards it."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardplug import rules
from shardplug_quant import _cuda
from shardplug_quant._packing import dequantize, width_of

#: The CPU kernel takes groups that are multiples of this.
BLOCK = 32
# With more tokens than this, dequantizing costs less than a faster matrix product saves.
_KERNEL_TOKENS = 256
# The plain path dequantizes this many weights at a time, which stay in the cache.
_CHUNK = 2**19
# Without instructions for it, torch multiplies bfloat16 several times slower than float32.
_CPU: Any = getattr(torch.cpu, "get_capabilities", dict)()
_CPU_HAS_BFLOAT16 = _CPU.get("avx512_bf16") or _CPU.get("bf16")

_WEIGHT = "Tensor qweight, Tensor scales"
_library = torch.library.Library("shardplug_quant", "DEF")
_library.define(
    f"linear(Tensor input, {_WEIGHT}, Tensor? offsets=None, Tensor? bias=None) -> Tensor"
)
# `linear` is made of one of these two. The first is the C kernel, which has no gradient.
_library.define(f"product(Tensor input, {_WEIGHT}) -> Tensor")
_library.define(f"matmul(Tensor input, {_WEIGHT}, Tensor? offsets, bool transposed) -> Tensor")

linear = torch.ops.shardplug_quant.linear.default
_product = torch.ops.shardplug_quant.product.default
_matmul = torch.ops.shardplug_quant.matmul.default


def _describe(
    input: Tensor,
    qweight: Tensor,
    scales: Tensor,
    offsets: Tensor | None = None,
    bias: Tensor | None = None,
) -> rules.Dims:
    """As a dense linear layer, except that no cut may fall inside a byte or a group."""
    _check(input, qweight, scales, offsets, bias)
    batch, width, groups = list(range(input.ndim - 1)), input.shape[-1], scales.shape[1]
    byte = rules.Ratio("in", per=2 if qweight.dtype == torch.uint8 else 1)
    # A scale for a whole row serves any part of it.
    group = rules.Ratio("in", per=width // groups) if groups > 1 else None
    inputs: Any = {input: [*batch, "in"], qweight: ["out", byte], bias: ["out"]}
    inputs |= {scales: ["out", group], offsets: ["out", group]}
    inputs.pop(None, None)
    return rules.Dims(inputs, [*batch, "out"], summed=["in"], added=[bias])


sharded_linear = rules.labelled(linear, _describe)


def _check(x: Tensor, qweight: Tensor, scales: Tensor, offsets: Any, bias: Any) -> None:
    if not (x.is_floating_point() and qweight.dtype in (torch.int8, torch.uint8)):
        raise TypeError(
            "a quantized linear layer takes a floating-point input and int8 or uint8 integers, not "
            f"{x.dtype} and {qweight.dtype}"
        )
    if not (
        qweight.ndim == scales.ndim == 2
        and x.shape[-1:] == (width := width_of(qweight),)
        and scales.shape[0] == qweight.shape[0]
        and (width == 0 or (scales.shape[1] > 0 and width % scales.shape[1] == 0))
        and (offsets is None or offsets.shape == scales.shape)
        and (bias is None or bias.shape == qweight.shape[:1])
    ):
        given = dict(input=x, qweight=qweight, scales=scales, offsets=offsets, bias=bias)  # noqa: C408
        shapes = ", ".join(f"{key} {list(x.shape)}" for key, x in given.items() if x is not None)
        raise RuntimeError(f"the shapes of a quantized linear layer do not fit together: {shapes}")


def _linear(
    input: Tensor,
    qweight: Tensor,
    scales: Tensor,
    offsets: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Choose how to multiply. Torch's autograd and compiler see the ops that this calls."""
    _check(input, qweight, scales, offsets, bias)
    device, dtype, tracked = input.device.type, input.dtype, torch.is_grad_enabled()
    if device != "meta" and torch.is_autocast_enabled(device) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
    x = input.reshape(input.shape[:-1].numel() if 0 in input.shape else -1, input.shape[-1])
    if tracked and (scales.requires_grad or (offsets is not None and offsets.requires_grad)):
        out = F.linear(x, dequantize(qweight, scales, offsets).to(x.dtype))
    elif (tracked and x.requires_grad) or not _suits_kernel(x, scales):
        out = _matmul(x.to(dtype), qweight, scales, offsets, True)
    else:
        x = x.float().contiguous()
        readable = scales if scales.dtype == torch.bfloat16 else scales.float()
        out = _product(x, qweight.contiguous(), readable.contiguous())
        if offsets is not None:
            out = out + F.linear(x.unflatten(1, (offsets.shape[1], -1)).sum(2), offsets.float())
    if bias is not None:
        out = out + bias
    return out.to(dtype).view(*input.shape[:-1], qweight.shape[0])


def _suits_kernel(x: Tensor, scales: Tensor) -> bool:
    return (
        KERNEL is not None
        and x.is_cpu
        and x.dtype != torch.float64
        and 0 < x.shape[1] <= 2**16
        and x.shape[1] % (scales.shape[1] * BLOCK) == 0
        and x.shape[0] <= _KERNEL_TOKENS
    )


def _in_chunks(
    x: Tensor, qweight: Tensor, scales: Tensor, offsets: Tensor | None, transposed: bool
) -> Tensor:
    """`x @ weight`, or `x @ weight.T`, on any device. The whole weight is never dequantized."""
    dtype, wide = x.dtype, torch.promote_types(x.dtype, torch.float32)
    total = _blank_result(x, qweight, scales, offsets, transposed)
    if not transposed:  # a sum over the chunks must not be rounded after each
        total = torch.zeros_like(total, dtype=wide)
    if x.is_cpu and not (dtype == torch.bfloat16 and _CPU_HAS_BFLOAT16):
        x = x.to(wide)
    # An accelerator needs more work for each launch.
    step = max(1, _CHUNK * (1 if x.is_cpu else 64) // max(width_of(qweight), 1))
    with torch.autocast(x.device.type, enabled=False):
        for start in range(0, len(qweight), step):
            rows = slice(start, start + step)
            shift = None if offsets is None else offsets[rows]
            weight = dequantize(qweight[rows], scales[rows], shift).to(x.dtype)
            if transposed:
                total[:, rows] = x @ weight.T
            else:
                total += x[:, rows] @ weight
    return total.to(dtype)


def _on_cuda(
    x: Tensor, qweight: Tensor, scales: Tensor, offsets: Tensor | None, transposed: bool
) -> Tensor:
    if transposed and _cuda.suits(x, qweight, scales):
        return _cuda.product(x, qweight, scales, offsets)
    return _in_chunks(x, qweight, scales, offsets, transposed)


def _blank_result(
    x: Tensor, qweight: Tensor, scales: Tensor, offsets: Any = None, transposed: bool = True
) -> Tensor:
    return x.new_empty(x.shape[0], qweight.shape[0] if transposed else width_of(qweight))


def _save_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.transposed = inputs[4]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Dequantize again, so that training keeps no dense weight between forward and backward."""
    return _matmul(grad, *ctx.saved_tensors, not ctx.transposed), None, None, None, None


def _load_kernel() -> str | None:
    """Register the CPU kernel and return its name, or None if it was not built."""
    try:
        from shardplug_quant import _native

        _native.register(str(next(Path(torch.__file__).parent.glob("lib/libtorch_cpu.*"), "")))
    except ImportError:
        return None
    return _native.select(torch.backends.cpu.get_cpu_capability())


_library.impl("linear", _linear, "CompositeImplicitAutograd")
_library.impl("matmul", _in_chunks, "CompositeExplicitAutograd")
_library.impl("matmul", _on_cuda, "CUDA")
_library.impl("matmul", _blank_result, "Meta")
_library.impl("product", _blank_result, "Meta")
torch.library.register_autograd(_matmul, _backward, setup_context=_save_weight, lib=_library)
KERNEL = _load_kernel()
