"""What `shardplug plan` prints."""

import argparse
import itertools
import os
from collections.abc import Iterable
from typing import Any

import torch
import transformers

import shardplug
from shardplug_transformers import _build, _files, _quantizing
from shardplug_transformers._memory.allocator import THRESHOLD
from shardplug_transformers._memory.search import predict
from shardplug_transformers._memory.trial import Arguments, Workload

_PARTS = ("weights", "gradients", "optimizer", "activations", "kv_cache", "allocator")


def report(options: argparse.Namespace, files: _files.ModelFiles) -> dict[str, Any]:
    """The plan, as `--json` prints it."""
    transformers.logging.set_verbosity_error()
    config = _build.read_config(files)
    dtype = _build.as_dtype(options.dtype) or config.dtype or torch.float32
    model = _build.build(config, None, dtype)
    if options.quantize is not None:
        _quantizing.quantize(model, options.quantize)
    limit, count = options.memory_per_rank, options.ranks
    found = {
        "model": options.model,
        "class": type(model).__name__,
        "dtype": str(dtype).removeprefix("torch."),
        "quantize": options.quantize,
        "ranks": count,
        "bytes": sum(x.nbytes for x in (*model.parameters(), *model.buffers())),
    }
    if options.batch is None:
        return found | _split(model, count, limit)
    work = Workload(**_given(options, Workload._fields))
    arguments, usages = predict(model, work, count, _given(options, Arguments._fields), limit)
    if options.json:  # the text has no table of parameters, which takes seconds for a large model
        found |= _split(model, arguments.tensor, None)
    # Where `auto_plan` does all the splitting its figures are exact, and a trial's only close.
    if arguments.tensor < count or arguments.expert_parallel or not options.json:
        found["bytes_per_rank"] = [usage.weights for usage in usages]
    return found | {
        **work._asdict(),
        "parallelize": arguments._asdict(),
        "call": str(arguments),
        "peak_bytes_per_rank": [usage.peak for usage in usages],
        "sent_bytes_per_rank": [usage.sent for usage in usages],
        "parts_per_rank": [{key: getattr(usage, key) for key in _PARTS} for usage in usages],
    }


def _given(options: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: x for name in names if (x := getattr(options, name)) is not None}


def _split(model: Any, count: int, limit: Any) -> dict[str, Any]:
    """How `auto_plan` splits the weights over `count` ranks."""
    plan = shardplug.auto_plan(model, world_size=count, memory_per_rank=limit)
    return {
        "bytes_per_rank": plan.bytes_per_rank,
        "parameters": [_entry(path, x, plan, count) for path, x in model.named_parameters()],
    }


def _entry(path: str, x: torch.Tensor, plan: shardplug.ShardingPlan, count: int) -> dict[str, Any]:
    entry = {"name": path, "shape": list(x.shape), "dim": None, "note": plan.notes.get(path)}
    if not isinstance(spec := plan.plan.get(path), shardplug.ShardingSpec):
        if path not in plan.notes:
            return entry | {"note": "placed by another plugin's sharder", "bytes_per_rank": None}
        return entry | {"bytes_per_rank": [x.nbytes] * count}
    shards = spec.build_metadata(x.shape, shardplug.TensorProperties(x.dtype)).shards_metadata
    dim = next((d for d, size in enumerate(x.shape) if shards[0].shard_sizes[d] != size), 0)
    runs = [(s.shard_offsets[dim], s.shard_sizes[dim], s.placement.rank()) for s in shards]
    sizes, held = [0] * count, [0] * count
    for shard in shards:
        sizes[shard.placement.rank()] += shard.shard_sizes[dim]
        held[shard.placement.rank()] += torch.Size(shard.shard_sizes).numel() * x.itemsize
    return entry | {
        "dim": dim,
        "sizes": sizes,
        "shards": [{"offset": at, "size": size, "rank": rank} for at, size, rank in runs],
        "bytes_per_rank": held,
    }


def as_text(found: dict[str, Any]) -> str:
    """A report as a table."""
    total = found["bytes"]
    form = found["dtype"] + (f", with {found['quantize']} weights" if found["quantize"] else "")
    title = f"{found['class']} in {form}: {shardplug.format_bytes(total)}"
    if "call" in found:
        return f"{title}\n{_memory_text(found)}"
    rows = [("PARAMETER", "SHAPE", "SPLIT")]
    for entry in found["parameters"]:
        rows.append((entry["name"], " x ".join(map(str, entry["shape"])), _split_text(entry)))
    lines = [shardplug.format_table(rows), "", title]
    lines += [
        f"rank {rank}: {shardplug.format_bytes(size)} ({size / total:.1%})"
        for rank, size in enumerate(found["bytes_per_rank"])
    ]
    return "\n".join(lines)


def _memory_text(found: dict[str, Any]) -> str:
    """The call, and a row for each run of ranks that are alike."""
    parts = [key for key in _PARTS if any(each[key] for each in found["parts_per_rank"])]
    rows = [["RANK", *(key.upper().replace("_", " ") for key in parts), "PEAK", "SENDS"]]
    by_rank = [
        [shardplug.format_bytes(size) for size in (*map(each.get, parts), peak, sent)]
        for each, peak, sent in zip(
            *(found[f"{key}_per_rank"] for key in ("parts", "peak_bytes", "sent_bytes")),
            strict=True,
        )
    ]
    for cells, run in itertools.groupby(range(found["ranks"]), by_rank.__getitem__):
        first, *rest = run
        rows.append([f"{first}-{rest[-1]}" if rest else str(first), *cells])
    what = "A training step with AdamW" if found["train"] else "Inference"
    what += f" on {found['batch']} x {found['length']} tokens"
    what += f", under {found['autocast']} autocast" * bool(found["autocast"])
    what += ", with activation checkpointing" * found["activation_checkpointing"]
    table = shardplug.format_table(rows, align_right=range(1, len(rows[0])))
    return "\n\n".join([what, table, _caveats(found["device"]), found["call"]])


def _caveats(device: str) -> str:
    """What a user must know before launching with no more memory than the peak."""
    if device != "cpu":
        return (
            "PEAK counts only tensors, and has not been compared with a GPU. Leave room for the\n"
            "CUDA context, NCCL's buffers and the allocator's free blocks."
        )
    text = "On CPU ranks, leave 20% to spare, and about 0.5 GB for Python and its libraries."
    if THRESHOLD not in os.environ:
        text += (
            "\nALLOCATOR is freed memory that glibc keeps. To save it, at some cost in speed, set\n"
            f"{THRESHOLD}=65536 for this command and the job. For GPUs, pass --device cuda."
        )
    return text


def _split_text(entry: dict[str, Any]) -> str:
    if entry["dim"] is None:
        return f"replicated: {entry['note']}" if entry["bytes_per_rank"] else entry["note"]
    sizes, runs = entry["sizes"], len(entry["shards"])
    text = f"{sizes[0]} on each rank" if len(set(sizes)) == 1 else " + ".join(map(str, sizes))
    if runs > sum(map(bool, sizes)):
        text += f", in {runs} runs"
    return f"dim {entry['dim']}: {text}"
