"""What quantizing SmolLM2 costs in quality, and how fast each way to multiply by it is.

    shardplug run -n 2 benchmarks/quantized.py quality
    python benchmarks/quantized.py products

`quality` needs torchao, which `make test-torchao` puts in build/torchao: add that to PYTHONPATH.
"""

import copy
import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import harness
import torch
import torch.nn.functional as F
from torch import nn

import shardplug
from shardplug_quant import quantize

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: The rows and columns of each weight in one of two ranks' shares of it.
SHARE = [(288, 576), (96, 576), (96, 576), (576, 288), (768, 576), (768, 576), (576, 768)] * 30
SHARE += [(24576, 576)]
ops = torch.ops.shardplug_quant


@torch.no_grad()
def quality() -> None:
    import transformers
    from torchao import quantization as ao

    from shardplug_transformers import from_pretrained

    def by_torchao(config: Any) -> nn.Module:
        model = copy.deepcopy(dense)
        ao.quantize_(model, config, lambda layer, _: isinstance(layer, nn.Linear | nn.Embedding))
        return model

    transformers.logging.disable_progress_bar()
    text = Path(__file__).with_name("prose.txt").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    load = partial(from_pretrained, MODEL, dtype="float32", progress=False)
    dense = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    contenders: dict[str, Callable[[], nn.Module]] = {"float32": lambda: dense}
    for scheme in ("int8", "int4"):
        config = partial(ao.IntxWeightOnlyConfig, getattr(torch, scheme), ao.PerGroup(32))
        contenders[f"{scheme}, shardplug"] = partial(load, quantize=scheme)
        contenders[f"{scheme}, torchao"] = partial(by_torchao, config())
    skewed = config(mapping_type=ao.MappingType.ASYMMETRIC)
    contenders["int4, torchao with zero points"] = partial(by_torchao, skewed)

    exact = dense(ids).logits[0]
    rows = [("WEIGHTS", "PERPLEXITY", "RMS ERROR OF LOGITS", "KL DIVERGENCE", "SAME TOP TOKEN")]
    for name, build in contenders.items():
        logits = shardplug.full_tensor(build()(ids).logits)[0]
        perplexity = F.cross_entropy(logits[:-1], ids[0, 1:]).exp()
        error = (logits - exact).square().mean().sqrt()
        logs = logits.log_softmax(1), exact.log_softmax(1)
        divergence = F.kl_div(*logs, reduction="batchmean", log_target=True)
        same = (logits.argmax(1) == exact.argmax(1)).float().mean()
        rows.append((name, f"{perplexity:.3f}", f"{error:.4f}", f"{divergence:.4f}", f"{same:.1%}"))
    if shardplug.group_of().rank == 0:
        print(f"{ids.numel()} tokens\n{shardplug.format_table(rows)}")


def ways(scheme: str, tokens: int, shape: tuple[int, int]) -> dict[str, Any]:
    """Each way to multiply by a weight: a function, and its arguments."""
    dtype = torch.bfloat16  # SmolLM2's own, and the one that torch's packed kernels are made for
    layer = quantize(nn.Linear(shape[1], shape[0], dtype=dtype), scheme)
    x, qweight, scales = torch.randn(tokens, shape[1], dtype=dtype), layer.qweight, layer.scales
    if scheme == "int8":  # torch's kernel has only one scale for each row
        packed = torch._weight_int8pack_mm, x, qweight, scales[:, 0].clone()
    else:
        tiles = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, shape).int(), 1)
        pairs = torch.stack([scales.T, torch.zeros_like(scales.T)], -1)
        packed = torch._weight_int4pack_mm_for_cpu, x, tiles, 32, pairs
    return {
        harness.OURS: (ops.product.default, x.float(), qweight, scales),
        "torch's packed kernel": packed,
        "plain torch": (ops.matmul.default, x, qweight, scales, None, True),
    }


@torch.no_grad()
def products(scheme: str, tokens: int, rounds: int) -> harness.Result:
    """On one thread. Each weight has memory of its own, so it is not in a cache."""

    def turn(calls: list[list[Any]]) -> float:
        return 1e3 * harness.seconds(lambda: [function(*args) for function, *args in calls])

    made, calls = {shape: ways(scheme, tokens, shape) for shape in set(SHARE)}, {}
    for name in made[SHARE[0]]:
        each = (made[shape][name] for shape in SHARE)
        calls[name] = [[x.clone() if torch.is_tensor(x) else x for x in call] for call in each]
    if tokens == 1:
        size = sum(qweight.nbytes + scales.nbytes for *_, qweight, scales in calls[harness.OURS])
        calls["reading as many bytes"] = [[torch.sum, torch.ones(size // 4)]]
    samples = harness.take_turns({name: partial(turn, x) for name, x in calls.items()}, rounds)
    return harness.Result(f"A rank's products with {scheme}, batch {tokens}", "ms", samples)


if __name__ == "__main__":
    parser = harness.options(__doc__, rounds=7)
    parser.add_argument("work", choices=["quality", "products"])
    args = parser.parse_args()
    if args.work == "quality":
        quality()
    else:
        torch.set_num_threads(1)
        works = itertools.product(("int8", "int4"), (1, 8))
        harness.report([products(*work, args.rounds) for work in works], args.json)
