"""A training step of embedding tables with fused SGD: shardplug and TorchRec, in one run.

    make bench ARGS=embedding

A step is the look-up, backward and the update. The contenders take turns on the same batches, so
that a busy machine slows all of them alike, and their outputs must agree at every step. It needs
13 GB of memory, or 9 GB with `--scale 1`.
"""

import gc
import logging
import sys
import time
import warnings

import harness
import torch
import torch.distributed as dist
from torch import nn

import shardplug
from shardplug_recsys import EmbeddingBagCollection, EmbeddingBagSharder, _kernels

try:
    import torchrec
    from torchrec.distributed import DistributedModelParallel, embeddingbag, sharding_plan, types
except ImportError as error:
    sys.exit(f"cannot import TorchRec ({error}). `make bench ARGS=embedding` installs it")

NAMES = [f"table{i}" for i in range(8)]
WIDTH, SAMPLES, BAG, LR = 64, 2048, 20, 0.1
STEPS_A_TURN = 4
KINDS = ("table_wise", "row_wise", "column_wise")


class Unfilled(nn.EmbeddingBag):
    def reset_parameters(self):
        """`fill` does it, in a fraction of the time."""


def fill(module):
    """Give either library's tables the same values, which depend only on their position."""
    for index, (_, weight) in enumerate(sorted(module.state_dict().items())):
        for shard in weight.local_shards():
            box = zip(shard.metadata.shard_offsets, shard.tensor.shape, strict=True)
            rows, columns = (torch.arange(at, at + size).add(index).sin() for at, size in box)
            torch.outer(rows, columns, out=shard.tensor.detach())
    return module


def ours(rows, placement=None, process_group=None):
    tables = {name: Unfilled(rows, WIDTH, mode="sum", device="meta") for name in NAMES}
    plan = shardplug.ShardingPlan({"0": EmbeddingBagSharder("sgd", LR, placement=placement)})
    model = nn.Sequential(EmbeddingBagCollection(tables))
    return fill(shardplug.shard_module(model, plan, process_group=process_group))


def ours_on_gloo(rows):
    process_group = dist.new_group()
    shardplug.group_of(process_group).transport.accepts = lambda tensor: False
    return ours(rows, process_group=process_group)


def ours_in_plain_torch(rows):
    model, compiled = ours(rows), _kernels.COMPILED
    model.register_forward_pre_hook(lambda *_: setattr(_kernels, "COMPILED", False))
    model[0].optimizer.register_step_post_hook(lambda *_: setattr(_kernels, "COMPILED", compiled))
    return model


def theirs(rows, kind):
    configs = [
        torchrec.EmbeddingBagConfig(rows, WIDTH, name, feature_names=[name]) for name in NAMES
    ]
    model = nn.Sequential(torchrec.EmbeddingBagCollection(configs, device=torch.device("meta")))
    sharder = embeddingbag.EmbeddingBagCollectionSharder(fused_params={"learning_rate": LR})
    # By hand, since its planner offers no row-wise tables on the CPU.
    ranks = list(range(dist.get_world_size()))
    place = {
        # In runs, which keeps the features of its output in order.
        "table_wise": lambda i: (i * len(ranks) // len(NAMES),),
        "row_wise": lambda i: (),
        "column_wise": lambda i: (ranks,),
    }[kind]
    make = getattr(sharding_plan, kind)
    placed = {name: make(*place(i), compute_kernel="fused") for i, name in enumerate(NAMES)}
    plan = sharding_plan.construct_module_sharding_plan(
        model[0], placed, sharder, len(ranks), len(ranks), device_type="cpu"
    )
    plan, cpu = types.ShardingPlan({"0": plan}), torch.device("cpu")
    model = fill(DistributedModelParallel(model, device=cpu, plan=plan, sharders=[sharder]))
    return lambda batch: model(batch).wait().values()


def draw(rows, bag, skewed):
    """This rank's ids. Skewed ones follow Zipf's law, with the popular rows scattered."""
    count = len(NAMES) * (SAMPLES // dist.get_world_size()) * bag
    if skewed:
        return (rows ** torch.rand(count, dtype=torch.float64)).long() * 7919 % rows
    return torch.randint(rows, (count,))


def turn(model, batches, bag, grad):
    """The outputs, and the slowest rank's milliseconds a step."""
    lengths = torch.full((len(batches[0]) // bag,), bag)
    batches = [torchrec.KeyedJaggedTensor(NAMES, ids, lengths=lengths) for ids in batches]
    outputs, total = [], 0
    dist.barrier()
    for batch in batches:
        start = time.perf_counter()
        output = model(batch)
        output.backward(grad)
        total += time.perf_counter() - start
        outputs.append(output.detach().clone())
    return torch.stack(outputs), max(shardplug.group_of().exchange(1000 * total / len(batches)))


def race(contenders, rounds, skewed=False):
    """Each contender's times. One is (model, rows, ids a bag)."""
    times = {name: [] for name in contenders}
    grad = torch.randn(SAMPLES // dist.get_world_size(), len(NAMES) * WIDTH)
    for _ in range(1 + rounds):
        batches, first = {}, {}
        for name, (model, *work) in contenders.items():
            work = tuple(work)
            if work not in batches:
                batches[work] = [draw(*work, skewed) for _ in range(STEPS_A_TURN)]
            outputs, elapsed = turn(model, batches[work], work[1], grad)
            times[name].append(elapsed)
            # Rows recur from step to step, so this compares the updates too.
            other, expected = first.setdefault(work, (name, outputs))
            if not (outputs - expected).abs().max() <= 1e-4 * expected.abs().max():
                sys.exit(f"rank {dist.get_rank()}: {name} and {other} gave different outputs")
    return {name: values[1:] for name, values in times.items()}  # the first round warms up


def main():
    parser = harness.options(__doc__, rounds=9)
    parser.add_argument("--rows", type=int, default=500_000, help="in each table")
    parser.add_argument("--scale", type=int, default=10, help="how many times the rows to try too")
    args = parser.parse_args()
    if min(args.rows, args.scale) < 1:
        parser.error("--rows and --scale must be at least 1")
    warnings.simplefilter("ignore", FutureWarning)  # about the names that TorchRec uses
    logging.getLogger("torch.fx._symbolic_trace").disabled = True
    group, rows = shardplug.group_of(), args.rows

    models = {harness.OURS: (planned := ours(rows))}
    models |= {f"shardplug, {kind}": ours(rows, kind) for kind in KINDS[1:]}
    models["shardplug on gloo"] = ours_on_gloo(rows)
    models["shardplug, no compiled kernels"] = ours_in_plain_torch(rows)
    models |= {f"TorchRec, {kind}": theirs(rows, kind) for kind in KINDS}
    torch.manual_seed(group.rank)
    contenders = {name: (model, rows, BAG) for name, model in models.items()}
    results = [
        harness.Result(f"Embedding step, {ids} ids", "ms", race(contenders, args.rounds, skewed))
        for ids, skewed in (("uniform", False), ("skewed", True))
    ]
    if args.scale > 1:
        del models, contenders
        gc.collect()
        cases = [(planned, rows, BAG), (ours(rows * args.scale), rows * args.scale, BAG)]
        cases += [(planned, rows, BAG // 4), (planned, rows, BAG * 4)]
        times = race({f"{c[1]:,} rows, {c[2]} ids a bag": c for c in cases}, args.rounds)
        results.append(harness.Result("shardplug's embedding step by size", "ms", times))
    harness.report(results, args.json)


if __name__ == "__main__":
    main()
