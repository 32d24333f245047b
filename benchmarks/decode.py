"""Greedy decoding through a Llama's own `generate`: shardplug, DTensor and dense, in one run.

    shardplug run -n 2 benchmarks/decode.py

The contenders take turns, so that a busy machine slows all of them alike. A turn's time includes
the prompt. Attention, the MLP and the head are split, and the embedding is whole.
"""

import argparse
import copy
import os
import statistics
import sys
import time

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardplug

BY_OUTPUT = ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up")
BY_INPUT = ("self_attn.o", "mlp.down")
PROMPT_TOKENS, NEW_TOKENS = 32, 16


def build(layers):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        hidden_size=512,
        intermediate_size=1536,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=4,
        vocab_size=49152,
        tie_word_embeddings=False,
        eos_token_id=None,  # random weights must not stop early
    )
    return transformers.LlamaForCausalLM(config).eval()


def with_shardplug(model, size):
    rows, columns = (shardplug.ChunkShardingSpec(dim, range(size)) for dim in (0, 1))
    plan = {f"model.layers.*.{name}_proj.weight": rows for name in BY_OUTPUT}
    plan |= {f"model.layers.*.{name}_proj.weight": columns for name in BY_INPUT}
    return shardplug.shard_module(model, shardplug.ShardingPlan({**plan, "lm_head.weight": rows}))


def with_dtensor(model, size):
    plan = {f"model.layers.*.{name}_proj": ColwiseParallel() for name in BY_OUTPUT}
    plan |= {f"model.layers.*.{name}_proj": RowwiseParallel() for name in BY_INPUT}
    plan["lm_head"] = ColwiseParallel(output_layouts=Replicate())
    return parallelize_module(model, init_device_mesh("cpu", (size,)), plan)


def turn(model, prompt, threads):
    """The tokens, and how many came each second."""
    torch.set_num_threads(threads)
    start = time.perf_counter()
    output = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=NEW_TOKENS, do_sample=False
    )
    tokens = shardplug.full_tensor(output)[0, PROMPT_TOKENS:].tolist()
    return tokens, len(tokens) / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7, help="timed turns for each contender")
    parser.add_argument("--layers", type=int, default=30)
    args = parser.parse_args()
    if args.rounds < 1 or args.layers < 1:
        parser.error("--rounds and --layers must be at least 1")
    os.environ["SHARDPLUG_FALLBACK"] = "error"
    shardplug.init()
    group, threads = shardplug.group_of(), torch.get_num_threads()
    if 4 % group.size:
        sys.exit("DTensor cannot split 4 KV heads unequally: use 1, 2 or 4 ranks")

    dense = build(args.layers)
    prompt = torch.randint(dense.config.vocab_size, (1, PROMPT_TOKENS))
    ours, theirs = f"shardplug ({group.transport.name})", "DTensor (gloo)"
    contenders = {
        ours: (with_shardplug(copy.deepcopy(dense), group.size), threads),
        theirs: (with_dtensor(copy.deepcopy(dense), group.size), threads),
    }
    for count in (threads, threads * group.size):
        contenders[f"dense, {count} thread{'s' * (count > 1)}"] = (dense, count)

    speeds, texts = {name: [] for name in contenders}, set()
    for _ in range(1 + args.rounds):
        for name, (model, count) in contenders.items():
            dist.barrier()  # gloo sleeps while it waits, which leaves the cores to the dense model
            if model is not dense or group.rank == 0:
                tokens, speed = turn(model, prompt, count)
                speeds[name].append(speed)
                texts.add((name, *tokens))
    dist.barrier()
    if len({text[1:] for text in texts}) > 1:
        sys.exit(f"rank {group.rank}: the contenders chose different tokens: {sorted(texts)}")
    if group.rank != 0:
        return

    print(
        f"torch {torch.__version__}, transformers {transformers.__version__}, {group.size} ranks, "
        f"{args.layers} layers, {args.rounds} rounds. All chose the same {NEW_TOKENS} tokens."
    )
    speeds = {name: values[1:] for name, values in speeds.items()}  # the first round warms up
    ratios = [a / b for a, b in zip(speeds[ours], speeds[theirs], strict=True)]
    print(f"\n{'tokens/s':28}{'median':>8}{'min':>8}{'max':>8}")
    for name, values in {**speeds, "shardplug / DTensor": ratios}.items():
        print(f"{name:28}{statistics.median(values):8.2f}{min(values):8.2f}{max(values):8.2f}")


if __name__ == "__main__":
    main()
