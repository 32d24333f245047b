"""Pretrained models from the hub against dense: outputs, gradients, generation and shares.

shardplug run -n 2 -m tests.transformers.pretrained [MODEL ...]
"""

import os
import sys

import torch
import transformers
from tests.transformers.zoo import share_of

import shardplug
from shardplug_transformers import from_pretrained

MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilbert/distilgpt2",
    "google-bert/bert-base-uncased",
    "google-t5/t5-small",
    "google/vit-base-patch16-224",
]
TEXTS = ["translate English to German: The house is small.", "Paris is the capital of"]
SEARCHES = [{"do_sample": False}, {"do_sample": True}, {"do_sample": False, "num_beams": 3}]
# Of the largest element. float32 sums come out differently in another order.
TOLERANCE = 1e-3


def batch_for(name, model):
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(1, 3, 224, 224)}, torch.tensor([3])
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    return batch, batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)


def error(found, expected, floor=0.0):
    difference = (shardplug.full_tensor(found) - expected).abs().max()
    return float(difference / expected.abs().max().clamp(min=floor))


def check(name, group):
    model = from_pretrained(name, dtype=torch.float32, progress=False)
    dense = type(model).from_pretrained(name, dtype=torch.float32)
    batch, labels = batch_for(name, dense)
    found, expected = (each(**batch, labels=labels) for each in (model, dense))
    found.loss.backward()
    expected.loss.backward()
    with torch.no_grad():
        logits = error(found.logits, expected.logits)
        pairs = list(zip(model.parameters(), dense.parameters(), strict=True))
        # The true gradient of a key's bias is zero, so all that it holds is rounding.
        floor = 1e-3 * max(float(x.grad.abs().max()) for _, x in pairs)
        gradients = max(error(x.grad, other.grad, floor) for x, other in pairs)
    same = []
    for options in SEARCHES if dense.can_generate() else ():
        texts = []
        for each in (model, dense):
            torch.manual_seed(0)
            texts.append(each.generate(**batch, max_new_tokens=8, **options).tolist())
        same.append(all(group.exchange(texts[0] == texts[1])))
    share = max(group.exchange(share_of(model)))
    good = max(logits, gradients) < TOLERANCE and all(same) and share <= 1 / group.size + 0.1
    if group.rank == 0:
        print(
            f"{'ok' if good else 'FAILED':6} {name:36} {group.size} ranks  logits {logits:.0e}  "
            f"gradients {gradients:.0e}  share {share:.1%}  same text {sum(same)} of {len(same)}",
            flush=True,
        )
    return good


if __name__ == "__main__":
    os.environ["SHARDPLUG_FALLBACK"] = "error"
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = [check(name, shardplug.group_of()) for name in sys.argv[1:] or MODELS]
    sys.exit(not all(results))
