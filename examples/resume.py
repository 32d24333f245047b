"""Train with checkpoints, so that a job that loses a rank goes on from where it was.

    shardplug run -n 2 --max-restarts 3 examples/resume.py checkpoint --kill-at 25

`--kill-at` makes the last rank kill itself, once. The launcher then starts all the ranks again, and
they end with the same weights as a run that was never interrupted.
"""

import argparse
import contextlib
import os
import signal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import shardplug

SAMPLES, BATCH = 128, 16


def build() -> tuple[nn.Module, Tensor, Tensor]:
    """The model, and the inputs and targets that it learns from."""
    torch.manual_seed(0)
    inputs = torch.randn(SAMPLES, 8)
    model = nn.Sequential(nn.Linear(8, 30), nn.GELU(), nn.Dropout(0.1), nn.Linear(30, 1))
    return model, inputs, inputs.sin().sum(1, keepdim=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train, and resume after a fault.")
    parser.add_argument("checkpoint", help="the folder to save in, and to resume from")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--kill-at", type=int, help="the step after which a rank dies")
    options = parser.parse_args()

    group = shardplug.group_of()
    model, inputs, targets = build()
    shardplug.shard_module(model, shardplug.auto_plan(model))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=True)

    # "order" and "position" say which samples come next. Shuffling and dropout need the generator.
    state = {"model": model, "optimizer": optimizer, "step": 0}
    state |= {"order": torch.randperm(SAMPLES), "position": 0, "generator": torch.get_rng_state()}
    with contextlib.suppress(FileNotFoundError):  # nothing has been saved yet
        shardplug.load(state, options.checkpoint)
    torch.set_rng_state(state["generator"])
    if group.rank == 0:
        print(f"Starting from step {state['step']}.")

    while state["step"] < options.steps:
        if state["position"] == SAMPLES:
            state.update(order=torch.randperm(SAMPLES), position=0)
        batch = state["order"][state["position"] :][:BATCH]
        optimizer.zero_grad()
        F.mse_loss(model(inputs[batch]), targets[batch]).backward()
        optimizer.step()
        state["step"] += 1
        state["position"] += len(batch)
        if state["step"] % 10 == 0 or state["step"] == options.steps:
            state["generator"] = torch.get_rng_state()
            shardplug.save(state, options.checkpoint)
        restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        if state["step"] == options.kill_at and group.rank == group.size - 1 and not restarted:
            os.kill(os.getpid(), signal.SIGKILL)

    loss = F.mse_loss(model.eval()(inputs), targets).item()
    if group.rank == 0:
        print(f"After {state['step']} steps, the loss is {loss:.4f}.")


if __name__ == "__main__":
    main()
