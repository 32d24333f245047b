"""Split an unmodified Hugging Face model over ranks, and compare its text with the dense model's.

shardplug run -n 2 examples/generate.py --prompt "Why is the sky blue?"
"""

import argparse
import os
import sys
import time

import torch
import transformers

import shardplug
from shardplug import ChunkShardingSpec, ShardingPlan

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def llama_plan(config, world_size):
    """Attention is split by KV head, the MLP by hidden unit and the embedding by token."""
    ranks, heads = range(world_size), config.num_key_value_heads
    # One placement for each KV head. Of three on two ranks, the first rank gets two.
    owners = [head * world_size // heads for head in range(heads)]
    head_rows, head_columns = ChunkShardingSpec(0, owners), ChunkShardingSpec(1, owners)
    rows, columns = ChunkShardingSpec(0, ranks), ChunkShardingSpec(1, ranks)
    return ShardingPlan(
        {
            "model.embed_tokens.weight": rows,
            "model.layers.*.self_attn.q_proj.weight": head_rows,
            "model.layers.*.self_attn.k_proj.weight": head_rows,
            "model.layers.*.self_attn.v_proj.weight": head_rows,
            "model.layers.*.self_attn.o_proj.weight": head_columns,
            "model.layers.*.mlp.gate_proj.weight": rows,
            "model.layers.*.mlp.up_proj.weight": rows,
            "model.layers.*.mlp.down_proj.weight": columns,
            "lm_head.weight": rows,
        }
    )


def load(name, group):
    """The tokenizer and model. If any rank cannot have them, all exit and one says why."""
    problem = None
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.LlamaForCausalLM.from_pretrained(name, dtype=torch.float32)
    except (OSError, ValueError) as error:
        problem = " ".join(str(error).split()).partition(". ")[0] or type(error).__name__
    if problem := next(filter(None, group.exchange(problem)), None):
        if group.rank == 0:
            print(f"cannot load {name}: check the name and the network. {problem}", file=sys.stderr)
        group.exchange(None)  # the launcher ends every rank as soon as one exits
        sys.exit(1)
    return tokenizer, model


def generate(model, prompt, tokens):
    """The new tokens, and how many came each second."""
    start = time.perf_counter()
    output = model.generate(**prompt, max_new_tokens=tokens, do_sample=False)
    new = shardplug.full_tensor(output)[0, prompt["input_ids"].shape[1] :].tolist()
    return new, len(new) / (time.perf_counter() - start)


def parameter_bytes(model):
    """What this rank holds."""
    return sum(
        (p.local_tensor() if isinstance(p, shardplug.ShardedTensor) else p).nbytes
        for p in model.parameters()
    )


def collectives_per_layer(model, prompt):
    """Counted in the last layer: the first also takes the embedding's pending sum."""
    with torch.no_grad(), shardplug.count_collectives() as count:
        layer, seen = model.model.layers[-1], []
        with (
            layer.register_forward_pre_hook(lambda *_: count.kinds.clear()),
            layer.register_forward_hook(lambda *_: seen.extend(count.kinds.items())),
        ):
            model(**prompt)
    return ", ".join(f"{number} {kind}" for kind, number in seen) or "none"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a Llama chat model's name or folder")
    parser.add_argument("--prompt", default="What is a tensor? Answer in two sentences.")
    parser.add_argument("--tokens", type=int, default=48, help="the most tokens to generate")
    args = parser.parse_args()
    os.environ["SHARDPLUG_FALLBACK"] = "error"  # an op that would gather its weights raises instead
    transformers.logging.disable_progress_bar()

    group = shardplug.group_of()
    tokenizer, model = load(args.model, group)
    chat = [{"role": "user", "content": args.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

    dense_bytes = parameter_bytes(model)
    if group.rank == 0:
        dense, dense_speed = generate(model, prompt, args.tokens)

    shardplug.shard_module(model, llama_plan(model.config, group.size))
    collectives = collectives_per_layer(model, prompt)
    sharded, speed = generate(model, prompt, args.tokens)
    held = group.exchange(parameter_bytes(model))
    if group.rank != 0:
        return

    print(f"> {args.prompt}\n")
    print(f"dense:   {tokenizer.decode(dense, skip_special_tokens=True)}\n")
    print(f"sharded: {tokenizer.decode(sharded, skip_special_tokens=True)}\n")
    print(f"tokens/s         {speed:.1f} on {group.size} ranks; {dense_speed:.1f} dense on one")
    shares = ", ".join(f"{n / 1e6:.1f} MB on rank {rank}" for rank, n in enumerate(held))
    print(f"parameters       {shares}; {dense_bytes / 1e6:.1f} MB dense")
    print(f"transport        {group.transport.name}")
    print(f"a decoder layer  {collectives}, with the fallback off")
    if sharded != dense:
        sys.exit("The texts differ.")
    print("The texts are the same.")


if __name__ == "__main__":
    main()
