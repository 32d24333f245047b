"""`flex_attention`, split by batch and by heads, on any axes.

Torch's function has no hook for tensor subclasses, and hides tensors in a block mask and in the
functions that it is given. So it is made to call an op here, which has them all as operands.
"""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._functorch.autograd_function import custom_function_call
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import wrap_torch_function

from shardplug import PartialTensor, ShardedTensor, full_tensor, rules, sharded_op, when_imported
from shardplug_ops._family import PRIORITY, Family
from shardplug_ops._mods import LABELS, Mod, is_plain, lifted
from shardplug_ops.attention import repeats_keys

family = Family()

_Blocks = dict[str, Tensor]  # the attributes of a block mask
_Captured = dict[str, list[Tensor]]  # those of `score_mod`, and of `mask_mod`
_torchs_own: Any = None  # torch's function as it was, once its module has been imported


def _install(module: Any) -> None:
    """Change the function's code, and not its name in the module.

    Programs often run `torch.compile(flex_attention)` as they are imported, before any plugin
    loads, and the result keeps the function that it was given.
    """
    global _torchs_own
    function = module.flex_attention
    _torchs_own = FunctionType(function.__code__, vars(module), None, function.__defaults__)
    _torchs_own.__kwdefaults__ = function.__kwdefaults__
    _torchs_own.__annotations__ = function.__annotations__
    module._shardplug_enter = _enter
    function.__code__ = _redirect.__code__.replace(co_name=function.__name__)
    function.__wrapped__, function.__defaults__, function.__kwdefaults__ = _torchs_own, None, None


def _redirect(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    # This runs with the globals of torch's module.
    return _shardplug_enter(query, key, value, *args, **kwargs)  # type: ignore[name-defined]  # noqa: F821


def _enter(*args: Any, **kwargs: Any) -> Any:
    """The compiler traces this, and for plain tensors goes on into torch's function."""
    ours = ShardedTensor, PartialTensor
    if torch.compiler.is_compiling() and not any(isinstance(x, ours) for x in args[:3]):
        return _torchs_own(*args, **kwargs)
    return _outside_the_graph(*args, **kwargs)


@torch._disable_dynamo(recursive=False)
def _outside_the_graph(*args: Any, **kwargs: Any) -> Any:
    """Under `torch.compile`, the callback is what compiles functions with the caller's options."""
    return _with_operands(eval_frame.get_eval_frame_callback(), *args, **kwargs)


@dataclass(eq=False)
class _Kernel:
    """All of a call but its tensors."""

    mods: dict[str, Mod]
    block_mask: Any
    args: tuple[Any, ...]
    options: dict[str, Any]
    compiler: Any

    def run(self, *operands: Tensor, score_mod: Any, block_mask: Any) -> Any:
        outer = eval_frame.set_eval_frame(self.compiler)
        try:
            return _torchs_own(*operands, score_mod, block_mask, *self.args, **self.options)
        finally:
            eval_frame.set_eval_frame(outer)


# As an argument of the rule, each new kernel would have the rule decide anew.
_running: ContextVar[_Kernel] = ContextVar("flex_kernel")


@torch._disable_dynamo
def _with_operands(
    compiler: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    *args: Any,
    **options: Any,
) -> Any:
    """Call the op, or torch's function if every tensor is plain."""
    kernel, captured = _Kernel({}, block_mask, args, options, compiler), {}
    blocks = {k: x for k, x in getattr(block_mask, "__dict__", {}).items() if isinstance(x, Tensor)}
    given = query, key, value, *blocks.values()
    mods = {"score_mod": score_mod, "mask_mod": getattr(block_mask, "mask_mod", None)}
    try:
        for name, mod in mods.items():
            if mod is not None:
                kernel.mods[name], captured[name] = lifted(mod, query, name == "score_mod")
    except Exception:
        if not all(map(is_plain, given)):
            raise
        captured = {}  # torch is the judge of a call that may have nothing to do with shardplug
    if all(map(is_plain, rules.tensors_in((given, captured)))):
        return kernel.run(query, key, value, score_mod=score_mod, block_mask=block_mask)
    if not query.ndim == key.ndim == value.ndim == 4:
        raise NotImplementedError("flex_attention needs a query, a key and a value of 4 dims")
    return flex_attention(query, key, value, blocks, captured, kernel)


@wrap_torch_function(lambda *args: list(rules.tensors_in(args)))
def flex_attention(
    query: Tensor, key: Tensor, value: Tensor, blocks: _Blocks, captured: _Captured, kernel: _Kernel
) -> Any:
    """Torch's function, with the block mask's tensors and the captured ones as operands."""
    return _attend(query, key, value, blocks, captured, kernel)


@sharded_op(flex_attention, priority=PRIORITY, mesh=True)
def _attend(
    query: Tensor, key: Tensor, value: Tensor, blocks: _Blocks, captured: _Captured, kernel: _Kernel
) -> Any:
    grouped = bool(kernel.args[1] if len(kernel.args) > 1 else kernel.options.get("enable_gqa"))
    heads, groups = query.shape[1], key.shape[1]
    if grouped and groups < heads and heads % groups == 0 and repeats_keys(query, key):
        key, value = (x.repeat_interleave(heads // groups, 1) for x in (key, value))
    numbers = [torch.arange(size, device=query.device) for size in query.shape[:2]]
    labels = [each for mod in kernel.mods.values() for each in mod.labels or ()]
    token = _running.set(kernel)
    try:
        return _on_parts(query, key, value, numbers, blocks, captured, labels, grouped)
    finally:
        _running.reset(token)


def _on_part(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    numbers: list[Tensor],
    blocks: _Blocks,
    captured: _Captured,
    *_: Any,
) -> Any:
    """Attention for the samples and the heads that have these global `numbers`."""
    kernel = _running.get()
    mods = {name: mod.on_part(captured[name], *numbers) for name, mod in kernel.mods.items()}
    if (block_mask := copy.copy(kernel.block_mask)) is not None:
        vars(block_mask).update({name: x.contiguous() for name, x in blocks.items()})
        block_mask.mask_mod = mods["mask_mod"]
    # An eager call traces the gradient of `score_mod`. A checkpoint's hooks would see that, and run
    # the whole block again inside the trace. So there the kernel keeps what it saves.
    autograd: Any = torch._C._autograd
    keeps = not kernel.compiler and autograd._top_saved_tensors_default_hooks(False)
    with saved_tensors_hooks(Tensor.detach, lambda x: x) if keeps else nullcontext():
        return kernel.run(query, key, value, score_mod=mods.get("score_mod"), block_mask=block_mask)


def _describe(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    numbers: list[Tensor],
    blocks: _Blocks,
    captured: _Captured,
    labels: list[list[str | None]],
    grouped: bool,
) -> rules.Dims:
    """A dim stays whole if the sizes do not simply match, so that torch judges them as in dense."""
    (batch, heads), groups = query.shape[:2], key.shape[1]
    inputs: dict[Tensor, Any] = {query: LABELS, numbers[0]: ["batch"], numbers[1]: ["heads"]}
    inputs |= zip(rules.tensors_in(captured), labels, strict=True)
    whole = set()
    for x in blocks.values():
        sizes = list(zip(LABELS, x.shape, (batch, heads), strict=False))
        inputs[x] = [label if own == size else None for label, own, size in sizes]
        whole |= {label for label, own, size in sizes if own not in (1, size)}
    if blocks and blocks["kv_indices"].ndim != 4:
        whole |= {*LABELS}
    # Torch lets samples share their keys only if the block mask has a row for each sample.
    shares_keys = key.shape[0] == 1 and blocks and len(blocks["kv_num_blocks"]) == batch
    if key.shape[0] != value.shape[0] or not (key.shape[0] == batch or shares_keys):
        whole.add("batch")
    is_grouped = grouped and 0 < groups <= heads and heads % groups == 0
    if groups != value.shape[1] or not (groups == heads or is_grouped):
        whole.add("heads")
    per_group = rules.Ratio("heads", per=heads // groups if is_grouped else 1)
    inputs[key] = inputs[value] = [
        "batch" if key.shape[0] == batch else None,
        per_group if groups > 1 or heads == 1 else None,
    ]
    return rules.Dims(inputs, LABELS, like=query, pad=True).keeping_whole(whole)


_on_parts = rules.lift(_on_part, _describe)


@sharded_op(custom_function_call, priority=PRIORITY, mesh=True)
def _look_up(types: Any, args: Any, kwargs: Any, process_group: Any) -> Any:
    """`create_block_mask` indexes a captured tensor by a custom Function, under `vmap`.

    The mask is plain, so each rank needs all of the tensor. `vmap` does not map over that.
    """
    function, *operands = args
    if function.__name__ != "ModIndex":
        return NotImplemented
    with temporarily_clear_interpreter_stack():
        operands = rules.map_tensors(full_tensor, operands)
    return function.apply(*operands)


family.implementations += [_attend, _look_up]
when_imported("torch.nn.attention.flex_attention", _install)
