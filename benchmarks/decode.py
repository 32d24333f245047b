"""Greedy decoding through a Llama's own `generate`. A turn's time includes the prompt.

shardplug run -n 2 benchmarks/decode.py [--model NAME] [--dtype bfloat16]
"""

import os
import time
from typing import Any

import harness
import llama
import torch
import transformers

import shardplug

PROMPT_TOKENS, NEW_TOKENS = 32, 16


def main() -> None:
    parser = harness.options(__doc__, rounds=9)
    parser.add_argument("--model", help="a pretrained Llama, in place of random weights")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--layers", type=int, default=30)
    args = parser.parse_args()
    os.environ["SHARDPLUG_FALLBACK"] = "error"
    transformers.logging.disable_progress_bar()
    if args.model:
        dense = transformers.AutoModelForCausalLM.from_pretrained(args.model)
        dense.generation_config.eos_token_id = None
    else:
        dense = llama.build(args.layers, vocabulary=49152)
    dense = dense.to(getattr(torch, args.dtype)).eval()
    torch.manual_seed(0)
    prompt = torch.randint(dense.config.vocab_size, (1, PROMPT_TOKENS))
    texts, scores = set(), {}

    def run(model: Any) -> float:
        if model not in scores:
            with torch.no_grad():
                scores[model] = shardplug.full_tensor(model(prompt).logits)[0, -1].float()
        start = time.perf_counter()
        output = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
        )
        texts.add(tuple(output[0].tolist()))
        return NEW_TOKENS / (time.perf_counter() - start)

    samples = harness.take_turns(llama.contenders(dense, run), args.rounds)
    # In bfloat16 the order of a sum can tip a near tie, so only the logits are compared.
    first, *others = scores.values()
    tolerance = 1e-4 if args.dtype == "float32" else 5e-2
    if any((other - first).norm() > tolerance * first.norm() for other in others):
        raise SystemExit("the contenders' logits differ")
    if args.dtype == "float32" and len(texts) > 1:
        raise SystemExit(f"the contenders chose different tokens: {sorted(texts)}")
    details = [(args.model or "").rpartition("/")[2], args.dtype.replace("float32", "")]
    work = ", ".join(["Decode", *filter(None, details)])
    harness.report([harness.Result(work, "tokens/s", samples)], args.json)


if __name__ == "__main__":
    main()
