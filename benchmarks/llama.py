"""One Llama, split in each contender's way: attention, the MLP and the head."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers
from harness import OURS
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardplug

BY_OUTPUT = ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up")
BY_INPUT = ("self_attn.o", "mlp.down")
ON_GLOO = f"{OURS} on gloo"
COMPILED, COMPILED_PEER = f"{OURS}, compiled", "DTensor on gloo, under `torch.compile`"
FSDP2 = "FSDP2 on gloo"


def build(layers: int, vocabulary: int) -> nn.Module:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        hidden_size=512,
        intermediate_size=1536,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=4,
        vocab_size=vocabulary,
        tie_word_embeddings=False,
        eos_token_id=None,  # random weights must not stop early
    )
    return transformers.LlamaForCausalLM(config)


def contenders(
    dense: Any, run: Callable[[Any], float], compiled: bool = False
) -> dict[str, Callable[[], float]]:
    """A turn of `run(model)` for each contender that can split this model."""
    group = shardplug.group_of()
    if group.transport.name != "shm":
        raise SystemExit(f"this needs 2 or more ranks on the shm transport, but has {group}")
    # A group that is first used while the plugin is away stays on gloo.
    shardplug.unregister_plugin("shm")
    gloo = shardplug.group_of(dist.new_group())
    ways = {OURS: with_shardplug, ON_GLOO: lambda model: with_shardplug(model, gloo)}
    if dense.config.num_key_value_heads % group.size == 0:
        ways |= {"DTensor on gloo": with_dtensor, "hand-written": lambda m: _by_hand(m, group)}
    if compiled:
        ways[COMPILED] = lambda m: shardplug.compile_module(with_shardplug(m), fullgraph=True)
        ways[f"{COMPILED}, on gloo"] = lambda m: shardplug.compile_module(with_shardplug(m, gloo))
        ways[COMPILED_PEER] = lambda model: torch.compile(with_dtensor(model))
    threads = torch.get_num_threads()

    def turn(model: Any, count: int, alone: bool) -> Callable[[], float]:
        def take() -> float:
            torch.set_num_threads(count)
            return 0 if alone and group.rank else run(model)

        return take

    turns = {name: turn(way(copy.deepcopy(dense)), threads, False) for name, way in ways.items()}
    for count in (threads * group.size, threads):
        name = f"dense, {count} thread{'s' * (count > 1)}"
        turns[name] = turn(None if group.rank else copy.deepcopy(dense), count, True)
    return turns


def with_shardplug(model: Any, group: shardplug.Group | None = None) -> Any:
    group = shardplug.group_of(group)
    heads = model.config.num_key_value_heads
    owners = {
        "self_attn": [head * group.size // heads for head in range(heads)],
        "mlp": group.ranks,
    }
    plan = {
        f"model.layers.*.{name}_proj.weight": shardplug.ChunkShardingSpec(
            int(name in BY_INPUT), owners[name.partition(".")[0]]
        )
        for name in BY_OUTPUT + BY_INPUT
    }
    plan["lm_head.weight"] = shardplug.ChunkShardingSpec(0, group.ranks)
    return shardplug.shard_module(model, shardplug.ShardingPlan(plan), process_group=group)


def with_dtensor(model: Any) -> Any:
    plan: dict[str, Any] = {f"model.layers.*.{name}_proj": ColwiseParallel() for name in BY_OUTPUT}
    plan |= {f"model.layers.*.{name}_proj": RowwiseParallel() for name in BY_INPUT}
    plan["lm_head"] = ColwiseParallel(output_layouts=Replicate())
    mesh = init_device_mesh(model.device.type, (dist.get_world_size(),))
    return parallelize_module(model, mesh, plan)


def with_fsdp2(model: Any) -> Any:
    """Each layer and then the root, as FSDP2's manual says."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


class _Pair(torch.autograd.Function):
    """One step forward, and its partner backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Any, backward: Any) -> Tensor:
        ctx.step = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.step(grad), None, None


def _by_hand(model: Any, group: shardplug.Group) -> Any:
    """As in Megatron: plain local weights, with a hook before and after each block."""

    def pair(forward: Any, backward: Any) -> Callable[[Tensor], Tensor]:
        return lambda x: _Pair.apply(x, forward, backward) if x.requires_grad else forward(x)

    def keep(linear: nn.Linear, dim: int) -> None:
        part = linear.weight.detach().chunk(group.size, dim)[group.rank]
        linear.weight = nn.Parameter(part.clone(memory_format=torch.contiguous_format))

    enter = pair(lambda x: x, lambda grad: group.all_reduce(grad.clone()))
    leave = pair(group.all_reduce, lambda grad: grad)
    gather = pair(
        lambda x: torch.cat(group.all_gather(x).view(-1, *x.shape).unbind(), -1),
        lambda grad: grad.chunk(group.size, -1)[group.rank],
    )
    for layer in model.model.layers:
        for name in BY_OUTPUT + BY_INPUT:
            keep(layer.get_submodule(f"{name}_proj"), int(name in BY_INPUT))
        for norm in (layer.input_layernorm, layer.post_attention_layernorm):
            norm.register_forward_hook(lambda module, args, out: enter(out))
        for last in (layer.self_attn.o_proj, layer.mlp.down_proj):
            last.register_forward_hook(lambda module, args, out: leave(out))
    keep(model.lm_head, 0)
    model.model.norm.register_forward_hook(lambda module, args, out: enter(out))
    model.lm_head.register_forward_hook(lambda module, args, out: gather(out))
    return model
