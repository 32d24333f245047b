"""A probe for each wrapper of torch: a tiny program that shows whether the wrapper has its effect.

A probe is given a sharded leaf tensor of two elements. Its group raises `Reached` in place of
communicating, so that error proves that a wrapper tried to gather the tensor. Probes use no sharded
op, since plugins may be absent, and nothing that is slow to import.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils import checkpoint

from shardplug._tensor.sharded import ShardedTensor, tag

Probe = Callable[[Any], bool]
_ASSIGNED = "data", "grad", "_grad", "real", "imag"


class Reached(Exception):
    """A probe has asked its group to gather a tensor, or to post an error."""


class _Recording(torch.autograd.Function):
    """Its `backward` adds the gradient and the saved output to `seen`, and returns `seen[0]`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, seen: list[Tensor]) -> Tensor:
        ctx.seen = seen
        ctx.save_for_backward(out := x.detach())
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        ctx.seen += [grad, *ctx.saved_tensors]
        return ctx.seen[0], None


class _RecordingWithSetup(_Recording):
    @staticmethod
    def forward(x: Tensor, seen: list[Tensor]) -> Tensor:  # type: ignore[override]
        return x.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.seen = inputs[1]
        ctx.save_for_backward(output)


class _RecordingBoxed(_Recording):
    boxed_grads_call = True

    @staticmethod
    def backward(ctx: Any, grads: Any) -> Any:
        ctx.seen += [*grads, *ctx.saved_tensors]
        return ctx.seen[0], None


class _Marking(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mark: str) -> Tensor:
        getattr(ctx, mark)(x)
        return x


def _raises(kind: type[Exception], action: Callable[..., object], *args: Any) -> bool:
    try:
        action(*args)
    except kind:
        return True
    return False


def _gathers(action: Callable[[Tensor], object]) -> Probe:
    return lambda x: _raises(Reached, action, x)


def _assignment(name: str) -> Probe:
    return _gathers(lambda x: setattr(_plain().detach().to(torch.cfloat), name, x.detach()))


def _plain() -> Tensor:
    return torch.ones(2, device="cpu", requires_grad=True)


def _uses(file: str, *phrases: str) -> Probe:
    """For a part of torch that is too slow to run, check that its source calls what we wrap."""

    def probe(x: Tensor) -> bool:
        source = (Path(torch.__file__).parent / file).read_bytes()
        return all(phrase.encode() in source for phrase in phrases)

    return probe


def _is_ours(function: Any) -> bool:
    return function.__globals__["__name__"].startswith("shardplug.")


def _function(kind: Any) -> Probe:
    def probe(x: Tensor) -> bool:
        kind.apply(x, seen := list[Tensor]()).local_tensor().sum().backward()
        return list(map(type, seen)) == [ShardedTensor] * 2

    return probe


def _returned_gradient(x: Tensor) -> bool:
    boxes = hasattr(torch.autograd.function.BackwardCFunction, "apply_boxed")  # torch 2.11 does not
    kinds: Any = (_Recording, _RecordingBoxed) if boxes else (_Recording,)
    losses = (kind.apply(_plain(), [x.detach()]).sum() for kind in kinds)
    return all(_raises(Reached, loss.backward) for loss in losses)


def _node_hook(x: Tensor) -> bool:
    out = _Recording.apply(_plain(), [])
    out.grad_fn.register_hook(lambda grads, given: (x.detach(), *grads[1:]))
    return _raises(Reached, out.sum().backward)


def _marks(x: Any) -> bool:
    view = tag(x.local_tensor()[:], x._layout)
    calls = (view, "mark_dirty"), (x, "mark_non_differentiable")
    return all(_raises(NotImplementedError, _Marking.apply, *call) for call in calls)


def _checkpointing(x: Tensor) -> bool:
    table = "_allowed_determinism_checks_to_fns"
    wrapped = _is_ours(vars(checkpoint)[table]["default"])
    return wrapped and _uses("utils/checkpoint.py", f"{table}[")(x)


def _checkpoint_inputs(x: Tensor) -> bool:
    frame = vars(checkpoint)["_CheckpointFrame"]
    if not hasattr(frame, "save_inputs"):
        return _uses("utils/checkpoint.py", "_NoopSaveInputs.apply(")(x)
    wrapped = _is_ours(frame.save_inputs) and _is_ours(frame.get_inputs)
    return wrapped and _uses("utils/checkpoint.py", "frame.save_inputs(", "frame.get_inputs(")(x)


def _aliases(x: Tensor) -> bool:
    makers: Any = _plain().new, torch.autograd.Variable
    return all(type(make(x)) is ShardedTensor for make in makers)


def _tensor_hook(x: Tensor) -> bool:
    (plain := _plain()).register_hook(lambda grad: x.detach())
    return _raises(Reached, plain.sum().backward)


def _engine(x: Any) -> bool:
    (plain := _plain()).register_hook(lambda grad: 1 / 0)
    loss = (x.local_tensor() + plain).sum()
    posts = _raises(Reached, loss.backward) and _raises(Reached, torch.autograd.grad, loss, plain)
    return posts and _is_ours(vars(torch.autograd.graph)["_engine_run_backward"])


def _ddp(x: Tensor) -> bool:
    methods = DistributedDataParallel.__setattr__, DistributedDataParallel.__setstate__
    return all(map(_is_ours, methods)) and _uses("nn/parallel/distributed.py", "self.module = ")(x)


def _optimizer_state(x: Tensor) -> bool:
    name = "_process_value_according_to_param_policy"
    gathers = _raises(Reached, getattr(torch.optim.Optimizer, name), _plain(), x, 0, [])
    return gathers and _uses("optim/optimizer.py", f"Optimizer.{name}(")(x)


PROBES: dict[str, Probe] = {
    "custom autograd Functions": _function(_Recording),
    "custom autograd Functions with setup_context": _function(_RecordingWithSetup),
    "the gradients that custom Functions return": _returned_gradient,
    "the marks on a custom Function's outputs": _marks,
    "module backward hooks": _node_hook,
    "torch.vmap": lambda x: _raises(NotImplementedError, torch.vmap(lambda x: x), x),
    "torch.func.grad": lambda x: _raises(NotImplementedError, torch.func.grad(lambda x: x), x),
    "activation checkpointing": _checkpointing,
    "nested activation checkpointing": _checkpoint_inputs,
    **{f"assignment to Tensor.{name}": _assignment(name) for name in _ASSIGNED},
    "Tensor.new and Variable": _aliases,
    "Tensor.new_tensor": _gathers(lambda x: _plain().new_tensor(x)),
    "Tensor.set_": lambda x: _raises(Reached, _plain().set_, x),
    "nested_tensor": _gathers(lambda x: torch.nested.nested_tensor([x])),
    "torch.to_dlpack": lambda x: _raises(TypeError, vars(torch)["to_dlpack"], x),
    "dlpack.to_dlpack": lambda x: _raises(TypeError, torch.utils.dlpack.to_dlpack, x),
    "jagged tensors": _uses("nested/_internal/nested_tensor.py", "import jagged_torch_function"),
    "DTensor.from_local": _uses("distributed/tensor/_api.py", "_FromTorchTensor.apply("),
    "distribute_tensor": _uses("distributed/tensor/_api.py", "def distribute_tensor("),
    "parallelize_module": _uses("distributed/tensor/parallel/api.py", "def parallelize_module("),
    "restarts": _uses("distributed/distributed_c10d.py", "= rendezvous("),
    "Tensor.register_hook": _tensor_hook,
    "backward's gradients": _gathers(lambda x: torch.autograd.backward(_plain(), x.detach())),
    "errors in backward": _engine,
    "DistributedDataParallel": _ddp,
    "fully_shard": _uses("distributed/fsdp/_fully_shard/_fsdp_init.py", "= _get_managed_modules("),
    "FullyShardedDataParallel": _uses(
        "distributed/fsdp/fully_sharded_data_parallel.py", "_init_ignored_module_states(self"
    ),
    "ZeroRedundancyOptimizer": _uses(
        "distributed/optim/zero_redundancy_optimizer.py",
        "self._partition_parameters(",
        "self._local_step(",
    ),
    "async_save": _uses("distributed/checkpoint/_state_dict_stager.py", "self._offload_tensor("),
    "Optimizer.load_state_dict": _optimizer_state,
    "get_state_dict and set_state_dict": _uses(
        "distributed/checkpoint/state_dict.py",
        "return _gather_state_dict(",
        "= _verify_options(",
        "return _load_model_state_dict(",
        " _load_optim_state_dict(model, optimizers, ",
    ),
    "torch.compile": _uses("_dynamo/variables/builder.py", "nontraceable_tensor_subclasses"),
}
