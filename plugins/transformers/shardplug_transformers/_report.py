"""What `shardplug plan` prints."""

import argparse
from typing import Any

import torch
import transformers

import shardplug
from shardplug_transformers import _build, _files, _quantizing


def report(options: argparse.Namespace, files: _files.ModelFiles) -> dict[str, Any]:
    """The plan, as `--json` prints it."""
    transformers.logging.set_verbosity_error()
    config = _build.read_config(files)
    dtype = _build.as_dtype(options.dtype) or config.dtype or torch.float32
    model = _build.build(config, None, dtype)
    if options.quantize is not None:
        _quantizing.quantize(model, options.quantize)
    limit, count = options.memory_per_rank, options.ranks
    plan = shardplug.auto_plan(model, world_size=count, memory_per_rank=limit)
    return {
        "model": options.model,
        "class": type(model).__name__,
        "dtype": str(dtype).removeprefix("torch."),
        "quantize": options.quantize,
        "ranks": count,
        "bytes": sum(x.nbytes for x in (*model.parameters(), *model.buffers())),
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
    rows = [("PARAMETER", "SHAPE", "SPLIT")]
    for entry in found["parameters"]:
        rows.append((entry["name"], " x ".join(map(str, entry["shape"])), _split_text(entry)))
    total = found["bytes"]
    lines = [shardplug.format_table(rows), ""]
    form = found["dtype"] + (f", with {found['quantize']} weights" if found["quantize"] else "")
    lines += [f"{found['class']} in {form}: {shardplug.format_bytes(total)}"]
    lines += [
        f"rank {rank}: {shardplug.format_bytes(size)} ({size / total:.1%})"
        for rank, size in enumerate(found["bytes_per_rank"])
    ]
    return "\n".join(lines)


def _split_text(entry: dict[str, Any]) -> str:
    if entry["dim"] is None:
        return f"replicated: {entry['note']}" if entry["bytes_per_rank"] else entry["note"]
    sizes, runs = entry["sizes"], len(entry["shards"])
    text = f"{sizes[0]} on each rank" if len(set(sizes)) == 1 else " + ".join(map(str, sizes))
    if runs > sum(map(bool, sizes)):
        text += f", in {runs} runs"
    return f"dim {entry['dim']}: {text}"
