"""What the tests need on the ranks."""

import contextlib
import warnings

import torch
import torch.distributed as dist

import shardplug
from shardplug.testing import sim


def on(device, dim=0):
    """Equal chunks of a dim, whose placements name each rank's card."""
    cards = torch.get_device_module(device).device_count()
    ranks = range(dist.get_world_size())
    return shardplug.ChunkShardingSpec(dim, [f"rank:{r}/{device}:{r % cards}" for r in ranks])


def devices_of(module):
    return {name: x.device.type for name, x in module.state_dict().items()}


def train(model, loss_of, steps=2, **options):
    """The losses of a few steps of AdamW with clipping, and the norms of their gradients."""
    optimizer, seen = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, **options), []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        seen += [loss, torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)]
        optimizer.step()
    return seen


@contextlib.contextmanager
def waits_for(device):
    """A list that gets the place of each wait of the host in the block, when the block ends."""
    places = []
    if device == "sim":
        with sim.record() as seen:
            yield places
        places += [wait.place for wait in seen.waits]
        return
    # Torch warns of a blocking copy or a wait for a stream, but not of a wait for an event.
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield places
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = (x for x in caught if "called a synchronizing CUDA operation" in str(x.message))
    places += [f"{x.filename}:{x.lineno}" for x in waits]


def captured(step, device):
    """Capture `step()` in a graph. Returns its result, and a function that replays it."""
    if device == "sim":
        with sim.capture() as graph:
            result = step()
    else:
        # NCCL's watchdog thread asks for the state of events, which the default mode forbids.
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            result = step()
    return result, graph.replay
