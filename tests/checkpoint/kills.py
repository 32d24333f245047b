"""Kills one of two ranks at every point of a save, and checks what is left. Prints the outcomes.

A point is a return from a system call that can change the folder, or from a meeting of the ranks.
The ranks are forked from this process, which is why it is not pytest's.
"""

import fcntl
import itertools
import json
import os
import shutil
import signal
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from tests.checkpoint.helpers import cut, strays

import shardplug
from shardplug.errors import CollectiveError
from shardplug_checkpoint._team import Team

CALLS = {os.open, os.write, os.fsync, os.close, os.replace, os.unlink, os.ftruncate, fcntl.flock}
AT_ONCE = 8  # a trial mostly waits for the survivor to notice


def state_at(step, split=lambda x: x):
    tensors = {name: torch.arange(12.0).view(4, 3) + step for name in "abc"}
    return {
        "step": step,
        "plain": torch.full((3,), step),
        **{k: split(x) for k, x in tensors.items()},
    }


def step_in(folder):
    """The step of the folder's checkpoint, all of which must be from that one step."""
    state = shardplug.load({}, folder)
    torch.testing.assert_close(state, state_at(state["step"]), rtol=0, atol=0)
    return state["step"]


def run_rank(rank, folder, step, victim, point):
    store = dist.FileStore(f"{folder}.store", 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    state, points = state_at(step, cut), itertools.count()

    def watch(frame, event, arg):
        called = event == "c_return" and arg in CALLS
        met = event == "return" and frame.f_code is Team.exchange.__code__
        if (called or met) and next(points) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch if rank == victim else None)
    try:
        shardplug.save(state, folder)
    except CollectiveError:
        return 3
    return 0


def start(*trial):
    pids = []
    for rank in range(2):
        if not (pid := os.fork()):
            try:
                signal.alarm(60)
                os._exit(run_rank(rank, *trial))
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        pids.append(pid)
    return pids


def wait(pids):
    return [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]


def outcomes(root, template, victim):
    """For each point in turn, the step that the folder then holds."""
    for first in itertools.count(0, AT_ONCE):
        folders = {point: root / f"{victim}-{point}" for point in range(first, first + AT_ONCE)}
        for folder in folders.values():
            shutil.copytree(template, folder)
        trials = [start(folder, 2, victim, point) for point, folder in folders.items()]
        for folder, codes in zip(folders.values(), list(map(wait, trials)), strict=True):
            step = step_in(folder)
            assert (codes[1 - victim], step) in {(3, 1), (3, 2), (0, 2)}, (folder, codes, step)
            shardplug.save(state_at(3), folder)
            assert (step_in(folder), strays(folder)) == (3, ["notes.txt"]), folder
            if codes[victim] == 0:
                return
            assert codes[victim] == -signal.SIGKILL, (folder, codes)
            yield step


def main(root):
    torch.set_num_threads(1)
    shardplug.save(state_at(0), root / "warm")
    step_in(root / "warm")
    template = root / "template"
    assert wait(start(template, 1, None, None)) == [0, 0]
    (template / "notes.txt").write_text("not the checkpoint's")
    # Also what an earlier kill left behind, so that clearing it away is interrupted too.
    for point in itertools.count(20):
        Path(f"{template}.store").unlink(missing_ok=True)
        assert wait(start(template, 9, 0, point))[0] == -signal.SIGKILL
        if len(strays(template)) > 1:
            break
    print(json.dumps([list(outcomes(root, template, victim)) for victim in range(2)]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
