"""SmolLM2's own `generate`, compiled, beside llama.cpp on the same cores and the same weights.

shardplug run -n 2 benchmarks/compiled.py [--weights float32|bfloat16|int8|int4]

It needs llama-cpp-python, which `make bench` puts in build/llama-cpp: add that to PYTHONPATH.
"""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gguf_model
import harness
import torch
import transformers
from torch import Tensor

import shardplug
from shardplug_compile.native import kernels
from shardplug_transformers import from_pretrained

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: The prompts' shape, and how many tokens each gets. A turn's time includes the prompts.
WORK = {"Decode": (1, 32, 96), "Batch of 8": (8, 32, 32), "Prompt of 500": (1, 500, 1)}
#: How far the contenders' first logits may be apart. llama.cpp keeps keys and values in float16.
TOLERANCES = {"float32": 0.01, "bfloat16": 0.1, "int8": 0.2, "int4": 0.7}


def generate(model: Any, prompts: Tensor, count: int) -> Tensor:
    options = {"do_sample": False, "eos_token_id": None, "cache_implementation": "static"}
    mask = torch.ones_like(prompts)
    return model.generate(prompts, attention_mask=mask, max_new_tokens=count, **options)


def on_all_cores(work: Callable[[], object]) -> None:
    """The first rank works with every rank's threads, while the others sleep."""
    group, threads = shardplug.group_of(), torch.get_num_threads()
    if group.rank == 0:
        torch.set_num_threads(threads * group.size)
        work()
        torch.set_num_threads(threads)


def rate(tokens: int, work: Callable[[], object]) -> float:
    return tokens / harness.seconds(work)


def reading(model: Any) -> Callable[[], object]:
    """Reads as many bytes as this rank has weights. Torch has no op that reads as fast."""
    size = sum(getattr(x, "local_tensor", x.detach)().nbytes for x in model.parameters())
    row, memory, group = torch.ones(1, 1024), torch.ones(size // 4096, 1024), shardplug.group_of()
    return lambda: [group.all_reduce(kernels().linear(row, memory)[0, :1]) for _ in range(16)]


@torch.no_grad()
def main() -> None:
    parser = harness.options(__doc__, rounds=7)
    parser.add_argument("--weights", default="float32", choices=gguf_model.FORMATS)
    args = parser.parse_args()
    os.environ["SHARDPLUG_FALLBACK"] = "error"
    transformers.logging.disable_progress_bar()
    group, is_quantized = shardplug.group_of(), args.weights.startswith("int")
    form = {"dtype": "float32", "quantize": args.weights} if is_quantized else {}
    model = from_pretrained(MODEL, progress=False, **form or {"dtype": args.weights})
    dense = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    text = Path(__file__).with_name("prose.txt").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[0]
    prompt = ids[None, :32]
    logits, tokens = shardplug.full_tensor(model(prompt).logits)[:, -1], generate(model, prompt, 96)
    shardplug.compile_module(model, fullgraph=True)
    if args.weights == "float32" and not generate(model, prompt, 96).equal(tokens):
        raise SystemExit("the compiled model chose other tokens than the eager one")

    results, cores = [], torch.get_num_threads() * group.size
    with tempfile.TemporaryDirectory() as folder:
        path = None if group.rank else gguf_model.convert(dense, args.weights, Path(folder))
        for work, (batch, length, count) in WORK.items():
            prompts = ids[: batch * length].view(batch, length)
            peer = path and gguf_model.Generator(path, prompts, count, cores)
            turns = {
                harness.OURS: partial(generate, model, prompts, count),
                f"llama.cpp, {gguf_model.FORMATS[args.weights]}": partial(on_all_cores, peer),
            }
            if work == "Decode" and peer:
                apart = (peer() - logits).norm() / logits.float().norm()
                if not apart < TOLERANCES[args.weights]:
                    raise SystemExit(f"llama.cpp's logits are {apart:.1%} away from ours")
            if work == "Decode" and not is_quantized:
                shardplug.compile_module(dense.to(model.dtype), fullgraph=True)
                run = partial(generate, dense, prompts, count)
                turns[f"dense and compiled, {cores} threads"] = partial(on_all_cores, run)
            done = batch * (count if count > 1 else length)
            turns = {name: partial(rate, done, turn) for name, turn in turns.items()}
            if work == "Decode":
                turns["reading the weights alone"] = partial(rate, 16, reading(model))
            samples = harness.take_turns(turns, args.rounds)
            results.append(harness.Result(f"{work}, compiled, {args.weights}", "tokens/s", samples))
    harness.report(results, args.json)


if __name__ == "__main__":
    main()
